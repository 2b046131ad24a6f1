import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import FLOAT_MODEL, QDQ_MODEL, ROOT, SAMPLES, on_cpu, parse

import qdqsel
from qdqsel.runtime import provider

FEED = {"frames": np.load(SAMPLES)["frames"][0]}


def assert_right(session):
    np.testing.assert_allclose(session.run(None, FEED)[0], on_cpu(QDQ_MODEL, [FEED])[0]["keywords"], atol=0.002)


@pytest.mark.parametrize("source", [QDQ_MODEL, QDQ_MODEL.read_bytes()], ids=["path", "bytes"])
def test_the_subclass_lowers_on_the_way_in(source):
    session = qdqsel.InferenceSession(source, arch="v81")
    assert_right(session)
    assert (session.qdqsel_report.arch, session.get_providers()[0]) == ("v81", provider.NAME)


def test_register_hooks_only_the_sessions_that_ask():
    options = ort.SessionOptions()
    qdqsel.register(options, arch="v73", verify=False)
    hook = ort.InferenceSession.__init__
    qdqsel.install()
    assert ort.InferenceSession.__init__ is hook
    session = ort.InferenceSession(QDQ_MODEL, options)
    assert_right(session)
    assert session.qdqsel_report.summary["plan"]["rewritten"]
    assert not hasattr(ort.InferenceSession(QDQ_MODEL, providers=["CPUExecutionProvider"]), "qdqsel_report")


def test_keys_set_by_hand():
    qdqsel.install()
    options = ort.SessionOptions()
    provider.add_to(options, 43, {"qdqsel_policy": "conservative", "qdqsel_verify": "0"})
    report = ort.InferenceSession(QDQ_MODEL, options).qdqsel_report
    assert [row.plan for row in report.groups if row.op == "GRU"] == ["native"]


def test_external_data_from_a_path_and_from_bytes(tmp_path):
    onnx.save(onnx.load(QDQ_MODEL), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=100)
    assert_right(qdqsel.InferenceSession(tmp_path / "m.onnx", verify=False))
    raw, options = (tmp_path / "m.onnx").read_bytes(), ort.SessionOptions()
    with pytest.raises(qdqsel.QdqselError, match="Pass its path"):
        qdqsel.InferenceSession(raw)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_right(qdqsel.InferenceSession(raw, options, verify=False))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    qdqsel.compile(QDQ_MODEL, folder / "m.onnx", arch="v81")
    return folder


@pytest.fixture
def copy(compiled, tmp_path):
    return shutil.copytree(compiled, tmp_path / "moved")


def test_a_context_loads_with_its_own_target_and_in_plain_ort(copy):
    assert json.loads((copy / "m.onnx.manifest.json").read_text())["format_version"] == 1
    assert_right(qdqsel.InferenceSession(copy / "m.onnx"))
    options = ort.SessionOptions()
    provider.add_to(options, 87)
    assert_right(ort.InferenceSession(copy / "m.onnx", options))
    with pytest.raises(qdqsel.QdqselError, match=r"compiled for .*\(v81\), not for .*\(v73\)"):
        qdqsel.InferenceSession(copy / "m.onnx", arch="v73")


@pytest.mark.parametrize("name", ["m_qnn.bin", "m.onnx"])
def test_every_flipped_bit_is_caught(copy, name):
    whole, rng = (copy / name).read_bytes(), np.random.default_rng(0)
    for _ in range(20):
        spoiled = bytearray(whole)
        spoiled[rng.integers(len(whole))] ^= 1 << int(rng.integers(8))
        (copy / name).write_bytes(spoiled)
        with pytest.raises(qdqsel.QdqselError, match="altered"):
            qdqsel.InferenceSession(copy / "m.onnx")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("m_qnn.bin", lambda file: file.unlink(), "missing"),
        ("m_qnn.bin", lambda file: file.write_bytes(file.read_bytes()[:99]), "truncated"),
        ("m.onnx.manifest.json", lambda file: file.unlink(), "manifest"),
        ("m.onnx.manifest.json", lambda file: file.write_text(file.read_text().replace("v81", "v73")), "altered"),
    ],
)
def test_a_damaged_context_is_refused(copy, name, spoil, message):
    spoil(copy / name)
    with pytest.raises(qdqsel.QdqselError, match=message):
        qdqsel.InferenceSession(copy / "m.onnx")


def test_two_processes_share_a_cache_that_heals_and_tells_models_apart(tmp_path):
    script = f"import qdqsel; exit(3 if qdqsel.InferenceSession({str(QDQ_MODEL)!r}, cache={str(tmp_path)!r}).qdqsel_report else 0)"
    children = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.DEVNULL) for _ in range(2)]
    assert sorted(child.wait() for child in children) == [0, 3]
    (binary,) = tmp_path.glob("*.bin")
    binary.write_bytes(b"spoiled")
    assert_right(qdqsel.InferenceSession(QDQ_MODEL, cache=tmp_path))
    assert qdqsel.InferenceSession(QDQ_MODEL, cache=tmp_path).qdqsel_report is None
    qdqsel.InferenceSession(QDQ_MODEL, cache=tmp_path, arch="v81")
    qdqsel.InferenceSession(FLOAT_MODEL, cache=tmp_path)
    assert len(list(tmp_path.glob("*.bin"))) == 3


def test_a_verified_result_opens_as_it_is_until_it_or_the_chip_changes(tmp_path):
    model = parse("g (float[1,8] low, float[1,8] high) => (float[1,8] y) { d = Sub(high, low)  y = Log(d) }")
    data = [{"low": np.full((1, 8), n / 10, "f"), "high": np.full((1, 8), 2 + n, "f")} for n in range(4)]
    qdqsel.lower(model, path := tmp_path / "o.onnx", data=data, arch="v81")  # made-up samples would give NaN
    for options in ({}, {"cache": tmp_path / "cache"}):
        for source in (path, path.read_bytes(), onnx.load(path)):
            session = qdqsel.InferenceSession(source, **options)
            np.testing.assert_allclose(session.run(None, data[0])[0], np.full((1, 8), np.log(2)), atol=0.002)
    changed = onnx.load(path)
    changed.graph.node[0].op_type = "Add"
    assert qdqsel.InferenceSession(path).qdqsel_report is None
    assert qdqsel.InferenceSession(changed, verify=False).qdqsel_report is not None
    assert qdqsel.InferenceSession(path, arch="v73", verify=False).qdqsel_report.arch == "v73"


def test_a_stamp_covers_external_data(tmp_path):
    weight = onnx.numpy_helper.from_array(np.eye(64, dtype="f"), "w")
    (model := parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }")).graph.initializer.append(weight)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
    qdqsel.lower(tmp_path / "m.onnx", tmp_path / "o.onnx")
    assert qdqsel.InferenceSession(tmp_path / "o.onnx").qdqsel_report is None
    (tmp_path / "o.onnx.data").write_bytes(bytes(weight.ByteSize()))
    assert qdqsel.InferenceSession(tmp_path / "o.onnx").qdqsel_report is not None


def test_a_stored_stamp_of_version_1_holds():
    session = qdqsel.InferenceSession(ROOT / "tests" / "stored" / "stamp-1.onnx")
    assert session.qdqsel_report is None
    np.testing.assert_allclose(session.run(None, {"x": np.float32([0, 1])})[0], np.tanh([0, 1]), atol=1e-3)

"""Chips, and the machines that qdqsel runs on."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from support import (
    FLOAT_MODEL,
    QDQ_MODEL,
    ROOT,
    SAMPLES,
    V73,
    cli,
    codes,
    graph,
    needs_estimates,
    needs_links,
    on_cpu,
    parse,
    worst_error,
)

import qdqsel
from qdqsel.htp.chips import CHIPS, chip_described
from qdqsel.htp.targets import check_device, find_target, target_on
from qdqsel.pipeline.attempts import lower_unverified
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime import contexts, host, provider
from qdqsel.runtime.backend import Backend, Question, ask, estimate
from qdqsel.runtime.cores import on_one_core
from qdqsel.runtime.remote import command_words, quoted_for_host

X2 = "Snapdragon(R) X2 Elite Extreme - X2E94100 - Qualcomm Oryon(TM) CPU"


@pytest.mark.parametrize(
    ("name", "number"),
    [("X Plus", 60), ("X1E80100", 60), ("X1E-78-100", 60), ("QCS6490", 93), ("qcs8550", 66), ("SA8295P", 39), ("7+ Gen 3", 70),
     ("7 Gen 3", 64), ("Snapdragon 8s Gen 3", 68), ("8 plus gen 1", 42), ("SM8650-AB", 57), ("888", 30),
     ("X2 Plus", 94), ("X2P-42-100", 94), ("sc8340xp", 60), ("77", 77)],
)  # fmt: skip
def test_chips_go_by_the_names_that_people_use(name, number):
    assert find_target(soc=name).soc_model == number


def test_every_name_is_listed_and_means_one_chip():
    listed = json.loads(cli("chips", "--json").stdout)
    assert all(find_target(soc=name).soc_model == row["soc_model"] for row in listed for name in row["names"])
    assert "QCS6490" in cli("chips").stdout
    assert find_target("73") == find_target("V73") == find_target()


@pytest.mark.parametrize(
    "chip",
    [
        pytest.param(chip, id=chip.names[0], marks=[pytest.mark.slow] * (chip.soc_model not in (39, 68, 94, 97)))
        for chip in CHIPS
        if chip.soc_model != 30
    ],
)
def test_the_emulator_confirms_which_chips_have_floats(chip):
    model = ir.from_proto(parse("g (float[1, 8] x) => (float[1, 8] y) {y = Mul(x, x)}"))
    assert bool(ask(model, Question(chip.soc_model)).in_float) == chip.fp16


@pytest.mark.parametrize("target", [{"arch": "v68"}, {"soc": "8s Gen 3"}], ids=str)
def test_no_plan_relies_on_floats_where_there_are_none(tmp_path, target):
    floats = qdqsel.lower(FLOAT_MODEL, tmp_path / "a.onnx", **target)
    assert (floats.result["float_ops"], floats.summary["after"]["float"], "no-fp16" in codes(floats)) == (0, 0, True)
    assert "Verified" not in str(floats)
    for report in (
        qdqsel.quantize(FLOAT_MODEL, tmp_path / "b.onnx", data=SAMPLES, **target),
        qdqsel.lower(QDQ_MODEL, tmp_path / "c.onnx", **target),
    ):
        assert [report.result[key] for key in ("partitions", "cpu_nodes", "float_ops")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "number"),
    [(X2, 88), ("Snapdragon(R) X Elite - X1E80100 - Qualcomm(R) Oryon(TM) CPU", 60), ("Snapdragon (TM) 8cx Gen 3 @ 3.0 GHz", 37),
     ("Snapdragon(R) X 10-core X1P64100 @ 3.40 GHz", 60), ("qcom,qcs6490-rb3gen2 qcom,qcm6490", 93), ("SM8750", 69), ("MT6989", None),
     ("Snapdragon(R) X2 Plus - X2P64100 - Qualcomm Oryon(TM) CPU", 94),
     ("AMD EPYC 7763 64-Core Processor", None)],
)  # fmt: skip
def test_a_chip_is_told_from_what_the_system_says(text, number):
    assert getattr(chip_described(text), "soc_model", None) == number


def test_a_device_is_its_own_default_and_refuses_another_target():
    assert target_on(X2, None, None) == target_on(X2, "v81", None) == find_target(soc="X2 Elite")
    check_device(X2, 88)
    with pytest.raises(qdqsel.QdqselError, match=r"has the X2 Elite .* for the 8 Gen 2"):
        check_device(X2, target_on(X2, "v73", None).soc_model)
    with pytest.raises(qdqsel.QdqselError, match="Name it with --soc"):
        target_on("A new board", None, None)
    assert target_on("A new board", None, "QCS8550").soc_model == 66


def test_an_arm_host_without_an_npu_is_told_at_once_what_still_works(monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_platform", lambda: "linux-aarch64")
    for command in (qdqsel.lower, qdqsel.compile):
        with pytest.raises(qdqsel.QdqselError, match=r"finds no NPU.*`verify=False`"):
            command(QDQ_MODEL, tmp_path / "out.onnx")
    assert "tables alone" in qdqsel.audit(QDQ_MODEL).warnings[0]
    assert qdqsel.quantize(FLOAT_MODEL, tmp_path / "out.onnx", data=SAMPLES, verify=False).result["snr_db"] > 30


def test_doctor():
    done = cli("doctor", "--json")
    facts = json.loads(done.stdout)
    assert (done.returncode, facts["qdqsel"], facts["tiny model"]) == (
        0,
        qdqsel.__version__,
        "runs, with the right answer",
    )
    assert "emulator" in facts["chip"]


def test_folders_with_any_letters_in_their_names(tmp_path, monkeypatch):
    (folder := tmp_path / "Zoë's 模型").mkdir()
    done = cli(
        "compile", QDQ_MODEL, "-o", folder / "m.onnx", env=os.environ | dict.fromkeys(("TMPDIR", "TEMP"), str(folder))
    )
    assert (done.returncode, done.stdout[:8]) == (0, "Verified"), done.stderr
    monkeypatch.chdir(folder)
    assert qdqsel.InferenceSession("m.onnx").get_outputs()


def test_a_compiled_models_path_may_have_any_letters_but_on_windows(tmp_path):
    (folder := tmp_path / "模型").mkdir()
    qdqsel.compile(QDQ_MODEL, folder / "m.onnx", verify=False)
    for use in (
        lambda: qdqsel.InferenceSession(folder / "m.onnx"),
        lambda: qdqsel.InferenceSession(QDQ_MODEL, cache=folder, verify=False),
        lambda: qdqsel.InferenceSession(qdqsel.compile(QDQ_MODEL, tmp_path / "é.onnx").result["path"]).get_outputs(),
    ):
        if os.name == "nt":
            with pytest.raises(qdqsel.QdqselError, match="in ASCII"):
                use()
        else:
            assert use()


def test_lower_over_a_compiled_model_leaves_no_manifest_for_it(tmp_path):
    qdqsel.compile(QDQ_MODEL, tmp_path / "m.onnx", verify=False)
    qdqsel.lower(QDQ_MODEL, tmp_path / "m.onnx", verify=False)
    assert qdqsel.InferenceSession(tmp_path / "m.onnx", verify=False).qdqsel_report


@needs_links
def test_a_model_in_the_hugging_face_cache_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    onnx.save(
        onnx.load(QDQ_MODEL),
        blobs / "model.onnx",
        save_as_external_data=True,
        location="model.data",
        size_threshold=100,
    )
    for name, blob in (("model.onnx", "aa"), ("model.data", "bb")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert qdqsel.lower(snapshot / "model.onnx", tmp_path / "out.onnx").result["verified"]
    (blobs / "bb").rename(tmp_path / "secret")
    (blobs / "bb").symlink_to(tmp_path / "secret")
    with pytest.raises(qdqsel.QdqselError, match="outside the model's folder"):
        qdqsel.audit(snapshot / "model.onnx", static=True)


def test_a_temporary_folder_that_cannot_be_used_is_an_error_of_ours(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    with pytest.raises(qdqsel.QdqselError, match="set TMPDIR"):
        qdqsel.InferenceSession(QDQ_MODEL)


def test_a_session_prints_no_routine_warnings_and_takes_a_performance_mode():
    script = f"import qdqsel; s = qdqsel.InferenceSession({str(QDQ_MODEL)!r}, verify=False, performance_mode='burst'); print(s.get_session_options().get_session_config_entry('ep.qnnexecutionprovider.htp_performance_mode'))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "burst" in done.stdout
    assert "[W:onnxruntime" not in done.stdout + done.stderr
    with pytest.raises(qdqsel.QdqselError, match="Unknown performance mode"):
        qdqsel.InferenceSession(QDQ_MODEL, performance_mode="fast")


def test_a_library_that_uses_cffi_can_be_loaded_after_a_session():
    """As soundfile is, in many programs for sound."""
    script = f"""import qdqsel; s = qdqsel.InferenceSession({str(QDQ_MODEL)!r}, verify=False)
import cffi; print(cffi.FFI().callback("double(double, int)", lambda x, n: x * n)(1.5, 3))"""
    pytest.importorskip("cffi")
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()[-1:] == ["4.5"]


@pytest.mark.parametrize(
    ("last", "kept"),
    [
        ("[last] y = MatMul(h, w)", ["last"]),
        (
            "y = If(c) <then_branch = t () => (p) {p = MatMul(h, w)}, else_branch = e () => (q) {q = Concat <axis = 0> (h, h)}>",
            [],
        ),
    ],
)
def test_a_model_with_weights_in_a_body_is_compiled(d, tmp_path, last, kept):
    model = graph(
        f"(float[4, 16] x, bool c) => (float[n, 16] y) {{h = MatMul(x, v)  {last}}}", v=d(16, 16), w=d(16, 16)
    )
    feeds = [{"x": d(4, 16), "c": np.array(n > 0)} for n in range(3)]
    assert qdqsel.compile(model, tmp_path / "o.onnx", data=feeds, keep_cpu=kept).result.verified
    session = qdqsel.InferenceSession(tmp_path / "o.onnx")
    for feed in feeds:
        assert worst_error([{"y": session.run(None, feed)[0]}], on_cpu(model, [feed])) < 0.01


def test_ssh_to_and_from_windows():
    assert command_words(r'"C:\Program Files\ssh.exe" -i C:\keys\id', windows=True) == [
        r"C:\Program Files\ssh.exe",
        "-i",
        r"C:\keys\id",
    ]
    assert [quoted_for_host(each) for each in (r"C:\My Python\python.exe", "/my python/$x")] == [
        r'"C:\My Python\python.exe"',
        "'/my python/$x'",
    ]


@pytest.mark.parametrize("soc_model", [find_target("v68").soc_model, V73, find_target("v81").soc_model])
def test_a_backend_that_has_served_other_chips_answers_as_a_fresh_one(soc_model):
    job = open_job(QDQ_MODEL, {"data": SAMPLES, "soc": soc_model})
    model, question = lower_unverified(job).model, Question(soc_model, job.feeds()[:2])
    with Backend() as backend:
        estimates = [backend.estimate(model, find_target(arch), {}).result() for arch in ("v81", "v73")]
        used, fresh = backend.ask(model, question), ask(model, question)
    assert (worst_error(used.outputs, fresh.outputs), used.placements) == (0, fresh.placements)
    assert estimates[1].estimated_us == estimate(model, find_target("v73")).estimated_us


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds the emulator to a core")
def test_every_thread_keeps_to_one_core_and_then_gets_the_others_back():
    with ThreadPoolExecutor(1) as other:

        def cores():
            return os.sched_getaffinity(0), other.submit(os.sched_getaffinity, 0).result()

        before = cores()
        with pytest.raises(KeyError), on_one_core():
            held = cores()
            raise KeyError
        assert (len(held[0] | held[1]), cores()) == (1, before)


@pytest.fixture(scope="module")
def without_htp_library(tmp_path_factory):
    """The environment of a broken install: the real provider, with its backend's library gone."""
    package, copy = Path(provider.library()).parent, tmp_path_factory.mktemp("site") / "onnxruntime_qnn"
    copy.mkdir()
    for file in (file for file in package.iterdir() if file.is_file() and "QnnHtp" not in file.name):
        shutil.copy(file, copy)
    return os.environ | {"PYTHONPATH": str(copy.parent)}


@pytest.mark.skipif(sys.platform == "win32", reason="Wine crashes on a logged error")
@pytest.mark.parametrize(
    "words",
    [
        ["audit", QDQ_MODEL],
        ["lower", QDQ_MODEL, "-o", "out.onnx"],
        ["compile", QDQ_MODEL, "-o", "out.onnx", "--no-verify"],
        ["optimize", FLOAT_MODEL, "-o", "out.onnx", "--data", SAMPLES],
        ["compare", FLOAT_MODEL, QDQ_MODEL, "--data", SAMPLES],
        ["profile", QDQ_MODEL],
        ["sweep", "--out", "results", "-k", "softsign"],
        ["llm", "generate", ROOT / "tests" / "stored" / "bundle-3", "--prompt", "hi"],
        ["doctor"],
    ],
    ids=lambda words: words[0],
)
def test_a_backend_that_does_not_start_is_named_with_the_providers_cause(without_htp_library, tmp_path, words):
    done = cli(*words, env=without_htp_library, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.glob("*.onnx"))) == (1 if words == ["doctor"] else 2, [])
    assert "did not start (Unable to load backend" in " ".join((done.stdout + done.stderr).split())


@pytest.mark.skipif(sys.platform == "win32", reason="Wine crashes on a logged error")
def test_a_session_never_falls_to_the_cpu_because_its_backend_did_not_start(tmp_path):
    with pytest.raises(qdqsel.QdqselError, match=r"did not start .*gone\.so"):
        qdqsel.InferenceSession(QDQ_MODEL, verify=False, provider_options={"backend_path": str(tmp_path / "gone.so")})


def test_a_python_for_x86_on_a_snapdragon_is_the_emulator_and_is_told_so(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "description", lambda: X2)
    monkeypatch.setattr(provider, "_NPU", provider.devices()[0].device.type)  # as if the provider listed an NPU
    assert not host.has_npu()
    with pytest.warns(UserWarning, match="install ARM64 Python"):
        assert qdqsel.lower(QDQ_MODEL, tmp_path / "out.onnx").result.ran_on == "emulator"


def test_a_python_for_x86_that_loaded_the_npus_libraries_has_the_npu(monkeypatch):
    monkeypatch.setattr(host, "description", lambda: X2)
    monkeypatch.setattr(provider, "_NPU", provider.devices()[0].device.type)
    monkeypatch.setattr(provider, "library", lambda: "onnxruntime_qnn/libs/arm64ec/onnxruntime_providers_qnn.dll")
    assert (host.target(None, None).arch, host.emulation_advice()) == ("v81", "")


def test_a_context_runs_on_a_newer_arch_but_not_with_less_vtcm(tmp_path):
    qdqsel.compile(QDQ_MODEL, path := tmp_path / "m.onnx", arch="v68", verify=False)
    assert contexts.check_to_run(path, None, "8 Elite").target.arch == "v68"
    with pytest.raises(qdqsel.QdqselError, match="has 2 MB of VTCM, not 4"):
        contexts.check_to_run(path, None, "QCS6490")


def test_only_a_context_with_floats_is_refused_on_a_chip_without_them(monkeypatch, tmp_path):
    for name, model, soc in (("floats", FLOAT_MODEL, "8 Gen 2"), ("integers", QDQ_MODEL, "7+ Gen 3")):
        qdqsel.compile(model, tmp_path / f"{name}.onnx", soc=soc, verify=False)
    monkeypatch.setattr(host, "has_npu", lambda: True)
    monkeypatch.setattr(host, "description", lambda: "SM8635")
    assert contexts.check_to_run(tmp_path / "integers.onnx", None, None).target.arch == "v73"
    for path in (tmp_path / "floats.onnx", ROOT / "tests" / "stored" / "context" / "tanh.onnx"):
        with pytest.raises(qdqsel.QdqselError, match=r"8s Gen 3 .* has no floats"):
            qdqsel.InferenceSession(path)


@needs_estimates
def test_a_chip_with_less_vtcm_is_estimated_with_that(tmp_path):
    model = parse("g (float[1, 32, 200, 200] x) => (float[1, 32, 200, 200] y) {a = Softmax<axis = 2>(x) y = Add(a, x)}")
    small, large = (
        estimate(ir.from_proto(model), find_target(soc=soc)).estimated_us for soc in ("7s Gen 3", "8 Gen 2")
    )
    assert small > 1.3 * large
    report = qdqsel.lower(QDQ_MODEL, tmp_path / "out.onnx", soc="QCS6490")
    assert "the chip's 2 MB of VTCM" in " ".join(str(report).split())


@pytest.mark.skipif("QDQSEL_ORT_HEADERS" not in os.environ, reason="it needs ONNX Runtime's headers, as in .ci/run")
def test_the_cpp_example_calls_a_folder_at_two_lengths(d, tmp_path):
    (library,) = Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    flags = ["-std=c++17", "-Wall", "-Werror", "-isystem", os.environ["QDQSEL_ORT_HEADERS"], f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["g++", ROOT / "examples" / "run.cpp", library, *flags, "-o", tmp_path / "run"], check=True)
    model = parse("g (float[1, n, 2] x, float[1, n, 2] z) => (float[1, n, 2] y) { y = Mul(x, z) }")
    qdqsel.lower(model, tmp_path / "out", bucket="x:1=8")
    inputs = {f"{name}{length}": d(1, length, 2) for length in (3, 8, 9) for name in "xz"}
    for name, array in inputs.items():
        array.tofile(tmp_path / name)
    command = ["./run", Path(provider.library()).parent, "out/model.onnx", "x3,z3", "x8,z8", "x9,z9"]
    done = subprocess.run(command, cwd=tmp_path, text=True, capture_output=True)
    for line, length in zip(done.stdout.splitlines()[-2:], (3, 8), strict=True):
        np.testing.assert_allclose(np.loadtxt([line]), (inputs[f"x{length}"] * inputs[f"z{length}"]).ravel(), atol=0.01)
    assert (done.returncode, "can be at most 8" in done.stderr) == (2, True)

"""Chips, and the machines that qdqsel runs on."""

import json
import os
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest
from support import FLOAT_MODEL, QDQ_MODEL, SAMPLES, V73, cli, codes, needs_links, parse, worst_error

import qdqsel
from qdqsel.htp.chips import CHIPS, chip_described
from qdqsel.htp.targets import check_device, find_target, target_on
from qdqsel.pipeline.attempts import lower_unverified
from qdqsel.pipeline.opening import open_job
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend, Question, ask, estimate
from qdqsel.runtime.remote import command_words, quoted_for_host

X2 = "Snapdragon(R) X2 Elite Extreme - X2E94100 - Qualcomm Oryon(TM) CPU"


@pytest.mark.parametrize(
    ("name", "number"),
    [("X Plus", 60), ("X1E80100", 60), ("X1E-78-100", 60), ("QCS6490", 93), ("qcs8550", 66), ("SA8295P", 39), ("7+ Gen 3", 70),
     ("7 Gen 3", 64), ("Snapdragon 8s Gen 3", 68), ("8 plus gen 1", 42), ("SM8650-AB", 57), ("888", 30), ("77", 77)],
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
        pytest.param(chip, id=chip.names[0], marks=[pytest.mark.slow] * (chip.soc_model not in (39, 68, 97)))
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
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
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

"""Writing a result replaces nothing but that result."""

import os
import signal
import stat
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from support import graph

import qdqsel
from qdqsel.writing import staged_folder

on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs modes, pipes or hangups")
FEEDS = {"x": np.float32(np.random.default_rng(0).normal(size=(6, 1, 64)))}


def dense(path, weight=1):
    model = graph("(float[1, 64] x) => (float[1, 64] y) {y = Gemm(x, w)}", w=weight * np.eye(64, dtype=np.float32))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


@pytest.mark.parametrize("fate", ["renamed", "copied"])
def test_weights_that_another_model_needs_are_kept(tmp_path, fate):
    (tmp_path / "old.onnx").write_bytes(dense(out := tmp_path / "o.onnx").read_bytes())
    weights = (tmp_path / "o.onnx.data").read_bytes()
    if fate == "renamed":
        out.unlink()
    with pytest.raises(qdqsel.QdqselError, match="another model may need"):
        qdqsel.lower(dense(tmp_path / "new.onnx", 2), out, verify=False)
    assert (tmp_path / "o.onnx.data").read_bytes() == weights


def test_a_models_own_weights_are_replaced_with_it(tmp_path):
    qdqsel.lower(dense(tmp_path / "new.onnx", 2), out := dense(tmp_path / "o.onnx"), verify=False)
    assert max(onnx.numpy_helper.to_array(each).max() for each in onnx.load(out).graph.initializer) == 2


def test_the_binary_of_another_context_is_kept(tmp_path):
    qdqsel.compile(model := dense(tmp_path / "m.onnx"), tmp_path / "net.v73", verify=False)
    with pytest.raises(qdqsel.QdqselError, match=r"net_qnn\.bin"):
        qdqsel.compile(model, tmp_path / "net.v81", arch="v81", verify=False)


def test_neither_the_metrics_file_nor_the_result_is_written_over(tmp_path):
    model, metric = dense(tmp_path / "m.onnx"), tmp_path / "metric.py"
    metric.write_text("def score(run):\n    return 1\n", "utf-8")
    with pytest.raises(qdqsel.QdqselError, match="also an input"):
        qdqsel.quantize(model, metric, data=FEEDS, metric=f"{metric}:score")
    with pytest.raises(qdqsel.QdqselError, match="two outputs"):
        qdqsel.optimize(model, tmp_path / "same", data=FEEDS, html=tmp_path / "same")


@on_posix
def test_a_pipe_stays_and_a_private_file_stays_private(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(qdqsel.QdqselError, match="a pipe"):
        qdqsel.lower(model := dense(tmp_path / "m.onnx"), tmp_path / "pipe", verify=False)
    (tmp_path / "o.onnx").touch(0o600)
    qdqsel.lower(model, tmp_path / "o.onnx", verify=False)
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("o.onnx*")} == {0o600}


@on_posix
def test_a_folder_that_another_program_has_open_stays_the_same_folder(tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "theirs").touch()
    (folder / "old").touch()
    opened = os.open(folder, os.O_RDONLY)
    with staged_folder(folder, ["old"]) as draft:
        (draft / "new").touch()
    os.close(os.open("later", os.O_CREAT, dir_fd=opened))
    os.close(opened)
    assert sorted(file.name for file in folder.iterdir()) == ["later", "new", "theirs"]


@on_posix
def test_a_hangup_leaves_nothing_in_the_temporary_folder(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    child = subprocess.Popen(
        [sys.executable, "-m", "qdqsel", "lower", dense(tmp_path / "m.onnx"), "-o", tmp_path / "o.onnx"],
        env=os.environ | {"TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    while child.poll() is None and not any(files for *_, files in os.walk(temporary)):
        time.sleep(0.005)
    child.send_signal(signal.SIGHUP)
    assert (child.wait() != 0, list(temporary.glob("qdqsel*"))) == (True, [])


def test_the_command_turns_telemetry_off_and_the_library_leaves_it_alone():
    show = "import os; print(os.environ.get('ORT_DISABLE_TELEMETRY'))"
    command = f"import sys, qdqsel.cli\nsys.argv = ['', 'chips']\ntry: qdqsel.cli.main()\nfinally: {show}"
    environment = {name: text for name, text in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    outputs = (
        subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, check=True).stdout
        for code in (command, f"import qdqsel.commands.lower; {show}")
    )
    assert [each.split()[-1] for each in outputs] == [b"1", b"None"]

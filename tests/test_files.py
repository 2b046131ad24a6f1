"""Nothing is lost and nothing is guessed: folders that are replaced, open sessions, and ports."""

from __future__ import annotations

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from support import on_cpu, parse, worst_error

import qdqsel
from qdqsel.sweeps.small_models import from_text


def activation(op):
    return parse(f"g (float[1, n] x) => (float[1, n] y) {{ y = {op}(x) }}")


def contents(folder):
    return {str(file.relative_to(folder).as_posix()): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("from_inside", [False, True])
def test_a_folder_keeps_the_files_that_we_did_not_write(tmp_path, monkeypatch, from_inside):
    (tmp_path / "out" / "mine").mkdir(parents=True)
    for name in ("notes.txt", "99.onnx", "mine/4.onnx"):
        (tmp_path / "out" / name).write_text(name)
    mine = contents(tmp_path / "out")
    monkeypatch.chdir(tmp_path / "out" if from_inside else tmp_path)
    for sizes in ("4,6", "8"):
        qdqsel.lower(activation("Tanh"), tmp_path / "out", bucket=f"x:1={sizes}", verify=False)
    assert contents(tmp_path / "out").keys() == {*mine, "8.onnx", "model.onnx", "weights.bin", "manifest.json"}
    assert (contents(tmp_path / "out").items() >= mine.items(), Path.cwd().exists()) == (True, True)
    assert [file.name for file in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("name", ["4.onnx", "model.onnx", "weights.bin", "manifest.json", "4_qnn.bin"])
def test_a_clash_with_one_is_refused(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(qdqsel.QdqselError, match=name):
        qdqsel.compile(activation("Tanh"), tmp_path, bucket="x:1=4", verify=False)
    assert contents(tmp_path) == {name: b"mine"}


KILLED = """
import os, sys
from pathlib import Path
from qdqsel.writing import staged_folder
left = int(sys.argv[2])
def hook(event, _):
    global left
    if event.startswith(("os.", "shutil.", "ctypes.")) and (left := left - 1) == 0:
        os._exit(9)
with staged_folder(Path(sys.argv[1]), ["a", "b"]) as draft:
    (draft / "a").write_text("new"), (draft / "c").write_text("new")
    sys.addaudithook(hook)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux swaps two folders in one call")
def test_a_kill_at_any_moment_leaves_the_old_folder_or_the_new(tmp_path):
    old, new, seen = {"a": b"old", "b": b"old"}, {"a": b"new", "c": b"new"}, []
    for moment in itertools.count(1):
        (folder := tmp_path / str(moment)).mkdir()
        for name, text in old.items():
            (folder / name).write_bytes(text)
        status = subprocess.run([sys.executable, "-c", KILLED, folder, str(moment)]).returncode
        seen.append([old, new].index(contents(folder)))
        if status != 9:
            break
    assert (seen[0], seen[-2:], status) == (0, [1, 1], 0)


def test_an_open_session_outlasts_a_chdir_and_never_mixes_two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qdqsel.lower(activation("Tanh"), "out", bucket="x:1=2,4", verify=False)
    session = qdqsel.InferenceSession("out")
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_allclose(session.run(None, {"x": np.ones((1, 2), "f")})[0], np.tanh([[1, 1]]), atol=1e-3)
    qdqsel.lower(activation("Sigmoid"), tmp_path / "out", bucket="x:1=2,4", verify=False)
    with pytest.raises(qdqsel.QdqselError, match="changed since the session was opened"):
        session.run(None, {"x": np.ones((1, 4), "f")})


def with_ports(d, path, shape, **options):
    feeds = [{"x": d(*shape)} for _ in range(4)]
    model = from_text("y = Conv(x, w)", feeds[0] | {"w": d.weight(2, 3, 1, 1)}).model
    qdqsel.quantize(model, path, data=feeds, nhwc=["x"], verify=False, **options)
    return model, feeds


@pytest.mark.parametrize("io", ["float", "integer"])
def test_a_layout_is_never_guessed(d, tmp_path, io):
    model, feeds = with_ports(d, tmp_path / "m.onnx", (1, 3, 3, 3), io=io)
    with pytest.raises(qdqsel.QdqselError, match="could be channels-first or channels-last"):
        qdqsel.InferenceSession(tmp_path / "m.onnx", verify=False).run(None, feeds[0])
    assert qdqsel.compare(model, tmp_path / "m.onnx", data=feeds).result.verified


def test_a_model_with_ports_takes_its_old_samples_and_runs_in_one_line(d, tmp_path):
    model, feeds = with_ports(d, tmp_path / "m.onnx", (1, 3, 5, 4), io="integer")
    np.savez(tmp_path / "s.npz", x=np.stack([feed["x"] for feed in feeds]))
    assert qdqsel.audit(tmp_path / "m.onnx", data=tmp_path / "s.npz").compared == "4 samples"
    assert qdqsel.compile(tmp_path / "m.onnx", tmp_path / "c.onnx", data=iter(feeds)).result.verified
    got = qdqsel.InferenceSession(tmp_path / "c.onnx").run(None, feeds[0])[0]
    assert worst_error([{"y": got}], on_cpu(model, feeds[:1])) < 0.01


@pytest.mark.parametrize("change", ["name", "scale", "layout"])
def test_metadata_is_not_trusted_once_the_ports_have_changed(d, tmp_path, change):
    with_ports(d, tmp_path / "m.onnx", (1, 3, 3, 3), io="integer")
    model = ir.load(tmp_path / "m.onnx")
    if change == "name":
        model.graph.outputs[0].name = "z"
    elif change == "scale":
        scale = model.graph.outputs[0].producer().inputs[1]
        scale.const_value = ir.tensor(np.float32(2) * scale.const_value.numpy())
    else:
        transpose = next(node for node in model.graph if node.op_type == "Transpose")
        transpose.op_type = "Abs"
        transpose.attributes.clear()
    with pytest.raises(qdqsel.QdqselError, match="no longer describes"):
        qdqsel.InferenceSession(ir.to_proto(model), verify=False)

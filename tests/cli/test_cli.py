import json
import pickle
import re
import shutil

import numpy as np
import onnx
import pytest
from support import FLOAT_MODEL, QDQ_MODEL, SAMPLES, cli, parse, typed

import qdqsel
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import single_op


def test_audit_gives_the_verdict_first_and_keeps_the_providers_noise_out():
    done = cli("audit", QDQ_MODEL)
    assert (done.returncode, done.stderr) == (0, "Asking the provider...\nLooking for the groups that go wrong...\n")
    assert done.stdout.startswith("The stock provider gives wrong answers")
    assert "gru-state-encoding" in done.stdout


@pytest.mark.parametrize("flags", [[], ["--static"]])
def test_json_accounts_for_every_node(flags):
    report = json.loads(cli("audit", QDQ_MODEL, "--json", *flags).stdout)
    assert (report["schema_version"], report["arch"]) == (1, "v73")
    assert {name for group in report["groups"] for name in group["nodes"]} == {
        node.name for node in onnx.load(QDQ_MODEL).graph.node
    }
    assert {group["node"]: (group["stock"], group["plan"]) for group in report["groups"]}["classifier"] == (
        "cpu",
        "rewritten",
    )


def test_fail_on_fails_the_model_until_it_is_lowered(tmp_path):
    out = tmp_path / "a b" / "模型.onnx"
    out.parent.mkdir()
    before = QDQ_MODEL.read_bytes()
    assert cli("audit", QDQ_MODEL, "--static", "--fail-on", "cpu").returncode == 1
    assert re.match(
        "Verified on the emulator: .* 1 HTP partition, 0 CPU nodes", cli("lower", QDQ_MODEL, "-o", out).stdout
    )
    assert cli("audit", out, "--fail-on", "float", "--fail-on", "wrong").returncode == 0
    assert (QDQ_MODEL.read_bytes(), list(out.parent.iterdir())) == (before, [out])


def test_audit_with_data_marks_the_first_divergence():
    rows = [row for row in qdqsel.audit(QDQ_MODEL, data=SAMPLES).groups if row.error is not None]
    assert [row.node for row in rows if row.diverges] in (["softplus"], ["gru"])
    assert rows[0].node == "conv"
    assert rows[0].error < 0.004


def test_a_gru_without_its_first_output_is_audited():
    d = Draw(0, 1)
    example = single_op("GRU", d(3, 1, 4), d.weight(1, 6, 4), d.weight(1, 6, 2), outputs=[False, True], hidden_size=2)
    assert [row.stock for row in qdqsel.audit(typed(example, "u8").model).groups if row.op == "GRU"] == ["float"]


def test_names_stay_text_in_the_terminal(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Softsign(x) }")
    model.graph.node[0].name = "[red]a[/b]\x1b[2J"
    text = str(qdqsel.audit(model, static=True))
    assert "[red]a[/b]\\x1b[2J" in text


@pytest.fixture(scope="module")
def bad(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    shutil.copy(QDQ_MODEL, folder / "good.onnx")
    (folder / "empty.onnx").touch()
    (folder / "cut.onnx").write_bytes(QDQ_MODEL.read_bytes()[:999])
    (folder / "lfs.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    onnx.save(parse("g (float[2] x) => (float[2] y) { a = Add(x, y)  y = Abs(a) }"), folder / "cycle.onnx")
    onnx.save(onnx.load(FLOAT_MODEL), folder / "lost.onnx", save_as_external_data=True, location="lost.bin")
    (folder / "lost.bin").unlink()
    np.savez(folder / "shape.npz", frames=np.zeros((2, 2), "f"))
    np.savez(folder / "objects.npz", frames=np.array([{}], object))
    (folder / "pickle.npz").write_bytes(pickle.dumps({}))
    return folder


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing.onnx", "No such file"),
        ("empty.onnx", "is empty"),
        ("cut.onnx", "truncated"),
        ("lfs.onnx", "git lfs pull"),
        (".", "has no manifest.json"),
        ("lost.onnx", "lost.bin is missing"),
        ("cycle.onnx", "cycle"),
        ("good.onnx --arch v1", "Choose from: v68"),
        ("good.onnx --shape frame=1,2", "Choose from: frames"),
        ("good.onnx --shape frames=1,2", "does not fit"),
        ("good.onnx --freeze frames", "like --freeze"),
        ("good.onnx --tolerance lots", "like 0.4%"),
        ("good.onnx --patch Abs", "Unknown patch"),
        ("good.onnx --data shape.npz", "has the shape [2, 2]"),
        ("good.onnx --data objects.npz", "pickled"),
        ("good.onnx --data pickle.npz", "not a whole .npz"),
        ("good.onnx -o good.onnx", "also an input"),
        ("good.onnx -o nowhere/out.onnx", "does not exist"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(bad, words, cause):
    before = {file: file.read_bytes() for file in bad.iterdir()}
    done = cli("lower", "-o", "out.onnx", *words.split(), cwd=bad)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1), done.stderr
    assert cause in done.stderr
    assert {file: file.read_bytes() for file in bad.iterdir()} == before


def test_shape_and_freeze_make_a_dynamic_model_static(tmp_path):
    onnx.save(
        parse("g (float[N,4] x, int64[2] size) => (float[?,?] y) { r = Reshape(x, size)  y = Abs(r) }"),
        tmp_path / "m.onnx",
    )
    assert "dynamic-shape" in cli("audit", tmp_path / "m.onnx", "--static").stdout
    assert (
        cli("lower", "m.onnx", "-o", "o.onnx", "--shape", "x=3,4", "--freeze", "size=2,6", cwd=tmp_path).returncode == 0
    )
    graph = onnx.load(tmp_path / "o.onnx").graph
    assert [value.name for value in graph.input] == ["x"]
    assert [dim.dim_value for dim in graph.output[0].type.tensor_type.shape.dim] == [2, 6]

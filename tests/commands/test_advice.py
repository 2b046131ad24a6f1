"""Files that ONNX Runtime takes or writes, and advice that can be followed."""

import re
import shlex

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import cli, parse

import qdqsel
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text

d = Draw(0, 1)


def remedy(model):
    rows = qdqsel.audit(model, static=True).groups
    return next(each.remedy for row in rows for each in row.reasons if each.code == "dynamic-shape")


def test_an_stft_takes_a_signal_of_rank_2(tmp_path):
    text = "g (float[1, 64] x) => (float[1, n, 11, 2] y) <int64 hop = {5}, int64 size = {20}>"
    model = parse(text + ' { r = Relu(x)  y = STFT(r, hop, "", size) }', opset=20)
    assert qdqsel.lower(model, tmp_path / "o.onnx").result.cpu_nodes == 0


@pytest.mark.parametrize(("name", "said"), [("m.ort", "that it was converted from"), ("m.onnx", "NCHWc")])
def test_what_onnx_runtime_saved_for_itself_is_named(name, said, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / name), 3
    model = from_text("y = Conv(x, w)", {"x": d(1, 16, 8, 8), "w": d.weight(16, 16, 3, 3)}).model
    ort.InferenceSession(model.SerializeToString(), options)
    done = cli("lower", tmp_path / name, "-o", tmp_path / "o.onnx")
    assert (done.returncode, said in done.stderr) == (2, True), done.stderr


def test_scales_that_are_an_input_stay_exact_and_can_be_frozen(tmp_path):
    text = 'all = Concat <axis = 0> (ones, ratio, ratio)  r = Relu(x)  y = Resize <mode = "linear"> (r, "", all)'
    model, feeds = from_text(text, {"x": d(1, 2, 8, 8), "ratio": np.float32([0.25]), "ones": Fixed(np.ones(2, "f"))})
    assert "--freeze ratio=VALUE" in remedy(model)
    assert qdqsel.lower(model, tmp_path / "o.onnx", data=feeds).result.verified


def test_the_suggested_cut_holds_the_most_work_and_can_be_followed(tmp_path):
    text = """small = Conv(x, first)  row = Reshape(small, flat)  on = Greater(row, zero)  at = NonZero(on)
        where = Squeeze(at, front)  a = Gather <axis = 2> (x, where)  b = Gather <axis = 2> (small, where)
        c = Conv(a, w)  e = Conv(c, w)  g = Conv(b, wide)  s = Add(e, g)  y = Conv(s, w)"""
    weights = {"first": d.weight(1, 8, 1), "w": d.weight(8, 8, 1), "wide": d.weight(8, 1, 1)}
    numbers = {"flat": Fixed([-1]), "zero": Fixed(np.float32(0)), "front": Fixed([0])}
    model, feeds = from_text(text, {"x": d(1, 8, 100), **weights, **numbers})
    advice = remedy(model)
    assert f"holds {200 * 32 / (200 * 32 + 800):.0%} of the multiplications" in advice
    assert ("post-processing" not in advice, re.findall(r"--from (\w+)", advice)) == (True, ["a", "b"])
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "s.npz", **feeds[0])
    flags = shlex.split(advice[advice.index("--from") : -1])
    done = cli("lower", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx", "--data", tmp_path / "s.npz", *flags)
    assert "1 HTP partition, 0 CPU nodes" in " ".join(done.stdout.split()), done.stderr

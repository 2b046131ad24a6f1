"""Large angles, large values and rows that are masked throughout. The reference is ONNX Runtime on the CPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import codes, lowered, on_cpu, on_htp, ops, real, typed, worst_error

import qdqsel
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text, single_op

d = Draw(0, 1)
RATES = (10_000 ** -np.linspace(0, 1, 8)).astype("f")
ANGLES = {
    "scaled": "u = Unsqueeze(p, last)  f = Cast <to = 1> (u)  a = Mul(f, rates)",
    "as transformers writes it": """u = Unsqueeze(p, one)  f = Cast <to = 1> (u)  m = MatMul(column, f)
        t = Transpose <perm = [0, 2, 1]> (m)  a = Concat <axis = -1> (t, t)""",
    "rates first, with a phase": "u = Unsqueeze(p, one)  f = Cast <to = 1> (u)  m = Div(f, periods)  a = Sub(phase, m)",
    "an outer product": 'f = Cast <to = 1> (p)  a = Einsum <equation = "bt,r->btr"> (f, rates)',
}


def rotary(form, positions):
    constants = {"rates": RATES, "column": RATES[:, None], "periods": 1 / RATES[:, None], "phase": np.float32(0.7)}
    text = f"{ANGLES[form]}  y = Sin(a)  z = Cos(a)"
    constants = {name: Fixed(x) for name, x in (constants | {"last": [-1], "one": [1]}).items() if name in text}
    return from_text(text, {"p": positions, **constants}, ["y", "z"])


@settings(max_examples=20)
@given(st.sampled_from(list(ANGLES)), st.lists(st.integers(-5000, 5000), min_size=6, max_size=6))
def test_reduced_angles_are_the_same_angles(form, positions):
    model, feeds = rotary(form, np.reshape(positions, (2, 3)))
    result = lowered(model)
    assert "large-angle" in codes(result.report)
    got, expected = on_cpu(result.model, feeds)[0], on_cpu(model, feeds)[0]
    np.testing.assert_allclose([got["y"], got["z"]], [expected["y"], expected["z"]], atol=1e-3)  # float32's own error


@pytest.mark.parametrize("command", ["lower", "quantize"])
def test_positions_far_beyond_the_samples_are_right_on_the_htp(command, tmp_path):
    model, feeds = rotary("as transformers writes it", np.arange(8)[None])
    getattr(qdqsel, command)(model, tmp_path / "o.onnx", data=[*feeds, {"p": np.arange(900, 999, 13)[None]}])
    far = np.array([[-3, 255, 256, 3001, 65_535, 65_536, 131_071, 5_000_000]])
    run, exact = on_htp(tmp_path / "o.onnx", [{"p": far}]), np.tile(far[..., None] * RATES.astype(float), 2)
    assert (run.partitions, run.on_cpu) == (1, {})
    np.testing.assert_allclose([run.outputs[0]["y"], run.outputs[0]["z"]], [np.sin(exact), np.cos(exact)], atol=0.02)
    assert worst_error(on_htp(model, [{"p": far % 4000}]).outputs, on_cpu(model, [{"p": far % 4000}])) > 0.1


def test_a_timestep_in_float_is_reduced_and_an_activation_is_not():
    model, feeds = from_text(
        "a = Mul(t, rates)  y = Sin(a)", {"t": np.float32([[981], [-20.5]]), "rates": Fixed(RATES)}
    )
    assert worst_error(on_htp(lowered(model).model, feeds).outputs, on_cpu(model, feeds)) < 0.01
    snake = from_text("a = Mul(x, rates)  y = Sin(a)", {"x": d(4, 8), "rates": Fixed(RATES)})
    assert ops(lowered(snake.model).model) == ["Mul", "Sin"]


LARGE = {
    "a residual stream": ("h = MatMul(x, w)  s = Add(h, x)  y = LayerNormalization(s, g)", "scaled down"),
    "a power": ("h = MatMul(x, w)  p = Mul(h, h)  f = Max(p, tiny)  y = Log(f)", "scaled down"),
    "a magnitude": (
        "h = MatMul(x, w)  p = Pow(h, two)  m = ReduceMean(p, last)  r = Sqrt(m)  y = Div(h, r)",
        "scaled down",
    ),
    "a result": ("h = MatMul(x, w)  y = Abs(h)", "runs in u16"),
}


@pytest.mark.parametrize("form", LARGE)
def test_values_beyond_fp16_stay_in_one_partition(form, tmp_path):
    text, said = LARGE[form]
    constants = {
        "w": d.weight(32, 32, reach=4e4),
        "g": d.weight(32),
        "tiny": real(1e-10),
        "two": real(2),
        "last": Fixed([-1]),
    }
    model, feeds = from_text(text, {"x": d(8, 32), **{name: x for name, x in constants.items() if f" {name})" in text}})
    report = qdqsel.lower(model, tmp_path / "o.onnx", data=feeds)
    assert (report.result.partitions, report.result.cpu_nodes) == (1, 0)
    assert any("overflow fp16" in line and said in line for line in report.warnings), report.warnings
    other = [{"x": d(8, 32)}]
    ours, stock = (
        on_htp(each, other).outputs[0]["y"] - on_cpu(model, other)[0]["y"] for each in (tmp_path / "o.onnx", model)
    )
    size = np.linalg.norm(on_cpu(model, other)[0]["y"])
    assert np.linalg.norm(ours) < 0.01 * size < np.linalg.norm(stock) / 5


def test_a_phase_that_builds_up_runs_in_u16(tmp_path):
    model, feeds = from_text("c = CumSum(x, one)  y = Sin(c)", {"x": d(2, 64, low=0, high=20), "one": Fixed(1)})
    report = qdqsel.lower(model, tmp_path / "o.onnx", data=feeds)
    assert (report.result.cpu_nodes, any("angle is too large" in line for line in report.warnings)) == (0, True)


MASKS = {
    "chosen": "on = Cast <to = 9> (mask)  both = And(on, window)  m = Where(both, zero, lowest)",
    "multiplied": "f = Cast <to = 1> (mask)  off = Sub(unit, f)  p = Mul(off, lowest)  w = Where(window, zero, lowest)  m = Add(p, w)",
}


@pytest.mark.parametrize("form", MASKS)
@pytest.mark.parametrize("command", ["lower", "quantize"])
def test_a_row_that_is_masked_throughout_weighs_all_keys_alike(form, command, tmp_path):
    text = f"{MASKS[form]}  t = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, t)  a = Add(s, m)  y = Softmax(a)"
    window = abs(np.arange(8) - np.arange(8)[:, None]) < 2
    constants = {"window": Fixed(window), "zero": real(0), "unit": real(1), "lowest": real(np.finfo("f").min)}
    model, _ = from_text(text, {"x": d(1, 8, 4), "mask": np.ones((1, 1, 8), int), **constants})
    whole = [{"x": d(1, 8, 4), "mask": np.ones((1, 1, 8), int)} for _ in range(8)]
    report = getattr(qdqsel, command)(model, tmp_path / "o.onnx", data=whole)
    padded = [{"x": d(1, 8, 4), "mask": (np.arange(8) < 4).astype(int)[None, None]}]
    assert (report.result.partitions, report.result.cpu_nodes) == (1, 0)
    assert worst_error(on_htp(tmp_path / "o.onnx", padded).outputs, on_cpu(model, padded)) < 0.02


def test_a_mask_that_swallows_no_score_costs_nothing():
    text = "on = Cast <to = 9> (mask)  m = Where(on, zero, low)  a = Add(x, m)  y = Softmax(a)"
    given = {"x": d(1, 8, 8), "mask": np.ones((1, 1, 8), int), "zero": real(0), "low": real(-1e4)}
    assert "ReduceMax" not in ops(lowered(from_text(text, given).model).model)


def test_neighbours_that_are_kept_on_the_cpu_leave_the_rest_on_the_htp(tmp_path):
    text = "a = Conv(x, w)  [one] b = Conv(a, w)  c = Relu(b)  e = Conv(c, w)  [two] f = Add(b, e)  y = Conv(f, w)"
    model, _ = from_text(text, {"x": d(1, 8, 8, 8), "w": d.weight(8, 8, 1, 1)})
    run = on_htp(lowered(model, keep_cpu=["one", "two"]).model, [])
    assert run.in_float["Conv2d"] == 3


@pytest.mark.parametrize("kind", ["u8", "u16"])
def test_a_quantized_value_is_never_infinite(kind):
    result = lowered(typed(single_op("IsInf", d()), kind).model, verify=True)
    assert (result.report.result.cpu_nodes, result.verdict.outcome.outputs[0]["out0"].any()) == (0, False)

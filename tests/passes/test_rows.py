"""Long signals in rows. The reference is ONNX Runtime on the model as it was."""

from __future__ import annotations

import re
from dataclasses import replace
from unittest import mock

import onnx
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_on_htp, codes, lowered, needs_estimates, on_cpu, typed, worst_error

import qdqsel
from qdqsel.graph.editing import Editor
from qdqsel.graph.values import operand
from qdqsel.htp.targets import find_target
from qdqsel.passes.interface import OFF, ON
from qdqsel.passes.rows import SIGNALS_IN_ROWS, builders, fold_signals, widths
from qdqsel.passes.rows.signals import WINDOWED
from qdqsel.pipeline import attempts
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.recovery import Recovery
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text

d = Draw(0, 1)
small = st.integers


def in_rows(model):
    return [node.op_type for node in model.graph if node.op_type in WINDOWED and node.outputs[0].shape[2:][:1] == (8,)]


@pytest.fixture
def whatever_the_estimate(monkeypatch):
    """Keep rows also in a stack so small that they do not pay."""
    monkeypatch.setattr(attempts, "_as_the_estimate_prefers", lambda job, backend, *first: first)


@st.composite
def layers(draw, lift):
    """One op on 4 channels, as its text and constants. `lift` puts a list for one axis into the model's rank."""
    kernel, stride, dilation = draw(small(1, 9)), draw(small(1, 4)), draw(st.sampled_from([1, 1, 2, 5, 30]))
    before, after = (draw(st.one_of(small(0, 4), small(0, 90))) for _ in range(2))
    group, kind = draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from(KINDS))

    def window(*names, limit=99):
        values = {"strides": lift([stride]), "dilations": lift([dilation]), "kernel_shape": lift([kernel])}
        values["pads"] = lift([min(before, limit)], 0) + lift([min(after, limit)], 0)
        return ", ".join(f"{name} = {values[name]}" for name in ("strides", "kernel_shape", "pads", *names))

    d = Draw(draw(small(0, 9)), 1)
    weight, by_channel = d.weight(4, 4 // group, *lift([kernel]), reach=0.5), d.weight(4, *lift([1]))
    return {
        "conv": (f"OUT = Conv <group = {group}, {window('dilations')}> (IN, A, B)", weight, d.weight(4)),
        "transposed": (
            f"OUT = ConvTranspose <{window(limit=4)}, output_padding = {lift([after % stride], 0)}> (IN, A, B)",
            d.weight(4, 4, *lift([kernel])),
            d.weight(4),
        ),
        "max": (f"OUT = MaxPool <{window(limit=kernel - 1)}> (IN)",),
        "mean": (f"OUT = AveragePool <count_include_pad = {group % 2}, {window(limit=kernel - 1)}> (IN)",),
        "pad": ("OUT = Pad(IN, A)", Fixed([0, 0, *lift([before], 0), 0, 0, *lift([after], 0)])),
        "crop": (
            "OUT = Slice(IN, A, B, C)",
            Fixed(lift([before], 0)),
            Fixed(lift([-after - 1])),
            Fixed([2, 3][: len(lift([1]))]),
        ),
        # A scale near 0 would leave a channel only a few steps, which a later norm then blows up.
        "norm": ("OUT = InstanceNormalization(IN, A, B)", Fixed(d(4, low=0.7, high=1)), d.weight(4)),
        "centred": ("OUTa = GlobalAveragePool(IN)  OUT = Sub(IN, OUTa)",),
        "gelu": ("OUTa = Neg(IN)  OUT = Gelu(OUTa)",),
        "squared": ("OUT = Mul(IN, IN)",),
        "residual": ("OUTa = Sigmoid(IN)  OUTb = Mul(OUTa, A)  OUT = Add(OUTb, IN)", by_channel),
        "gate": (
            "OUTa, OUTb = Split <axis = 1, num_outputs = 2> (IN)  OUTc = Mul(OUTa, OUTb)  OUT = Concat <axis = 1> (OUTc, OUTa)",
        ),
    }[kind]


KINDS = [
    "conv",
    "conv",
    "transposed",
    "max",
    "mean",
    "pad",
    "crop",
    "norm",
    "centred",
    "gelu",
    "squared",
    "residual",
    "gate",
]
LIFTS = [lambda each, _=1: each, lambda each, other=1: [other, *each], lambda each, other=1: [*each, other]]


@settings(max_examples=150)
@given(st.data(), st.sampled_from(LIFTS), small(150, 700), small(1, 2), st.sampled_from(["u16", "u16", "float"]))
def test_any_stack_gives_the_same_numbers(data, lift, length, batch, kind):
    d = Draw(length, 1)
    text, inputs = "v0 = Conv(x, w)", {"x": d(batch, 4, *lift([length])), "w": d.weight(4, 4, *lift([1]))}
    stack = data.draw(st.lists(layers(lift), min_size=1, max_size=3))
    for n, (line, *constants) in enumerate(stack):
        text += " " + re.sub(r"\b[ABC]\b", rf"\g<0>{n}", line).replace("IN", f"v{n}").replace("OUT", f"v{n + 1}")
        inputs |= {f"{name}{n}": each for name, each in zip("ABC", constants)}
    try:
        model, feeds = typed(from_text(text, inputs, [f"v{len(stack)}"]), kind)
    except (qdqsel.QdqselError, onnx.shape_inference.InferenceError):
        assume(False)  # the signal became too short for a window
    editor = Editor(open_job(model, {}).prepared)
    with mock.patch.object(widths, "_gains", lambda *_: True):
        assume(fold_signals(editor, find_target()))
    # A few steps, where a sum rounds apart.
    assert worst_error(on_cpu(editor.model, feeds), on_cpu(model, feeds)) < 3e-4


STACK = """a = Conv <pads = [3, 3]> (x, w)  n = InstanceNormalization(a, g, g)  r = LeakyRelu(n)
    b = Conv <pads = [40, 0], dilations = [20], group = 32> (r, k)  s = Add(b, a)  c = Conv <strides = [2]> (s, w)
    y = ConvTranspose <strides = [4], pads = [2, 2]> (c, t)"""


def stack(length):
    weights = {
        "w": d.weight(32, 32, 7, reach=0.1),
        "k": d.weight(32, 1, 3),
        "g": d.weight(32),
        "t": d.weight(32, 2, 8, reach=0.2),
    }
    return from_text(STACK, {"x": d(1, 32, length), **weights})


@pytest.mark.usefixtures("whatever_the_estimate")
@pytest.mark.parametrize(("kind", "length"), [("u16", 1024), ("u16", 1001), ("u8", 1001)])
def test_a_stack_stays_in_rows_and_is_right_on_the_htp(kind, length):
    example = typed(stack(length), kind)
    result = assert_on_htp(example, integer=True, data=example.feeds)
    assert (in_rows(result.model), "faster-form" in codes(result.report)) == (["Conv"] * 3 + ["ConvTranspose"], True)
    assert len(lowered(ir.to_proto(result.model)).model.graph) == len(result.model.graph)


@pytest.mark.parametrize("length", [1024, 1001])
def test_a_mean_along_the_length_is_taken_from_the_rows(length):
    given = {"x": d(1, 32, length, low=0), "w": d.weight(32, 32, 3), "b": d.weight(32, reach=5)}
    example = typed(from_text("a = Conv <pads = [1, 1]> (x, w, b)  y = GlobalAveragePool(a)", given), "u16")
    result = assert_on_htp(example, integer=True, data=example.feeds)
    assert [operand(node).shape[2] for node in result.model.graph if node.op_type == "ReduceMean"] == [8]
    assert worst_error(on_cpu(result.model, example.feeds), on_cpu(example.model, example.feeds)) < 3e-4


def test_short_signals_stay_as_they_are():
    assert in_rows(lowered(typed(stack(40), "u16").model).model) == in_rows(lowered(stack(1024).model).model) == []


@pytest.mark.usefixtures("whatever_the_estimate")
def test_a_long_stack_in_float_runs_in_rows_and_is_right_on_the_htp():
    example = stack(2001)
    assert in_rows(assert_on_htp(example, integer=False, data=example.feeds[:2]).model) == ["Conv"] * 3 + [
        "ConvTranspose"
    ]


def test_the_halo_of_a_float_gelu_is_taken_before_it():
    given = {"x": d(1, 64, 1024), "w": d.weight(64, 64, 3), "g": d.weight(64)}
    example = from_text("n = InstanceNormalization(x, g, g)  a = Gelu(n)  y = Conv <pads = [1, 1]> (a, w)", given)
    result = lowered(example.model).model
    assert [operand(node).shape[2:] for node in result.graph if node.op_type == "Gelu"] == [(8, 130)]
    assert worst_error(on_cpu(result, example.feeds), on_cpu(example.model, example.feeds)) < 1e-5


def test_infinite_junk_in_float_reaches_no_window():
    given = {"x": d(1, 64, 1001, low=0.5), "w": d.weight(64, 64, 3)}
    example = from_text("l = Log(x)  m = Mul(l, x)  y = Conv <pads = [1, 1]> (m, w)", given)
    result = lowered(example.model).model
    assert in_rows(result) == ["Conv"]
    assert worst_error(on_cpu(result, example.feeds), on_cpu(example.model, example.feeds)) < 1e-5


@needs_estimates
def test_quantizing_folds_and_the_estimate_falls(tmp_path):
    model = stack(4096).model
    result = qdqsel.quantize(
        model, tmp_path / "o.onnx", data=[{"x": d(1, 32, 4096)} for _ in range(4)], gate_samples=1
    ).result
    with mock.patch.object(widths, "_SHORTEST", 1 << 30):
        plain = qdqsel.quantize(
            model, tmp_path / "p.onnx", data=[{"x": d(1, 32, 4096)} for _ in range(4)], gate_samples=1
        ).result
    assert result.estimated_us < 0.75 * plain.estimated_us


@pytest.mark.usefixtures("whatever_the_estimate")
def test_with_state_and_with_buckets(tmp_path):
    text = "j = Concat <axis = 2> (past, x)  y = Conv(j, w)  next = Slice(j, from, to, last)"
    given = {
        "x": d(1, 32, 600),
        "past": d(1, 32, 6),
        "w": d.weight(32, 32, 7, reach=0.1),
        "from": Fixed([-6]),
        "to": Fixed([999]),
        "last": Fixed([2]),
    }
    streaming, feeds = from_text(text, given, ["y", "next"]).model, [{"x": d(1, 32, 600)} for _ in range(4)]
    assert qdqsel.quantize(streaming, tmp_path / "s.onnx", data=feeds, state={"past": "next"}).result.verified
    causal = from_text("y = Conv <pads = [6, 0]> (x, w)", {name: given[name] for name in "xw"}).model
    for value in (*causal.graph.input, *causal.graph.output):
        value.type.tensor_type.shape.dim[2].dim_param = "n"
    assert qdqsel.quantize(causal, tmp_path / "b", data=feeds, bucket="x:2=700").result.verified
    assert in_rows(ir.load(tmp_path / "s.onnx")) == in_rows(ir.load(tmp_path / "b" / "700.onnx")) == ["Conv"]


@pytest.mark.usefixtures("whatever_the_estimate")
def test_rows_that_go_wrong_are_given_up(monkeypatch):
    monkeypatch.setattr(builders, "_cleared", lambda x, _: x)
    example = typed(stack(1001), "u16")
    result = lowered(example.model, verify=True, data=example.feeds)
    assert (in_rows(result.model), "diverged" in codes(result.report)) == ([], False)


def test_rows_that_were_given_up_in_vain_are_taken_back(monkeypatch):
    """The first remedy is made to blame the rows, and the second mends the real fault, a coarse Tanh."""
    given, tried = {"x": d(1, 64, 1024), "w": d.weight(64, 64, 3), "a": d(2, 32), "b": d(2, 32)}, []
    example = from_text("y = Conv <pads = [1, 1]> (x, w)  s = Add(a, b)  t = Tanh(s)  z = Abs(t)", given, ["y", "z"])

    def recover(job, bench, rewritten, attempt, *others, plain=attempts.recover):
        tried.append(bool(in_rows(rewritten.model)))
        if len(tried) == 1:
            return Recovery(attempt.with_setting(SIGNALS_IN_ROWS.name, OFF))
        return plain(job, bench, rewritten, attempt, *others)

    def with_rows(_job, _backend, attempt, rewritten):
        return replace(attempt, passes={SIGNALS_IN_ROWS.name: ON, **attempt.passes}), rewritten

    monkeypatch.setattr(attempts, "_as_the_estimate_prefers", with_rows)
    monkeypatch.setattr(attempts, "recover", recover)
    result = lowered(example.model, verify=True, data=example.feeds)
    assert (tried[0], tried[-1], in_rows(result.model)) == (True, False, ["Conv"])
    assert "coarse-activation" in codes(result.report)


@needs_estimates
def test_rows_are_kept_only_where_the_estimate_agrees():
    examples = [typed(stack(length), "u16") for length in (1024, 1001)]  # the second must be filled up and cleared
    assert [bool(in_rows(lowered(each.model, verify=True, data=each.feeds).model)) for each in examples] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("arch", "channels", "length", "taps", "folds"),
    [
        ("v73", 64, 480, 3, True), ("v73", 64, 479, 3, False), ("v81", 64, 1000, 3, True), ("v81", 64, 999, 3, False),
        ("v73", 16, 1000, 3, True), ("v73", 15, 1000, 3, False), ("v73", 64, 1000, 1, False),
    ],
)  # fmt: skip
def test_rows_are_used_only_where_they_pay(arch, channels, length, taps, folds):
    given = {"x": d(1, channels, length), "w": d.weight(channels, channels, taps)}
    model = typed(from_text("y = Conv(x, w)", given), "u16").model
    assert bool(in_rows(lowered(model, arch=arch).model)) == folds


@needs_estimates
def test_a_sweep_times_one_stack_both_ways(tmp_path):
    folded, plain = sorted(qdqsel.sweep(out=tmp_path, k="signal-", jobs=1), key=lambda row: row["case"])
    assert (folded["status"], plain["status"], 2 * folded["latency_us"] < plain["latency_us"]) == ("pass", "pass", True)

"""One row for each operator form. A row that says `wrong` first shows that the stock provider really is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_on_htp,
    codes,
    forget_rules,
    lowered,
    on_cpu,
    on_htp,
    ops,
    parse,
    plan_of,
    real,
    typed,
    worst_error,
)

import qdqsel
from qdqsel.builders.registry import BUILDERS
from qdqsel.graph.encodings import I16, U16
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.rewrite import rewrite
from qdqsel.policy import by_rules, every_op
from qdqsel.policy.by_rules import patchable
from qdqsel.policy.operators import REFINEMENTS, RULES
from qdqsel.policy.reasons import CATALOGUE
from qdqsel.policy.rule import always
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt
from qdqsel.selectors import select
from qdqsel.sweeps.cases import IN_FLOAT, PATCHED, Draw
from qdqsel.sweeps.small_models import Example, Fixed, from_text, single_op, with_qdq

X, IMAGE = Draw(2, 1)(), Draw(3, 1).image()
VOLUME = Draw(1, 1)(2, 4, 3, 4, 5)
INTEGERS = np.int32([100003, -70001, 5, -7, 0, 256])
TIES = np.float32([-2.5, -1.5, -0.5, -0.25, 0, 0.5, 1.5, 2.5, 2.75, -3])


class Form(NamedTuple):
    make: Callable[[Draw], Example]
    kind: str  # float, u8 or u16
    wrong_by: float = 0  # the least share of the range by which the stock provider is silently off

    def example(self):
        return typed(self.make(Draw(0, 1)), self.kind)


FORMS = {
    "gemm run-time operands": Form(lambda d: single_op("Gemm", X, d(6, 8), d(6), transB=1, alpha=2.0), "u16"),
    "matmul run-time operand": Form(lambda d: single_op("MatMul", X, d(8, 3)), "u16"),
    "einsum of three": Form(lambda d: single_op("Einsum", d(2, 3, 3), d(3, 4), d(4), equation="...ii,ij,j"), "u16"),
    "mod of integers": Form(lambda d: single_op("Mod", INTEGERS, Fixed(np.int32(-80))), "float", wrong_by=0.02),
    "cast there and back": Form(lambda d: from_text("i = Cast <to = 6> (x)  y = Cast <to = 1> (i)", {"x": TIES}), "float", wrong_by=0.02),
    "cast of bytes": Form(lambda d: single_op("Cast", np.uint8([0, 7, 255]), to=1), "float", wrong_by=0.02),
    "cast to bytes": Form(lambda d: single_op("Cast", INTEGERS, to=2), "float", wrong_by=0.02),
    "cast to bool": Form(lambda d: single_op("Cast", INTEGERS, to=9), "float", wrong_by=0.02),
    "ids moved in floats": Form(lambda d: from_text("t = Transpose(x)  y = Cast <to = 6> (t)", {"x": np.float32([[30001, 2049], [5, 7]])}), "float", wrong_by=1e-5),
    "dft": Form(lambda d: single_op("DFT", d(2, 12, 1), None, Fixed(1), onesided=1), "u16"),
    "inverse dft": Form(lambda d: single_op("DFT", d(2, 3, 8, 2), inverse=1), "float"),
    "stft": Form(lambda d: single_op("STFT", d(1, 40, 1), Fixed(4), d.weight(16)), "u16"),
    "col2im": Form(lambda d: single_op("Col2Im", d(1, 8, 12), Fixed([4, 6]), Fixed([2, 2]), strides=[1, 2], pads=[1, 0, 0, 0]), "u16"),
    "deformable conv": Form(lambda d: single_op("DeformConv", d(1, 2, 5, 6), d.weight(3, 2, 2, 2), d(1, 8, 4, 5) / 2, d.weight(3), d(1, 4, 4, 5, low=0, high=1)), "u16"),
    "max unpool": Form(lambda d: from_text("p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)  y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (p, i)", {"x": IMAGE}), "float"),
    "tensor scatter": Form(lambda d: single_op("TensorScatter", d(1, 2, 6, 4), d(1, 2, 1, 4), np.array([3]), opset=24), "u16"),
    "cache update": Form(lambda d: single_op("ScatterND", d(6, 4), np.array([[3]]), d(1, 4)), "u16"),
    "gathered mask": Form(lambda d: from_text("g = GatherND(m, i)  y = Cast <to = 1> (g)", {"m": d(2, 6) > 0, "i": Fixed([[0, 1], [1, 4], [1, 0]])}), "float"),
    "negative indices": Form(lambda d: single_op("Gather", X, np.array([-1, 2])), "u8", wrong_by=0.02),
    "one hot": Form(lambda d: single_op("OneHot", np.array([-1, 2]), Fixed(4), real([0, 1])), "float", wrong_by=0.02),
    "scatter, run-time max": Form(lambda d: single_op("ScatterND", X, np.array([[1], [-3]]), d(2, 8), reduction="max"), "float"),
    "scatter elements": Form(lambda d: single_op("ScatterElements", X, np.array([[0, 1, 2]]), 2 * d(1, 3)), "u16", wrong_by=0.02),
    "pad at the edge": Form(lambda d: single_op("Pad", IMAGE, Fixed([0, 0, 1, 2, 0, 0, 2, 1]), mode="edge"), "float", wrong_by=0.02),
    "pad with a far value": Form(lambda d: single_op("Pad", X, Fixed([1, 0, 0, 1]), real(-9)), "u8"),
    "resize nearest": Form(lambda d: single_op("Resize", IMAGE, None, None, Fixed([1, 3, 9, 11]), nearest_mode="floor"), "float", wrong_by=0.02),
    "grid sample 5-D": Form(lambda d: single_op("GridSample", d(1, 2, 3, 4, 4), d(1, 2, 2, 3, 3) / 2), "u16"),
    "max pool indices": Form(lambda d: single_op("MaxPool", IMAGE, kernel_shape=[2, 3], outputs=[True, True]), "u16"),
    "log of a narrow range": Form(lambda d: single_op("Log", d(low=0.5, high=2)), "u16", wrong_by=0.02),
    "constant base": Form(lambda d: single_op("Pow", real(10), X), "u16", wrong_by=0.02),
    "tanh of 16 rows": Form(lambda d: from_text("t = Tanh(x)  a = Abs(x)  y = Mul(t, a)", {"x": d(16, 32)}), "u16", wrong_by=0.02),
    "clip after conv": Form(lambda d: from_text("c = Conv(x, w)  y = Clip(c, a, b)", {"x": IMAGE, "w": real(np.linspace(-1, 1, 54).reshape(2, 3, 3, 3)), "a": real(0.5), "b": real(1)}), "u16", wrong_by=0.02),
    "gelu look-alike": Form(lambda d: from_text("a = Div(x, k)  e = Erf(a)  s = Add(e, k)  m = Mul(x, s)  y = Mul(m, k)", {"x": X, "k": real(3)}), "float", wrong_by=0.02),
    "negative softmax factor": Form(lambda d: from_text("m = Mul(x, k)  y = Softmax(m)", {"x": X, "k": real(-2)}), "float", wrong_by=0.02),
    "large spelled-out norm": Form(lambda d: from_text("s = Mul(x, x)  m = ReduceMean(s, last)  r = Sqrt(m)  y = Div(x, r)", {"x": 400 * X, "last": Fixed([-1])}), "float", wrong_by=0.02),
    "large l2 norm": Form(lambda d: single_op("ReduceL2", 400 * X, Fixed([1])), "float", wrong_by=0.02),
    "float-min mask": Form(lambda d: from_text("m = Mul(hide, k)  s = Add(x, m)  y = Softmax(s)", {"x": X, "hide": np.eye(4, 8, dtype="f"), "k": real(-3e38)}), "float"),
    "rank 6": Form(lambda d: from_text("r = Reshape(x, six)  t = Transpose <perm = [1, 0, 3, 2, 5, 4]> (r)  a = Add(t, r)  y = Reshape(a, two)", {"x": d(8, 8), "six": Fixed([2] * 6), "two": Fixed([4, 16])}), "u8"),
    "batch norm and dropout": Form(lambda d: from_text("b = BatchNormalization(x, v, v, v, v)  y = Dropout(b)", {"x": IMAGE, "v": real([0.5, 1, 2])}), "float"),
    "batch norm in u16": Form(lambda d: single_op("BatchNormalization", IMAGE, *[real([0.5, 1, 2])] * 4), "u16"),
    "function body": Form(lambda d: single_op("MeanVarianceNormalization", IMAGE), "float"),
    "arg max from the end": Form(lambda d: single_op("ArgMax", np.rint(X), axis=1, select_last_index=1), "float"),
    "mean over a unit axis": Form(lambda d: from_text("r = ReduceMean <keepdims = 0> (x, axes)  y = Gemm(r, w)", {"x": d(12, 1, 1, 16), "axes": Fixed([0, 1]), "w": d.weight(16, 4)}), "u16", wrong_by=0.02),
    "softsign": Form(lambda d: single_op("Softsign", X), "u16"),
    "hardmax": Form(lambda d: single_op("Hardmax", X), "u16"),
    "batch norm in u8": Form(lambda d: single_op("BatchNormalization", Draw(0, 1).image(), real([0.5, 0.6, 0.7]), real([0.5, 0.7, 0.9]), real([-0.5] * 3), real([0.5, 1, 2])), "u8", wrong_by=0.02),
    "max over a unit axis": Form(lambda d: single_op("ReduceMax", d(16, 2, 1, 4), Fixed([0, 2])), "u8", wrong_by=0.02),
    "softmax of a narrow range": Form(lambda d: single_op("Softmax", X / 100), "u16", wrong_by=0.02),
    "softmax into a narrow range": Form(lambda d: single_op("Softmax", d(4, 32) / 4), "u8", wrong_by=0.02),
    "group norm of a batch": Form(lambda d: single_op("GroupNormalization", d(2, 4, 5), d.weight(4), d.weight(4), num_groups=2), "float", wrong_by=0.02),
    "split with a part unused": Form(lambda d: from_text("a, y = Split <num_outputs = 2> (x)", {"x": X}), "u8"),
    "resize in 1-D": Form(lambda d: single_op("Resize", d(2, 3, 8), None, real([1, 1, 0.5]), mode="linear"), "u16"),
    "3-D conv, dilated": Form(lambda d: single_op("Conv", VOLUME, d.weight(3, 4, 2, 2, 2), dilations=[2, 1, 2]), "u16"),
    "3-D conv transpose, grouped": Form(lambda d: single_op("ConvTranspose", VOLUME, d.weight(4, 2, 2, 2, 2), group=2), "float", wrong_by=0.02),
    "3-D conv transpose, unequal strides": Form(lambda d: single_op("ConvTranspose", VOLUME, d.weight(4, 2, 2, 3, 2), strides=[1, 2, 2], output_padding=[0, 1, 0], pads=[0, 1, 0] * 2), "u8", wrong_by=0.02),
    "rank 5 by element": Form(lambda d: from_text("a = Neg(x)  t = Tanh(a)  s = LogSoftmax <axis = 1> (t)  y = MatMul(s, w)", {"x": VOLUME, "w": d.weight(5, 3)}), "u16"),
    "rank 5 by channel": Form(lambda d: from_text("n = InstanceNormalization(x, k, k)  y = GlobalMaxPool(n)", {"x": VOLUME, "k": d.weight(4)}), "float"),
    "rank 5 by position": Form(lambda d: from_text("p = Pad <mode = \"reflect\"> (x, ones)  y = LayerNormalization(p, k)", {"x": VOLUME, "ones": Fixed([1] * 10), "k": d.weight(7)}), "u16"),
    "average pool, partial window": Form(lambda d: single_op("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1), "u16", wrong_by=0.02),
    "average pool, padded in 3-D": Form(lambda d: single_op("AveragePool", VOLUME, kernel_shape=[2, 2, 3], pads=[1, 0, 0] * 2), "float", wrong_by=0.02),
    "depthwise, strided and dilated": Form(lambda d: single_op("Conv", IMAGE, d.weight(3, 1, 2, 2), group=3, strides=[2, 2], dilations=[2, 2]), "u8"),
    "square of a sine": Form(lambda d: from_text("s = Sin(x)  y = Pow(s, two)", {"x": np.float32([-0.0, -1e-9, 0.5, -1]), "two": real(2)}), "float", wrong_by=1),
    "fourth power of a tiny number": Form(lambda d: single_op("Pow", np.float32([-1e-9, 0.5, -1]), real(4)), "float", wrong_by=1),
    "root of minus zero": Form(lambda d: single_op("Pow", np.float32([-0.0, 0.5, 1]), real(0.3)), "float", wrong_by=1),
    "log of a floor": Form(lambda d: from_text("m = Max(x, k)  y = Log(m)", {"x": np.float32([0, 0.5, 1]), "k": real(1e-10)}), "float", wrong_by=0.5),
    "cube": Form(lambda d: single_op("Pow", d(1, 8, 8, 16, low=-0.3, high=0.1), real(3)), "u16", wrong_by=0.02),
    "rank 5 by a gather": Form(lambda d: single_op("Gather", VOLUME[0], Fixed([[1, 0], [0, 1]])), "u16"),
    "max pool, a window too many": Form(lambda d: from_text("p = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (x)  y = GlobalAveragePool(p)", {"x": d(1, 4, 3, 3)}), "float", wrong_by=0.02),
    "scatter by a negative index": Form(lambda d: single_op("ScatterND", X, np.array([[1], [-2]]), d(2, 8)), "float", wrong_by=0.02),
    "thresholded relu": Form(lambda d: single_op("ThresholdedRelu", 1 + d(16, 16) / 1000, alpha=1.0004), "u16", wrong_by=0.02),
    "softplus": Form(lambda d: single_op("Softplus", X), "u16", wrong_by=0.004),
    "mish": Form(lambda d: single_op("Mish", X), "float", wrong_by=0.004),
    "reciprocal": Form(lambda d: single_op("Reciprocal", d(low=0.02, high=0.5)), "u16", wrong_by=0.02),
    "running sum": Form(lambda d: single_op("CumSum", d(8, 4), Fixed(0)), "u8", wrong_by=0.02),
    "cast like": Form(lambda d: single_op("CastLike", INTEGERS // 100, X), "float"),
    "affine grid": Form(lambda d: single_op("AffineGrid", d(2, 2, 3), Fixed([2, 3, 4, 5])), "u16"),
    "batch norm after a biased conv": Form(lambda d: from_text("c = Conv(x, w, v)  y = BatchNormalization(c, k, v, v, v)", {"x": IMAGE, "w": d.weight(3, 3, 1, 1), "v": real([0.5, 1, 2]), "k": real([3, -2, 4])}), "float"),
    "silu on 10 rows": Form(lambda d: from_text("c = Conv(x, w)  s = Sigmoid(c)  y = Mul(c, s)", {"x": d(1, 8, 10, 24), "w": d.weight(8, 8, 1, 1)}), "u16", wrong_by=0.02),
    "silu on a narrow map": Form(lambda d: from_text("c = MatMul(x, w)  s = Sigmoid(c)  y = Mul(s, c)", {"x": d(24, 4, 8), "w": d.weight(8, 8)}), "u16", wrong_by=0.02),
    "log softmax of a wide range": Form(lambda d: single_op("LogSoftmax", d(4, 50, low=-200, high=100)), "float", wrong_by=0.2),
    "short, dilated and padded": Form(lambda d: single_op("Conv", d(1, 32, 40), d.weight(8, 32, 7), dilations=[3], pads=[9, 9]), "float", wrong_by=0.2),
    **{f"depthwise output padding {end} {kind}": Form(lambda d, end=end: single_op("ConvTranspose", d(1, 8, 32), d.weight(8, 1, 3), group=8, strides=[2], pads=[1, end], output_padding=[1]), kind, wrong_by=0.2) for end, kind in ((1, "float"), (1, "u16"), (0, "float"))},
    **{f"trilinear {kind}": Form(lambda d: single_op("Resize", d(1, 2, 4, 4, 4), None, real([1, 1, 2, 2, 2]), mode="linear"), kind, wrong_by=0.2) for kind in ("float", "u8", "u16")},
    "large angles": Form(lambda d: from_text("p = Cast <to = 1> (x)  a = Mul(p, k)  y = Sin(a)", {"x": np.int32([[3001], [4099]]), "k": real(np.geomspace(1, 1e-3, 16))}), "float", wrong_by=0.2),
    "signed depthwise at stride 2": Form(lambda d: single_op("Conv", d(1, 32, 24, 24), d.weight(32, 1, 5, 5), group=32, strides=[2, 2], pads=[2] * 4), "u16", wrong_by=3e-4),
    "exp far below zero": Form(lambda d: single_op("Exp", d(low=-120, high=0)), "float", wrong_by=0.02),
    "softplus of a wide range": Form(lambda d: single_op("Softplus", d(low=-120, high=120)), "float", wrong_by=0.02),
    "small depthwise at stride 2": Form(lambda d: single_op("Conv", IMAGE, d.weight(3, 1, 1, 1), group=3, strides=[2, 2]), "u8", wrong_by=0.02),
    "average of one channel": Form(lambda d: single_op("AveragePool", d(1, 1, 6, 6), kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1), "float", wrong_by=0.02),
    "average without its padding": Form(lambda d: single_op("AveragePool", d(1, 16, 20, 20), kernel_shape=[3, 3], pads=[1] * 4), "float", wrong_by=0.02),
    "attention with a row masked": Form(lambda d: single_op("Attention", d(1, 4, 4, 8), d(1, 2, 4, 8), d(1, 2, 4, 8), np.tri(4, k=-1, dtype=bool), opset=24), "float"),
    "wide depthwise at stride 2": Form(lambda d: single_op("Conv", d(1, 2, 12, 12), d.weight(2, 1, 9, 9), group=2, strides=[2, 2], auto_pad="SAME_UPPER"), "u8", wrong_by=0.02),
    "strided, dilated and leaky": Form(lambda d: from_text("c = Conv <strides = [2, 2], dilations = [2, 2]> (x, w)  y = LeakyRelu(c)", {"x": IMAGE, "w": d.weight(8, 3, 2, 2)}), "u16"),
    "average wider than its input": Form(lambda d: single_op("AveragePool", d(1, 32, 14, 2, low=1, high=2), kernel_shape=[5, 5], pads=[2] * 4), "u8", wrong_by=0.02),
    "empty concat": Form(lambda d: single_op("Concat", X, np.zeros((0, 8), "f"), axis=0), "float"),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    form = FORMS[name]
    model, feeds = example = form.example()
    if form.wrong_by:
        assert worst_error(on_htp(model, feeds).outputs, on_cpu(model, feeds)) > form.wrong_by
        assert qdqsel.audit(model, static=True).summary["silently_wrong"]
    assert_on_htp(example, integer=form.kind != "float" and name != "scatter elements", data=feeds)


NOISY = parse("g (float[4,16] x) => (float[4,16] y) { t = Tanh(x)  n = RandomNormalLike(x)  y = Add(t, n) }")


def test_random_ops_stay_on_the_cpu_where_they_draw_anew(tmp_path):
    feeds = [{"x": np.zeros((4, 16), "f")}] * 2
    assert np.array_equal(*(each["y"] for each in on_htp(NOISY, feeds).outputs))
    report = qdqsel.compile(NOISY, tmp_path / "m.onnx")
    assert (codes(report), report.result["partitions"] > 0) == ({"repeated-randomness", "not-quantized"}, True)
    assert b"seed" not in (tmp_path / "m.onnx").read_bytes()
    session = qdqsel.InferenceSession(tmp_path / "m.onnx")
    assert not np.array_equal(*(session.run(None, feed) for feed in feeds))


@pytest.mark.parametrize("scales", [(0.6, 0.6), (0.6, 1.7), (2.5, 1.5)])
@pytest.mark.parametrize("constant", [True, False])
def test_an_opset_10_nearest_resize_keeps_its_pixels(d, scales, constant):
    model = parse(
        'g (float[1,2,10,10] x, float[4] s) => (float[1,2,?,?] y) { y = Resize <mode = "nearest"> (x, s) }', 10
    )
    feeds = [{"x": d(1, 2, 10, 10), "s": np.float32([1, 1, *scales])}]
    result = lowered(model, freeze={"s": feeds[0]["s"]} if constant else {})
    assert worst_error(on_cpu(result.model, feeds), on_cpu(model, feeds)) == 0


def rules_met(model):
    job = open_job(model, {})
    groups = filter(None, map(select, job.prepared.graph))
    return {fault.rule for group in groups for fault in by_rules._faults(group, job.settings, FIRST_ATTEMPT)}


def test_every_rule_that_calls_the_provider_wrong_has_a_row_that_shows_it():
    models = [form.example().model for form in FORMS.values() if form.wrong_by]
    models += [model for model, _ in WRONG_ENCODINGS.values()]
    models.append(NOISY)
    claims = {rule for rule in (*RULES, *every_op.OBSTACLES, *every_op.ENCODINGS) if rule.stock == "wrong"}
    assert not sorted((rule.ops, rule.code, rule.detail) for rule in claims.difference(*map(rules_met, models)))


@pytest.mark.parametrize("op", sorted(PATCHED.keys() - {"If", "Loop", "Scan"}))
def test_patched_op_in_integers_without_data(op):
    example = typed(PATCHED[op](Draw(0, 1)), "u16")
    once = ir.to_proto(assert_on_htp(example, integer=True).model)
    assert ir.to_proto(lowered(once).model) == once


@pytest.mark.parametrize("op", ["Floor", "Ceil", "Round"])
def test_rounding_is_left_alone_unless_asked_and_exact_if_asked(op):
    example = single_op(op, TIES)
    assert ops(lowered(example.model).model) == [op]
    result = assert_on_htp(example, integer=False, patch=[op], data=example.feeds)
    assert op not in ops(result.model)
    assert worst_error(result.verdict.outcome.outputs, on_cpu(example.model, example.feeds)) < 1e-7  # float32 rounding


def test_an_op_with_no_integer_form_is_degraded_explicitly():
    result = assert_on_htp(typed(IN_FLOAT["Mod"](Draw(0, 1)), "u16"), integer=False)
    assert [row.plan for row in result.report.groups if row.op == "Mod"] == ["degraded"]


def test_the_linear_gemm_stays_one_fully_connected(d):
    result = assert_on_htp(
        typed(single_op("Gemm", X, d.weight(8, 6), d.weight(6), alpha=-0.5, beta=2.0), "u8"), integer=True
    )
    assert dict(result.verdict.outcome.in_integer) == {"FullyConnected": 1}
    assert ops(lowered(single_op("Gemm", X, d(8, 6), d(4, 1)).model).model) == ["MatMul", "Add"]


QDQ = "g (float[2,8] x) => (float[2,8] y) <float s = {{0.02}}, float t = {{0.05}}, {0}> {{ q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  {1}  p = QuantizeLinear(b, {2})  y = DequantizeLinear(p, {2}) }}"


@pytest.mark.parametrize(
    ("code", "constants", "body", "encoding"),
    [
        ("float-constant", "uint8 z = {128}, float k = {0.3}", "b = Mul(a, k)", "s, z"),
        ("mixed-types", "uint8 z = {128}, uint16 w = {30000}", "b = Abs(a)", "s, w"),
        ("signed-activation", "int8 z = {0}, float u = {0.004}, int8 w = {-128}", "b = Softmax(a)", "u, w"),
        (
            "signed-activation",
            "int8 z = {0}, uint8 w = {120}, uint8[8,8] k = {" + ", ".join(map(str, range(90, 154))) + "}",
            "c = DequantizeLinear(k, s, w)  b = MatMul(a, c)",
            "t, z",
        ),
        ("miscomputed", "uint16 z = {100}, float u = {0.00001526}, uint16 w = {0}", "b = Tanh(a)", "u, w"),
        ("live-activation", "uint8 z = {128}", "c = Add(a, a)  b = Relu(c)", "t, z"),
        (
            "moved-rescale",
            "uint8 z = {128}",
            "c = Transpose(a)  e = QuantizeLinear(c, t, z)  f = DequantizeLinear(e, t, z)  b = Transpose(f)",
            "t, z",
        ),
        (
            "shared-initializer",
            "uint8 z = {128}, uint8 k = {150}",
            "i = DequantizeLinear(k, s, z)  j = DequantizeLinear(k, t, z)  c = Mul(a, i)  e = QuantizeLinear(c, s, z)  f = DequantizeLinear(e, s, z)  b = Add(f, j)",
            "t, z",
        ),
    ],
)
def test_encodings_that_the_provider_does_not_fold(code, constants, body, encoding):
    result = lowered(parse(QDQ.format(constants, body, encoding)), verify=True)
    assert code in codes(result.report)
    assert "diverged" not in codes(result.report)
    assert (result.report.result["cpu_nodes"], result.report.result["float_ops"]) == (0, 0)


@pytest.mark.parametrize("op", ["Sigmoid", "Tanh", "HardSigmoid"])
def test_an_activation_whose_integers_are_an_output_keeps_the_models_encoding(op):
    model = parse(
        f"""g (uint16[2,8] x) => (uint16[2,8] y) <float s = {{0.00005}}, float t = {{0.00004}}, uint16 z = {{30000}}> {{
            a = DequantizeLinear(x, s, z)  b = {op}(a)  y = QuantizeLinear(b, t, z) }}"""
    )
    feeds = [{"x": np.linspace(0, 65535, 16).astype(np.uint16).reshape(2, 8)}]
    assert worst_error(on_htp(model, feeds).outputs, on_cpu(model, feeds)) > 0.1
    assert plan_of(model, op).silently_wrong
    result = lowered(model, verify=True, data=feeds)
    assert (codes(result.report), result.report.result["float_ops"]) == ({"miscomputed"}, 0)
    assert worst_error(result.verdict.outcome.outputs, on_cpu(model, feeds)) < 1e-3


@pytest.mark.parametrize("pick", ["Gather(m, one)", "Slice(m, one, two)"])
def test_picked_booleans_that_are_quantized_load(pick):
    model = parse(
        f"""g (bool[3,8] m) => (float[1,8] y) <float s = {{0.0625}}, uint16 z = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
            b = {pick}  c = Cast <to = 1> (b)  q = QuantizeLinear(c, s, z)  d = DequantizeLinear(q, s, z)
            a = Add(d, d)  p = QuantizeLinear(a, s, z)  y = DequantizeLinear(p, s, z) }}"""
    )
    assert on_htp(model, []).failure
    assert plan_of(model, "Cast").stock == "fails"
    assert_on_htp(Example(model, []), integer=True)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_counts_no_window_that_lies_in_the_padding(d, op):
    example = single_op(op, d(1, 4, 3), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    assert plan_of(example.model, op).silently_wrong
    assert assert_on_htp(example, integer=False).verdict.outcome.outputs[0]["out0"].shape == (1, 4, 2)


def test_an_int64_output_of_rank_5_costs_only_its_reshape_a_place_on_the_htp():
    result = lowered(single_op("ArgMax", VOLUME, axis=2).model, verify=True)
    assert "diverged" not in codes(result.report)
    assert "Argmax" in result.verdict.outcome.in_float


def test_a_live_activation_stays_in_u8_and_its_input_is_rounded_as_on_the_cpu():
    text = """g (float[64] x) => (float[64] y) <float s = {0.0157}, uint8 z = {128}, float t = {0.015625}, uint8 k = {192}, float a = {1.5}, float b = {1.75}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  w = DequantizeLinear(k, t, z)  m = Mul(d, w)
        c = Clip(m, a, b)  p = QuantizeLinear(c, s, z)  y = DequantizeLinear(p, s, z) }"""
    model = parse(text)
    assert ir.DataType.UINT16 not in {value.dtype for value in lowered(model).model.graph.initializers.values()}
    near_ties = np.float32(0.0157) * np.float32([104.49, 106.51, 107.49, *range(61)])
    result = lowered(model, verify=True, data=[{"x": near_ties}])
    assert "through u16" in result.report.warnings[0]
    assert result.report.outputs[0]["error_vs_qdq"] < 1e-6


@st.composite
def equations(draw):
    sizes = dict(zip("abcdefg", (2, 3, 1, 2, 3, 2, 2)))
    terms = draw(st.lists(st.text("abcdefg", max_size=4), min_size=1, max_size=3))
    labels = sorted(set("".join(terms)))
    result = draw(st.none() | st.permutations(labels).map(lambda order: "".join(order[::2])))
    dots = "..." * draw(st.booleans())
    equation = ",".join(dots + term for term in terms) + ("" if result is None else f"->{dots}{result}")
    return equation, [Draw(n, 1)(1, *[2] * bool(dots), *map(sizes.get, term))[0] for n, term in enumerate(terms)]


@settings(max_examples=120)
@given(equations().filter(lambda case: all(case[0].partition("->")[0].split(","))))
def test_einsum_of_any_equation(case):
    equation, operands = case
    example = single_op("Einsum", *operands, equation=equation)
    result = lowered(example.model, patch=["Einsum"])
    assert "Einsum" not in ops(result.model)
    np.testing.assert_allclose(
        on_cpu(result.model, example.feeds)[0]["out0"], np.einsum(equation, *operands), atol=1e-4, strict=True
    )


@given(
    st.lists(st.tuples(st.integers(-(2**30), 2**30), st.integers(-999, 999).filter(bool)), min_size=1), st.booleans()
)
def test_integer_mod_is_exact(pairs, fmod):
    a, b = np.int32(pairs).T.copy()
    example = single_op("Mod", a, b, fmod=int(fmod))
    assert (
        on_cpu(lowered(example.model).model, example.feeds)[0]["out0"].tolist()
        == (np.fmod if fmod else np.mod)(a, b).tolist()
    )


def between(source, body, result, constants):
    """`body` makes b of a, which is the input in the encoding `source`."""
    return f"""g (float[2,8] x) => (float[2,8] y) <float s = {{0.02}}, float t = {{0.05}}, {constants}> {{
        q = QuantizeLinear(x, {source})  a = DequantizeLinear(q, {source})  {body}
        p = QuantizeLinear(b, {result})  y = DequantizeLinear(p, {result}) }}"""


RAMP = np.linspace(-2, 2, 16, dtype="f").reshape(2, 8)
MAP = Draw(1, 1)(1, 4, 12, 12) * np.float32([1, 0, 1, 1])[:, None, None]
_draw = Draw(0, 1)
DEEP_MAP, ONE_TAP = _draw(1, 12, 8, 8), _draw.weight(12, 1, 1, 1)
# Faults that lie in the encodings or types that a model comes with. name: (the model, its input)
WRONG_ENCODINGS = {
    "signed": (parse(between("s, z", "b = Softmax(a)", "u, z", "int8 z = {0}, float u = {0.004}")), RAMP),
    "own encoding": (parse(between("u, z", "b = Tanh(a)", "u, w", "uint16 z = {32768}, float u = {0.0001}, uint16 w = {0}")), RAMP),
    "moved": (parse(between("s, z", "c = Gather(a, i)  e = QuantizeLinear(c, t, z)  f = DequantizeLinear(e, t, z)  b = Tanh(f)", "u, z", "uint8 z = {128}, float u = {0.008}, int64[2] i = {1, 0}").replace("{0.05}", "{0.2}")), RAMP),
    "shared": (parse(between("s, z", "i = DequantizeLinear(k, s, z)  j = DequantizeLinear(k, t, z)  c = Mul(a, i)  e = QuantizeLinear(c, s, z)  f = DequantizeLinear(e, s, z)  b = Add(f, j)", "t, z", "uint8 z = {128}, uint8 k = {151}")), RAMP),
    "ruined": (typed(from_text("s = Add(x, k)  y = Softmax(s)", {"x": RAMP, "k": real(-3e38 * np.eye(2, 8))}), "u8").model, RAMP),
    "padded": (parse(between("s, z", "b = Pad(a, widths, far)", "u, z", "uint8 z = {128}, float u = {0.1}, float far = {-9}, int64[4] widths = {0, 1, 0, 1}").replace("[2,8] y", "[2,10] y")), RAMP),
    "far-reaching": (with_qdq(single_op("Conv", MAP, real(np.where(np.arange(72) == 9, 40, Draw(0, 1)(72)).reshape(2, 4, 3, 3)), dilations=[3, 3]), U16, I16).model, MAP),
    "one tap": (with_qdq(single_op("Conv", DEEP_MAP, ONE_TAP, group=12), U16, I16).model, DEEP_MAP),
    "mask": (parse("g (float[2,8] x) => (float[2,8] y) <float[2,1] k = {-100000, 0}> { s = Add(x, k)  y = Softmax(s) }"), RAMP),
    "unit length": (parse(between("u, z", "b = LpNormalization(a)", "v, z", "uint16 z = {32768}, float u = {0.0001}, float v = {0.00001}")), RAMP),
    "log softmax": (parse(between("u, z", "b = LogSoftmax(a)", "v, w", "uint16 z = {32768}, float u = {0.0001}, float v = {0.000007}, uint16 w = {32768}")), RAMP),
    "boxes": (parse("g (float[1,4,4] x) => (int64[4,3] y) <float[1,1,4] s = {0.9, 0.8, 0.7, 0.1}, int64[1] m = {4}, float[1] i = {0.5}> { y = NonMaxSuppression(x, s, m, i) }"), np.float32([[[0, 0, 1, 1], [0, 0, 1, 1.1], [2, 2, 3, 3], [5, 5, 6, 6]]])),
    "int64": (parse("g (int64[2] x) => (int64[2] y) <int64 k = {5000000000}> { y = Add(x, k) }"), np.int64([1, 2])),
}  # fmt: skip


@pytest.mark.parametrize("name", WRONG_ENCODINGS)
def test_encodings_that_the_provider_gets_wrong(name):
    model, feeds = WRONG_ENCODINGS[name][0], [{WRONG_ENCODINGS[name][0].graph.input[0].name: WRONG_ENCODINGS[name][1]}]
    worst_on_stock = min(worst_error(on_htp(model, feeds).outputs, on_cpu(model, feeds)), 1)
    assert worst_on_stock > 0.02
    assert qdqsel.audit(model, static=True).summary["silently_wrong"]
    result = lowered(model, verify=True, data=feeds)
    assert worst_error(on_htp(result.model, feeds).outputs, on_cpu(model, feeds)) < worst_on_stock / 2


def test_an_op_with_no_patch_goes_to_the_cpu_with_that_reason(d):
    row = plan_of(single_op("Det", d(3, 3)).model, "Det")
    assert (row.plan, [reason.code for reason in row.reasons]) == ("cpu", ["no-patch"])


def test_extension_ops_stay_on_the_cpu_and_the_rest_goes_to_the_htp():
    pytest.importorskip("onnxruntime_extensions", reason="onnxruntime-extensions has no wheel for this platform")
    model = parse(
        """g (string[4] words) => (float[4,3] y) <float[2,3] table = {1, -2, 3, 0.5, 0, -1}, int64 buckets = {2}, int64[4] ids> {
           ids = ai.onnx.contrib.StringToHashBucketFast(words, buckets)  rows = Gather(table, ids)  y = Softsign(rows) }"""
    )
    model.opset_import.add(domain="ai.onnx.contrib", version=1)
    feed = {"words": np.array(["hexagon", "tensor", "ünïcode", "q"], object)}
    assert qdqsel.audit(model).summary["stock"]["cpu"] == 2
    session = qdqsel.InferenceSession(model, data=[feed])
    assert (session.qdqsel_report.result["cpu_nodes"], session.qdqsel_report.result["partitions"]) == (1, 1)
    np.testing.assert_allclose(session.run(None, feed)[0], on_cpu(model, [feed])[0]["y"], atol=2e-3)


def test_every_rule_has_its_reason_its_builder_and_its_condition_in_words():
    rules = (*RULES, *REFINEMENTS)
    assert {rule.code for rule in rules} <= CATALOGUE.keys()
    assert {*patchable(), *(rule.builder for rule in rules if rule.builder)} <= BUILDERS.keys()
    assert not [rule.ops for rule in rules if rule.when is not always and not rule.detail]


def test_batch_norm_folds_into_a_biased_convolution():
    model, feeds = FORMS["batch norm after a biased conv"].example()
    result = lowered(model, patch=["BatchNormalization"])
    assert ops(result.model) == ["Conv"]
    assert worst_error(on_cpu(result.model, feeds), on_cpu(model, feeds)) < 1e-6


def test_a_u8_rewrite_that_rounds_more_than_once_works_in_u16():
    model = typed(single_op("Cosh", X), "u8").model
    assert ir.DataType.UINT16 in {value.dtype for value in lowered(model).model.graph.initializers.values()}


def test_a_strided_scaling_by_16_bit_weights_loads(d):
    weights = d.weight(12, 1, 1, 1), d.weight(12)
    example = with_qdq(single_op("Conv", d(1, 12, 8, 8), *weights, group=12, strides=[2, 2]), U16, I16)
    assert on_htp(*example).failure
    assert_on_htp(example, integer=True)


def test_the_op_before_a_concat_still_saturates():
    text = between("s, z", "c = Add(a, a)  e = QuantizeLinear(c, u, z)  f = DequantizeLinear(e, u, z)  b = Concat <axis = 0> (f, a)", "s, z", "uint8 z = {128}, float u = {0.005}")  # fmt: skip
    model, feeds = parse(text.replace("[2,8] y", "[4,8] y")), [{"x": RAMP}]
    assert worst_error(on_htp(model, feeds).outputs, on_cpu(model, feeds)) > 0.1
    assert "lost-saturation" in codes(assert_on_htp(Example(model, feeds), integer=True).report)


def test_weights_that_16_bits_would_spoil_are_not_widened(d):
    weight = real(d(4, 4, 3, 3) + 1)
    job = open_job(typed(single_op("Conv", MAP, weight, dilations=[3, 3]), "u16").model, {})
    model = rewrite(job.prepared, job.settings, Attempt(refinements={"weights-rounded-again"})).model
    assert ir.DataType.INT16 not in {value.dtype for value in model.graph.initializers.values()}


@pytest.mark.parametrize("taps", [3, 5])
def test_a_strided_depthwise_kernel_on_negative_inputs_is_mended(taps, tmp_path, monkeypatch):
    d = Draw(0, 1)
    weight = Fixed(d(672, 1, taps, taps) * d(672, 1, 1, 1, low=0.01, high=1))
    model, feeds = single_op(
        "Conv", d(1, 672, 10, 10), weight, d.weight(672), group=672, strides=[2, 2], pads=[taps // 2] * 4
    )

    def error():
        qdqsel.quantize(model, path := tmp_path / "o.onnx", data=feeds, verify=False)
        return worst_error(on_htp(path, feeds).outputs, on_cpu(path, feeds))

    assert error() < 2e-4
    forget_rules(monkeypatch, "Conv")
    assert error() > 0.1


@pytest.mark.parametrize("masking", ["t = Mul(m, k)  s = Add(x, t)", "s = Add(x, m)"])
def test_a_ruined_encoding_follows_its_ops_to_the_cpu(masking):
    flags = np.eye(2, 8, dtype=np.float32)
    given = {"m": flags, "k": real(-3e38)} if "k" in masking else {"m": flags * np.float32(-3e38)}
    example = typed(from_text(f"{masking}  y = Softmax(s)", {"x": RAMP, **given}), "u16")
    result = lowered(example.model, verify=True, data=example.feeds)
    assert worst_error(on_htp(result.model, example.feeds).outputs, on_cpu(example.model, example.feeds)) < 0.001

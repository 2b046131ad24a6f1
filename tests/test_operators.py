"""One row for each operator form. A row that says `wrong` first shows that the stock provider really is."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_on_htp, codes, lowered, on_cpu, on_htp, ops, parse, plan_of, typed, worst_error

import qdqsel
from qdqsel.builders.registry import BUILDERS
from qdqsel.policy.operators import RULES
from qdqsel.policy.ordinary import patchable
from qdqsel.policy.reasons import CATALOGUE
from qdqsel.sweep.grid import IN_FLOAT, PATCHED, Draw
from qdqsel.sweep.sketch import Fixed, Sketch, from_text, single_op

d = Draw(0, 1)
X, IMAGE = d(), d.image()
VOLUME = Draw(1, 1)(2, 4, 3, 4, 5)
INTEGERS = np.int32([100003, -70001, 5, -7, 0, 256])
TIES = np.float32([-2.5, -1.5, -0.5, -0.25, 0, 0.5, 1.5, 2.5, 2.75, -3])


def real(value):
    return Fixed(np.float32(value))


# name: (the model, its type, whether the stock provider is silently wrong on it)
FORMS = {
    "gemm run-time operands": (single_op("Gemm", X, d(6, 8), d(6), transB=1, alpha=2.0), "u16", False),
    "matmul run-time operand": (single_op("MatMul", X, d(8, 3)), "u16", False),
    "einsum of three": (single_op("Einsum", d(2, 3, 3), d(3, 4), d(4), equation="...ii,ij,j"), "u16", False),
    "mod of integers": (single_op("Mod", INTEGERS, Fixed(np.int32(-80))), "float", True),
    "cast there and back": (from_text("i = Cast <to = 6> (x)  y = Cast <to = 1> (i)", {"x": TIES}), "float", True),
    "cast of bytes": (single_op("Cast", np.uint8([0, 7, 255]), to=1), "float", True),
    "cast to bytes": (single_op("Cast", INTEGERS, to=2), "float", True),
    "cast to bool": (single_op("Cast", INTEGERS, to=9), "float", True),
    "ids moved in floats": (from_text("t = Transpose(x)  y = Cast <to = 7> (t)", {"x": np.float32([[30001, 2049], [5, 7]])}), "float", False),
    "negative indices": (single_op("Gather", X, np.array([-1, 2])), "u8", True),
    "one hot": (single_op("OneHot", np.array([-1, 2]), Fixed(4), real([0, 1])), "float", True),
    "scatter, run-time max": (single_op("ScatterND", X, np.array([[1], [-3]]), d(2, 8), reduction="max"), "float", False),
    "scatter elements": (single_op("ScatterElements", X, np.array([[0, 1, 2]]), 2 * d(1, 3)), "u16", False),
    "pad at the edge": (single_op("Pad", IMAGE, Fixed([0, 0, 1, 2, 0, 0, 2, 1]), mode="edge"), "float", True),
    "pad with a far value": (single_op("Pad", X, Fixed([1, 0, 0, 1]), real(-9)), "u8", False),
    "resize nearest": (single_op("Resize", IMAGE, None, None, Fixed([1, 3, 9, 11]), nearest_mode="floor"), "float", True),
    "grid sample 5-D": (single_op("GridSample", d(1, 2, 3, 4, 4), d(1, 2, 2, 3, 3) / 2), "u16", False),
    "max pool indices": (single_op("MaxPool", IMAGE, kernel_shape=[2, 3], outputs=[True, True]), "u16", False),
    "log of a narrow range": (single_op("Log", d(low=0.5, high=2)), "u16", True),
    "constant base": (single_op("Pow", real(10), X), "u16", True),
    "tanh of 16 rows": (from_text("t = Tanh(x)  a = Abs(x)  y = Mul(t, a)", {"x": d(16, 32)}), "u16", True),
    "clip after conv": (from_text("c = Conv(x, w)  y = Clip(c, a, b)", {"x": IMAGE, "w": real(np.linspace(-1, 1, 54).reshape(2, 3, 3, 3)), "a": real(0.5), "b": real(1)}), "u16", True),
    "gelu look-alike": (from_text("a = Div(x, k)  e = Erf(a)  s = Add(e, k)  m = Mul(x, s)  y = Mul(m, k)", {"x": X, "k": real(3)}), "float", True),
    "negative softmax factor": (from_text("m = Mul(x, k)  y = Softmax(m)", {"x": X, "k": real(-2)}), "float", True),
    "large spelled-out norm": (from_text("s = Mul(x, x)  m = ReduceMean(s, last)  r = Sqrt(m)  y = Div(x, r)", {"x": 400 * X, "last": Fixed([-1])}), "float", True),
    "large l2 norm": (single_op("ReduceL2", 400 * X, Fixed([1])), "float", True),
    "float-min mask": (from_text("m = Mul(hide, k)  s = Add(x, m)  y = Softmax(s)", {"x": X, "hide": np.eye(4, 8, dtype="f"), "k": real(-3e38)}), "float", False),
    "rank 6": (from_text("r = Reshape(x, six)  t = Transpose <perm = [1, 0, 3, 2, 5, 4]> (r)  a = Add(t, r)  y = Reshape(a, two)", {"x": d(8, 8), "six": Fixed([2] * 6), "two": Fixed([4, 16])}), "u8", False),
    "batch norm and dropout": (from_text("b = BatchNormalization(x, v, v, v, v)  y = Dropout(b)", {"x": IMAGE, "v": real([0.5, 1, 2])}), "float", False),
    "batch norm in u16": (single_op("BatchNormalization", IMAGE, *[real([0.5, 1, 2])] * 4), "u16", False),
    "function body": (single_op("MeanVarianceNormalization", IMAGE), "float", False),
    "arg max from the end": (single_op("ArgMax", np.rint(X), axis=1, select_last_index=1), "float", False),
    "mean over a unit axis": (from_text("r = ReduceMean <keepdims = 0> (x, axes)  y = Gemm(r, w)", {"x": d(12, 1, 1, 16), "axes": Fixed([0, 1]), "w": d.weight(16, 4)}), "u16", True),
    "softsign": (single_op("Softsign", X), "u16", False),
    "hardmax": (single_op("Hardmax", X), "u16", False),
    "batch norm in u8": (single_op("BatchNormalization", Draw(0, 1).image(), real([0.5, 0.6, 0.7]), real([0.5, 0.7, 0.9]), real([-0.5] * 3), real([0.5, 1, 2])), "u8", True),
    "max over a unit axis": (single_op("ReduceMax", d(16, 2, 1, 4), Fixed([0, 2])), "u8", True),
    "softmax of a narrow range": (single_op("Softmax", X / 100), "u16", True),
    "softmax into a narrow range": (single_op("Softmax", d(4, 32) / 4), "u8", True),
    "group norm of a batch": (single_op("GroupNormalization", d(2, 4, 5), d.weight(4), d.weight(4), num_groups=2), "float", True),
    "split with a part unused": (from_text("a, y = Split <num_outputs = 2> (x)", {"x": X}), "u8", False),
    "resize in 1-D": (single_op("Resize", d(2, 3, 8), None, real([1, 1, 0.5]), mode="linear"), "u16", False),
    "3-D conv, dilated": (single_op("Conv", VOLUME, d.weight(3, 4, 2, 2, 2), dilations=[2, 1, 2]), "u16", False),
    "3-D conv transpose, grouped": (single_op("ConvTranspose", VOLUME, d.weight(4, 2, 2, 2, 2), group=2), "float", True),
    "3-D conv transpose, unequal strides": (single_op("ConvTranspose", VOLUME, d.weight(4, 2, 2, 3, 2), strides=[1, 2, 2], output_padding=[0, 1, 0], pads=[0, 1, 0] * 2), "u8", True),
    "rank 5 by element": (from_text("a = Neg(x)  t = Tanh(a)  s = LogSoftmax <axis = 1> (t)  y = MatMul(s, w)", {"x": VOLUME, "w": d.weight(5, 3)}), "u16", False),
    "rank 5 by channel": (from_text("n = InstanceNormalization(x, k, k)  y = GlobalMaxPool(n)", {"x": VOLUME, "k": d.weight(4)}), "float", False),
    "rank 5 by position": (from_text("p = Pad <mode = \"reflect\"> (x, ones)  y = LayerNormalization(p, k)", {"x": VOLUME, "ones": Fixed([1] * 10), "k": d.weight(7)}), "u16", False),
    "average pool, partial window": (single_op("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1), "u16", True),
    "average pool, padded in 3-D": (single_op("AveragePool", VOLUME, kernel_shape=[2, 2, 3], pads=[1, 0, 0] * 2), "float", True),
    "depthwise, strided and dilated": (single_op("Conv", IMAGE, d.weight(3, 1, 2, 2), group=3, strides=[2, 2], dilations=[2, 2]), "u8", False),
    "cube": (single_op("Pow", X / 3, real(3)), "u16", False),
    "rank 5 by a gather": (single_op("Gather", VOLUME[0], Fixed([[1, 0], [0, 1]])), "u16", False),
    "empty concat": (single_op("Concat", X, np.zeros((0, 8), "f"), axis=0), "float", False),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    sketch, kind, wrong = FORMS[name]
    sketch = typed(sketch, kind)
    if wrong:
        assert worst_error(on_htp(sketch.model, sketch.feeds).outputs, on_cpu(sketch.model, sketch.feeds)) > 0.02
        assert qdqsel.audit(sketch.model, static=True).summary["silently_wrong"]
    assert_on_htp(sketch, integer=kind != "float" and name != "scatter elements", data=sketch.feeds)


@pytest.mark.parametrize("op", sorted(PATCHED.keys() - {"If", "Loop", "Scan"}))
def test_patched_op_in_integers_without_data(op):
    sketch = typed(PATCHED[op](Draw(0, 1)), "u16")
    once = ir.to_proto(assert_on_htp(sketch, integer=True).model)
    assert ir.to_proto(lowered(once).model) == once


@pytest.mark.parametrize("op", ["Floor", "Ceil", "Round"])
def test_rounding_is_left_alone_unless_asked_and_exact_if_asked(op):
    sketch = single_op(op, TIES)
    assert ops(lowered(sketch.model).model) == [op]
    result = assert_on_htp(sketch, integer=False, patch=[op], data=sketch.feeds)
    assert op not in ops(result.model)
    assert worst_error(result.verdict.outcome.outputs, on_cpu(sketch.model, sketch.feeds)) < 1e-7  # float32 rounding


def test_an_op_with_no_integer_form_is_degraded_explicitly():
    result = assert_on_htp(typed(IN_FLOAT["Mod"](Draw(0, 1)), "u16"), integer=False)
    assert [row.plan for row in result.report.groups if row.op == "Mod"] == ["degraded"]


def test_the_linear_gemm_stays_one_fully_connected():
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
    assert_on_htp(Sketch(model, []), integer=True)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_ceil_mode_counts_no_window_that_lies_in_the_padding(op):
    sketch = single_op(op, d(1, 4, 3), kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1)
    assert plan_of(sketch.model, op).silently_wrong
    assert assert_on_htp(sketch, integer=False).verdict.outcome.outputs[0]["out0"].shape == (1, 4, 2)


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
    return equation, [d(1, *[2] * bool(dots), *map(sizes.get, term))[0] for term in terms]


@settings(max_examples=120)
@given(equations().filter(lambda case: all(case[0].partition("->")[0].split(","))))
def test_einsum_of_any_equation(case):
    equation, operands = case
    sketch = single_op("Einsum", *operands, equation=equation)
    result = lowered(sketch.model, patch=["Einsum"])
    assert "Einsum" not in ops(result.model)
    np.testing.assert_allclose(
        on_cpu(result.model, sketch.feeds)[0]["out0"], np.einsum(equation, *operands), atol=1e-4, strict=True
    )


@given(
    st.lists(st.tuples(st.integers(-(2**30), 2**30), st.integers(-999, 999).filter(bool)), min_size=1), st.booleans()
)
def test_integer_mod_is_exact(pairs, fmod):
    a, b = np.int32(pairs).T.copy()
    sketch = single_op("Mod", a, b, fmod=int(fmod))
    assert (
        on_cpu(lowered(sketch.model).model, sketch.feeds)[0]["out0"].tolist()
        == (np.fmod if fmod else np.mod)(a, b).tolist()
    )


def test_an_op_with_no_patch_goes_to_the_cpu_with_that_reason():
    row = plan_of(single_op("Det", d(3, 3)).model, "Det")
    assert (row.plan, [reason.code for reason in row.reasons]) == ("cpu", ["no-patch"])


def test_extension_ops_stay_on_the_cpu_and_the_rest_goes_to_the_htp():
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


def test_every_rule_has_its_reason_and_its_builder():
    assert {rule.code for rule in RULES} <= CATALOGUE.keys()
    assert {*patchable(), *(rule.then for rule in RULES)} - BUILDERS.keys() == {"own", "leave", "dissolve"}

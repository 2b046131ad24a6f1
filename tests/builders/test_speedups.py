"""Rewrites for speed give the same answers as ONNX Runtime does on the original, with fewer ops."""

import re
from collections import Counter

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_on_htp, codes, lowered, needs_estimates, on_cpu, on_htp, ops, parse, real, typed, worst_error

import qdqsel
from qdqsel.passes.interface import OFF
from qdqsel.passes.rows import SIGNALS_IN_ROWS
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.recovery import recover
from qdqsel.pipeline.results import report_on
from qdqsel.pipeline.rewrite import rewrite
from qdqsel.policy.settings import Attempt
from qdqsel.runtime.backend import Backend
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Fixed, from_text, single_op
from qdqsel.verify import gates

LINEAR = "m = MatMul(x, w)  a = Add(m, b)"
HEADS = "r = Reshape(a, split)  q = Transpose <perm = [0, 2, 1, 3]> (r)"


def example(text, d, **more):
    given = {"x": d(1, 5, 8), "w": d.weight(8, 8), "b": d.weight(8), "c": d.weight(8), "split": Fixed([1, 5, 2, 4])}
    given |= {
        name: real(value) for name, value in {"half": 0.5, "one": 1, "three": 3, "six": 6, "zero": 0}.items()
    } | more
    return from_text(text, {name: value for name, value in given.items() if re.search(rf"\b{name}\b", text)})


def arithmetic(model):
    return Counter(op for op in ops(model) if op != "Reshape")


# name: (the nodes, further inputs, the ops that are left)
SLOW = {
    "bias and layer scale": (f"{LINEAR}  y = Mul(c, a)", {}, "Gemm"),
    "a transposed weight": ("m = Gemm <transB = 1> (k, w)  y = Mul(m, c)", {"k": Draw(1, 1)(5, 8)}, "Gemm"),
    "minus and divide": ("m = MatMul(x, w)  a = Sub(m, b)  y = Div(a, six)", {}, "Gemm"),
    "scale on queries": (f"{LINEAR}  {HEADS}  y = Mul(q, half)", {}, "Gemm Transpose"),
    "scale on scores": (f"{LINEAR}  {HEADS}  s = MatMul(q, k)  y = Div(s, three)", {"k": Draw(1, 1)(1, 2, 4, 5)}, "Gemm Transpose MatMul"),
    "after a conv": ("v = Conv(x, k)  a = Mul(v, s)  y = Add(a, s)", {"k": Draw(1, 1).weight(3, 5, 2), "s": Draw(2, 1).weight(3, 1)}, "Conv"),
    "after a norm": ("n = LayerNormalization(x, b)  a = Mul(n, c)  y = Add(a, half)", {}, "LayerNormalization"),
    "a mask of zeros": ("t = Tanh(x)  y = Add(t, zero)", {}, "Tanh"),
    "packed heads": ("t = Transpose <perm = [2, 0, 3, 1, 4]> (k)  y = Gather(t, i)", {"k": Draw(1, 1)(2, 5, 3, 2, 4), "i": Fixed(np.int64(-2))}, "Slice Transpose"),
    "hard swish": ("a = Add(x, three)  k = Clip(a, zero, six)  m = Mul(x, k)  y = Div(m, six)", {}, "HardSwish"),
    "hard swish, the other way": ("a = Add(x, three)  k = Clip(a, zero, six)  m = Div(k, six)  y = Mul(m, x)", {}, "HardSwish"),
    "gate by HardSigmoid": ("g = HardSigmoid <alpha = 0.16666667> (x)  y = Mul(x, g)", {}, "HardSwish"),
    "gelu by tanh": ("p = Pow(x, three)  s = Mul(p, k)  a = Add(x, s)  i = Mul(a, root)  t = Tanh(i)  g = Add(t, one)  h = Mul(x, half)  y = Mul(h, g)", {"k": real(0.044715), "root": real(0.7978845608)}, "Gelu"),
}  # fmt: skip
# Each differs from a row above in one thing that makes the rewrite wrong.
LOOK_ALIKE = {
    "a scale for each token": (f"{LINEAR}  y = Mul(a, k)", {"k": Draw(1, 1).weight(5, 1)}, "Gemm Mul"),
    "a channel scale after a transpose": ("m = MatMul(k, w)  t = Transpose(m)  y = Mul(t, c)", {"k": Draw(1, 1)(8, 8)}, "MatMul Transpose Mul"),
    "a second reader": (f"{LINEAR}  s = Mul(a, c)  y = Add(s, a)", {}, "Gemm Mul Add"),
    "constant minus product": ("m = MatMul(x, w)  y = Sub(b, m)", {}, "MatMul Sub"),
    "a shift on scores": (f"{LINEAR}  {HEADS}  s = MatMul(q, k)  y = Add(s, three)", {"k": Draw(1, 1)(1, 2, 4, 5)}, "Gemm Transpose MatMul Add"),
    "another gate": ("g = HardSigmoid(x)  y = Mul(x, g)", {}, "HardSigmoid Mul"),
    "another shift": ("a = Add(x, one)  k = Clip(a, zero, six)  m = Mul(x, k)  y = Div(m, six)", {}, "Add Clip Mul Div"),
}  # fmt: skip


@pytest.mark.parametrize("name", [*SLOW, *LOOK_ALIKE])
def test_in_float(d, name):
    text, more, left = (SLOW | LOOK_ALIKE)[name]
    model, feeds = example(text, d, **more)
    result = lowered(model)
    assert arithmetic(result.model) == Counter(left.split())
    assert worst_error(on_cpu(result.model, feeds), on_cpu(model, feeds)) < 1e-5


@settings(max_examples=25)
@given(st.integers(64, 100), st.integers(1, 120), st.integers(0, 70), st.integers(0, 70), st.sampled_from([1, 2, 4]))
def test_a_long_kernel_becomes_a_short_one(taps, length, before, after, group):
    assume(length + before + after >= taps and max(before, after) < taps)
    d = Draw(0, 1)
    model, feeds = single_op(
        "Conv", d(2, 4, length), d.weight(8, 4 // group, taps), d.weight(8), pads=[before, after], group=group
    )
    result = lowered(model).model
    assert [node.inputs[1].shape[-1] for node in result.graph if node.op_type == "Conv"] == [16]
    assert worst_error(on_cpu(result, feeds), on_cpu(model, feeds)) < 1e-5


@needs_estimates
def test_a_grouped_conv_of_128_taps_has_a_cost_and_only_then_a_speed_up(d, tmp_path):
    model, feeds = typed(single_op("Conv", d(1, 64, 74), d.weight(64, 16, 128), pads=[64, 63], group=4), "u16")
    result = qdqsel.lower(model, tmp_path / "o.onnx", data=feeds).result
    assert (result.before["uncosted_ops"] > 0, result.uncosted_ops, result.speedup) == (True, 0, None)


@pytest.mark.parametrize(
    ("heads", "mask", "rows"), [(1, (1,), 16), (2, (512, 128), 16), (2, (2, 1, 128), 2), (3, (1,), 3)]
)
def test_the_queries_of_few_heads_are_put_in_rows(d, heads, mask, rows):
    given = {"q": d(1, heads, 512, 4), "k": d(1, heads, 4, 128), "v": d(1, heads, 128, 4), "m": d(*mask)}
    model, feeds = from_text("s = MatMul(q, k)  a = Add(s, m)  p = Softmax(a)  y = MatMul(p, v)", given)
    result = lowered(model).model
    assert [node.outputs[0].shape[1] for node in result.graph if node.op_type == "Softmax"] == [rows]
    assert worst_error(on_cpu(result, feeds), on_cpu(model, feeds)) < 1e-5


@pytest.mark.parametrize("kind", ["u8", "u16"])
def test_a_lone_batch_norm_is_one_op(d, tmp_path, kind):
    given = {"x": d(1, 32, 14, 14), "s": d.weight(32), "b": d.weight(32), "v": Fixed(d(32, low=0.5))}
    model, feeds = from_text("n = BatchNormalization(x, s, b, b, v)  y = Relu(n)", given)
    report = qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, activations=kind)
    assert (report.result.integer_ops, report.result.float_ops) == (1, 0)
    assert (
        worst_error(on_htp(tmp_path / "o.onnx", feeds).outputs, on_cpu(model, feeds)) < {"u8": 0.02, "u16": 0.001}[kind]
    )


def test_a_flat_softmax_is_quantized_with_no_further_op(d, tmp_path):
    model, feeds = from_text("s = Neg(x)  y = Softmax(s)", {"x": d(4, 16, low=-0.05, high=0.05)})
    for kind in ("u8", "u16"):
        qdqsel.quantize(model, tmp_path / "o.onnx", data=feeds, activations=kind)
        assert ops(ir.load(tmp_path / "o.onnx")) == ["Neg", "Softmax"]


@pytest.mark.parametrize(("step", "left"), [(1, ["Abs"]), (-1, ["Slice", "Abs"])])
def test_a_slice_of_everything_is_dropped(d, step, left):
    ends = {"a": Fixed([min(step, 0)]), "z": Fixed([99 * step]), "axis": Fixed([1]), "step": Fixed([step])}
    model, _ = from_text("s = Slice(x, a, z, axis, step)  y = Abs(s)", {"x": d(2, 5), **ends})
    assert ops(lowered(model).model) == left


@pytest.mark.parametrize("kind", ["u8", "u16"])
def test_a_quantized_bias_joins_its_product_and_keeps_the_weights_integers(d, kind):
    roomy = example(
        f"{LINEAR}  y = Tanh(a)",
        d,
        x=np.concatenate([d(1, 200, 8), 2 * np.sign(d(1, 200, 8))], 1),
        b=d.weight(8, reach=0.05),
    )
    model = typed(roomy, kind)
    result = assert_on_htp(model, integer=True)
    assert arithmetic(result.model) == Counter(["Gemm", "Tanh"])
    before, after = (
        [x for value in each.graph.initializers.values() if (x := value.const_value.numpy()).shape == (8, 8)]
        for each in (ir.from_proto(model.model), result.model)
    )
    assert np.corrcoef(before[0].ravel(), after[0].ravel())[0, 1] > 0.999999
    assert "Add" in ops(lowered(model.model).model)  # without the gates, nothing shows that no saturation is lost


def test_a_saturation_between_product_and_bias_is_kept():
    weights = ", ".join(map(str, range(100, 164)))
    model = parse(f"""g (float[4,8] x) => (float[4,8] y) <float s = {{0.02}}, float t = {{0.002}}, uint8 z = {{128}}, uint8[8,8] k = {{{weights}}}, uint8[8] b = {{1, 50, 90, 128, 130, 170, 200, 255}}> {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)  w = DequantizeLinear(k, s, z)  m = MatMul(a, w)
        n = QuantizeLinear(m, t, z)  c = DequantizeLinear(n, t, z)  e = DequantizeLinear(b, t, z)  f = Add(c, e)
        p = QuantizeLinear(f, s, z)  y = DequantizeLinear(p, s, z) }}""")
    result = lowered(model, verify=True)
    assert ops(result.model) == ["MatMul", "Add"]
    assert not result.report.warnings


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from([(2, 3, 4), (6, 4), (1, 2, 3, 4), (4, 6), (2, 12), (3, 2, 2, 2)]), st.randoms()),
        min_size=2,
        max_size=3,
    )
)
def test_any_run_of_reshapes_and_transposes(steps):
    given, text = {"v0": np.arange(24, dtype="f")}, ""
    for n, (shape, random) in enumerate(steps):
        given[f"s{n}"], order = Fixed(list(shape)), random.sample(range(len(shape)), len(shape))
        text += f"r{n} = Reshape(v{n}, s{n})  v{n + 1} = Transpose <perm = {order}> (r{n})  "
    model, feeds = from_text(text, given, [f"v{len(steps)}"])
    assert worst_error(on_cpu(lowered(model).model, feeds), on_cpu(model, feeds)) == 0


def test_pytorchs_transposed_keys_take_one_transpose(d):
    text = "a = Transpose <perm = [0, 2, 1, 3]> (k)  r = Reshape(a, flat)  t = Transpose <perm = [0, 2, 1]> (r)  y = Reshape(t, back)"
    model, _ = example(text, d, k=d(1, 5, 2, 4), flat=Fixed([2, 5, 4]), back=Fixed([1, 2, 4, 5]))
    assert arithmetic(lowered(model).model) == Counter(["Transpose"])


def stem(d, shape=(1, 3, 64, 64), kernel=(3, 3), bias=True, **form):
    weights = d.weight(6, shape[1] // form.get("group", 1), *kernel), *[d.weight(6)] * bias
    return single_op("Conv", d(*shape), *weights, **{"strides": [2, 2]} | form)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 4), st.sampled_from([64, 66]), st.sampled_from([64, 70])),
    st.tuples(*[st.integers(1, 7)] * 2),
    st.booleans(),
    st.fixed_dictionaries({"pads": st.lists(st.integers(0, 4), min_size=4, max_size=4)})
    | st.fixed_dictionaries({"auto_pad": st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"])}),
)
def test_any_strided_stem_runs_on_blocks_with_the_same_answer(shape, kernel, bias, padding):
    model, feeds = stem(Draw(0, 1), shape, kernel, bias, **padding)
    result = lowered(model).model
    assert ops(result)[0] == "SpaceToDepth"
    assert worst_error(on_cpu(result, feeds), on_cpu(model, feeds)) < 1e-5


@pytest.mark.parametrize(
    "form",
    [{"shape": (1, 5, 64, 64)}, {"shape": (1, 3, 64, 62)}, {"shape": (1, 3, 65, 64)}, {"strides": [2, 1]}, {"dilations": [2, 2]}, {"group": 3}],
)  # fmt: skip
def test_other_convolutions_keep_their_pixels(d, form):
    assert ops(lowered(stem(d, **form).model).model) == ["Conv"]


@pytest.mark.parametrize("activations", ["u8", "u16"])
def test_a_quantized_stem_is_right_on_the_htp(d, tmp_path, activations):
    model, feeds = stem(d, kernel=(7, 7), pads=[3] * 4)
    result = qdqsel.quantize(model, out := tmp_path / "o.onnx", data=feeds, activations=activations).result
    assert (ops(ir.load(out)), result["cpu_nodes"], result["float_ops"]) == (["SpaceToDepth", "Conv"], 0, 0)
    assert worst_error(on_htp(out, feeds).outputs, on_cpu(model, feeds)) < 0.01


GUARDED = "s = MatMul(x, w)  {}  a = Add(s, m)  p = Softmax(a)  n = IsNaN(p)  y = Where(n, zero, p)"
SEEN = np.tri(5, 8, -1, bool)  # the first row sees nothing


@pytest.mark.parametrize(
    ("mask", "given", "wheres"),
    [
        ("m = Identity(k)", {"k": real(np.where(np.tri(5, 8), 0, -np.inf))}, 0),
        ("m = Identity(k)", {"k": real(np.where(SEEN, 0, -np.inf))}, 1),
        ("m = Where(seen, zero, k)", {"seen": SEEN, "k": real(-np.inf)}, 3),
    ],
)
def test_the_guard_against_nan_goes_and_a_fully_masked_row_is_still_zero(d, mask, given, wheres):
    guarded = example(GUARDED.format(mask), d, **given)
    result = assert_on_htp(guarded, integer=False, data=guarded.feeds)
    assert (ops(result.model).count("IsNaN"), ops(result.model).count("Where")) == (0, wheres)
    assert worst_error(on_cpu(result.model, guarded.feeds), on_cpu(guarded.model, guarded.feeds)) < 1e-6


def test_the_guard_stays_where_an_input_may_bring_infinity(d):
    assert "IsNaN" in ops(lowered(example(GUARDED.format(""), d, m=d(5, 8)).model).model)


@pytest.mark.parametrize("kind", ["float", "u8", "u16"])
def test_attention_by_head_gives_the_same_numbers(d, kind):
    text = "s = MatMul(q, k)  a = Add(s, m)  p = Softmax(a)  y = MatMul(p, v)"
    model, feeds = typed(
        from_text(text, {"q": d(1, 3, 5, 4), "k": d(1, 3, 4, 6), "m": d.weight(3, 5, 6), "v": d(1, 3, 6, 4)}), kind
    )
    with Backend() as backend:
        whole, split = (lowering(backend)(open_job(model, {}).staged(by_head=flag)) for flag in (False, True))
    assert (ops(whole.model).count("Softmax"), ops(split.model).count("Softmax")) == (1, 3)
    assert "diverged" not in codes(report_on(split))
    assert report_on(split).result["float_ops"] == 0 or kind == "float"
    assert worst_error(on_cpu(split.model, feeds), on_cpu(whole.model, feeds)) < 1e-4


def test_an_instance_norm_takes_over_a_scale_and_a_shift():
    d = Draw(0, 1)
    given = {"x": d(1, 4, 30), "g": d.weight(4), "b": d.weight(4), "s": d.weight(4, 1), "t": d.weight(4, 1)}
    model, feeds = from_text("n = InstanceNormalization(x, g, b)  m = Mul(n, s)  y = Add(m, t)", given)
    result = lowered(model).model
    assert (ops(result), worst_error(on_cpu(result, feeds), on_cpu(model, feeds)) < 1e-6) == (
        ["InstanceNormalization"],
        True,
    )


def test_a_speedup_that_the_compiler_cannot_place_is_undone_before_any_op_goes_to_the_cpu(d):
    """The start of wav2vec2, which loads as it is, and not once the norm has taken in its scale and shift."""
    text = """c = Conv<strides = [5]>(x, first)  n = InstanceNormalization(c, ones, zeros)
        [scale] m = Mul(n, k)  [shift] a = Add(m, b)  g = Gelu(a)  y = Conv<strides = [2]>(g, second)"""
    weights = {"first": (512, 1, 10), "ones": (512,), "zeros": (512,), "k": (512, 1), "b": (512, 1)}
    stored = {name: d.weight(*shape) for name, shape in (weights | {"second": (512, 512, 3)}).items()}
    feed = {"x": d(1, 1, 24000)}
    job = open_job(from_text(text, feed | stored).model, {"data": [feed]})
    attempt = Attempt().with_setting(SIGNALS_IN_ROWS.name, OFF)  # in rows, it loads either way
    with Backend() as backend:
        bench = job.bench(backend)
        for _ in range(2):  # by hand, since the emulator would take minutes once it loads
            made = rewrite(job.prepared, job.settings, attempt)
            verdict = gates.verify(bench, made.model, made.expected, made.allowances(job.prepared, 1))
            attempt = recover(job, bench, made, attempt, verdict).attempt
        run = backend.estimate(rewrite(job.prepared, job.settings, attempt).model, job.settings.target, {}).result()
    assert (run.failure, run.partitions, run.on_cpu.total()) == ("", 1, 0)

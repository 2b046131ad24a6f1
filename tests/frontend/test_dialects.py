"""Each importer against ONNX Runtime's own CPU kernel, on random attributes. None may leave its op in the graph."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import assert_on_htp, codes, lowered, on_cpu, ops, parse, typed, worst_error

import qdqsel
from qdqsel.frontend.dialects.registry import IMPORTERS
from qdqsel.pipeline.opening import open_job
from qdqsel.sweeps.cases import Draw
from qdqsel.sweeps.small_models import Example, Fixed, from_text

MS = "com.microsoft"
few = settings(max_examples=12)
draws, flags, bits = st.integers(0, 99).map(lambda seed: Draw(seed, 1)), st.booleans(), st.integers(0, 1)
bytes_types = st.sampled_from([np.uint8, np.int8])


def node_model(op, *inputs, outputs=(True,), domain=MS, opset=21, **attributes):
    """One node. Its outputs have no declared shapes, as in most fused exports."""
    given = {f"in{slot}": value for slot, value in enumerate(inputs) if value is not None}
    feed = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Fixed)}
    results = [f"out{slot}" if wanted else "" for slot, wanted in enumerate(outputs)]
    reads = ["" if x is None else f"in{slot}" for slot, x in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(op, reads, results, "node", domain=domain, **attributes)],
        "g",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(np.asarray(x.value), name) for name, x in given.items() if isinstance(x, Fixed)],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(domain or MS, 1)]
    return Example(helper.make_model(graph, opset_imports=imports, ir_version=10), [feed])


def by_the_kernel(example):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # or u8 by s8 products saturate on some CPUs
    return ort.InferenceSession(example.model.SerializeToString(), options).run(None, example.feeds[0])


def assert_imported(example, atol=2e-5, expected=None):
    model = open_job(example.model, {}).prepared
    assert not [
        node.op_type for node in model.graph if node.domain or "Integer" in node.op_type or "QLinear" in node.op_type
    ]
    got = on_cpu(model, example.feeds)[0].values()
    for mine, right in zip(got, expected or by_the_kernel(example), strict=True):
        assert (mine.dtype, mine.shape) == (right.dtype, right.shape)
        np.testing.assert_allclose(mine.astype(float), right, rtol=1e-4, atol=atol)


def integers(d, dtype, *shape, reach=60):
    return (d.rng.integers(-reach, reach, shape) + 128 * (dtype == np.uint8)).astype(dtype)


def encoding(d, dtype, scale=0.05, channels=()):
    zero_point = np.zeros(channels, dtype) if channels else integers(d, dtype, reach=9)
    return Fixed(np.float32(scale * d.rng.uniform(1, 2, channels))), Fixed(zero_point)


def assert_same_integers(example):
    """The kernels round their multipliers, which can move a result by one step."""
    assert_imported(example, atol=1)


@few
@given(draws, bytes_types, flags, flags, st.integers(1, 2), st.integers(1, 2))
def test_qlinear_conv(d, dtype, per_channel, biased, stride, group):
    weight = Fixed(integers(d, np.int8, 4, 4 // group, 3, 3)), *encoding(d, np.int8, 0.01, (4,) * per_channel)
    weight = (*weight[:2], Fixed(np.zeros_like(weight[2].value)))
    bias = Fixed(d.rng.integers(-999, 999, 4, np.int32)) if biased else None
    operands = integers(d, dtype, 1, 4, 6, 7), *encoding(d, dtype), *weight, *encoding(d, dtype, 0.1), bias
    assert_same_integers(
        node_model("QLinearConv", *operands, domain="", strides=[stride, 1], group=group, pads=[1, 0, 1, 1])
    )


@few
@given(draws, bytes_types, flags)
def test_qlinear_matmul(d, dtype, batched):
    a, b = integers(d, dtype, *[2] * batched, 3, 5), Fixed(integers(d, dtype, 5, 4))
    operands = a, *encoding(d, dtype), b, *encoding(d, dtype, 0.01), *encoding(d, dtype)
    assert_same_integers(node_model("QLinearMatMul", *operands, domain=""))


@few
@given(draws, bits, bits, flags, flags, st.sampled_from([1.0, 0.5]))
def test_qgemm(d, trans_a, trans_b, per_channel, rounded, alpha):
    a, b = integers(d, np.uint8, *[3, 5][:: 1 - 2 * trans_a]), integers(d, np.int8, *[5, 4][:: 1 - 2 * trans_b])
    operands = [a, *encoding(d, np.uint8), Fixed(b), *encoding(d, np.int8, 0.01, (4,) * per_channel)]
    operands += [Fixed(d.rng.integers(-999, 999, 4, np.int32)), *(encoding(d, np.uint8) if rounded else ())]
    assert_imported(node_model("QGemm", *operands, transA=trans_a, transB=trans_b, alpha=alpha), 1 if rounded else 1e-4)


@pytest.mark.parametrize(
    ("op", "form"),
    [
        ("Sigmoid", {}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("GlobalAveragePool", {"channels_last": 0}),
        ("GlobalAveragePool", {"channels_last": 1}),
        ("AveragePool", {"kernel_shape": [2, 3], "pads": [1, 1, 0, 1], "count_include_pad": 1}),
        ("AveragePool", {"kernel_shape": [2, 2], "strides": [2, 1], "channels_last": 1}),
        ("Softmax", {"axis": 1, "opset": 13}),
        ("Softmax", {"axis": 2, "opset": 11}),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_ops_of_one_input(d, op, form, dtype):
    shares = Fixed(np.float32(1 / 256)), Fixed(dtype(np.iinfo(dtype).min))
    result = shares if op in ("Sigmoid", "Softmax") else encoding(d, dtype, 0.03)
    example = node_model(f"QLinear{op}", integers(d, dtype, 2, 3, 4, 5), *encoding(d, dtype), *result)
    example.model.graph.node[0].attribute.extend(helper.make_attribute(*item) for item in form.items())
    assert_same_integers(example)


@few
@given(draws, bytes_types, st.sampled_from(["Add", "Mul", "Concat", "Where"]))
def test_qlinear_ops_of_two_inputs(d, dtype, op):
    a, b, y = ((integers(d, dtype, 2, 5), *encoding(d, dtype)) for _ in range(3))
    operands = {"Concat": (*y[1:], *a, *b), "Where": (d(2, 5) > 0, *a, *b, *y[1:])}.get(op, (*a, *b, *y[1:]))
    assert_same_integers(node_model(f"QLinear{op}", *operands, **({"axis": -1} if op == "Concat" else {})))


def on_steps(d, *shape):
    """Reals that dynamic quantization holds exactly, so that the kernel's own rounding changes nothing."""
    x = d.rng.integers(-128, 128, shape)
    x.flat[:2] = -128, 127
    return np.float32(x / 64)


@few
@given(draws, bytes_types, flags, flags)
def test_dynamic_matmul(d, dtype, per_channel, biased):
    weight = Fixed(integers(d, dtype, 6, 4)), *encoding(d, dtype, 0.01, (4,) * per_channel)
    assert_imported(
        node_model("DynamicQuantizeMatMul", on_steps(d, 2, 3, 6), *weight, d.weight(4) if biased else None), 1e-4
    )


@pytest.mark.parametrize(("op", "x", "w"), [("MatMul", (2, 3, 6), (6, 4)), ("Conv", (1, 3, 5, 5), (4, 3, 3, 3))])
def test_spelled_out_dynamic_quantization_keeps_its_weights(d, op, x, w):
    scale, zero_point = encoding(d, np.uint8, 0.01)
    stored = integers(d, np.uint8, *w)
    text = f"""q, s, z = DynamicQuantizeLinear(x)  i = {op}Integer(q, w, z, wz)
        f = Cast <to = 1> (i)  both = Mul(s, ws)  y = Mul(f, both)"""
    example = from_text(text, {"x": on_steps(d, *x), "w": Fixed(stored), "ws": scale, "wz": zero_point})
    assert_imported(example, 1e-4)
    kept = [value.const_value.numpy() for value in lowered(example.model).model.graph.initializers.values()]
    assert any(np.array_equal(each, stored) for each in kept)


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
def test_dynamic_lstm(d, direction):
    sides = 1 + (direction == "bidirectional")
    w, r = (Fixed(integers(d, np.int8, sides, rows, 12)) for rows in (4, 3))
    scales = [each for _ in range(2) for each in encoding(d, np.int8, 0.005, (sides, 12))]
    operands = on_steps(d, 3, 1, 4), w, r, d.weight(sides, 24), *[None] * 4, *scales
    example = node_model("DynamicQuantizeLSTM", *operands, outputs=[True] * 3, hidden_size=3, direction=direction)
    assert_imported(example, 5e-3)  # the kernel also rounds the state to 8 bits


@few
@given(
    draws,
    st.sampled_from([4, 8]),
    st.sampled_from([16, 32]),
    st.sampled_from([32, 40, 80]),
    st.sampled_from([None, "packed", "real"]),
    flags,
)
def test_matmul_n_bits(d, width, block, rows, zeros, biased):
    blocks = -(-rows // block)
    packed = d.rng.integers(0, 256, (5, blocks, block * width // 8), np.uint8)
    zero_points = {
        "packed": Fixed(d.rng.integers(0, 256, 5 * -(-blocks * width // 8), np.uint8)),
        "real": Fixed(d(5 * blocks, low=6, high=9)) if width == 4 else None,
    }.get(zeros)
    operands = (
        d(2, 3, rows),
        Fixed(packed),
        Fixed(d(5 * blocks, low=0.001, high=0.01)),
        zero_points,
        None,
        d.weight(5) if biased else None,
    )
    assert_imported(node_model("MatMulNBits", *operands, K=rows, N=5, bits=width, block_size=block), 1e-4)


@few
@given(draws, flags, flags, flags, st.sampled_from([1e-5, 0.1]))
def test_skip_norms(d, centred, biased, wants_sum, epsilon):
    operands = [d(2, 3, 8), d(2, 3, 8), d.weight(8), *[d.weight(8)] * centred, *[d.weight(8)] * biased]
    op = "SkipLayerNormalization" if centred else "SkipSimplifiedLayerNormalization"
    assert_imported(node_model(op, *operands, outputs=[True, *[False, False, True] * wants_sum], epsilon=epsilon))


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_norm(d, axis):
    example = node_model(
        "SimplifiedLayerNormalization", d(2, 3, 8), d.weight(*[3, 8][axis == -1 :]), domain="", axis=axis, epsilon=0.01
    )
    assert_imported(example)
    assert "SimplifiedLayerNormalization" not in ops(open_job(example.model, {}).prepared)


@few
@given(draws, flags, flags, flags)
def test_embed_norm(d, segmented, masked, positioned):
    ids, mask = d.rng.integers(0, 9, (2, 4), np.int32), np.int32([[1, 1, 1, 0], [1, 0, 0, 0]])
    segment_ids, segments = (ids % 2, d.weight(2, 8)) if segmented else (None, None)
    operands = ids, segment_ids, d.weight(9, 8), d.weight(6, 8), segments, d.weight(8), d.weight(8)
    operands += mask if masked else None, ids % 6 if positioned else None
    assert_imported(node_model("EmbedLayerNormalization", *operands, outputs=[True] * 3, epsilon=1e-3))


@pytest.mark.parametrize(
    ("op", "biased", "form"),
    [("Gelu", 0, {}), ("BiasGelu", 1, {}), ("FastGelu", 0, {}), ("FastGelu", 1, {}), ("QuickGelu", 0, {}), ("QuickGelu", 0, {"alpha": 0.7})],
)  # fmt: skip
def test_the_gelu_family(d, op, biased, form):
    assert_imported(node_model(op, d(2, 8), *[d.weight(8)] * biased, **form))


@few
@given(draws, bits, bits, bits, bits, flags)
def test_fused_matmul(d, trans_a, trans_b, batch_a, batch_b, stored):
    form = {"transA": trans_a, "transB": trans_b, "transBatchA": batch_a, "transBatchB": batch_b, "alpha": 0.3}
    assert_imported(node_model("FusedMatMul", d(3, 3, 3), d.weight(3, 3, 3) if stored else d(3, 3, 3), **form))


@pytest.mark.parametrize(
    ("activation", "parameters"), [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.2]), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])]
)  # fmt: skip
def test_fused_conv_and_gemm(d, activation, parameters):
    listed = {"activation_params": parameters} if parameters else {}
    assert_imported(
        node_model(
            "FusedConv", d.image(), d.weight(4, 3, 3, 3), d.weight(4), d(1, 4, 4, 6), activation=activation, **listed
        )
    )
    if activation != "Clip":
        named = dict(zip(("activation_alpha", "activation_beta"), parameters))
        assert_imported(
            node_model(
                "FusedGemm", d(2, 5), d.weight(3, 5), d.weight(3), transB=1, alpha=0.5, activation=activation, **named
            )
        )


def masks(keys):
    flags_by_key = np.int32(np.arange(keys) < [[keys], [keys - 2]])
    return st.sampled_from([None, np.int32([keys, keys - 2]), flags_by_key])


@settings(max_examples=25)
@given(draws, bits, st.sampled_from([0.0, 0.4]), flags, flags, flags, st.data())
def test_packed_attention(d, causal, scale, has_past, has_bias, uneven, data):
    keys, sizes = 4 + 2 * has_past, [8, 8, 12 if uneven and not has_past else 8]
    past, added = d(2, 2, 2, 2, 4) if has_past else None, d(2, 2, 4, keys) if has_bias and not has_past else None
    operands = d(2, 4, 8), d.weight(8, sum(sizes)), d.weight(sum(sizes)), data.draw(masks(keys)), past, added
    form = {"num_heads": 2, "unidirectional": causal, "scale": scale, "qkv_hidden_sizes": sizes}
    assert_imported(node_model("Attention", *operands, outputs=[True, *[True] * has_past], **form))


@settings(max_examples=25)
@given(draws, bits, flags, flags, flags, st.data())
def test_multi_head_attention(d, causal, biased, has_past, has_bias, data):
    keys, past = 4 + 2 * has_past, [d(2, 2, 2, 4), d(2, 2, 2, 4)] * has_past
    operands = d(2, 4, 8), d(2, 4, 8), d(2, 4, 8), d.weight(24) if biased else None, data.draw(masks(keys))
    operands += d(1, 2, 4, keys) if has_bias else None, *past
    assert_imported(
        node_model(
            "MultiHeadAttention", *operands, outputs=[True] * (1 + 2 * has_past), num_heads=2, unidirectional=causal
        )
    )


def angles(d, positions, pairs):
    turns = d(positions, pairs, low=-3, high=3)
    return Fixed(np.cos(turns)), Fixed(np.sin(turns))


@few
@given(draws, bits, flags, flags, flags)
def test_rotary_embedding(d, interleaved, split, partial, offset):
    positions = np.int64([2]) if offset else d.rng.integers(0, 8, (2, 3))
    form = {"num_heads": 2, "rotary_embedding_dim": 4} if partial else {}
    x = d(2, 2, 3, 8) if split else d(2, 3, 16)
    assert_imported(
        node_model("RotaryEmbedding", x, positions, *angles(d, 8, 2 if partial else 4), interleaved=interleaved, **form)
    )


@settings(max_examples=25)
@given(
    draws,
    st.sampled_from([(5, 0), (1, 3), (2, 3)]),
    flags,
    bits,
    bits,
    st.sampled_from([-1, 2]),
    st.sampled_from([0.0, 2.0]),
)
def test_group_query_attention(d, lengths, packed, rotary, interleaved, window, softcap):
    tokens, before = lengths
    qkv = [d(1, tokens, 128), None, None] if packed else [d(1, tokens, 64), d(1, tokens, 32), d(1, tokens, 32)]
    total = tokens + before
    operands = *qkv, d(1, 2, before, 16), d(1, 2, before, 16), np.int32([total - 1]), Fixed(np.int32(total))
    form = {"do_rotary": rotary, "rotary_interleaved": interleaved, "local_window_size": window, "softcap": softcap}
    tables = angles(d, 8, 8) if rotary else ()
    assert_imported(
        node_model("GroupQueryAttention", *operands, *tables, outputs=[True] * 3, num_heads=4, kv_num_heads=2, **form),
        1e-4,
    )


@pytest.mark.parametrize("op", ["Log1p", "Expm1"])
def test_ops_of_a_later_opset_keep_their_precision_near_zero(op):
    x = np.float32([1e-7, -1e-5, 0.01, -0.06, 0.07, -0.5, 3])
    example = node_model(op, x, domain="", opset=29)
    assert_imported(example, 0, expected=[getattr(np, op.lower())(x)])


def test_a_gemm_of_any_rank(d):
    example = node_model(
        "Gemm", d(2, 3, 5), d.weight(4, 5), d.weight(4), domain="", opset=29, transB=1, alpha=0.5, beta=2.0
    )
    assert_imported(example, expected=ReferenceEvaluator(example.model).run(None, example.feeds[0]))


@pytest.mark.parametrize(
    "text",
    [
        "g (int64 n) => (int64[4] y) <int64 k = {8}, int64 two = {2}> { m = Add(n, k)  y = Range(n, m, two) }",
        """g (float[2,3] x) => (float[2,3] y) <float z = {0}> { m = Greater(x, z)  n = NonZero(m)  i = Transpose(n)
           v = GatherND(x, i)  w = Exp(v)  y = ScatterND(x, i, w) }""",
    ],
)
def test_a_data_dependent_form_of_something_static(d, text):
    model = parse(text)
    example = Example(model, [{"n": np.array(5)} if "Range" in text else {"x": d(2, 3)}])
    assert_imported(example)
    assert not {"Range", "NonZero"} & set(ops(assert_on_htp(example, integer=False).model))


def test_a_form_with_no_exact_import_is_left_to_the_cpu_by_name(d):
    example = node_model("Attention", d(1, 4, 64), d.weight(64, 192), d.weight(192), num_heads=2, do_rotary=1)
    (row,) = qdqsel.audit(example.model, static=True).groups
    assert (row.op, row.plan) == (f"{MS}.Attention", "cpu")
    assert "do_rotary" in row.reasons[0].message


def test_shapes_pass_through_an_op_that_only_onnx_runtime_knows():
    model = parse("g (float[2,3,3] x) => (float[2,3,3] y) { i = com.microsoft.Inverse(x)  t = Tanh(i)  y = Relu(t) }")
    report = qdqsel.audit(model, static=True)
    assert [row.after for row in report.groups] == ["cpu", "float", "float"]
    assert "dynamic-shape" not in codes(report)


def test_a_fused_op_between_dq_and_q_runs_in_integers(d):
    example = typed(from_text("y = Tanh(x)", {"x": d(2, 8)}), "u16")
    (node,) = (node for node in example.model.graph.node if node.op_type == "Tanh")
    node.op_type, node.domain = "QuickGelu", MS
    example.model.opset_import.add(domain=MS, version=1)
    assert_on_htp(example, integer=True)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_a_half_model_is_quantized_and_keeps_its_types(d, kind, tmp_path):
    model, dtype = (
        parse(f"g ({kind}[4,16] x) => ({kind}[4,8] y) {{ m = MatMul(x, w)  y = Relu(m) }}"),
        ir.DataType[kind.upper()],
    )
    weight = d(16, 8).astype(dtype.numpy())
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    feeds = [{"x": d(4, 16).astype(np.float16)} for _ in range(10)]
    report = qdqsel.quantize(model, tmp_path / "q.onnx", data=feeds)
    written = ir.load(tmp_path / "q.onnx")
    assert [value.dtype for value in (*written.graph.inputs, *written.graph.outputs)] == [dtype, dtype]
    assert (report.result["integer_ops"], report.result["float_ops"]) == (1, 0)
    expected = [{"y": np.maximum(feed["x"] @ weight.astype(float), 0)} for feed in feeds]
    assert worst_error(on_cpu(written, feeds), expected) < 0.02


def test_widened_4_bit_weights_are_said_to_be(d, tmp_path):
    packed = Fixed(d.rng.integers(0, 256, (8, 2, 8), np.uint8))
    example = node_model(
        "MatMulNBits", d(1, 3, 32), packed, Fixed(d(16, low=0.01, high=0.1)), K=32, N=8, bits=4, block_size=16
    )
    report = qdqsel.lower(example.model, tmp_path / "out.onnx")
    assert "256 weights of 4 bits or fewer had to be widened" in report.warnings[0]
    assert (report.result["partitions"], report.result["cpu_nodes"]) == (1, 0)


@pytest.mark.parametrize("command", ["lower", "quantize"])
def test_a_table_that_is_looked_up_before_it_is_dequantized_runs_on_the_htp(d, tmp_path, command):
    model = parse(
        "g (int64[2, 5] ids) => (float[2, 5, 8] y) <float s = {0.02}, uint8 z = {120}> {q = Gather(table, ids)  e = DequantizeLinear(q, s, z)  y = Tanh(e)}"
    )
    model.graph.initializer.append(numpy_helper.from_array(integers(d, np.uint8, 50, 8), "table"))
    feeds = [{"ids": d.rng.integers(0, 50, (2, 5))} for _ in range(5)]
    assert_imported(Example(model, feeds))
    result = getattr(qdqsel, command)(model, tmp_path / "out.onnx", data=feeds).result
    assert (result["partitions"], result["cpu_nodes"]) == (1, 0)


def test_a_mask_of_ends_and_starts_hides_the_keys_outside_them(d):
    ends_and_starts = np.int32([4, 3, 2, 1])
    assert_imported(node_model("Attention", d(2, 4, 8), d.weight(8, 24), d.weight(24), ends_and_starts, num_heads=2))


@settings(max_examples=30)
@given(
    draws, st.integers(1, 4), st.integers(1, 6), st.sampled_from([-1e4, -1e9, float(np.finfo("f").min), -30.0]), bits
)
def test_a_causal_mask_beside_padding_and_more_keys(d, tokens, keys, level, causal):
    operands = d(2, tokens, 8), d(2, keys, 8), d(2, keys, 8), None, d.rng.integers(0, 2, (2, keys), np.int32)
    example = node_model("MultiHeadAttention", *operands, num_heads=2, unidirectional=causal, mask_filter_value=level)
    assert_imported(example, atol=2e-3)  # beside -10,000, the kernel's own scores have three decimals


@pytest.mark.parametrize(("window", "before"), [(-1, 0), (-1, 2), (0, 0)])
def test_group_query_attention_with_positions_or_no_window(d, window, before):
    operands = d(2, 3, 32), d(2, 3, 16), d(2, 3, 16), d(2, 1, before, 16), d(2, 1, before, 16)
    operands += (
        np.int32([before + 2] * 2),
        Fixed(np.int32(before + 3)),
        *angles(d, 16, 8),
        np.int64([[5, 2, 9], [1, 7, 3]]),
    )
    batch = slice(1 if before else 2)  # the kernel takes only one sequence that goes on with several tokens
    operands = [x[batch] if isinstance(x, np.ndarray) else x for x in operands]
    form = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "local_window_size": window}
    assert_imported(node_model("GroupQueryAttention", *operands, outputs=[True] * 3, **form), 1e-4)


def test_partial_rotation_with_a_full_width_cache(d):
    operands = d(2, 3, 32), d.rng.integers(0, 8, (2, 3)), *angles(d, 8, 8)
    assert_imported(node_model("RotaryEmbedding", *operands, num_heads=2, rotary_embedding_dim=8))


@few
@given(draws, st.integers(5, 8), bits, bits)
def test_an_integer_pool_with_a_partial_window(d, size, counts_padding, pad):
    operands = integers(d, np.uint8, 1, 2, size, 6), *encoding(d, np.uint8), *encoding(d, np.uint8)
    form = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [pad, 0, 0, 0], "count_include_pad": counts_padding}
    assert_same_integers(node_model("QLinearAveragePool", *operands, ceil_mode=1, **form))


@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (1, 4), (3, 4)])
def test_qgemm_broadcasts_its_bias(d, shape):
    operands = integers(d, np.uint8, 3, 5), *encoding(d, np.uint8), Fixed(integers(d, np.int8, 5, 4))
    operands += *encoding(d, np.int8, 0.01, (4,)), Fixed(d.rng.integers(-999, 999, shape, np.int32))
    assert_imported(node_model("QGemm", *operands), 1e-4)


@pytest.mark.parametrize("shape", [(2, 1, 1), (2, 1, 2)])
def test_a_scale_for_each_batch(d, shape):
    operands = integers(d, np.uint8, 2, 2, 3) // 2, Fixed(integers(d, np.int8, 2, 3, 2))
    scales = Fixed(np.float32(0.1)), Fixed(d(*shape, low=0.1, high=1))
    assert_imported(node_model("MatMulIntegerToFloat", *operands, *scales), 1e-3)


def test_a_scale_for_each_row_follows_the_product(d):
    text = """q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, z)  c = Cast <to = 1> (p)
        both = Mul(s, rows)  y = Mul(c, both)"""
    weights = {"w": Fixed(integers(d, np.int8, 8, 4)), "rows": Fixed(d(4, 1, low=0.1, high=1))}
    example = from_text(text, {"x": on_steps(d, 4, 8), **weights})
    assert_imported(example, 1e-3, ReferenceEvaluator(example.model).run(None, example.feeds[0]))


@few
@given(draws, st.sampled_from(["relu", "gelu", "silu", "identity", "swiglu"]), st.integers(1, 3), bits, flags)
def test_a_mixture_of_experts(d, activation, k, normalized, biased):
    rows = 12 if activation == "swiglu" else 6
    biases = (d.weight(4, rows), d.weight(4, 8)) if biased else (None, None)
    operands = d(5, 8), d(5, 4), d.weight(4, rows, 8), biases[0], d.weight(4, 8, 6), biases[1]
    form = (
        {"swiglu_fusion": 1, "swiglu_limit": 1.5, "activation_alpha": 1.7, "activation_beta": 1.0} if rows == 12 else {}
    )
    form |= {"k": k, "activation_type": activation, "normalize_routing_weights": normalized}
    assert_imported(node_model("MoE", *operands, **form), 1e-4)


@pytest.mark.parametrize(("tokens", "dense"), [(1, False), (16, True)])
def test_many_idle_experts_stay_on_the_cpu(d, tokens, dense):
    operands = d(tokens, 128), d(tokens, 64), d.weight(64, 256, 128), None, d.weight(64, 128, 256)
    assert ("MoE" not in ops(open_job(node_model("MoE", *operands, k=1).model, {}).prepared)) == dense


LINEAR = {"coefficients": np.linspace(-1, 2, 15).tolist(), "intercepts": [0.5, -1.0, 0.0]}


@pytest.mark.parametrize(
    ("op", "form"),
    [
        ("Scaler", {"offset": [1.0, 2, 3, 4, 5], "scale": [2.0, 1, 3, 1, 2]}),
        ("Binarizer", {"threshold": 0.5}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("LinearRegressor", {**LINEAR, "targets": 3}),
        *(
            ("LinearClassifier", {**LINEAR, "classlabels_ints": [7, 3, 5], "post_transform": transform})
            for transform in ("NONE", "SOFTMAX", "LOGISTIC")
        ),
    ],
)
def test_classical_models(d, op, form):
    x = np.concatenate([d(6, 5), np.zeros((1, 5), "f"), d(1, 5, high=-1)])
    assert_imported(node_model(op, x, domain="ai.onnx.ml", outputs=[True] * (1 + ("Class" in op)), **form))


def test_shapes_pass_through_a_classical_op_that_stays(d):
    example = node_model("Imputer", d(3, 5), domain="ai.onnx.ml", imputed_value_floats=[1.0], replaced_value_float=0.0)
    assert open_job(example.model, {}).prepared.graph.outputs[0].shape == [3, 5]


@pytest.mark.parametrize("op", ["QuickGelu", "QLinearSigmoid", "DynamicQuantizeMatMul"])
def test_an_import_that_the_kernel_contradicts_is_not_made(d, op, monkeypatch):
    operands = {
        "QuickGelu": [d(4, 8)],
        "QLinearSigmoid": [integers(d, np.uint8, 4, 8), *encoding(d, np.uint8), *encoding(d, np.uint8, 0.005)],
        "DynamicQuantizeMatMul": [d(4, 8), Fixed(integers(d, np.int8, 8, 4)), *encoding(d, np.int8)],
    }[op]
    example, (right,) = node_model(op, *operands), IMPORTERS[f"{MS}.{op}"]
    assert op not in ops(open_job(example.model, {}).prepared)
    wrong = right._replace(formula=lambda e, x, *rest: right.formula(e, x.take([1, 0, 3, 2]), *rest))
    monkeypatch.setitem(IMPORTERS, f"{MS}.{op}", [wrong])
    (row,) = qdqsel.audit(example.model, static=True).groups
    assert (row.after, "kernel answers otherwise" in row.reasons[0].message) == ("cpu", True)


def test_a_past_without_a_present_is_attended_to(d):
    operands = d(1, 2, 8), d(1, 3, 8), d(1, 3, 8), None, None, None, d(1, 1, 2, 8), d(1, 1, 2, 8)
    (model, feeds), whole = (
        node_model("MultiHeadAttention", *operands, num_heads=1, **more) for more in ({}, {"outputs": [True] * 3})
    )
    right = ort.InferenceSession(whole.model.SerializeToString()).run(None, feeds[0])[0]
    prepared = open_job(model, {}).prepared
    assert "MultiHeadAttention" not in ops(prepared)
    np.testing.assert_allclose(*on_cpu(prepared, feeds)[0].values(), right, atol=1e-5)


@few
@given(draws, st.sampled_from([2, 4, 8]), flags)
def test_a_lookup_in_quantized_blocks(d, bits, has_zero_points):
    def packed(count):
        return Fixed(d.rng.integers(0, 256, (10, count * bits // 8), np.uint8))

    zero_points = [packed(4)] * has_zero_points
    operands = packed(64), d.rng.integers(-10, 10, (2, 3)), d.weight(10, 4), *zero_points
    assert_imported(node_model("GatherBlockQuantized", *operands, bits=bits, block_size=16))


@few
@given(draws, st.integers(1, 4), st.integers(1, 2), flags, st.sampled_from(["none", "silu"]))
def test_a_causal_conv(d, tokens, dilation, has_past, activation):
    operands = d(2, 4, tokens), d.weight(4, 1, 3), d.weight(4), *[d(2, 4, 2 * dilation)] * has_past
    form = {"activation": activation, "dilation": dilation}
    assert_imported(node_model("CausalConvWithState", *operands, outputs=[True] * 2, **form))


@settings(max_examples=24)
@given(
    draws,
    st.sampled_from(["linear", "gated", "delta", "gated_delta"]),
    st.sampled_from([(2, 2, 2), (4, 2, 2), (2, 2, 4)]),
    st.integers(1, 3),
    st.tuples(flags, flags),
)
def test_linear_attention(d, rule, heads, tokens, forms):
    (queries, keys, values), (has_past, by_key) = heads, forms
    q, k, v = (d(2, tokens, count * size) / 2 for count, size in ((queries, 4), (keys, 4), (values, 3)))
    decay = -abs(d(2, tokens, values * (4 if by_key else 1))) if "gated" in rule else None
    rate = abs(d(2, tokens, values)) / 2 if "delta" in rule else None
    operands, form = (q, k, v, d(2, values, 4, 3) if has_past else None, decay, rate), {"update_rule": rule}
    example = node_model(
        "LinearAttention", *operands, outputs=[True] * 2, q_num_heads=queries, kv_num_heads=values, **form
    )
    assert_imported(example)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_gates_around_linear_attention(d, activation):
    assert_imported(node_model("GatedRMSNorm", d(2, 3, 8), d.weight(4), d(2, 3, 8), activation=activation))
    operands = d(2, 3, 4), d.weight(4), d.weight(4), d(2, 3, 4)
    assert_imported(node_model("LinearAttentionGate", *operands, outputs=[True] * 2))


@few
@given(draws, bits, bits, st.sampled_from([12, 16]))
def test_a_multimodal_rotary_embedding(d, layout, interleaved, size):
    operands = d(2, 3, 2 * size), d.rng.integers(0, 9, (3, 2, 3)), d.weight(9, 6), d.weight(9, 6)
    form = {"mrope_section": [3, 2, 1], "mrope_layout": layout, "interleaved": interleaved}
    assert_imported(node_model("MRotaryEmbedding", *operands, num_heads=2, rotary_embedding_dim=12, **form))


def test_a_fused_op_after_a_reshape_is_imported(d):
    text = """g (float[1, 4, 4] x) => (float[1, 2, 8] y) <int64[3] shape = {1, 2, 8}> {
        q = Reshape(x, shape)  y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, q, q)}"""
    assert_imported(Example(parse(text), [{"x": d(1, 4, 4)}]))

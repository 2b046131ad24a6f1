import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import parse

import qdqsel
from qdqsel.frontend.structure import normalize
from qdqsel.selectors import select

SCALES = "<float s = {0.1}, uint8 z = {128}>"
INPUT = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"


def group_of(model, op):
    graph = ir.from_proto(model)
    normalize(graph)
    return select(next(node for node in graph.graph.all_nodes() if node.op_type == op))


def quantized(body, outputs="uint8[2] y"):
    return parse(f"g (float[2] x, bool flag) => ({outputs}) {SCALES} {{ {INPUT} {body} }}")


def test_a_whole_group_folds_its_boundary():
    group = group_of(quantized("t = Tanh(d)  y = QuantizeLinear(t, s, z)"), "Tanh")
    assert group.quantized
    assert [node.op_type for node in group.members()] == ["Tanh", "DequantizeLinear", "QuantizeLinear"]


@pytest.mark.parametrize(
    ("body", "outputs", "code"),
    [
        ("t = Tanh(d)  y = QuantizeLinear(t, s, z)", "uint8[2] y, float[2] t", "output-is-graph-output"),
        ("t = Tanh(d)  y = QuantizeLinear(t, s, z)  n = Neg(t)", "uint8[2] y, float[2] n", "output-not-quantized"),
        ("t = Tanh(x)  y = QuantizeLinear(t, s, z)", "uint8[2] y", "input-not-quantized"),
    ],
)
def test_a_group_is_declined_with_the_reason(body, outputs, code):
    group = group_of(quantized(body, outputs), "Tanh")
    assert not group.quantized
    assert [decline.code for decline in group.declined] == [code]


def test_a_trailing_clip_is_folded_whether_or_not_it_is_redundant():
    model = quantized("a = Add(d, d)  c = Clip(a, s, s)  y = QuantizeLinear(c, s, z)")
    assert group_of(model, "Add").activation.op_type == "Clip"
    assert group_of(model, "Clip") is None


def test_a_shared_dq_contrib_nodes_and_constant_nodes():
    model = quantized(
        """k = Constant <value = float {0.5}> ()  a = Tanh(d)  b = Abs(d)
           y = com.microsoft.QuantizeLinear(a, k, z)  w = QuantizeLinear(b, s, z)""",
        "uint8[2] y, uint8[2] w",
    )
    assert group_of(model, "Abs").quantized
    assert group_of(model, "Tanh").result_encoding.step == 0.5


@pytest.mark.parametrize(
    ("layout", "scales", "per_tensor"),
    [("axis = 1", "float[2]", False), ("axis = 0, block_size = 2", "float[1,2]", False)],
)
def test_per_axis_and_blocked_weights(layout, scales, per_tensor):
    model = parse(
        f"""g (float[1,2] x) => (uint8[1,2] y) <float s = {{0.1}}, uint8 z = {{128}}, int8[2,2] w = {{1, 2, 3, 4}},
            {scales} ws = {{0.5, 0.25}}> {{ {INPUT}  v = DequantizeLinear <{layout}> (w, ws)
            m = MatMul(d, v)  y = QuantizeLinear(m, s, z) }}"""
    )
    group = group_of(model, "MatMul")
    assert group.quantized
    assert group.encoding(1).per_tensor == per_tensor
    assert group.constant(1).tolist() == [[0.5, 0.5], [1.5, 1.0]]


def test_control_flow_folds_its_outer_and_inner_boundary():
    branch = "b () => (float[2] {0}) {{ {0}q = QuantizeLinear(d, s, z)  {0} = DequantizeLinear({0}q, s, z) }}"
    model = quantized(
        f"r = If <then_branch = {branch.format('a')}, else_branch = {branch.format('e')}> (flag)  y = QuantizeLinear(r, s, z)"
    )
    group = group_of(model, "If")
    assert [port.value.name for body in group.bodies for port in body.captures] == ["d", "d"]
    assert sorted(node.op_type[0] for node in group.members()) == list("DDDIQQQ")


def test_groups_inside_local_functions_and_without_names_are_audited():
    model = parse(
        f"""g (float[2] x) => (uint8[2] y) {SCALES} {{ {INPUT}  t = my.Squash(d)  y = QuantizeLinear(t, s, z) }}
            <domain: "my", opset_import: ["" : 21]> Squash (a) => (b) {{ b = Tanh(a) }}"""
    )
    groups = qdqsel.audit(model, static=True).groups
    assert [(row.op, row.stock) for row in groups if row.op == "Tanh"] == [("Tanh", "integer")]
    assert len({row.node for row in groups}) == len(groups)


@given(st.lists(st.booleans(), min_size=5, max_size=5), st.lists(st.booleans(), min_size=3, max_size=3).filter(any))
def test_any_optional_slot_may_be_absent(present, wanted):
    inputs = ["d", "d", "d", *("" if not there else "n" if slot == 1 else "d" for slot, there in enumerate(present))]
    names = [f"o{slot}" if there else "" for slot, there in enumerate(wanted)]
    tail = " ".join(f"{name}q = QuantizeLinear({name}, s, z)" for name in names if name)
    model = quantized(f"n = Shape(x)  o = LSTM(d) {tail}", ", ".join(f"uint8[2] {name}q" for name in names if name))
    model.graph.node[3].input[:], model.graph.node[3].output[:] = inputs, names
    group = group_of(model, "LSTM")
    assert group.quantized
    assert [port is not None for port in group.inputs[3:]] == present
    assert [group.has_output(slot) for slot in range(3)] == wanted

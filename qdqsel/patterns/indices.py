"""Arithmetic on ids and indices, which is done in floats and must stay exact."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.ops import MOVERS, QDQ, names
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import behind, is_float, made_by, op_of, operand

_INDEX_ARITHMETIC = MOVERS | names("Add Sub Mul Div Neg Abs Floor Ceil Round Sign Clip Relu Min Max Where Concat")


def index_arithmetic(value: ir.Value) -> set[ir.Node]:
    """The nodes behind the value, if they only do arithmetic on inputs, integers and constants."""
    nodes, queue = set[ir.Node](), [value]
    while queue:
        node = queue.pop().producer()
        if node is None or node in nodes or (node.op_type == "Cast" and not is_float(node.inputs[0])):
            continue
        if op_of(node) not in _INDEX_ARITHMETIC:
            return set()
        nodes.add(node)
        queue += [each for _, each in real_inputs(node)]
    return nodes


def is_index_arithmetic(value: ir.Value) -> bool:
    """Whether the value is worked out from integers and constants alone."""
    nodes = index_arithmetic(value)
    return bool(nodes) and not any(each.is_graph_input() for node in nodes for _, each in real_inputs(node))


def is_count(value: ir.Value) -> bool:
    """Whether the value is flags, or a sum of flags. It is a whole number, and so never near a tie."""
    cast = made_by(behind(value, MOVERS | QDQ | {"ReduceSum", "ReduceMax", "ReduceMin", "CumSum"}), "Cast")
    return cast is not None and operand(cast).dtype == ir.DataType.BOOL

"""How much arithmetic a node does."""

from __future__ import annotations

import math

import onnx_ir as ir

from qdqsel.graph.ops import PRODUCTS, RECURRENT
from qdqsel.graph.values import op_of, operand, shape_of, static_shape


def size_of(value: ir.Value) -> int:
    """0 if it is not known."""
    shape = static_shape(value)
    return 0 if shape is None else math.prod(shape)


def multiplications(node: ir.Node) -> int:
    """Of a product with static shapes. Anything else has none that count."""
    if op_of(node) not in PRODUCTS | RECURRENT or not all(size_of(value) for value in node.inputs if value):
        return 0
    x, weight = shape_of(operand(node)), shape_of(operand(node, 1))
    if node.op_type in RECURRENT:
        return x[0] * x[1] * (math.prod(weight) + size_of(operand(node, 2)))
    return size_of(node.outputs[0]) * (math.prod(weight[1:]) if node.op_type.startswith("Conv") else x[-1])

"""Angles that grow with a position or a timestep: each is one number of a source, times a rate, plus an offset."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.constant_folding import evaluated
from qdqsel.graph.encodings import constant
from qdqsel.graph.ops import PLAIN_MOVERS, names
from qdqsel.graph.values import is_constant, is_float, op_of, operand, shape_of, size_of, static_shape

_SCALING = names("Mul Div MatMul Einsum")
_FEWEST_RATES = 8  # for each number of a float input, for it to count as a timestep


class Angles(NamedTuple):
    """angles = source.flat[element] · rate + offset. The three arrays have the angles' shape."""

    source: ir.Value
    element: np.ndarray
    rate: np.ndarray
    offset: np.ndarray


def counted_angle(value: ir.Value) -> Angles | None:
    found = _traced(value)
    is_bank = found and found.rate.size >= _FEWEST_RATES * size_of(found.source) and np.unique(found.rate).size > 1
    return found if found and (is_bank or not is_float(found.source)) else None


def _traced(value: ir.Value) -> Angles | None:
    node, shape = value.producer(), static_shape(value)
    if not shape or is_constant(value):
        return None
    if node is None or (op_of(node) == "Cast" and operand(node).dtype in (ir.DataType.INT32, ir.DataType.INT64)):
        source = operand(node) if node else value
        return Angles(source, np.arange(math.prod(shape)).reshape(shape), np.ones(shape), np.zeros(shape))
    op, slots = op_of(node), [slot for slot, each in enumerate(node.inputs) if each and not is_constant(each)]
    moves = op == "Concat" or (op in PLAIN_MOVERS - {"Split"} and slots == [0])
    if not (moves or (op in _SCALING | {"Add", "Sub"} and len(slots) == 1) or op in ("Neg", "Cast")):
        return None
    parts = [each for slot in slots if (each := _traced(operand(node, slot)))]
    if len(parts) < len(node.inputs if op == "Concat" else slots) or len({each.source for each in parts}) != 1:
        return None
    if moves:
        return Angles(parts[0].source, *(_computed(node, dict(zip(slots, each))) for each in list(zip(*parts))[1:]))
    return _after_arithmetic(node, slots[0], parts[0])


def _after_arithmetic(node: ir.Node, slot: int, before: Angles) -> Angles | None:
    op, shape = node.op_type, shape_of(node.outputs[0])
    if op == "Cast":
        return before if node.outputs[0].dtype == ir.DataType.FLOAT else None
    offset = _computed(node, {slot: before.offset})
    if op not in _SCALING:
        index, rate = (np.broadcast_to(each, shape) for each in (before.element, before.rate))
        return Angles(before.source, index, -rate if op == "Neg" or (op == "Sub" and slot) else rate, offset)
    ones = {n: np.ones(shape_of(operand(node, n))) for n in range(len(node.inputs))}
    if (op == "Div" and slot) or (_computed(node, ones) != 1).any():  # it sums, so that an angle has several sources
        return None
    index = _computed(node, ones | {slot: before.element})
    return Angles(before.source, index, _computed(node, {slot: before.rate}), offset)


def _computed(node: ir.Node, given: Mapping[int, np.ndarray]) -> np.ndarray:
    """The node's result in float64, with these arrays in the place of some inputs."""
    arrays = [given[slot].astype(float) if slot in given else constant(each) for slot, each in enumerate(node.inputs)]
    arrays = [each.astype(float) if each is not None and each.dtype.kind == "f" else each for each in arrays]
    return evaluated(node, arrays).reshape(shape_of(node.outputs[0]))

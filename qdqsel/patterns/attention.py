"""Spelled-out attention, in the forms that are faster once its heads or its queries are rearranged."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import attribute, is_constant, operand, shape_of, size_of
from qdqsel.patterns.chains import Link, after_rounding, maker

_ON_SCORES = ("Add", "Mul", "Div", "Where")
_FEW_HEADS, _LARGE_SCORES = 2, 1 << 16  # with more heads or fewer scores, rows gain nothing in the estimate
_ROWS_OF_QUERIES, _FEWEST_IN_ROW = (16, 8, 7, 6, 5), 32


def attention_by_heads(node: ir.Node) -> list[Link] | None:
    """The ops of an attention that has several heads."""
    links = _attention(node)
    return links if links and shape_of(node.outputs[0])[1] > 1 else None


class QueryRows(NamedTuple):
    links: list[Link]
    rows: int


def attention_of_few_heads(node: ir.Node) -> QueryRows | None:
    """The ops of an attention whose heads fill few of a tile's 8 rows, and the rows that its queries can fill."""
    if not (links := _attention(node)):
        return None
    (batch, heads, queries, _), keys = shape_of(node.outputs[0]), shape_of(operand(node))[-1]
    rows = next((each for each in _ROWS_OF_QUERIES if queries % each == 0 and queries // each >= _FEWEST_IN_ROW), None)
    extras = (each for link in links[1:-1] for slot, each in enumerate(link.node.inputs) if slot != link.slot and each)
    lined_up = all(size_of(each) == 1 or math.prod(shape_of(each)[:-2]) == 1 for each in extras)
    alike = all(shape_of(operand(link.node, slot))[0] == batch for link in (links[0], links[-1]) for slot in (0, 1))
    wanted = heads <= _FEW_HEADS and queries * keys >= _LARGE_SCORES
    return QueryRows(links, rows) if rows and wanted and lined_up and alike else None


def _attention(node: ir.Node) -> list[Link] | None:
    """The ops from queries · keys to this product of weights and values, with heads on the second of four axes."""
    heads = shape_of(node.outputs[0])[1:-2]
    links, value = [Link(node, 0, after_rounding(node.outputs[0]))], operand(node)
    while len(heads) == 1 and (step := maker(value, "MatMul", "Softmax", *_ON_SCORES)):
        slots = [slot for slot, each in real_inputs(step) if each.shape == value.shape and not is_constant(each)]
        links.insert(0, Link(step, min(slots, default=0), value))
        if step.op_type == "MatMul":
            alike = all(shape_of(each)[1:-2] == heads for each in (*step.inputs, *node.inputs) if each)
            axes = [attribute(link.node, "axis", -1) % 4 for link in links if link.node.op_type == "Softmax"]
            return links if alike and axes == [3] else None
        value = operand(step, links[0].slot)
    return None

"""Outputs whose rows a TopK chose. Near ties change their order and the last few, so they are compared as a set."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import attribute, op_of, operand, rank_of, shape_of, size_of, static_shape
from qdqsel.runtime.comparator import span_of
from qdqsel.runtime.feeds import Feed

_NEAR = 0.1  # of a column's range: the furthest that a row may lie from the one that it is taken for
_MOST_PAIRS = 1 << 26  # of rows, in one sample

RowSet = Mapping[str, int]  # outputs whose rows belong together, each with the axis that counts them


def row_sets(graph: ir.Graph) -> list[RowSet]:
    """Each output goes with the last TopK whose choice it still holds. A full sort chooses nothing."""
    sets: defaultdict[tuple[ir.Node, int], dict[str, int]] = defaultdict(dict)
    left = [value for value in graph.outputs if static_shape(value)]
    for node in (node for node in reversed(graph) if op_of(node) == "TopK" and static_shape(node.outputs[0])):
        axis = attribute(node, "axis", -1) % rank_of(node.outputs[0])
        rows = shape_of(node.outputs[0])[axis]
        chosen = _holding(graph, node.outputs[1:], rows) if 1 < rows < shape_of(operand(node))[axis] else set()
        if chosen.isdisjoint(left):
            continue
        chosen |= _holding(graph, node.outputs[:1], rows)
        for value in [value for value in left if value in chosen and rows in shape_of(value)]:
            shape = shape_of(value)
            own = axis if shape[axis : axis + 1] == (rows,) else shape.index(rows)
            if math.prod(shape[:own]) * rows**2 <= _MOST_PAIRS:
                sets[node, math.prod(shape[:own])][value.name or ""] = own
                left.remove(value)
    return list(sets.values())


def _holding(graph: ir.Graph, sources: Sequence[ir.Value], rows: int) -> set[ir.Value]:
    """The values that follow from the sources and keep an axis for their rows all the way."""
    found = set(sources)
    for node in (node for node in graph if not found.isdisjoint(node.inputs)):
        moves = node.op_type in MOVERS
        found.update(v for v in node.outputs if rows in (static_shape(v) or ()) or (moves and size_of(v) % rows == 0))
    return found


def aligned(sets: Sequence[RowSet], truth: Feed, got: Feed) -> tuple[Feed, dict[str, np.ndarray]]:
    """`got` with its rows in the truth's order, and by output, which of those it has. Any other is filled in."""
    got, found = dict(got), {}
    for axes in (each for each in sets if all(np.shape(truth[name]) == np.shape(got[name]) for name in each)):
        tables = [{name: _as_table(side[name], axis) for name, axis in axes.items()} for side in (truth, got)]
        nearest, is_near = _nearest(*(np.concatenate(list(each.values()), 2, dtype=float) for each in tables))
        for name in axes:
            ordered = np.take_along_axis(tables[1][name], nearest[..., None], 1)
            got[name] = np.where(is_near[..., None], ordered, tables[0][name]).reshape(truth[name].shape)
            found[name] = is_near
    return got, found


def _as_table(array: np.ndarray, axis: int) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


def _nearest(truth: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of [batch, rows, columns]: the nearest row of `got`, and whether that is near enough."""
    total, worst = np.zeros((2, *truth.shape[:2], got.shape[1]), np.float32)
    for right, mine in zip(np.moveaxis(truth, 2, 0), np.moveaxis(got, 2, 0)):
        is_label = np.array_equal(right, np.rint(right))
        reach = 0.5 if is_label else _NEAR * span_of(right)
        apart = np.nan_to_num(abs(right[:, :, None] - mine[:, None]) / reach, nan=1e3).clip(max=1e3)
        total += np.square(apart)
        np.maximum(worst, apart, out=worst, casting="unsafe")
    nearest = np.where(worst < 1, total, np.inf).argmin(2)
    return nearest, worst.min(2) < 1

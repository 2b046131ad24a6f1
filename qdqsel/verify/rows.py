"""Outputs whose rows the model chose, by a TopK or a filter. Near ties change which, so rows are matched first."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import attribute, op_of, operand, rank_of, shape_of, size_of, static_shape
from qdqsel.runtime.comparator import span_of
from qdqsel.runtime.feeds import Feed

_NEAR = 0.1  # of a column's range: the furthest that a row may lie from the one that it is taken for
_MOST_PAIRS = 1 << 26  # of rows, in one sample

_TIE = 0.1  # of the best score: rows that lie nearer than this may change places
_DRIFT = 0.1  # of the rows: how far one may move, as others before it are kept or dropped


class RowSet(NamedTuple):
    axes: Mapping[str, int]  # outputs whose rows belong together, each with the axis that counts them
    scores: str  # the tensor that they are sorted by, if any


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
    return [
        RowSet(axes, (node.outputs[0].name or "") * attribute(node, "sorted", 1)) for (node, _), axes in sets.items()
    ]


def _holding(graph: ir.Graph, sources: Sequence[ir.Value], rows: int) -> set[ir.Value]:
    """The values that follow from the sources and keep an axis for their rows all the way."""
    found = set(sources)
    for node in (node for node in graph if not found.isdisjoint(node.inputs)):
        moves = node.op_type in MOVERS
        found.update(v for v in node.outputs if rows in (static_shape(v) or ()) or (moves and size_of(v) % rows == 0))
    return found


def aligned(sets: Sequence[RowSet], truth: Feed, got: Feed) -> tuple[Feed, dict[str, np.ndarray]]:
    """`got` with its rows in the truth's order, and by output, which of those it has. Any other is filled in.

    If `truth` holds the scores, a row also has to be in its place, or in that of a near tie.
    """
    got, found = dict(got), {}
    for axes, scores in sets:
        if any(np.shape(truth[name]) != np.shape(got[name]) for name in axes):
            continue
        tables = [{name: _as_table(side[name], axis) for name, axis in axes.items()} for side in (truth, got)]
        right, mine = (np.concatenate(list(each.values()), 2, dtype=float) for each in tables)
        nearest, is_near = _nearest(right, mine)
        in_place = _in_place(truth[scores], nearest) if scores in truth and truth[scores].size == nearest.size else True
        for name in axes:
            ordered = np.take_along_axis(tables[1][name], nearest[..., None], 1)
            got[name] = np.where(is_near[..., None], ordered, tables[0][name]).reshape(truth[name].shape)
            found[name] = is_near & in_place
    return got, found


def _in_place(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    scores = np.nan_to_num(scores.reshape(places.shape).astype(float), posinf=0, neginf=0)
    return abs(np.take_along_axis(scores, places, 1) - scores) <= _TIE * abs(scores).max(1, keepdims=True)


def kept_rows(truth: np.ndarray, got: np.ndarray, axis: int, in_order: bool) -> np.ndarray:
    """For an output whose length depends on data: whether each row is found, and a miss for each row too many."""
    others = {each.shape[:axis] + each.shape[axis + 1 :] for each in (truth, got)}
    is_table = len(others) == 1 and truth.ndim == got.ndim > axis
    right, mine = (np.moveaxis(each, axis, 0) if is_table else each.ravel() for each in (truth, got))
    extra = np.zeros(max(len(mine) - len(right), 0), bool)
    if not (right.size and mine.size):
        return np.full(max(len(right), len(mine)), right.shape == mine.shape)
    if right.dtype.kind not in "biuf":
        return np.concatenate([np.isin(right, mine).reshape(len(right), -1).all(1), extra])
    right, mine = (each.reshape(1, len(each), -1).astype(float) for each in (right, mine))
    if right.size * mine.shape[1] > _MOST_PAIRS:  # such as sound, which can only be compared in step
        if right.shape != mine.shape:
            return np.zeros(0, bool)
        return (abs(right - mine) <= _NEAR * span_of(right)).all(2)[0]
    reach = abs(right.shape[1] - mine.shape[1]) + 2 + _DRIFT * right.shape[1] if in_order else math.inf
    return np.concatenate([_nearest(right, mine, reach)[1][0], extra])


def _as_table(array: np.ndarray, axis: int) -> np.ndarray:
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)


def _nearest(truth: np.ndarray, got: np.ndarray, places: float = math.inf) -> tuple[np.ndarray, np.ndarray]:
    """For each row of [batch, rows, columns]: the nearest row of `got` within so many places, and if that is near."""
    total, worst = np.zeros((2, *truth.shape[:2], got.shape[1]), np.float32)
    moved = abs(np.arange(truth.shape[1])[:, None] - np.arange(got.shape[1]))
    worst[:, moved > places] = np.inf
    for right, mine in zip(np.moveaxis(truth, 2, 0), np.moveaxis(got, 2, 0)):
        is_label = np.array_equal(right, np.rint(right))
        reach = 0.5 if is_label else _NEAR * span_of(right)
        apart = np.nan_to_num(abs(right[:, :, None] - mine[:, None]) / reach, nan=1e3).clip(max=1e3)
        total += np.square(apart)
        np.maximum(worst, apart, out=worst, casting="unsafe")
    nearest = np.where(worst < 1, total + 1e-9 * moved, np.inf).argmin(2)  # of equal rows, the one in its own place
    return nearest, worst.min(2) < 1

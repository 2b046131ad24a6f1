"""Ops on tensors of a rank that the HTP does not take, done on views of lower rank.

Each result is reshaped back to its full rank. The reader's own reshape then cancels that one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.ops import BROADCASTING, PER_CHANNEL, REDUCTIONS, RESHAPES, UNARY
from qdqsel.htp.kernels import MAX_RANK

_ALONG_LAST_AXIS = ("Softmax", "LogSoftmax", "LpNormalization", "TopK")  # unless they name another


def _around(x: Term, axis: int) -> Term:
    """The value as [before, axis, after]."""
    axis %= x.rank
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


def along(x: Term, axis: int, change: Callable[[Term], Term]) -> Term:
    """Change one axis, on a view of rank 3 that has it in the middle."""
    changed = change(_around(x, axis))
    return changed.reshape(*(changed.shape[1] if n == axis % x.rank else size for n, size in enumerate(x.shape)))


def _coalesced(inputs: Sequence[Term], shape: tuple[int, ...], kept: int = 0) -> list[Term]:
    """Merge neighbouring axes along which every input broadcasts alike. The last `kept` axes stay as they are."""
    shapes = [(1,) * (len(shape) - x.rank) + x.shape for x in inputs]
    axes = [axis for axis in range(len(shape) - kept) if shape[axis] != 1]
    runs = [list(run) for _, run in itertools.groupby(axes, lambda axis: [each[axis] == 1 for each in shapes])]
    if len(runs) + kept >= MAX_RANK:  # some ops stop at rank 4
        full = [(*shape[: len(shape) - kept], *each[len(shape) - kept :]) for each in shapes]
        return _coalesced([_expanded(x, each) for x, each in zip(inputs, full)], shape, kept)
    merged = [[math.prod(each[axis] for axis in run) for run in runs] for each in shapes]
    return [x.reshape(*head, *each[len(shape) - kept :]) for x, head, each in zip(inputs, merged, shapes)]


def _expanded(x: Term, shape: Sequence[int]) -> Term:
    x = x.reshape(*(1,) * (len(shape) - x.rank), *x.shape)
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:  # repeat the axis, as Expand and Tile both do
            x = along(x, axis, lambda view, size=size: view.take(np.arange(size) % view.shape[1], 1))  # type: ignore[misc]
    return x


def _transposed(x: Term, perm: Sequence[int]) -> Term:
    order = [axis for axis in perm if x.shape[axis] != 1]
    ranks = [sorted(order).index(axis) for axis in order]
    runs = [
        [order[n] for n, _ in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])
    ]
    current = sorted(runs)
    sizes = {run[0]: math.prod(x.shape[axis] for axis in run) for run in runs}
    if len(runs) <= MAX_RANK:
        return x.reshape(*(sizes[run[0]] for run in current)).transpose(*map(current.index, runs))
    for position, run in enumerate(runs):  # bring one run at a time to its place
        found = current.index(run)
        parts = (current[:position], current[position:found], [run], current[found + 1 :])
        x = x.reshape(*(math.prod(sizes[each[0]] for each in part) for part in parts)).transpose(0, 2, 1, 3)
        current.insert(position, current.pop(found))
    return x


def _sliced(x: Term, starts: Term, ends: Term, axes: Term | None = None, steps: Term | None = None) -> Term:
    count = starts.size
    listed = [
        range(count) if axes is None else axes.array,
        starts.array,
        ends.array,
        steps.array if steps else [1] * count,
    ]
    for axis, *bounds in zip(*listed):
        x = along(x, axis, lambda view, bounds=bounds: view.apply("Slice", bounds[:1], bounds[1:2], [1], bounds[2:]))  # type: ignore[misc]
    return x


def _reduced(e: Emitter, x: Term, axes: Term | None = None) -> Term:
    reduced = range(x.rank) if axes is None or not axes.size else sorted(axes.array % x.rank)
    rows = _transposed(x, [*(axis for axis in range(x.rank) if axis not in reduced), *reduced])
    return e.again(rows.reshape(e.result.size, -1), [1])[0]


def _lowered(e: Emitter, op: str, inputs: Sequence[Any], given: dict[str, Any]) -> Sequence[Term]:
    x, shape = inputs[0], e.result.shape
    if op in RESHAPES:
        return [x]
    if op in PER_CHANNEL:
        return e.again(x.reshape(*x.shape[:2], -1, x.shape[-1]), *inputs[1:])
    if op in UNARY or op in ("Cast", "IsNaN"):
        return e.again(x.reshape(-1, x.shape[-1]), *inputs[1:])
    if op == "PRelu":
        return [e.where(x < 0, x * inputs[1], x)]
    if op in BROADCASTING:
        return e.again(*_coalesced(inputs, shape))
    if op == "MatMul":
        if inputs[1].rank <= 2:
            return [x.reshape(-1, x.shape[-1]) @ inputs[1]]
        if x.rank == 1:
            raise Unbuildable("a vector times a tensor above rank 5")
        return e.again(*_coalesced(inputs, shape, kept=2))
    if op in REDUCTIONS:
        return [_reduced(e, *inputs)]
    if op == "Transpose":
        return [_transposed(x, given.get("perm") or range(x.rank)[::-1])]
    if op == "Slice":
        return [_sliced(*inputs)]
    if op in ("Expand", "Tile"):
        return [_expanded(x, shape)]
    axis = given.get("axis", -1 if op in _ALONG_LAST_AXIS else 0)
    if op == "Concat":
        return e.again(*(_around(part, axis) for part in inputs), axis=1)
    return e.again(_around(x, axis), *(each and each.reshape(-1) for each in inputs[1:]), axis=1)


@builds("lower_rank")
def lower_rank(e: Emitter, *inputs: Term | None, **given: Any) -> list[Term]:
    results = _lowered(e, e.node.op_type, inputs, given)
    return [result.reshape(*e.term(old).shape) for result, old in zip(results, e.node.outputs)]

"""Reductions and running sums, from ReduceSum, ReduceMax and elementwise ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from qdqsel.builders.elementwise import exp, log, sqrt
from qdqsel.builders.linear import mix_along
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term

_LEAST = 2.0**-14  # the smallest normal fp16
_MATRIX_LENGTH = 1024  # its triangle is then a million weights


def _sum(x: Term, axes: Sequence[int]) -> Term:
    return x.reduce("ReduceSum", axes)


def _l2(x: Term, axes: Sequence[int]) -> Term:
    """Scaled by the largest element, so that no square overflows."""
    peak = abs(x).reduce("ReduceMax", axes).apply("Max", _LEAST)
    unit = (x / peak).within(-1, 1)
    return sqrt(_sum(unit * unit, axes)) * peak


def _log_sum_exp(x: Term, axes: Sequence[int]) -> Term:
    peak = x.reduce("ReduceMax", axes)
    return log(_sum(exp((x - peak).within(-math.inf, 0)), axes)) + peak


def _product(x: Term, axes: Sequence[int]) -> Term:
    """Half times half, until one is left."""
    for axis in axes:
        while (size := x.shape[axis]) > 1:
            half = size // 2
            pairs = x.slice(axis, 0, half) * x.slice(axis, half, 2 * half)
            x = x.e.concat([pairs, x.slice(axis, size - 1, size)], axis) if size % 2 else pairs
    return x


_REDUCTIONS: dict[str, Callable[[Term, Sequence[int]], Term]] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": _l2,
    "ReduceLogSum": lambda x, axes: log(_sum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: x.reduce("ReduceMax", axes),
    "ReduceMean": lambda x, axes: x.reduce("ReduceMean", axes),
    "ReduceMin": lambda x, axes: x.reduce("ReduceMin", axes),
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


@builds(*_REDUCTIONS)
def reduce(e: Emitter, x: Term, axes: Term | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Term:
    listed = [] if axes is None else axes.array.ravel().tolist()
    reduced = listed or ([] if noop_with_empty_axes else list(range(x.rank)))
    longer = [axis for axis in reduced if x.shape[axis] != 1]  # the HTP miscomputes the others, which change nothing
    return _REDUCTIONS[e.node.op_type](x, longer).reshape(*e.result.shape)


@builds("LogSoftmax")
def log_softmax(_: Emitter, x: Term, *, axis: int = -1) -> Term:
    return (x - _log_sum_exp(x, [axis])).within(-math.inf, 0)


@builds("CumSum", "CumProd")
def cumulative(e: Emitter, x: Term, along: Term, *, exclusive: int = 0, reverse: int = 0) -> Term:
    """One triangular product; or for integers and long axes, log n shifted additions or products."""
    axis = along.array.item() % x.rank
    size, multiplies = x.shape[axis], e.node.op_type == "CumProd"
    if x.dtype.kind == "f" and not multiplies and size <= _MATRIX_LENGTH:
        earlier = np.tri(size, k=-exclusive)
        return mix_along(x, axis, earlier.T if reverse else earlier)

    def shifted(y: Term, by: int) -> Term:
        fill = e.const(np.full([by if n == axis else each for n, each in enumerate(y.shape)], multiplies, y.dtype))
        return e.concat([y.slice(axis, by, size), fill] if reverse else [fill, y.slice(axis, 0, size - by)], axis)

    x = shifted(x, 1) if exclusive else x
    for power in range((size - 1).bit_length()):
        x = x.apply("Mul" if multiplies else "Add", shifted(x, 1 << power))
    return x

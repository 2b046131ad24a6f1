"""Pooling, one spatial axis at a time: a window's maximum and its sum both separate."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qdqsel.builders.linear import mix_along
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.windows import Windows, windows


@builds("MaxPool")
def max_pool(e: Emitter, x: Term, *, storage_order: int = 0, **_: Any) -> list[Term | None]:
    """Build a MaxPool from its taps. One in the padding reads another of its window, which leaves the maximum."""
    where = None
    if e.wants(1):
        plane = math.prod(x.shape[2:])
        inside = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
        where = e.const(np.arange(0, x.size, plane).reshape(*x.shape[:2], *[1] * inside.ndim) + inside, np.int32)
    for each in reversed(windows(e.node)):
        axis, taps = each.axis, each.taps
        real = (taps >= 0) & (taps < each.size)
        if not real.any(1).all():
            raise Unbuildable("a window lies wholly in the padding")
        first, *others = np.where(real, taps, np.take_along_axis(taps, real.argmax(1)[:, None], 1)).T
        best, best_where = x.take(first, axis), where and where.take(first, axis)
        for tap in others:
            candidate = x.take(tap, axis)
            if where is not None:
                best_where = e.where(candidate > best, where.take(tap, axis), best_where)
            best = best.apply("Max", candidate)
        x, where = best, best_where
    return [x, where and where.cast(np.int64)]


def _membership(along: Windows) -> np.ndarray:
    """[window, position]: 1 where the window holds that position of the input."""
    return (along.taps[:, :, None] == np.arange(along.size)).sum(1).astype(float)


@builds("AveragePool")
def average_pool(e: Emitter, x: Term, *, count_include_pad: int = 0, **_: Any) -> Term:
    for each in reversed(windows(e.node)):
        members = _membership(each)
        counted = each.taps < each.size + each.after if count_include_pad else members
        x = mix_along(x, each.axis, members / np.maximum(counted.sum(1, keepdims=True), 1))
    return x


@builds("LpPool")
def lp_pool(e: Emitter, x: Term, *, p: int = 2, **_: Any) -> Term:
    total = abs(x).apply("Pow", p)
    for each in reversed(windows(e.node)):
        total = mix_along(total, each.axis, _membership(each))
    return total.within(0, math.inf).apply("Pow", 1 / p)


@builds("GlobalLpPool")
def global_lp_pool(_: Emitter, x: Term, *, p: int = 2) -> Term:
    return abs(x).apply("Pow", p).reduce("ReduceSum", range(2, x.rank)).apply("Pow", 1 / p)

"""Pooling, one spatial axis at a time: a window's maximum and its sum both separate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qdqsel.builders.linear import mix_along
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable


def _windows(
    e: Emitter,
    x: Term,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,  # already in the result's shape
) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """From the last axis to the first: [position, tap] indices, which are inside, and which are inside the padding."""
    spatial = len(kernel_shape)
    for n in reversed(range(spatial)):
        size, count = x.shape[2 + n], e.result.shape[2 + n]
        stride, dilation = (strides or [1] * spatial)[n], (dilations or [1] * spatial)[n]
        before, after = (pads or [0] * 2 * spatial)[n::spatial]
        if auto_pad.startswith("SAME"):
            total = max((count - 1) * stride + (kernel_shape[n] - 1) * dilation + 1 - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        taps = np.arange(count)[:, None] * stride + np.arange(kernel_shape[n]) * dilation - before
        yield 2 + n, taps, (taps >= 0) & (taps < size), taps < size + after


@builds("MaxPool")
def max_pool(e: Emitter, x: Term, *, storage_order: int = 0, **window: Any) -> list[Term | None]:
    """A tap in the padding reads another tap of its window instead, which cannot change the maximum."""
    where = None
    if e.wants(1):
        plane = math.prod(x.shape[2:])
        inside = np.arange(plane).reshape(x.shape[2:], order="F" if storage_order else "C")
        where = e.const(np.arange(0, x.size, plane).reshape(*x.shape[:2], *[1] * inside.ndim) + inside, np.int32)
    for axis, taps, real, _ in list(_windows(e, x, **window)):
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


def _membership(taps: np.ndarray, size: int) -> np.ndarray:
    return (taps[:, :, None] == np.arange(size)).sum(1).astype(float)


@builds("AveragePool")
def average_pool(e: Emitter, x: Term, *, count_include_pad: int = 0, **window: Any) -> Term:
    for axis, taps, real, padded in list(_windows(e, x, **window)):
        counts = (padded if count_include_pad else real).sum(1, keepdims=True)
        x = mix_along(x, axis, _membership(taps, x.shape[axis]) / np.maximum(counts, 1))
    return x


@builds("LpPool")
def lp_pool(e: Emitter, x: Term, *, p: int = 2, **window: Any) -> Term:
    total = abs(x).apply("Pow", p)
    for axis, taps, _, _ in _windows(e, x, **window):
        total = mix_along(total, axis, _membership(taps, x.shape[axis]))
    return total.within(0, math.inf).apply("Pow", 1 / p)


@builds("GlobalLpPool")
def global_lp_pool(_: Emitter, x: Term, *, p: int = 2) -> Term:
    return abs(x).apply("Pow", p).reduce("ReduceSum", range(2, x.rank)).apply("Pow", 1 / p)

"""GridSample in every mode and rank: one Gather of all the taps, then a weighted sum.

Indices are computed in int32, which is exact. Only the weights are real numbers.
"""

from __future__ import annotations

import math

import numpy as np

from qdqsel.builders.integers import modulo, truncated
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term

_A = -0.75  # the cubic coefficient that ONNX prescribes
# A tap's weight is a polynomial in the position between two pixels. Rows are powers, highest first; columns are taps.
_KERNELS: dict[str, tuple[list[int], list[list[float]]]] = {
    "linear": ([0, 1], [[-1, 1], [1, 0]]),
    "cubic": (
        [-1, 0, 1, 2],
        [[_A, _A + 2, -_A - 2, -_A], [-2 * _A, -_A - 3, 2 * _A + 3, _A], [_A, 0, -_A, 0], [0, 1, 0, 0]],
    ),
}


def _as_int32(whole: Term) -> Term:
    """Quantized, a whole number may fall a step short, and truncating would then lose one."""
    return truncated(whole + whole.apply("Sign") * 0.5)


def _taps(position: Term, mode: str) -> tuple[Term, Term | None]:
    """[point, tap] pixel numbers along one axis, and their weights."""
    if mode == "nearest":
        return _as_int32(position.apply("Round")), None
    below = position.apply("Floor")
    fraction = (position - below).within(0, 1)
    offsets, (leading, *rest) = _KERNELS[mode]
    weights = position.e.const(leading, position.dtype)
    for coefficients in rest:
        weights = weights * fraction + np.array(coefficients)
    return _as_int32(below) + np.array(offsets), weights.within(-0.25, 1)


def _reflected(pixels: Term, size: int, align_corners: int) -> Term:
    period = max(2 * size - 2, 1) if align_corners else 2 * size
    folded = modulo(pixels, period)
    return pixels.e.where(folded < size, folded, (period if align_corners else period - 1) - folded)


def _outer(a: Term, b: Term, op: str) -> Term:
    """Every tap of `a` with every tap of `b`. Spelled out, since the HTP gets this broadcast wrong in integers."""
    first, second = np.indices((a.shape[1], b.shape[1])).reshape(2, -1)
    return a.take(first, 1).apply(op, b.take(second, 1))


@builds("GridSample")
def grid_sample(
    e: Emitter, x: Term, grid: Term, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Term:
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    points = grid.reshape(-1, len(sizes))
    rows = e.const(np.repeat(np.arange(batch), points.shape[0] // batch)[:, None], np.int32)
    weights = None
    for axis, size in enumerate(sizes):
        coordinate = points.slice(1, len(sizes) - 1 - axis, len(sizes) - axis)
        pixels, share = _taps(coordinate * ((size - align_corners) / 2) + (size - 1) / 2, mode)
        if padding_mode == "zeros":
            share = e.where((pixels >= 0) & (pixels < size), share or e.const(1, x.dtype), 0)
        elif padding_mode == "reflection":
            pixels = _reflected(pixels, size, align_corners)
        rows = _outer(rows * size, pixels.clip(0, size - 1), "Add")
        weights = share if weights is None or share is None else _outer(weights, share, "Mul")
    samples = x.reshape(batch, channels, math.prod(sizes)).T.reshape(-1, channels).take(rows.apply("Max", 0))
    if weights is not None:
        samples = (samples * weights.unsqueeze(2)).reduce("ReduceSum", [1])
    return samples.reshape(batch, -1, channels).T.reshape(*e.result.shape)


@builds("AffineGrid")
def affine_grid(e: Emitter, theta: Term, _: Term, *, align_corners: int = 0) -> Term:
    """Each pixel's centre (x, y, 1), from -1 to 1, times each matrix."""
    batch, *sizes, axes = e.result.shape
    ends = [1 if align_corners else 1 - 1 / size for size in sizes]
    centres = np.meshgrid(*(np.linspace(-end, end, size) for end, size in zip(ends, sizes)), indexing="ij")
    points = np.stack([*centres[::-1], np.ones(sizes)]).reshape(axes + 1, -1)
    return (theta.reshape(-1, axes + 1) @ points).reshape(batch, axes, -1).T.reshape(*e.result.shape)

"""Resize in every mode, one axis at a time: source pixels and weights are worked out here, and become constants."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from qdqsel.builders.linear import mix_along
from qdqsel.builders.rank import along
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.htp.kernels import MAX_RANK

_ROUNDING: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mode: str, size: int, count: int, scale: np.float32, crop: np.ndarray) -> np.ndarray:
    """Where each new pixel lies among the old ones. In float32, as ONNX Runtime has it, since ties depend on that."""
    x = np.arange(count, dtype=np.float32)
    centred = (x + 0.5) / scale - 0.5
    if mode == "asymmetric":
        return x / scale
    if mode == "tf_half_pixel_for_nn":
        return (x + 0.5) / scale
    if mode == "half_pixel_symmetric":
        return centred + size / 2 * (1 - count / (scale * size))
    if mode == "tf_crop_and_resize":
        start, end = crop * (size - 1)
        return start + x * (end - start) / (count - 1) if count > 1 else x + (start + end) / 2
    if count == 1 and mode != "half_pixel":
        return x
    return x * (size - 1) / (count - 1) if mode == "align_corners" else centred


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _weights(sources: np.ndarray, size: int, a: float | None, stretch: float, exclude_outside: bool) -> np.ndarray:
    """A row for each new pixel. `a` is the cubic coefficient, or None for linear. Antialiasing stretches it."""
    reach = math.ceil(2 * stretch)
    taps = np.floor(sources).astype(int)[:, None] + np.arange(-reach, reach + 1)
    distance = abs(taps - sources[:, None].astype(float)) / stretch
    weights = np.maximum(1 - distance, 0) if a is None else _cubic(distance, a)
    if exclude_outside:
        weights *= (taps >= 0) & (taps < size)
    matrix = np.zeros((len(sources), size))
    np.add.at(matrix, (np.arange(len(sources))[:, None], taps.clip(0, size - 1)), weights)
    totals = matrix.sum(1, keepdims=True)
    return matrix / np.where(totals == 0, 1, totals)


def _tap_by_tap(x: Term, axis: int, matrix: np.ndarray) -> Term:
    """Weighted sums along an axis without a MatMul, which the HTP gets wrong when its result is reshaped to rank 5."""
    taps = np.argsort(-abs(matrix), 1)[:, : np.count_nonzero(matrix, 1).max()]
    weights = np.take_along_axis(matrix, taps, 1)
    return along(
        x,
        axis,
        lambda view: functools.reduce(
            operator.add, (view.take(tap, 1) * weight[:, None] for tap, weight in zip(taps.T, weights.T))
        ),
    )


@builds("Resize")
def resize(
    e: Emitter,
    x: Term,
    roi: Term | None = None,
    scales: Term | None = None,
    sizes: Term | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Term:
    axes, shape = [axis % x.rank for axis in axes or range(x.rank)], e.result.shape
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    crops = roi.array.reshape(2, -1).T.astype(np.float32) if cropping and roi else np.tile([0, 1], (len(axes), 1))
    if scales is not None and scales.size:
        factors: np.ndarray = scales.array.astype(np.float32)
    elif sizes is not None:
        factors = sizes.array.astype(np.float32) / np.array([x.shape[axis] for axis in axes], np.float32)
        factors[:] = {"not_larger": factors.min(), "not_smaller": factors.max()}.get(keep_aspect_ratio_policy, factors)
    else:
        raise Unbuildable("it has neither scales nor sizes")
    outside = np.zeros((), bool)
    for axis, factor, crop in zip(axes, factors, crops):
        size = x.shape[axis]
        if factor == 1 and not cropping:
            continue
        sources = _sources(coordinate_transformation_mode, size, shape[axis], factor, crop)
        if cropping:
            outside = outside | ((sources < 0) | (sources > size - 1)).reshape(-1, *[1] * (x.rank - 1 - axis))
        if mode == "nearest":
            x = x.take(_ROUNDING[nearest_mode](sources).clip(0, size - 1), axis)
        else:
            a, stretch = cubic_coeff_a if mode == "cubic" else None, max(1 / factor, 1) if antialias else 1
            mix = _tap_by_tap if x.rank == MAX_RANK else mix_along
            x = mix(x, axis, _weights(sources, size, a, float(stretch), bool(exclude_outside)))
    return e.where(e.const(outside), extrapolation_value, x)

"""Ops that take a map apart into patches, or put patches back into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.builders.linear import mix_along
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable


@builds("Col2Im")
def col2im(
    e: Emitter, x: Term, image: Term, block: Term, *,
    dilations: Sequence[int] = (), pads: Sequence[int] = (), strides: Sequence[int] = (),
) -> Term:  # fmt: skip
    """Along each axis in turn, every (tap, block) is added to the pixel that it covers."""
    sizes, kernel = image.array.tolist(), block.array.tolist()
    spatial, matrices = len(sizes), []
    for n, (size, taps) in enumerate(zip(sizes, kernel)):
        stride, dilation = (strides or [1] * spatial)[n], (dilations or [1] * spatial)[n]
        before, after = (pads or [0] * 2 * spatial)[n::spatial]
        blocks = (before + size + after - dilation * (taps - 1) - 1) // stride + 1
        pixels = np.arange(taps)[:, None] * dilation + np.arange(blocks) * stride - before
        matrices.append((np.arange(size)[:, None] == pixels.ravel()).astype(float))
    counts = [matrix.shape[1] // taps for matrix, taps in zip(matrices, kernel)]
    paired = np.arange(math.prod(kernel + counts)).reshape(kernel + counts)
    paired = paired.transpose([axis for n in range(spatial) for axis in (n, spatial + n)])
    y = x.reshape(-1, paired.size).take(paired.ravel(), 1).reshape(-1, *(matrix.shape[1] for matrix in matrices))
    for axis, matrix in enumerate(matrices, 1):
        y = mix_along(y, axis, matrix)
    return y.reshape(*e.result.shape)


@builds("DeformConv")
def deform_conv(
    e: Emitter, x: Term, w: Term, offset: Term, bias: Term | None = None, mask: Term | None = None, *,
    dilations: Sequence[int] = (1, 1), group: int = 1, offset_group: int = 1, pads: Sequence[int] = (0, 0, 0, 0),
    strides: Sequence[int] = (1, 1), kernel_shape: Sequence[int] = (),
) -> Term:  # fmt: skip
    """GridSample reads every tap at its shifted place, and a 1 by 1 convolution sums the taps."""
    if x.rank != 4:
        raise Unbuildable("it is not 2-D")
    (batch, channels, *sizes), (rows, columns), taps = x.shape, e.result.shape[2:], math.prod(w.shape[2:])
    tap_y, tap_x, row, column = np.indices((*w.shape[2:], rows, columns)).reshape(4, -1)
    places = [tap * dilations[n] + at * strides[n] - pads[n] for n, tap, at in ((1, tap_x, column), (0, tap_y, row))]
    per_pixel = 2 / np.array(sizes[::-1])  # GridSample counts from -1 to 1, with x first
    shifts = offset.reshape(-1, 2, rows * columns).T.take([1, 0], 2).reshape(batch * offset_group, taps, -1, 2)
    grid = shifts * per_pixel + ((np.stack(places, -1) + 0.5) * per_pixel - 1).reshape(taps, -1, 2)
    read = x.reshape(batch * offset_group, -1, *sizes).apply("GridSample", grid)
    read = read * mask.reshape(batch * offset_group, 1, taps, -1) if mask else read
    return read.reshape(batch, channels * taps, rows, columns).apply(
        "Conv", w.reshape(w.shape[0], -1, 1, 1), bias, group=group
    )


@builds("MaxUnpool")
def max_unpool(e: Emitter, x: Term, indices: Term, shape: Term | None = None, **_: Any) -> Term:
    """A scatter into zeros, by positions in the whole flattened result."""
    zeros = e.const(np.zeros((e.result.size, 1), x.dtype))
    return zeros.apply("ScatterND", indices.reshape(-1, 1), x.reshape(-1, 1)).reshape(*e.result.shape)

"""Gemm and convolutions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.builders.rank import along
from qdqsel.builders.registry import builds
from qdqsel.graph.annotations import CARRIED_ENCODING
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import carried_encoding
from qdqsel.graph.windows import Windows, windows
from qdqsel.patterns.long_kernels import TAPS


@builds("Gemm")
def gemm(
    e: Emitter,
    a: Term,
    b: Term,
    c: Term | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Term:
    """alpha·A·B + beta·C. The linear form stays one FullyConnected, with the factors folded into its constants."""
    a, bias = a.T if transA else a, None if c is None or beta == 0 else c * beta
    if b.is_constant:
        b, alpha = b * alpha, 1
    if (b.is_constant or transB) and alpha == 1:
        columns = e.result.shape[1]
        if bias is not None and bias.is_constant and bias.shape[:-1] in ((), (1,)):
            return a.apply("Gemm", b, np.broadcast_to(bias.array.ravel(), columns), transB=transB)
        product = a.apply("Gemm", b, transB=transB)
    else:
        product = (a @ (b.T if transB else b)) * alpha
    return product if bias is None else product + bias


@builds("Conv", "ConvTranspose")
def convolution(
    e: Emitter, x: Term, w: Term, bias: Term | None = None, *, dilations: Sequence[int] = (), **_: Any
) -> list[Term]:
    """Rebuild a Conv. A dilated kernel becomes a larger one with zeros in it."""
    steps = dilations or [1] * (w.rank - 2)
    kernel = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], steps)]
    spread = np.zeros((*w.shape[:2], *kernel), w.dtype)
    spread[:, :, *(slice(None, None, step) for step in steps)] = w.array
    return e.again(x, _encoded_like(w, spread), bias, dilations=None, kernel_shape=kernel)


@builds("unstrided")
def unstrided(e: Emitter, x: Term, w: Term, bias: Term | None = None, **_: Any) -> Term:
    """At stride 1, of which every so many results are kept."""
    axes = windows(e.node)
    pads = [*(each.before for each in axes), *(each.after for each in axes)]
    (y,) = e.again(x, w, bias, strides=None, auto_pad=None, pads=pads)
    return _strided(y, axes)


@builds("padded_apart")
def padded_apart(e: Emitter, x: Term, w: Term, bias: Term | None = None, **_: Any) -> list[Term]:
    """Zeros are joined to both ends of the last axis, since a Pad would be folded back into the Conv."""
    *others, last = windows(e.node)
    before, after = (e.const(np.zeros((*x.shape[:-1], size), x.dtype)) for size in (last.before, last.after))
    pads = [*(each.before for each in others), 0, *(each.after for each in others), 0]
    return e.again(e.concat([before, x, after], x.rank - 1), w, bias, auto_pad=None, pads=pads)


@builds("without_output_padding")
def without_output_padding(
    e: Emitter, x: Term, w: Term, bias: Term | None = None, *, output_padding: Sequence[int], **form: Any
) -> Term:
    """Output padding only takes back some of the pads at the end. Where those are too few, it becomes a Conv."""
    before, after = np.reshape(form.get("pads") or [0] * 2 * len(output_padding), (2, -1))
    if (after < output_padding).any() or "output_shape" in form:
        return as_convolution(e, x, w, bias, **form)
    return e.again(x, w, bias, output_padding=None, pads=[*before.tolist(), *(after - output_padding).tolist()])[0]


@builds("as_scaling")
def as_scaling(e: Emitter, x: Term, w: Term, bias: Term | None = None, **_: Any) -> Term:
    """Rewrite a depthwise Conv of one tap as a multiplication by a number for each channel."""
    axes, by_channel = windows(e.node), (-1, *[1] * (x.rank - 2))
    if any(each.before or each.after for each in axes):
        raise Unbuildable("it is padded, and the HTP miscomputes a strided Slice after a Pad")
    y = _strided(x, axes) * w.reshape(*by_channel)
    return y if bias is None else y + bias.reshape(*by_channel)


def _strided(y: Term, axes: Sequence[Windows]) -> Term:
    for each in axes:
        y = y.slice(each.axis, 0, each.number * each.stride, each.stride)
    return y


@builds("as_convolution")
def as_convolution(
    e: Emitter,
    x: Term,
    w: Term,
    bias: Term | None = None,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    group: int = 1,
    **rest: Any,
) -> Term:
    """A ConvTranspose is a Conv by the flipped kernel, over an input with zeros between and around its elements."""
    if "output_shape" in rest or rest.get("auto_pad", "").startswith("SAME"):
        raise Unbuildable("its padding is implied")
    ones = [1] * (x.rank - 2)
    for axis, (stride, dilation, pad) in enumerate(zip(strides or ones, dilations or ones, pads or [0] * x.rank), 2):
        reach = (w.shape[axis] - 1) * dilation
        positions = np.arange(e.result.shape[axis] + reach) - reach + pad
        x = along(
            x, axis, functools.partial(_rows_or_zeros, rows=np.where(positions % stride, -1, positions // stride))
        )
    by_group = np.flip(w.array, tuple(range(2, w.rank))).reshape(group, -1, *w.shape[1:])
    kernel = by_group.swapaxes(1, 2).reshape(group * w.shape[1], -1, *w.shape[2:])
    return x.apply("Conv", _encoded_like(w, kernel), bias, dilations=dilations or None, group=group)


def _rows_or_zeros(view: Term, rows: np.ndarray) -> Term:
    before, size, after = view.shape
    zeros = view.e.const(np.zeros((before, 1, after), view.dtype))
    return view.e.concat([view, zeros], 1).take(np.where((rows < 0) | (rows >= size), size, rows), 1)


def _encoded_like(w: Term, array: np.ndarray) -> Term:
    """The weight's values, rearranged or among zeros, which every encoding holds."""
    weight = w.e.const(array)
    CARRIED_ENCODING.set(weight.value, carried_encoding(w.value))
    return weight


def mix_along(x: Term, axis: int, matrix: np.ndarray) -> Term:
    """Replace an axis by weighted sums over it. `matrix` has a row of weights for each new position."""
    if ((matrix == 1).sum(1) == 1).all() and np.count_nonzero(matrix) == len(matrix):
        return x.take(matrix.argmax(1), axis)

    def mixed(view: Term) -> Term:
        before, size, after = view.shape
        return (view.T.reshape(-1, size) @ matrix.T).reshape(before, after, -1).T

    return along(x, axis, mixed)


@builds("as_gemm")
def as_gemm(_: Emitter, a: Term, b: Term) -> Term:
    return a.apply("Gemm", b)


@builds("short_kernel")
def short_kernel(
    e: Emitter, x: Term, w: Term, bias: Term | None = None, *, matched: Windows, group: int = 1, **_: Any
) -> Term:
    """A long kernel as a short one over shifted copies of each channel. Taps that only meet padding are dropped."""
    first, last = max(matched.before - matched.number + 1, 0), min(matched.before + matched.size, matched.kernel)
    copies, width = -((first - last) // TAPS), matched.number + TAPS - 1
    taps = np.pad(w.array.reshape(*w.shape[:2], -1)[..., first:last], [(0, 0), (0, 0), (0, (first - last) % TAPS)])
    (batch, channels), lead = x.shape[:2], matched.before - first
    spare = max((copies - 1) * TAPS + width - lead - matched.size, 0)
    before, after = (e.const(np.zeros((batch, channels, size), x.dtype)) for size in (lead, spare))
    padded = e.concat([before, x.reshape(batch, channels, -1), after], 2)
    shifted = e.concat([padded.slice(2, n * TAPS, n * TAPS + width) for n in range(copies)], 2)
    kernel = _encoded_like(w, taps.reshape(len(taps), -1, TAPS))
    return shifted.reshape(batch, -1, width).apply("Conv", kernel, bias, group=group).reshape(*e.result.shape)

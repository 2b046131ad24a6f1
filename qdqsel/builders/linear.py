"""Gemm and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import grid_of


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


@builds("ConvTranspose")
def conv_transpose(
    e: Emitter, x: Term, w: Term, bias: Term | None = None, *, dilations: Sequence[int] = (), **_: Any
) -> list[Term]:
    """A dilated kernel is a larger kernel with zeros in it."""
    steps = dilations or [1] * (w.rank - 2)
    kernel = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], steps)]
    spread = np.zeros((*w.shape[:2], *kernel), w.dtype)
    spread[:, :, *(slice(None, None, step) for step in steps)] = w.array
    weight = e.const(spread)
    weight.value.meta["grid"] = grid_of(w.value)  # zero lies on every grid
    return e.again(x, weight, bias, dilations=None, kernel_shape=kernel)


def mix_along(x: Term, axis: int, matrix: np.ndarray) -> Term:
    """Replace an axis by weighted sums over it. `matrix` has a row of weights for each new position."""
    if ((matrix == 1).sum(1) == 1).all() and np.count_nonzero(matrix) == len(matrix):
        return x.take(matrix.argmax(1), axis)
    last = x.move_axis(axis, -1)
    mixed = last.reshape(-1, last.shape[-1]) @ matrix.T
    return mixed.reshape(*last.shape[:-1], len(matrix)).move_axis(-1, axis)

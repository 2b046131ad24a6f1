"""Rounding weights so that the errors cancel on real inputs, in the manner of GPTQ."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_BLOCK = 128  # rows whose errors are passed on in one product
_DAMPING = 0.02  # of the mean square input. It grows where there are fewer samples than weights to fit


class Sharing(NamedTuple):
    """How the rows of a weight can make up for each other's errors. It follows from the weight's inputs alone."""

    order: np.ndarray  # the strongest inputs first, while most rows can still help
    shares: np.ndarray  # [groups, rows, rows]: how much of each earlier row's error a row takes on


def sharing(moments: np.ndarray, seen: int) -> Sharing:
    """`moments` is the sum of x·xᵀ over the `seen` inputs of each group."""
    size, power = moments.shape[1], moments.diagonal(0, 1, 2)
    order, diagonal = np.argsort(-power.sum(0), kind="stable"), np.arange(size)
    damped = moments.take(order[::-1], 1).take(order[::-1], 2)
    damped[:, diagonal, diagonal] += (_DAMPING * max(size / seen, 1) * power.mean(1) + 1e-12)[:, None]
    factor = _cholesky_in_place(damped)
    factor /= factor.diagonal(0, 1, 2)[:, :, None].copy()
    return Sharing(order, np.ascontiguousarray(factor[:, ::-1, ::-1]))


def _cholesky_in_place(matrices: np.ndarray) -> np.ndarray:
    """Make the upper triangles U, with matrices = Uᵀ·U. numpy's own works in doubles, and takes five times as long."""
    for start in range(0, matrices.shape[1], _BLOCK):
        block = slice(start, start + _BLOCK)
        rows = matrices[:, block, start:] - matrices[:, :start, block].swapaxes(1, 2) @ matrices[:, :start, start:]
        corner = np.linalg.cholesky(rows[:, :, :_BLOCK].astype(float))
        matrices[:, block, start:] = np.linalg.inv(corner) @ rows
    return matrices


def compensated(weight: np.ndarray, scale: np.ndarray, limits: tuple[int, int], among: Sharing) -> np.ndarray:
    """Round each row after it has taken on what it can of the errors of the rows before it.

    `weight` is [groups, inputs, outputs], and `scale` broadcasts to one row of it.
    """
    size, shares, exact = weight.shape[1], among.shares, weight.take(among.order, 1)
    errors = np.zeros_like(exact)
    for start in range(0, size, _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + shares[:, block, :start] @ errors[:, :start]
        for n in range(start, min(start + _BLOCK, size)):
            aim = wanted[:, n - start, None] + shares[:, n, None, start:n] @ errors[:, start:n]
            errors[:, n, None] = exact[:, n, None] - np.rint(aim / scale).clip(*limits) * scale
    return (exact - errors).take(np.argsort(among.order), 1)

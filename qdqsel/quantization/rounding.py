"""Rounding weights so that the errors cancel on real inputs, in the manner of GPTQ."""

from __future__ import annotations

import numpy as np

_BLOCK = 128  # rows whose errors are passed on in one product
_DAMPING = 0.02  # of the mean square input. It grows where there are fewer samples than weights to fit


def compensated(
    weight: np.ndarray, scale: np.ndarray, limits: tuple[int, int], moments: np.ndarray, seen: int
) -> np.ndarray:
    """Each row is rounded after it has taken on what it can of the errors of the rows before it.

    `weight` is [groups, inputs, outputs], `scale` broadcasts to one row of it, and `moments` is the sum of x·xᵀ over
    the `seen` inputs of each group.
    """
    size, power = weight.shape[1], moments.diagonal(0, 1, 2)
    order = np.argsort(-power.sum(0), kind="stable")  # the strongest inputs first, while most rows can still help
    damping = _DAMPING * max(size / seen, 1) * power.mean(1) + 1e-12
    damped = moments[:, order][:, :, order] + damping[:, None, None] * np.eye(size, dtype=np.float32)
    # moments = U·D·Uᵀ, with U upper triangular. Row k of `shares` is column k of U.
    upper = np.linalg.cholesky(damped[:, ::-1, ::-1].astype(float))[:, ::-1, ::-1]
    shares = np.ascontiguousarray((upper / upper.diagonal(0, 1, 2)[:, None]).swapaxes(1, 2), np.float32)
    exact = weight[:, order]
    errors = np.zeros_like(exact)
    for start in range(0, size, _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[:, block] + shares[:, block, :start] @ errors[:, :start]
        for row in range(start, min(start + _BLOCK, size)):
            aim = wanted[:, [row - start]] + shares[:, row : row + 1, start:row] @ errors[:, start:row]
            errors[:, [row]] = exact[:, [row]] - np.clip(np.rint(aim / scale), *limits) * scale
    return (exact - errors)[:, np.argsort(order)]

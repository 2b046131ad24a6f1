"""Fourier transforms, as products with their cosines and sines."""

from __future__ import annotations

from typing import Any

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable

_LONGEST = 4096  # its matrix then has 32 million weights


def _transform(x: Term, length: int, bins: int, inverse: bool = False, window: np.ndarray | float = 1.0) -> Term:
    """The DFT of [rows, samples, 1 or 2], as [rows, bins, 2].

    Fewer samples than `length` count as padded with zeros.
    """
    if length > _LONGEST:
        raise Unbuildable(f"its transform is longer than {_LONGEST:,}")
    rows, samples, parts = x.shape
    turns = np.outer(np.arange(samples), np.arange(bins)) % length / length
    waves = np.exp((2j if inverse else -2j) * np.pi * turns) * np.reshape(window, (-1, 1)) / (length if inverse else 1)
    by_part = np.stack([waves, 1j * waves][:parts], 1)
    matrix = np.stack([by_part.real, by_part.imag], -1).reshape(samples * parts, bins * 2)
    return (x.reshape(rows, -1) @ matrix).reshape(rows, bins, 2)


@builds("DFT")
def dft(
    e: Emitter, x: Term, length: Term | None = None, axis: Term | None = None, *, inverse: int = 0, onesided: int = 0
) -> Term:
    along = (axis.array.item() if axis else -2) % x.rank
    lined, count = x.move_axis(along, -2), e.result.shape[along]
    size = length.array.item() if length else count if inverse and onesided else x.shape[along]
    rows = lined.reshape(-1, *lined.shape[-2:])
    if inverse and onesided:  # each bin but the first and the middle one also stands for its mirror image
        bins = np.arange(min(rows.shape[1], size // 2 + 1))
        y = _transform(rows.slice(1, 0, len(bins)), size, size, True, np.where(2 * bins % size, 2, 1)).slice(2, 0, 1)
    else:
        y = _transform(rows.slice(1, 0, size), size, count, bool(inverse))
    return y.reshape(*lined.shape[:-2], count, -1).move_axis(-2, along)


@builds("STFT")
def stft(
    e: Emitter, signal: Term, step: Term, window: Term | None = None, length: Term | None = None, **_: Any
) -> Term:
    batch, frames, bins, _parts = e.result.shape
    size = window.size if window else length.array.item() if length else signal.shape[1]
    positions = np.arange(frames)[:, None] * step.array.item() + np.arange(size)
    framed = signal.reshape(batch, signal.shape[1], -1).take(positions.ravel(), 1).reshape(batch * frames, size, -1)
    if window and not window.is_constant:
        framed, window = framed * window.unsqueeze(1), None
    return _transform(framed, size, bins, window=window.array if window else 1.0).reshape(*e.result.shape)

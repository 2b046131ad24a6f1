"""How far one array is from another, in the measures that people use."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qdqsel.runtime.feeds import Feed

_SILENCE = 1e-30  # stands in for the power of a signal of zeros
MOST_DB = 200.0  # what an exact result is reported as


def noise_ratio(truth: np.ndarray, got: np.ndarray) -> float:
    """Noise power over signal power. Infinite if the shapes differ, or if `got` is not finite."""
    if truth.shape != got.shape:
        return math.inf
    with np.errstate(all="ignore"):
        noise, signal = (float(np.square(each, dtype=float).sum()) for each in (truth - got, truth))
    return noise / max(signal, _SILENCE) if math.isfinite(noise) else math.inf


def decibels(noise: float) -> float:
    """A noise ratio as an SNR."""
    return min(-10 * math.log10(noise), MOST_DB) if noise else MOST_DB


def snr_db(truth: np.ndarray, got: np.ndarray) -> float:
    return decibels(noise_ratio(truth, got))


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    if not np.isfinite(b).all():
        return 0.0
    lengths = float(np.linalg.norm(a) * np.linalg.norm(b))
    return float(a @ b) / lengths if lengths else float(np.array_equal(a, b))


def joined(results: Sequence[Feed], name: str) -> np.ndarray:
    """One output of every sample, end to end. A sequence output counts as its tensors."""
    parts = [result[name] if isinstance(result[name], list) else [result[name]] for result in results]
    array = np.concatenate([np.ravel(each) for part in parts for each in part] or [np.zeros(0)])
    return array.astype(float) if array.dtype.kind == "f" else array

"""How far one array is from another, in the measures that people use."""

from __future__ import annotations

import math

import numpy as np

SILENCE = 1e-30  # stands in for the power of a signal of zeros

_LEAST_SPAN = 1e-4  # the provider's own tests take no range as narrower
MOST_DB = 200.0  # what an exact result is reported as


def noise_ratio(truth: np.ndarray, got: np.ndarray) -> float:
    """Noise power over signal power. Infinite if the shapes differ, or if `got` is not finite."""
    if truth.shape != got.shape:
        return math.inf
    with np.errstate(all="ignore"):
        noise, signal = (float(np.square(each, dtype=float).sum()) for each in (truth - got, truth))
    return noise / max(signal, SILENCE) if math.isfinite(noise) else math.inf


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


def span_of(numbers: np.ndarray) -> float:
    """The range that the numbers cover, zero included."""
    return max(float(numbers.max(initial=0) - numbers.min(initial=0)), _LEAST_SPAN)

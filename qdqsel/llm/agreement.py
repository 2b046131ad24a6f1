"""How well the quantized model agrees with the float one, gathered one slice of the vocabulary at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Agreement(NamedTuple):
    """How well a model agrees with the float one's next token, on held-out text."""

    top1: float
    kl: float
    tokens: int


def slice_summary(truth: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Seven figures for each token of a row, which are all that `agreement` needs of one slice's logits."""
    both = np.array([truth, got])
    peaks = both.max(2)
    shares = np.exp(both - peaks[..., None])
    masses = shares.sum(2)
    gap = (shares[0] * (both[0] - both[1])).sum(1) / masses[0]
    return np.vstack([both.argmax(2), peaks, peaks + np.log(masses), gap])


def agreement(summaries: np.ndarray) -> Agreement:
    choices, peaks, log_masses, (gaps,) = np.split(summaries.swapaxes(0, 1), [2, 4, 6])
    best, totals = peaks.argmax(1, keepdims=True), np.logaddexp.reduce(log_masses, 1)
    choices = np.take_along_axis(choices, best, 1)
    same = (best[0] == best[1]) & (choices[0] == choices[1])
    divergence = (np.exp(log_masses[0] - totals[0]) * gaps).sum(0) - totals[0] + totals[1]
    return Agreement(float(same.mean()), float(divergence.mean()), same.size)

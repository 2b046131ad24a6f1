"""How well the quantized model agrees with the float one, gathered one slice of the vocabulary at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Agreement(NamedTuple):
    """How well a model agrees with the float one's next token, on held-out text."""

    top1: float
    kl: float
    tokens: int
    perplexity: float
    float_perplexity: float


class Limits(NamedTuple):
    """The least share of equal choices, and the largest KL divergence."""

    top1: float
    kl: float

    def hold_for(self, found: Agreement) -> bool:
        return found.top1 >= self.top1 and found.kl <= self.kl


GOALS = {"int8": Limits(0.9, 0.05), "int4": Limits(0.7, 0.3)}  # short of these, a build tries more bits
FLOORS = {"int8": Limits(0.75, 0.2), "int4": Limits(0.6, 0.6)}  # short of these, it writes nothing


def slice_summary(truth: np.ndarray, got: np.ndarray, next_columns: np.ndarray) -> np.ndarray:
    """Nine figures for each token of a row, which are all that `agreement` needs of one slice's logits.

    `next_columns` says where the text's next tokens are. Those of another slice lie outside this one.
    """
    both = np.array([truth, got])
    peaks = both.max(2)
    shares = np.exp(both - peaks[..., None])
    masses = shares.sum(2)
    gap = (shares[0] * (both[0] - both[1])).sum(1) / masses[0]
    columns = next_columns.clip(0, truth.shape[1] - 1)
    next_logits = both[:, np.arange(len(truth)), columns] * (columns == next_columns)
    return np.vstack([both.argmax(2), peaks, peaks + np.log(masses), next_logits, gap])


def agreement(summaries: np.ndarray) -> Agreement:
    choices, peaks, log_masses, next_logits, (gaps,) = np.split(summaries.swapaxes(0, 1), [2, 4, 6, 8])
    best, totals = peaks.argmax(1, keepdims=True), np.logaddexp.reduce(log_masses, 1)
    choices = np.take_along_axis(choices, best, 1)
    same = (best[0] == best[1]) & (choices[0] == choices[1])
    divergence = (np.exp(log_masses[0] - totals[0]) * gaps).sum(0) - totals[0] + totals[1]
    in_float, quantized = np.exp((totals - next_logits.sum(1)).mean(1)).tolist()
    return Agreement(float(same.mean()), float(divergence.mean()), same.size, quantized, in_float)

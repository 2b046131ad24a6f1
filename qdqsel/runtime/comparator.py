"""How far an answer is from the right one. Gates, tuning and the exam all put their rules on these figures."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from qdqsel.runtime.feeds import Feed, joined

SILENCE = 1e-30  # stands in for the power of a signal of zeros
MOST_DB = 200.0  # what an exact result is reported as
_LEAST_SPAN = 1e-4  # the provider's own tests take no range as narrower


class Difference(NamedTuple):
    """Sums over the elements of two arrays. The noise is infinite if their shapes differ, or `got` is not finite."""

    signal: float  # the energy of the right answer
    noise: float  # of the error
    energy: float  # of the answer that was given
    size: float
    worst: float = 0.0  # the largest error, as a share of the range. For anything but reals, the share that is unequal

    @property
    def snr_db(self) -> float:
        return decibels(self.noise / max(self.signal, SILENCE))

    @property
    def cosine(self) -> float:
        if not (self.signal and self.energy and math.isfinite(self.noise)):
            return float(not self.noise)
        product = (self.signal + self.energy - self.noise) / 2
        return float(np.clip(product / math.sqrt(self.signal * self.energy), -1, 1))


def decibels(noise: float) -> float:
    """A ratio of noise to signal, as an SNR."""
    return min(-10 * math.log10(noise), MOST_DB) if noise else MOST_DB


def span_of(numbers: np.ndarray) -> float:
    """The range that the numbers cover, zero included."""
    return max(float(numbers.max(initial=0) - numbers.min(initial=0)), _LEAST_SPAN)


def signal_and_error(right: np.ndarray, got: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both in float64. A right answer of NaN does not count, and an infinite one need only stay beyond the rest."""
    right, got = np.asarray(right, float), np.asarray(got, float)
    with np.errstate(all="ignore"):
        if not (finite := np.isfinite(right)).all():
            ends = np.clip(right, right[finite].min(initial=0), right[finite].max(initial=0))
            counts = finite | (np.isinf(right) & ((got - ends) * np.sign(right) < 0))
            right, got = np.where(counts, ends, 0), np.where(counts, got, 0)
        error = got - right
    return right, np.where(np.isnan(error), np.inf, error)


def difference(right: np.ndarray, got: np.ndarray) -> Difference:
    """Compare two arrays of numbers, or of anything that can be equal."""
    right, got = np.asarray(right), np.asarray(got)
    if right.shape != got.shape:
        return Difference(1, math.inf, 0, 1, math.inf)
    unequal = float(np.mean(right != got)) if right.dtype.kind != "f" and right.size else None
    if right.dtype.kind not in "biuf":
        return Difference(right.size, right.size * (unequal or 0), right.size, right.size, unequal or 0)
    signal, error = (each.ravel() for each in signal_and_error(right, got))
    worst = float(abs(error).max(initial=0)) / span_of(signal) if unequal is None else unequal
    with np.errstate(over="ignore"):
        power, noise, energy = (float(each @ each) for each in (signal, error, signal + error))
    return Difference(power, noise, energy, signal.size, worst)


def snr_db(right: np.ndarray, got: np.ndarray) -> float:
    return difference(right, got).snr_db


def differences(right: Feed, got: Feed) -> dict[str, Difference]:
    """Compare each output of one sample. A sequence counts as its tensors, end to end."""

    def array(side: Feed, name: str) -> np.ndarray:
        return joined([side], name) if isinstance(side[name], list) else side[name]

    return {name: difference(array(right, name), array(got, name)) for name in right}


def worst_change(right: Feed, got: Feed) -> tuple[float, str]:
    """The largest error in one sample, and the output that has it."""
    return max((each.worst, name) for name, each in differences(right, got).items())


def poorest_db(right: Feed, got: Feed) -> float:
    """The SNR of one sample's poorest output. Integers that differ at all count as all noise."""
    found = differences(right, got)
    is_exact = {name: joined([right], name).dtype.kind != "f" for name in right}
    return min(decibels(bool(each.worst)) if is_exact[name] else each.snr_db for name, each in found.items())

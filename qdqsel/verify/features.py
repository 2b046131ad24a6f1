"""How much of each feature's variation survives. A feature is a column, a channel, or any other index along an axis.

One ratio of powers for a whole output hides a small column beside a large one, and a signal on top of an offset.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qdqsel.runtime.comparator import decibels, signal_and_error
from qdqsel.verify.outputs import LEAST_PROBABILITY, UNLIKE, Output

_NARROW = 32  # features. Up to here each may be a quantity of its own. More are parts of one thing, as in an embedding
_LONGEST = 4096  # a longer axis counts places, and not features
_FEWEST_NONZERO = 8  # values, without which a feature that is mostly zero counts as dead
_CONSTANT = 1e-6  # of its mean, or a tenth of that of the largest feature: a variation that is float32's own rounding
_SMALLEST_GROUP = 1 / 20  # of a wide axis. Fewer small features than this are merely quiet
_LOST = 0.9  # of a feature's variance, as noise
_STEPS = 4  # of the output's own encoding, under which no variation can be asked for
_LUCK = 1000  # how much n + 1 values may understate a variance: the (n / 2)th root of this
CONTRAST = None  # in place of an axis: the differences within each row of scores, by which a class is chosen


class Feature(NamedTuple):
    """One feature of an output, or a group of like size, and what it reached."""

    output: str
    axis: int | None
    indices: np.ndarray
    variance: float  # what its noise is measured against
    snr_db: float
    is_wide: bool

    @property
    def name(self) -> str:
        if self.axis is CONTRAST:
            return f"the differences between the scores in {self.output}"
        more = f" and {len(self.indices) - 1} like it" * (len(self.indices) > 1)
        return f"{self.output}[{':, ' * self.axis}{self.indices[0]}]{more}"

    def of(self, array: np.ndarray) -> np.ndarray:
        return _contrast(array) if self.axis is CONTRAST else array.take(self.indices, self.axis)


class _Sums(NamedTuple):
    """For each feature along one axis."""

    size: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    nonzero: np.ndarray
    probabilities: np.ndarray
    noise: np.ndarray


def _contrast(scores: np.ndarray) -> np.ndarray:
    return scores - scores.mean(-1, keepdims=True)


class FeatureMeter:
    """Gathers one real output's sums, sample by sample."""

    def __init__(self, output: Output) -> None:
        self._output, self._sums, self._varying = output, dict[int | None, np.ndarray](), set[int]()
        self._shape: tuple[int, ...] = ()  # of the last sample

    def add(self, truth: np.ndarray, got: np.ndarray) -> None:
        if isinstance(truth, list) or truth.shape != np.shape(got) or not truth.size:
            return
        right, error = signal_and_error(*(np.atleast_1d(self._output.as_reals(each)) for each in (truth, got)))
        self._shape = right.shape
        with np.errstate(all="ignore"):
            marked = self._output.probabilities(right.shape)
            terms = right, np.square(right), right != 0, marked, np.square(error)
            for axis, length in enumerate(right.shape):
                if length > _LONGEST or (axis in self._sums and self._sums[axis].shape[1] != length):
                    self._varying.add(axis)
                if axis not in self._varying:
                    others = tuple(n for n in range(right.ndim) if n != axis)
                    self._add(axis, [np.full(length, right.size / length), *(each.sum(others) for each in terms)])
            if (self._output.is_scores or right.ndim == 2) and right.shape[-1] > 1:
                size = right.size
                power, noise = (np.square(_contrast(each)).sum() for each in (right, error))
                self._add(CONTRAST, [[size], [0], [power], [size], [marked.sum()], [noise]])

    def _add(self, axis: int | None, sums: list) -> None:
        self._sums[axis] = self._sums.get(axis, 0) + np.array(sums, float)

    def features(self, spread_of: FeatureMeter | None = None) -> Iterator[Feature]:
        """Each feature that varies. `spread_of` has seen more samples, and says how much."""
        known = spread_of or self
        for axis in (axis for axis in self._sums if axis in known._sums and axis not in known._varying | self._varying):
            own, sums = _Sums(*self._sums[axis]), _Sums(*known._sums[axis])
            noise, variance = np.nan_to_num(own.noise / own.size, nan=np.inf), self._variances(sums)
            is_wide = self._is_wide(axis)
            live = np.flatnonzero(variance)
            for group in _groups(live, variance) if is_wide else live[:, None]:
                against = np.maximum(variance[group], usual := float(variance[group].mean()))
                with np.errstate(over="ignore"):  # a ruined answer has infinite noise
                    share, shares = noise[group].mean() / usual, noise[group] / against
                yield Feature(self._output.name, axis, group, usual, decibels(share), is_wide)
                if len(group) > 1 and shares.max() > _LOST:
                    n = shares.argmax()
                    yield Feature(self._output.name, axis, group[n : n + 1], against[n], decibels(shares[n]), is_wide)

    def _is_wide(self, axis: int | None) -> bool:
        """Whether an axis is read as a whole. A batch, or an axis of 1, is as wide as what it holds."""
        if axis is CONTRAST:
            return self._shape[-1] > _NARROW
        return (math.prod(self._shape) if axis == 0 or self._shape[axis] == 1 else self._shape[axis]) > _NARROW

    def _variances(self, sums: _Sums) -> np.ndarray:
        """What each feature is measured against: its variance, as far as so few values show it. Zero if it has none."""
        mean = sums.total / sums.size
        variance = np.nan_to_num(sums.squares / sums.size - np.square(mean), posinf=0).clip(0)
        is_dead = sums.nonzero < np.minimum(_FEWEST_NONZERO, sums.size / 2)
        is_constant = np.sqrt(variance) <= _CONSTANT * np.maximum(abs(mean), np.sqrt(variance.max()) / 10)
        step = self._output.encoding.step if self._output.encoding else 0
        least = np.where(sums.probabilities == sums.size, LEAST_PROBABILITY, _STEPS * step)
        likely = variance * _LUCK ** (2 / np.maximum(sums.size - 1, 1))
        return np.where(is_dead | is_constant, 0, np.maximum(likely, np.square(least)))


def _groups(features: np.ndarray, variance: np.ndarray) -> list[np.ndarray]:
    """Split features where their sizes leave a gap, the largest first."""
    ordered, groups = features[np.argsort(-variance[features], kind="stable")], list[np.ndarray]()
    gaps = np.flatnonzero(variance[ordered[:-1]] > UNLIKE**2 * variance[ordered[1:]]) + 1
    for group in filter(len, np.split(ordered, gaps)):
        is_quiet = groups and len(group) < _SMALLEST_GROUP * len(variance)
        groups.append(np.concatenate([groups.pop(), group]) if is_quiet else group)
    return groups

"""Labels, flags and decisions, counted by class, since one share for all hides a rare class that is never given."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

_CHANCE = 0.05  # a miss that luck explains less often than this is real
_CHANCE_BY_CLASS = 0.001  # there are many classes, and each has a chance to be unlucky
_MOST_MISSED = 0.5
_MOST_CLASSES = 1024  # in one sample. More are positions, of which none is a class


def is_beyond_chance(missed: float, trials: int, allowed: float, chance: float = _CHANCE) -> bool:
    """Whether so large a share of misses would hardly come about, if the true share were the allowed one."""
    misses = np.arange(round(missed * trials), trials + 1)
    if missed <= allowed or not 0 < allowed < 1:
        return missed > allowed
    log_factorial = np.concatenate([[0], np.log(np.arange(1, trials + 1)).cumsum()])
    ways = log_factorial[trials] - log_factorial[misses] - log_factorial[trials - misses]
    return bool(np.exp(ways + misses * math.log(allowed) + (trials - misses) * math.log1p(-allowed)).sum() < chance)


class WrongClass(NamedTuple):
    label: object
    is_missed: bool  # or else it is given where it should not be
    share: float


class ClassMeter:
    """Counts one output's classes, sample by sample."""

    def __init__(self) -> None:
        self._counts = defaultdict[tuple[object, bool], np.ndarray](lambda: np.zeros(2))

    def add(self, truth: np.ndarray, got: np.ndarray) -> None:
        if truth.shape != got.shape:
            return
        for is_missed, side in ((True, truth), (False, got)):
            labels, which, counts = np.unique(side.ravel(), return_inverse=True, return_counts=True)
            wrong = np.bincount(which, (truth != got).ravel(), len(labels))
            for label, total, misses in zip(labels.tolist(), counts, wrong) if len(labels) <= _MOST_CLASSES else ():
                # Neighbours in one sample fail together, so n of them count as only the root of n trials.
                self._counts[label, is_missed] += np.array([misses, total]) / math.sqrt(total)

    def wrong_class(self) -> WrongClass | None:
        """A class that is mostly missed, or mostly given falsely, if there is one."""
        found = (
            WrongClass(*key, misses / trials)
            for key, (misses, trials) in self._counts.items()
            if is_beyond_chance(misses / trials, round(trials), _MOST_MISSED, _CHANCE_BY_CLASS)
        )
        return max(found, key=lambda each: (each.is_missed, each.share), default=None)

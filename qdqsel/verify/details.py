"""What one figure for a whole output hides: its poorest features, and its rare classes."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from qdqsel.runtime.feeds import Feed, joined
from qdqsel.verify.classes import ClassMeter, WrongClass
from qdqsel.verify.features import Feature, FeatureMeter
from qdqsel.verify.outputs import CHOICES, Kind, Output

_CLEAR = 0.1  # from an even chance. A probability nearer to it than this may fall either way
# Decibels. Under these a result is refused. The features of a wide axis are read together, and need less.
_LEAST_DB, _LESS_IF_WIDE = 10.0, 7.0


def needed_db(feature: Feature, narrow_db: float = _LEAST_DB) -> float:
    return narrow_db - _LESS_IF_WIDE * feature.is_wide


class Details:
    """The features and classes of some outputs, which tuning and the exam both gather."""

    def __init__(self, outputs: Iterable[Output]) -> None:
        self._outputs = list(outputs)
        self._features = {each.name: FeatureMeter(each) for each in self._outputs if each.kind is Kind.REAL}
        self._classes = {each.name: ClassMeter() for each in self._outputs}

    def add(self, truth: Feed, got: Feed) -> None:
        for output in self._outputs:
            right, mine = truth[name := output.name], got[name]
            if output.kind in CHOICES:
                self._classes[name].add(joined([truth], name), joined([got], name))
            elif output.kind is Kind.REAL and not isinstance(right, list) and right.shape == np.shape(mine):
                self._features[name].add(right, mine)
                if (marked := output.probabilities(right.shape)).any():
                    clear = marked & (abs(right - 0.5) > _CLEAR)
                    self._classes[name].add(right[clear] > 0.5, mine[clear] > 0.5)

    def features(self, spread_of: Details | None = None) -> list[Feature]:
        """All features, the furthest from what they need first. `spread_of` has seen more samples."""
        known = (spread_of or self)._features
        found = (feature for name, meter in self._features.items() for feature in meter.features(known[name]))
        return sorted(found, key=lambda each: each.snr_db - needed_db(each))

    def wrong_classes(self) -> dict[str, WrongClass]:
        return {name: found for name, meter in self._classes.items() if (found := meter.wrong_class())}

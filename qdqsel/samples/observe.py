"""Calibration: watching values on the CPU while the samples run. Memory does not depend on their number."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.graph.encodings import Interval
from qdqsel.graph.lineage import TRIP_LIMIT_HIT, lineage
from qdqsel.graph.qdq import real_inputs, real_outputs
from qdqsel.graph.values import is_constant
from qdqsel.runtime.cpu import watch, watch_in_stretches
from qdqsel.runtime.feeds import Feed, State

_BINS_PER_OCTAVE, _OCTAVES = 8, 40  # magnitudes from 2^-40 to 2^40
_MOST_PEAKS = 64
_RARE = 1e-4  # the share of new inputs that may pass a range
_LIGHT_TAIL = 0.05  # of the exponent: about what the peaks of a normal distribution give, and those fall off faster
_SPIKE = 4  # times the peak that a quarter of the samples pass
MOST_HEADROOM = 12  # times a range, which costs 3.6 of 16 bits
_BINS = 2 * _OCTAVES * _BINS_PER_OCTAVE


@dataclass
class Statistics:
    """What was seen of one value, or of its copies in all steps and trips."""

    low: float = math.inf
    high: float = -math.inf
    whole: bool = True
    magnitudes: np.ndarray | None = field(default=None, repr=False)  # counts by octave, negatives first
    samples: int = 0
    peaks: list[float] = field(default_factory=list, repr=False)  # a heap of the largest, one from each sample

    @property
    def seen(self) -> bool:
        return self.low <= self.high

    def add(self, array: np.ndarray, histogram: bool) -> None:
        if not array.size:
            return
        low, high = float(array.min()), float(array.max())
        if not math.isfinite(high - low):
            self.add(array[np.isfinite(array)], histogram)
            self.low = -math.inf if (array == -math.inf).any() else self.low  # a mask, which no encoding may cut short
            return
        self.low, self.high = min(self.low, low), max(self.high, high)
        self.samples += 1
        (heapq.heappush if len(self.peaks) <= _MOST_PEAKS else heapq.heappushpop)(self.peaks, max(high, -low))
        self.whole = self.whole and low.is_integer() and high.is_integer() and bool((array == np.rint(array)).all())
        if histogram:
            bins = (np.log2(np.maximum(abs(array), 2.0**-_OCTAVES)) + _OCTAVES) * _BINS_PER_OCTAVE
            counts = np.bincount(
                (bins.astype(int).clip(0, _BINS - 1) + _BINS * (array > 0)).ravel(), minlength=2 * _BINS
            )
            self.magnitudes = counts if self.magnitudes is None else self.magnitudes + counts

    @property
    def _top_peaks(self) -> list[float]:
        """The top quarter of the peaks, the largest first, and then the next one."""
        return heapq.nlargest(min(self.samples // 4, _MOST_PEAKS) + 1, self.peaks) or [0]

    @property
    def tail(self) -> float:
        """How many times its largest peak a new input may reach, going by how the samples' peaks spread.

        The top quarter of the peaks is taken to fall off as a power, whose exponent is Hill's estimate.
        """
        *top, threshold = self._top_peaks
        if (count := len(top)) < 2 or not threshold:
            return 1
        estimate = float(np.log(np.array(top) / threshold).mean())
        exponent = max(estimate * count / (count + 2) - _LIGHT_TAIL, 0)  # few peaks spread widely by chance
        log_reach = math.log(threshold / top[0]) + exponent * math.log(count / self.samples / _RARE)
        return math.exp(min(max(log_reach, 0), math.log(MOST_HEADROOM)))

    @property
    def is_spiky(self) -> bool:
        """Whether a few samples reach far beyond the rest, as a decoder's first token does."""
        peaks = self._top_peaks
        return peaks[0] > _SPIKE * peaks[-1]

    def interval(self, clipped_share: float = 0.0) -> Interval:
        """The range, without up to `clipped_share` of the values at either end."""
        if self.magnitudes is None or self.whole or self.low == -math.inf or not clipped_share:
            return Interval(self.low, self.high)
        beyond = self.magnitudes.reshape(2, _BINS)[:, ::-1].cumsum(1) > clipped_share * self.magnitudes.sum()
        low, high = 2.0 ** ((_BINS - beyond.argmax(1)) / _BINS_PER_OCTAVE - _OCTAVES) * beyond.any(1)
        return Interval(self.low, self.high).clamp(Interval(-low, high))


def values_of(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The real numbers that these nodes read and write at run time."""
    touched = (value for node in nodes for value in (*(each for _, each in real_inputs(node)), *real_outputs(node)))
    return [value for value in dict.fromkeys(touched) if not is_constant(value)]


def observe(
    model: ir.Model,
    values: Sequence[ir.Value],
    feeds: Iterable[Feed],
    count: int,
    state: State,
    histogram: bool = False,
) -> dict[str, Statistics]:
    """Gather each value's statistics. One inside a flattened branch or trip counts only in the samples that take it."""
    pools: defaultdict[object, Statistics] = defaultdict(Statistics)
    rows = []
    for value in values:
        node = value.producer()
        if value.graph is model.graph:
            role, guards = ((lineage(node).role, value.index()), lineage(node).guards) if node else (value.name, ())
            rows.append((value.name or "", pools[role], guards))
    names = dict.fromkeys([name for name, _, _ in rows] + [name for _, _, guards in rows for name, _ in guards])
    if state or any(guards for *_, guards in rows) or model.graph.outputs[-1].name == TRIP_LIMIT_HIT:
        samples: Iterable[Iterable[Feed]] = ([seen] for seen in watch(model, names, feeds, state))
    else:
        samples = watch_in_stretches(model, names, feeds)
    for seen in itertools.chain.from_iterable(progress.track(samples, "Calibrating", count)):
        for name, statistics, guards in rows if not seen.get(TRIP_LIMIT_HIT, False) else ():
            if name in seen and all(bool(seen.get(guard, wanted)) == wanted for guard, wanted in guards):
                statistics.add(seen[name], histogram)
        seen.clear()  # before the next values are made
    return {name: statistics for name, statistics, _ in rows}

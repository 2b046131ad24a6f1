"""How the length of each tensor follows those of the inputs, found by running the model at other lengths."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qdqsel.adapters.buckets import Buckets, Crop, Staircase
from qdqsel.errors import GateError, QdqselError
from qdqsel.runtime.cpu import CpuError
from qdqsel.runtime.feeds import Feed, Run

_LONGEST_PERIOD = 640  # a hop of 40 ms at 16 kHz
_MOST_PROBES, _MOST_STRETCH = 60, 4
_SMALL = 64  # elements. Such a tensor may be a list of axes or of pads, and is kept

Shapes = Mapping[str, tuple[int, ...]]


class Seen(NamedTuple):
    """One tensor, at the largest size."""

    shape: tuple[int, ...]
    dtype: np.dtype
    array: np.ndarray | None  # if it is small


class Lengths:
    """The lengths of a model's inputs, and of whatever `run` returns. `feed` is of the largest bucket.

    A tensor that is named in `counts` is a number of elements, and is taken for a list that is so long.
    """

    def __init__(self, run: Run, buckets: Buckets, feed: Feed, counts: Collection[str] = ()) -> None:
        self._run, self._buckets, self._feed, self._counts = run, buckets, feed, counts
        self._shapes_at, self.along = functools.cache(self._probe), functools.cache(self._along)
        arrays = {name: x for name, x in (feed | run(feed)).items() if isinstance(x, np.ndarray)}
        self.largest = {name: Seen(x.shape, x.dtype, x if x.size <= _SMALL else None) for name, x in arrays.items()}
        self._tables = [self._table(dimension) for dimension in range(len(buckets.dimensions))]

    def _probe(self, dimension: int, length: int) -> Shapes | None:
        largest = self._buckets.sizes[-1]
        feed = self._buckets.at((*largest[:dimension], length, *largest[dimension + 1 :])).sample(self._feed)
        try:
            arrays = feed | self._run(feed)
        except CpuError:  # many models take only some lengths
            return None
        shapes = {name: np.shape(arrays[name]) for name in self.largest}
        return shapes | {name: (int(arrays[name].item()),) for name in self._counts if arrays[name].size == 1}

    def _table(self, dimension: int) -> dict[int, Shapes]:
        sizes = {each[dimension] for each in self._buckets.sizes}
        top = max(sizes)
        lengths = sorted({*sizes, top - 1, top - _power_in(top), top // 2, top // 3, top // 8, 2 * (top == 1)} - {0})
        seen = {length: shapes for length in lengths if (shapes := self._shapes_at(dimension, length))}
        if failing := sorted(sizes - seen.keys()):
            raise QdqselError(
                f"The model does not run with {self._buckets.dimensions[dimension][0]} at {failing[0]}. Choose sizes "
                "that it takes, give every input that shares the dimension the same --bucket, or export it again with "
                "that axis dynamic."
            )
        return seen

    def varying(self, name: str | None) -> dict[int, list[int]]:
        """The axes of a tensor whose lengths vary, each with the dimensions that it follows."""
        found = dict[int, list[int]]()
        for dimension, table in enumerate(self._tables if name in self.largest else ()):
            for axis, sizes in enumerate(zip(*(shapes[name or ""] for shapes in table.values()))):
                if len(set(sizes)) > 1:
                    found.setdefault(axis, []).append(dimension)
        return found

    def _along(self, name: str, axis: int) -> Crop | None:
        """How a varying axis follows one dimension in even steps, if it does."""
        dimension, *others = self.varying(name)[axis]

        def measure(length: int) -> int | None:
            return shapes[name][axis] if (shapes := self._shapes_at(dimension, length)) else None

        known = {length: shapes[name][axis] for length, shapes in self._tables[dimension].items()}
        found = (_staircase(known, measure, stretch) for stretch in range(1, _MOST_STRETCH + 1) if not others)
        return next((Crop(name, axis, dimension, stairs) for stairs in found if stairs), None)

    def crops(self, outputs: Sequence[str]) -> list[Crop]:
        """How padding is cropped off these outputs."""
        found = {(name, axis): self.along(name, axis) for name in outputs for axis in self.varying(name)}
        for name, axis in (key for key, crop in found.items() if crop is None):
            raise GateError(
                f"Axis {axis} of the output {name!r} does not follow one input's length in even steps, so "
                "padding cannot be cropped off it. Lower each size by itself with --shape, or cut with --to."
            )
        return list(filter(None, found.values()))


def _power_in(length: int) -> int:
    """The power of two that divides a length, up to the largest stride that networks commonly have."""
    return min(length & -length, 32)


@functools.lru_cache(maxsize=8)
def _through(short: int, low: int, long: int, high: int, stretch: int) -> list[Staircase]:
    """All that pass through two points, the simplest first."""
    found, short, long = [], stretch * short, stretch * long
    for period in range(1, min(long, _LONGEST_PERIOD) + 1):
        for phase in range(period):
            steps = (long + phase) // period - (short + phase) // period
            if steps and (high - low) % steps == 0 and (rise := (high - low) // steps) > 0:
                found.append(Staircase(period, rise, phase, high - rise * ((long + phase) // period), stretch))
    return found


def _staircase(known: Mapping[int, int], measure: Callable[[int], int | None], stretch: int) -> Staircase | None:
    """Fit a tensor's length to the input's. Where several formulas fit `known`, run the model to decide."""
    (short, low), (long, high) = min(known.items()), max(known.items())
    fitting = [each for each in _through(short, low, long, high, stretch) if all(each.at(n) == known[n] for n in known)]
    untried = np.arange(1, long + 1)
    for _ in range(_MOST_PROBES):
        if len(fitting) < 2:
            break
        rival = fitting[len(fitting) // 2]
        if not (disputed := untried[fitting[0].at(untried) != rival.at(untried)]).size:
            fitting.remove(rival)
            continue
        length = int(disputed[len(disputed) // 2])
        untried = untried[untried != length]
        if (found := measure(length)) is not None:
            fitting = [each for each in fitting if each.at(length) == found]
        else:  # it takes only multiples of its strides, so only those can tell
            untried = untried[untried % _power_in(math.gcd(*known)) == 0]
    return fitting[0] if fitting else None

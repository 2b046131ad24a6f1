"""The sizes for a --bucket that names none: a few, from the samples' lengths."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from qdqsel.adapters.buckets import Axis, Sizes
from qdqsel.errors import QdqselError
from qdqsel.runtime.feeds import Feed

_MOST_SIZES = 3
_FEWEST_SERVED = 0.1  # of the samples, for a smaller size to be worth its memory


def _round(length: float) -> int:
    """Up to a number with few bits, which strides divide."""
    unit = 2 ** max(math.floor(math.log2(length)) - 2, 0)
    return math.ceil(length / unit) * unit


# From the longest sample to the largest size, the roomiest first. A model's positions may end before that.
ROOM: Sequence[Callable[[int], int]] = (lambda longest: _round(1.25 * longest), _round, int)


def sizes_for(feeds: Iterable[Feed] | None, room: Callable[[int], int], axes: Sequence[Axis]) -> list[Sizes]:
    """The largest size, and those of its halves, quarters and so on that leave the least padding."""
    if feeds is None:
        raise QdqselError(f"--bucket {axes[0]} takes its sizes from the samples. Pass --data, or add sizes, as =16,32.")
    lengths = np.array([[axis.length(feed) for axis in axes] for feed in feeds])
    halves = [tuple(room(max(int(longest), 1)) for longest in lengths.max(0))]
    while max(halves[-1]) > 1:
        halves.append(tuple(_round(max(size / 2, 1)) for size in halves[-1]))
    serving = [each for each in halves if (lengths <= each).all(1).mean() >= _FEWEST_SERVED]

    def padded(sizes: Sequence[Sizes]) -> int:
        return sum(min(math.prod(each) for each in sizes if (length <= each).all()) for length in lengths)

    choices = (
        [halves[0], *more] for count in range(_MOST_SIZES) for more in itertools.combinations(serving[1:], count)
    )
    return sorted(min(choices, key=padded))

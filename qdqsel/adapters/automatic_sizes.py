"""The sizes for a --bucket that names none: a few, from the samples' lengths."""

from __future__ import annotations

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
    """The largest size, and halves of it while they serve enough samples."""
    if feeds is None:
        raise QdqselError(f"--bucket {axes[0]} takes its sizes from the samples. Pass --data, or add sizes, as =16,32.")
    lengths = np.array([[axis.length(feed) for axis in axes] for feed in feeds])
    sizes = [tuple(room(max(int(longest), 1)) for longest in lengths.max(0))]
    while len(sizes) < _MOST_SIZES and max(sizes[0]) > 1:
        half = tuple(_round(max(size / 2, 1)) for size in sizes[0])
        if (lengths <= half).all(1).mean() < _FEWEST_SERVED:
            break
        sizes.insert(0, half)
    return sizes

"""Does padding an input, and cropping the outputs, give the answer that the model gives without?"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from qdqsel.adapters.buckets import Buckets, Crop, Sizes, Staircase, bucket_name, shapes_of
from qdqsel.errors import GateError, QdqselError
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.comparator import worst_change
from qdqsel.runtime.cpu import CpuError
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.wrapping import around

PADDING = "padding"
_LONGEST_PERIOD = 640  # a hop of 40 ms at 16 kHz
_MOST_PROBES = 60
_UNCHANGED = 1e-5  # of an output's range


def find_crops(run: Run, buckets: Buckets, feed: Feed, outputs: Sequence[str]) -> list[Crop]:
    """Find how each output's length follows the inputs'.

    It runs the model at other lengths, one dimension at a time. `feed` is of the largest bucket.
    """
    largest, crops = buckets.sizes[-1], list[Crop]()
    run(feed)

    @functools.cache
    def shapes_at(dimension: int, length: int) -> dict[str, tuple[int, ...]] | None:
        try:
            return shapes_of(run(buckets.at((*largest[:dimension], length, *largest[dimension + 1 :])).sample(feed)))
        except CpuError:  # many models take only some lengths
            return None

    for dimension, (named, *_) in enumerate(buckets.dimensions):
        sizes = {each[dimension] for each in buckets.sizes}
        top = max(sizes)
        lengths = sorted({*sizes, top - 1, top // 2, top // 3, top // 8} - {0})
        seen = {length: shapes for length in lengths if (shapes := shapes_at(dimension, length))}
        if failing := sorted(sizes - seen.keys()):
            raise QdqselError(
                f"The model does not run with {named} at {failing[0]}. Choose sizes that it takes, give every input "
                "that shares the dimension the same --bucket, or export it again with that axis dynamic."
            )
        for name, axis in [(each, n) for each in outputs for n in range(len(seen[top][each]))]:
            if len({shapes[name][axis] for shapes in seen.values()}) > 1:
                known = {length: shapes[name][axis] for length, shapes in seen.items()}
                stairs = _staircase(known, functools.partial(_length_at, shapes_at, dimension, name, axis))
                if stairs is None or any((crop.output, crop.axis) == (name, axis) for crop in crops):
                    raise GateError(
                        f"Axis {axis} of the output {name!r} does not follow one input's length in even steps, so "
                        "padding cannot be cropped off it. Lower each size by itself with --shape, or cut with --to."
                    )
                crops.append(Crop(name, axis, dimension, stairs))
    return crops


def _length_at(shapes_at: Callable[[int, int], Any], dimension: int, name: str, axis: int, length: int) -> int | None:
    return (shapes := shapes_at(dimension, length)) and shapes[name][axis]


@functools.lru_cache(maxsize=8)
def _through(short: int, low: int, long: int, high: int) -> list[Staircase]:
    """All that pass through two points, the simplest first."""
    found = []
    for period in range(1, min(long, _LONGEST_PERIOD) + 1):
        for phase in range(period):
            steps = (long + phase) // period - (short + phase) // period
            if steps and (high - low) % steps == 0 and (rise := (high - low) // steps) > 0:
                found.append(Staircase(period, rise, phase, high - rise * ((long + phase) // period)))
    return found


def _staircase(known: Mapping[int, int], measure: Callable[[int], int | None]) -> Staircase | None:
    """Where those that fit the `known` lengths differ, the model is asked."""
    (short, low), (long, high) = min(known.items()), max(known.items())
    fitting = [each for each in _through(short, low, long, high) if all(each.at(n) == known[n] for n in known)]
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
    return fitting[0] if fitting else None


def shortened(run: Run, buckets: Buckets, feeds: Sequence[Feed]) -> list[Feed]:
    """Copies of the feeds, cut to lengths from 1 up to just under each bucket's, as far as the model takes them."""
    largest, copies = buckets.sizes[-1], dict[Sizes, Feed]()
    edges = [np.subtract(sizes, 1) for sizes in buckets.sizes] + [np.add(sizes, 1) for sizes in buckets.sizes[:-1]]
    ladder = [
        np.ones_like(largest),
        np.full_like(largest, 2),
        *(np.floor_divide(largest, n) for n in (8, 4, 2)),
        *edges,
    ]
    for wanted, feed in zip(ladder, itertools.cycle(feeds)):
        own = buckets.lengths(feed)
        lengths = tuple(np.minimum(np.clip(wanted, 1, largest), own).tolist())
        if lengths != own and lengths not in copies:
            with suppress(CpuError):  # many models take only some lengths
                run(copy := buckets.cut(feed, lengths))
                copies[lengths] = copy
    return list(copies.values())


def find_inert(run: Run, buckets: Buckets, feeds: Sequence[Feed]) -> frozenset[str]:
    """The inputs that can be repeated instead of padded, with no change in the answers to these short feeds."""
    sizes, inert = buckets.sizes[-1], frozenset[str]()
    plain = list(map(around([buckets.at(sizes)], run), feeds))
    for name in sorted(buckets.inputs) if feeds else ():
        trial = replace(buckets, inert=inert | {name}).at(sizes)
        with suppress(CpuError):
            got = (trial.left(feed, {}, run(trial.filled(feed))) for feed in feeds)
            if all(worst_change(*pair)[0] < _UNCHANGED for pair in zip(plain, got)):
                inert |= {name}
    return inert


def check(run: Run, buckets: Buckets, feeds: Iterable[Feed], tolerance: float) -> Gate:
    """The gate: each feed must get the same answer in its bucket as without. Raises `GateError`."""
    errors = []
    for feed in feeds:
        lengths = buckets.lengths(feed)
        if not (sizes := buckets.fitting(lengths)) or sizes == lengths:
            continue
        try:
            plain = run(feed)
        except CpuError:  # at a length that the model refuses, there is no answer to change
            continue
        errors.append((*worst_change(plain, around([buckets.at(sizes)], run)(feed)), lengths, sizes))
    if not errors and len(buckets.sizes) == math.prod(buckets.sizes[-1]):
        return Gate(PADDING, True, "every length has a bucket of its own")
    if not errors:
        raise GateError("The model runs at no length short of a bucket's. Lower each size by itself, with --shape.")
    error, name, lengths, sizes = max(errors)
    if error > tolerance:
        pads = ", ".join(f"{each} with {buckets.pads.get(each, 0):g}" for each in sorted(buckets.inputs))
        change = f"by {error:.1%}" if math.isfinite(error) else "its shape, or becomes NaN"
        raise GateError(
            f'The gate "{PADDING}" failed: padding changes the answer of your model. From {bucket_name(lengths)} to '
            f"{bucket_name(sizes)} ({pads}), {name!r} changes {change}. Something in it, such as a mean, "
            "attention or a convolution, sees the padding. Export it with a mask, set --pad-value, or lower each size "
            "with --shape."
        )
    return Gate(PADDING, True, f"worst change {error:.3%} in your own model, on {count(len(errors), 'padded sample')}")

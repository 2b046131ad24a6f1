"""Setting samples aside, so that they can judge what the others have shaped."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import numpy as np

from qdqsel.report.wording import count
from qdqsel.runtime.feeds import Feed
from qdqsel.samples.checked import Samples

MOST_JUDGED = 32  # enough to know an SNR to within a decibel
ENOUGH_TO_EXAMINE = 3
_ONE_IN = 5  # samples is set aside, which leaves calibration most of the range
_FEWEST_TO_SPLIT = 3  # with fewer, calibration needs them all
FEWEST_TO_TUNE = 12  # with fewer, a second cut costs calibration more than one or two tuning samples can tell
_MOST_COMPARED, _VALUES_COMPARED = 256, 4096
_FEWEST_FOR_LIKENESS = 256  # values. Fewer can be alike by chance
_ALIKE = 0.9  # the correlation of two samples, or their share of equal ids


def with_tuning(samples: Samples, is_stream: bool) -> tuple[Samples, Samples | None]:
    """Calibration's samples, and tuning's fifth. Where there are few, tuning shares calibration's."""
    if len(samples) < FEWEST_TO_TUNE:
        return samples, None
    return _split(samples, round(len(samples) / _ONE_IN), is_stream)


def held_out(samples: Samples, is_stream: bool) -> tuple[Samples, Samples | None]:
    """The rest, and the exam's fifth, if there are enough for that."""
    if len(samples) < _FEWEST_TO_SPLIT:
        return samples, None
    least = min(max(len(samples) // 4, 1), ENOUGH_TO_EXAMINE)
    return _split(samples, max(len(samples) // _ONE_IN, least), is_stream)


def _split(samples: Samples, held: int, is_stream: bool) -> tuple[Samples, Samples]:
    """The rest, and those held. A stream gives its end. Others are spread evenly, as files may be sorted by kind."""
    total = len(samples)
    numbers = range(total - held, total) if is_stream else ((np.arange(held) + 0.5) * total / held).astype(int).tolist()
    return samples.subset(set(range(total)).difference(numbers)), samples.subset(numbers)


def doubts(others: Samples, exam: Samples | None, is_stream: bool) -> Iterator[str]:
    """Say why the exam's figures may flatter."""
    if exam is None:
        yield (
            f"With {count(len(others), 'sample')}, none can be held back, so the figures are from the calibration "
            "data and may flatter. Give more, or pass --validation."
        )
    elif len(exam) < ENOUGH_TO_EXAMINE:
        yield (
            f"The exam has only {count(len(exam), 'sample')}, so other inputs may fare much worse. "
            f"Give {4 * ENOUGH_TO_EXAMINE} or more with --data, or {ENOUGH_TO_EXAMINE} or more with --validation."
        )
    if exam and not is_stream and are_near_copies(exam, others):
        yield (
            "The exam's samples are near copies of those that calibrated the model, so its figures say little of "
            "other inputs. Add samples of other kinds to --data, or pass some with --validation."
        )


def are_near_copies(exam: Samples, others: Samples) -> bool:
    """Whether each of the exam's samples is nearly one of the others, as frames of one video are."""
    numbers = np.linspace(0, len(others) - 1, _MOST_COMPARED).astype(int).tolist()
    known = list(map(_glimpse, others.subset(numbers)))
    return all(
        any(all(map(_is_like, glimpse, other)) for other in known) for glimpse in map(_glimpse, exam.pick(MOST_JUDGED))
    )


def _glimpse(feed: Feed) -> list[np.ndarray]:
    """Some values of each input, from the same places in any sample of its shape."""
    rng = np.random.default_rng(0)
    return [
        x.ravel()[rng.integers(x.size, size=_VALUES_COMPARED)] if x.size > _VALUES_COMPARED else x.ravel()
        for x in feed.values()
    ]


def _is_like(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape or np.array_equal(one, other):
        return one.shape == other.shape
    if one.dtype.kind != "f" and one.dtype.itemsize > 2:  # ids, of which the most frequent is padding
        telling = (one != statistics.mode(one)) | (other != statistics.mode(other))
        return bool(np.mean(one[telling] == other[telling]) > _ALIKE) if telling.any() else False
    first, second = (np.nan_to_num(each.astype(float), neginf=0) for each in (one, other))
    apart = 1 - _ALIKE if one.size >= _FEWEST_FOR_LIKENESS else (1 - _ALIKE) ** 3
    return bool(np.square(first - second).mean() < 2 * apart * first.var())

"""The samples that only judge: --validation, or else a share of --data that calibration and the search never see."""

from __future__ import annotations

from typing import Any

import numpy as np

from qdqsel.pipeline.job import Job
from qdqsel.report.wording import count
from qdqsel.runtime.feeds import Feed
from qdqsel.verify.screening import peak

_ONE_IN = 5  # samples is held back, which leaves calibration most of the range
_FEWEST = 3  # with fewer, calibration needs them all
MOST_JUDGED = 32  # enough to know an SNR to within a decibel


def hold_out(job: Job, validation: Any) -> Job:
    samples = job.samples
    assert samples is not None
    if validation is not None:
        given = job.read_samples(validation)
        return job.varied(
            held_out=_fairly_ordered(job, given.pick(MOST_JUDGED, bool(job.state))), sources=[*job.sources, validation]
        )
    total = len(samples)
    held = min(max(total // _ONE_IN, 1), MOST_JUDGED)
    if total < _FEWEST:
        note = (
            f"With {count(total, 'sample')}, none can be held back, so the figures are from the calibration data and "
            f"may flatter. Give {_FEWEST} or more, or pass --validation."
        )
        return job.varied(notes=[*job.notes, note])
    # A stream gives its end. Otherwise they are spread evenly, since files are often sorted by kind.
    numbers = range(total - held, total) if job.state else ((np.arange(held) + 0.5) * total / held).astype(int).tolist()
    rest = samples.subset(set(range(total)).difference(numbers))
    return job.varied(samples=rest, held_out=_fairly_ordered(job, list(samples.subset(numbers))))


def _fairly_ordered(job: Job, feeds: list[Feed]) -> list[Feed]:
    """The HTP may have time for only the first few, so those span the samples from loud to quiet."""
    if job.state:
        return feeds
    # By the first input, since later ones are mostly masks or state.
    by_size = sorted(feeds, key=lambda feed: -peak(dict(list(feed.items())[:1])))
    return [by_size[n] for n in sorted(range(len(feeds)), key=lambda n: f"{n:016b}"[::-1])]  # 0, 4, 2, 6, 1, ...

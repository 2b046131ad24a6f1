"""Setting samples aside, so that they can judge what the others have shaped."""

from __future__ import annotations

import numpy as np

from qdqsel.samples.checked import Samples

_ONE_IN = 5  # samples is set aside, which leaves calibration most of the range
FEWEST_TO_SPLIT = 3  # with fewer, calibration needs them all
MOST_JUDGED = 32  # enough to know an SNR to within a decibel


def split(samples: Samples, is_stream: bool) -> tuple[Samples, Samples]:
    """The rest, and a fifth. A stream gives its end. Others are spread evenly, since files are often sorted by kind."""
    total = len(samples)
    held = min(max(total // _ONE_IN, 1), MOST_JUDGED)
    numbers = range(total - held, total) if is_stream else ((np.arange(held) + 0.5) * total / held).astype(int).tolist()
    return samples.subset(set(range(total)).difference(numbers)), samples.subset(numbers)

"""What a result must reach, as the user asked."""

from __future__ import annotations

from collections.abc import Container, Sequence
from numbers import Real
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.exam.metrics import Metric, read_metric
from qdqsel.options import MetricOptions
from qdqsel.runtime.comparator import MOST_DB
from qdqsel.verify.quality import FLOOR_DB

WARN_DB = 30.0


class Standard(NamedTuple):
    """What a result must reach."""

    floor: float | None = FLOOR_DB  # on the worst sample
    warn_under: float | None = WARN_DB
    target: float | None = None  # over all samples
    targeted: Container[str] = ()  # the outputs that it is for. None of them means all
    metric: Metric | None = None
    fix: str = ""  # what the user can do about a refusal

    def target_for(self, output: str) -> float | None:
        return self.target if not self.targeted or output in self.targeted else None


def read_standard(
    options: MetricOptions,
    model: ir.Model,
    carried: Container[str],
    min_snr: float | None,
    target_snr: float | None = None,
    named: Sequence[str] = (),
) -> Standard:
    """The standard that the user asks for. A metric replaces the default floor, and a lower target lowers it."""
    if target_snr is not None and not (isinstance(target_snr, Real) and 0 < target_snr < MOST_DB):
        raise QdqselError(f"--target-snr is in decibels, such as 30, and cannot be {target_snr!r}.")
    if min_snr is not None and not (isinstance(min_snr, Real) and -MOST_DB < min_snr < MOST_DB):
        raise QdqselError(f"--min-snr is in decibels, such as 20, and cannot be {min_snr!r}.")
    metric = read_metric(options, model, carried)
    floor = min_snr if min_snr is not None or metric else FLOOR_DB
    if floor is not None and target_snr is not None and not named:
        floor = min(floor, target_snr)
    return Standard(floor, WARN_DB if min_snr is None and not metric else None, target_snr, named, metric)

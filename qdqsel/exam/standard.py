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
    """What a result must reach. A metric replaces the defaults, but only for the outputs that it reads."""

    min_snr: float | None = None  # on the worst sample, if the user has said
    target: float | None = None  # over all samples, likewise
    targeted: Container[str] = ()  # the outputs that a target is for. None of them means all
    default_target: float | None = None
    metric: Metric | None = None
    read_by_metric: Container[str] = ()
    fix: str = ""  # what the user can do about a refusal
    extra_db: float = 0  # that a search aims above the floor. The exam takes no notice of it

    def floor_for(self, output: str) -> float | None:
        """The least SNR of any sample. A lower target lowers it."""
        floor = self.min_snr if self.min_snr is not None or output in self.read_by_metric else FLOOR_DB
        return floor if floor is None or self.target is None or self.targeted else min(floor, self.target)

    def target_for(self, output: str) -> float | None:
        default = None if output in self.read_by_metric else self.default_target
        return self.target or default if not self.targeted or output in self.targeted else None

    def warns_under(self, output: str) -> float | None:
        return None if self.min_snr is not None or output in self.read_by_metric else WARN_DB


def read_standard(
    options: MetricOptions,
    model: ir.Model,
    carried: Container[str],
    min_snr: float | None,
    target_snr: float | None = None,
    named: Sequence[str] = (),
) -> Standard:
    """The standard that the user asks for."""
    if target_snr is not None and not (isinstance(target_snr, Real) and 0 < target_snr < MOST_DB):
        raise QdqselError(f"--target-snr is in decibels, such as 30, and cannot be {target_snr!r}.")
    if min_snr is not None and not (isinstance(min_snr, Real) and -MOST_DB < min_snr < MOST_DB):
        raise QdqselError(f"--min-snr is in decibels, such as 20, and cannot be {min_snr!r}.")
    metric = read_metric(options, model, carried)
    return Standard(min_snr, target_snr, named, metric=metric, read_by_metric=metric.outputs_read if metric else ())

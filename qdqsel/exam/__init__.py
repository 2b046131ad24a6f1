"""The exam: does what was written do the user's job? It knows nothing of how that was made, and has no excuses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.adapters.artifact import Artifact
from qdqsel.adapters.calls import as_calls
from qdqsel.exam.measuring import Calls, Measurements, measure
from qdqsel.exam.metrics import Metric, Score
from qdqsel.exam.reference import Reference
from qdqsel.exam.running import LoadedResult
from qdqsel.exam.scoring import accuracy_rows
from qdqsel.exam.standard import Standard
from qdqsel.exam.verdict import on_metric, remarks, same_lengths
from qdqsel.htp.targets import Target
from qdqsel.report.result import AccuracyRow, MetricRow
from qdqsel.report.wording import count
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import State
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.samples.checked import Samples


class Exam(NamedTuple):
    """What a result is examined against."""

    model: ir.Model  # the user's own
    samples: Samples
    noun: str  # what one sample is called in a report
    state: State
    standard: Standard
    target: Target
    most_on_htp: int | None = None  # samples, if the user has said
    provider_options: Mapping[str, str] = {}
    prepared: ir.Model | None = None  # the model in static form at some size, if that is at hand


@dataclass(frozen=True)
class ExamResult:
    accuracy: list[AccuracyRow]
    snr_db: float | None  # of the poorest section that the target is for
    snr_on: str | None
    measured_on: str
    reference: str
    same_shapes: float | None  # the share of samples, where the outputs' shapes depend on data
    metric: MetricRow | None
    run: HtpRun | None  # where the largest model that ran on the HTP was placed
    warnings: Sequence[str]
    refusal: str  # empty if the result passed
    missed_by: float = 0  # decibels. Infinite if more of them would not be enough

    @property
    def verified(self) -> bool:
        return not self.refusal and self.run is not None and self.run.partitions > 0


def examine(exam: Exam, artifact: Artifact, backend: Backend | None) -> ExamResult:
    """Run a result beside the user's model, and judge it. Raises `GateError` only if it does not run."""
    calls = Calls(*as_calls(artifact.contract, exam.samples, exam.state), exam.most_on_htp)
    metric = exam.standard.metric
    with closing(LoadedResult(artifact, exam.model, exam.target, exam.provider_options)) as result:
        reference = Reference(exam.model, calls.samples, exam.prepared)
        if metric:
            with reference.running() as right:
                metric.start(right, next(iter(calls.samples)))
        measured = measure(reference, result, calls, backend)
        score = metric and _score(metric, reference, result, calls, measured, backend)
    found = [*remarks(measured, exam.standard, exam.noun), *(on_metric(metric, score) if metric and score else ())]
    faults, rows = list(dict.fromkeys(each.text for each in found if each.refuses)), _rows(measured)
    run = result.placements[max(result.placements)] if result.placements else None
    *fewer, most = measured.places
    samples, place = count(len(most.numbers), exam.noun), run.place if run else "CPU"
    partly = fewer and f"{samples} on the CPU, and {len(fewer[0].numbers)} of them on the {place}. The worse counts"
    targeted = [row for row in rows if not exam.standard.targeted or row["output"] in exam.standard.targeted]
    snr_db, part = min(
        ((row["snr_db"], row["part"]) for row in targeted if row["snr_db"] is not None), default=(None, None)
    )
    return ExamResult(
        rows,
        snr_db,
        part and f"{part}, on the {place}",
        partly or f"{samples}, on the {place}",
        (reference.stand_in or "your file") + ", and where its static head hands over" * bool(measured.scorer.shown),
        same_lengths(most.lengths) if reference.unshaped else None,
        metric.row(score, samples, place if result.is_compiled else "CPU") if metric and score else None,
        run,
        [each.text for each in found if not each.refuses],
        " ".join(["The exam failed.", *faults[:2], exam.standard.fix]).strip() if faults else "",
        max((each.missed_by for each in found if each.refuses), default=0),
    )


def _rows(measured: Measurements) -> list[AccuracyRow]:
    rows = accuracy_rows(measured.scorer, measured.places)
    if measured.own is None:
        return rows
    return [
        row | {"own_snr_db": own.snr_db if own.size.any() else None} for row, own in zip(rows, measured.own.tallies)
    ]


def _score(
    metric: Metric,
    reference: Reference,
    result: LoadedResult,
    calls: Calls,
    measured: Measurements,
    backend: Backend | None,
) -> Score:
    numbers = set(measured.places[-1].numbers)
    feeds = (feed for number, feed in enumerate(calls.samples) if number in numbers)
    with (
        reference.running() as right,
        result.on_htp(backend) if backend and result.is_compiled else result.on_cpu() as run,
    ):
        return metric.score(run, right, feeds, calls.state)

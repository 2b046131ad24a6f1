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
from qdqsel.exam.reference import Reference, made_names
from qdqsel.exam.running import LoadedResult
from qdqsel.exam.scoring import accuracy_rows
from qdqsel.exam.standard import Standard
from qdqsel.exam.verdict import on_metric, remarks
from qdqsel.graph.excerpts import showing
from qdqsel.htp.targets import Target
from qdqsel.report.result import AccuracyRow, MetricRow
from qdqsel.report.wording import count
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.runtime.feeds import State, stream
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.samples.checked import Samples
from qdqsel.verify.quality import tallies_of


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
    measured_on: str
    reference: str
    same_shapes: float | None  # the share of samples, where the outputs' shapes depend on data
    metric: MetricRow | None
    run: HtpRun | None  # where the largest model that ran on the HTP was placed
    warnings: Sequence[str]
    refusal: str  # empty if the result passed

    @property
    def verified(self) -> bool:
        return not self.refusal and self.run is not None and self.run.partitions > 0


def examine(exam: Exam, artifact: Artifact, backend: Backend | None) -> ExamResult:
    """Run a result beside the user's model, and judge it. Raises `GateError` only if it does not run."""
    calls, metric = (
        Calls(*as_calls(artifact.contract, exam.samples, exam.state), exam.most_on_htp),
        exam.standard.metric,
    )
    with closing(LoadedResult(artifact, exam.model, exam.target, exam.provider_options)) as result:
        reference = Reference(exam.model, calls.samples, exam.prepared)
        measured = measure(reference, result, calls, backend)
        score = metric and _score(metric, reference, result, calls, measured, backend)
        rows = _rows(measured, reference, result, calls)
    found = [*remarks(measured, exam.standard, exam.noun), *(on_metric(metric, score) if metric and score else ())]
    faults = [each.text for each in found if each.refuses]
    run = result.placements[max(result.placements)] if result.placements else None
    samples, place = count(len(measured.numbers), exam.noun), run.place if run else "CPU"
    partly = f"{samples}: {len(measured.on_htp)} on the {place}, and the rest on the CPU plus its added noise"
    return ExamResult(
        rows,
        partly if 0 < len(measured.on_htp) < len(measured.numbers) else f"{samples}, on the {place}",
        (reference.stand_in or "your file") + ", where its static head hands over" * bool(measured.scorer.shown),
        measured.same_shapes if reference.unshaped else None,
        metric.row(score, samples, place if result.is_compiled else "CPU") if metric and score else None,
        run,
        [each.text for each in found if not each.refuses],
        " ".join(["The exam failed.", *faults[:2], exam.standard.fix]).strip() if faults else "",
    )


def _rows(measured: Measurements, reference: Reference, result: LoadedResult, calls: Calls) -> list[AccuracyRow]:
    """Each section's figures. A file that rounds at run time also gets those against itself, on the CPU."""
    rows, shown = accuracy_rows(measured.scorer, measured.tallies, measured.numbers), measured.scorer.shown
    if not (reference.rounds_at_run_time and reference.runs_as_it_is and made_names(reference.model).issuperset(shown)):
        return rows
    with (
        open_on_cpu(showing(reference.model, shown)) as given,
        reference.running(shown) if result.is_compiled else result.on_cpu() as run,  # a compiled one has no CPU form
    ):
        answers = (stream(each, calls.samples, calls.state) for each in (given, run))
        tallies = tallies_of(map(measured.scorer.figures, calls.samples, *answers))
    return [row | {"as_given_snr_db": each.snr_db if each.size.any() else None} for row, each in zip(rows, tallies)]


def _score(
    metric: Metric,
    reference: Reference,
    result: LoadedResult,
    calls: Calls,
    measured: Measurements,
    backend: Backend | None,
) -> Score:
    feeds = (feed for number, feed in enumerate(calls.samples) if number in measured.numbers)
    with (
        reference.running() as right,
        result.on_htp(backend) if backend and result.is_compiled else result.on_cpu() as run,
    ):
        return metric.score(run, right, feeds, calls.state)

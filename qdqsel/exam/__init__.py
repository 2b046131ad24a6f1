"""The exam: does what was written do the user's job? It knows nothing of how that was made, and has no excuses."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from qdqsel.errors import GateError
from qdqsel.exam.marks import Marks, Questions, sit
from qdqsel.exam.metrics import Metric, Score
from qdqsel.exam.reference import Reference, made_names
from qdqsel.exam.rubric import Rubric
from qdqsel.exam.standard import Standard
from qdqsel.exam.verdict import on_metric, remarks
from qdqsel.exam.written import Written
from qdqsel.graph.excerpts import showing
from qdqsel.report.printable import Report
from qdqsel.report.result import AccuracyRow, Result
from qdqsel.report.wording import count
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.runtime.feeds import Feed, stream
from qdqsel.verify.outputs import Section
from qdqsel.verify.quality import Tally, tallies_of


def examine(
    reference: Reference,
    written: Written,
    questions: Questions,
    standard: Standard,
    backend: Backend | None,
    report: Report,
) -> None:
    """Put the exam's figures and warnings into the report. Raises `GateError` if it refuses the result."""
    result = report.result
    try:
        marks = sit(reference, written, questions, backend)
        found = list(remarks(marks, standard, questions.noun))
        _record(marks, reference, written, questions, result)
        if standard.metric:
            score = _scored(standard.metric, reference, written, questions, marks, backend, result)
            found += on_metric(standard.metric, score)
        report.warnings += [each.text for each in found if not each.refuses]
        if faults := [each.text for each in found if each.refuses]:
            raise GateError(" ".join(filter(None, ["The exam failed.", *faults[:2], standard.fix])))
    except GateError as error:
        error.report, report.refused, result.verified = report, True, False
        raise
    finally:
        written.release()


def accuracy_rows(rubric: Rubric, tallies: Sequence[Tally], numbers: Sequence[int]) -> list[AccuracyRow]:
    def row(section: Section, tally: Tally) -> AccuracyRow:
        real, each = tally.size.any(), tally.sample_db
        return {
            "output": section.output,
            "part": section.name,
            "snr_db": tally.snr_db if real else None,
            "median_snr_db": float(np.median(each)) if real else None,
            "worst_snr_db": tally.worst_db if real else None,
            "worst_sample": numbers[int(each.argmin())] if real else None,
            "cosine": tally.cosine if real else None,
            "agreement": tally.agreement,
        }

    return list(map(row, rubric.sections, tallies))


def _record(marks: Marks, reference: Reference, written: Written, questions: Questions, result: Result) -> None:
    result.accuracy = accuracy_rows(marks.rubric, marks.tallies, marks.numbers)
    samples, place = count(len(marks.numbers), questions.noun), written.runs[0].place if written.runs else "CPU"
    if 0 < len(marks.on_htp) < len(marks.numbers):
        result.measured_on = (
            f"{samples}: {len(marks.on_htp)} on the {place}, and the rest on the CPU plus its added noise"
        )
    else:
        result.measured_on = f"{samples}, on the {place}"
    result.reference = reference.stand_in or "your file"
    if reference.unshaped:
        result.same_shapes = marks.same_shapes
    if marks.rubric.shown:
        result.reference += ", where its static head hands over"
    if reference.rounds_at_run_time and reference.runs_as_it_is:
        for row, tally in zip(result.accuracy, _against_the_file(marks, reference, written, questions)):
            row["as_given_snr_db"] = tally.snr_db if tally.size.any() else None


def _against_the_file(marks: Marks, reference: Reference, written: Written, questions: Questions) -> list[Tally]:
    """The figures against the file with its own rounding, on the CPU. A compiled result's reference stands in."""
    samples, state, shown = questions.samples, questions.state, marks.rubric.shown
    if not made_names(reference.model).issuperset(shown):
        return []
    with (
        open_on_cpu(showing(reference.model, shown)) as given,
        reference.running(shown) if written.is_compiled else written.on_cpu() as run,
    ):
        return tallies_of(
            map(marks.rubric.figures, samples, stream(given, samples, state), stream(run, samples, state))
        )


def _scored(
    metric: Metric,
    reference: Reference,
    written: Written,
    questions: Questions,
    marks: Marks,
    backend: Backend | None,
    result: Result,
) -> Score:
    def on_htp(feed: Feed) -> Feed:
        assert backend is not None
        return written.on_htp(backend, [feed], {})[0]

    feeds = (feed for number, feed in enumerate(questions.samples) if number in marks.numbers)
    with reference.running() as right, nullcontext(on_htp) if written.is_compiled else written.on_cpu() as run:
        score = metric.score(run, right, feeds, questions.state)
    data = "your function's own data" if metric.function else count(len(marks.numbers), questions.noun)
    result.metric = {
        "name": metric.name,
        "before": score.before,
        "after": score.after,
        "measured_on": f"{data}, on the {written.runs[0].place if written.is_compiled else 'CPU'}",
        "calls": metric.calls,
    }
    return score

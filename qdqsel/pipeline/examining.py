"""Sending what a command has written to the exam, before anyone else can see it."""

from __future__ import annotations

from pathlib import Path

from qdqsel.exam import examine
from qdqsel.exam.marks import Questions
from qdqsel.exam.reference import Reference
from qdqsel.exam.standard import Standard
from qdqsel.exam.written import Written
from qdqsel.lengths.sizing import with_sizes
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.job import Job
from qdqsel.runtime.backend import Backend

LOWERED = Standard(fix="Nothing was written. `qdqsel audit` with --data shows where the error grows, for --keep-cpu.")


def pass_exam(job: Job, lowered: Lowered, path: Path, backend: Backend | None, standard: Standard) -> None:
    """Examine the result at `path` against the user's own model. Raises `GateError` if it fails."""
    model, questions = job.float_model or job.original, _questions(job, lowered)
    users = with_sizes(model, job.buckets, None) if job.buckets else model
    reference = Reference(users, next(iter(questions.samples)), None if job.float_model else job.prepared)
    written = Written(path, users, job.settings.target, lowered.job.provider_options)
    result = lowered.report.result
    examine(reference, written, questions, standard, backend, lowered.report)
    if result.tail and result.same_shapes is not None:
        result.tail["same_shapes"] = result.same_shapes


def _questions(job: Job, lowered: Lowered) -> Questions:
    samples, noun = (
        job.exam or job.samples,
        "seeded sample" if not job.samples else "held-out sample" if job.exam else "sample",
    )
    if samples is None:  # those of the gates keep within any limit on loops
        return Questions(lowered.verdict.feeds if lowered.verdict else job.feeds(), noun, job.state, job.budget.samples)
    return Questions(samples.mapped(job.buckets.cut) if job.buckets else samples, noun, job.state, job.budget.samples)

"""Silence, which any app may send and few samples hold. Through a logarithm it lands far from all other inputs."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel import progress
from qdqsel.exam.standard import Standard
from qdqsel.graph.values import fed_inputs
from qdqsel.pipeline.job import Job
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.samples.stress import SILENCE, answered, stress_samples
from qdqsel.verify.outputs import Kind, outputs_of
from qdqsel.verify.quality import FLOOR_DB, real_figures, tallies_of

_MARGIN = 3  # decibels under the floor. A constant input rounds alike everywhere, and so fares a little worse
_USUAL = 3  # samples, which show how large an answer is


def with_missed_silence(job: Job, result: ir.Model, standard: Standard) -> Job | None:
    """The job with silence among its samples, if the result is ruined by it."""
    assert job.samples is not None
    usual = job.samples.pick(_USUAL)
    made = [
        each for each in stress_samples(job.prepared, usual, ladder=False) if each.name == SILENCE and each.is_ordinary
    ]
    if job.caches or not (silent := [sample.feed for sample, _ in answered(job.truth, made)]):
        return None
    feeds = [*usual, *silent]
    states = {*job.state.values(), *_like_state(job.prepared.graph)}
    outputs = [each for name, each in outputs_of(job.prepared).items() if each.kind is Kind.REAL and name not in states]
    answers = zip(run_on_cpu(job.truth, feeds), run_on_cpu(result, feeds))
    tallies = tallies_of([(*real_figures(output.whole, *pair), 0, 0) for output in outputs] for pair in answers)
    floors = (standard.floor_for(output.name) for output in outputs)
    if not any(
        floor is not None and tally.sample_db[-1] < min(floor, FLOOR_DB) - _MARGIN
        for tally, floor in zip(tallies, floors)
    ):
        return None
    progress.note("The result is wrong on silence, so that joins the samples.")
    samples, unpadded = (each and each.extended(silent) for each in (job.samples, job.unpadded))
    return job.varied(samples=samples, unpadded=unpadded)


def _like_state(graph: ir.Graph) -> list[str | None]:
    """Later outputs with the shape of a later input. A stream hands those back, and its user reads the others."""
    shapes = [value.shape for value in fed_inputs(graph)[1:]]
    return [value.name for value in graph.outputs[1:] if value.shape in shapes]

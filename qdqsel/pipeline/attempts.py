"""Rewrite, verify, and when a gate fails, give the group at fault its next path."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from qdqsel.errors import GateError
from qdqsel.files import StrPath
from qdqsel.graph.ports import as_shipped
from qdqsel.pipeline.islands import cheap_partitions
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.narrowing import observer_for
from qdqsel.pipeline.recovery import recover, with_inputs_through_u16
from qdqsel.pipeline.reporting import report_on
from qdqsel.pipeline.rewrite import Rewritten, rewrite
from qdqsel.policy.settings import QUANTIZED
from qdqsel.report.printable import Report
from qdqsel.runtime import host
from qdqsel.verify import gates
from qdqsel.verify.bench import OutOfTime

_MENDS = 2  # tries at a fault that only a stress sample shows
_MENDING_SECONDS = 60  # a model that took longer to pass gets the warning instead
_ATTEMPTS = 12  # enough for a few faults, each of which may take three tries to get past


@dataclass
class Lowered:
    """One attempt at a job."""

    job: Job
    rewritten: Rewritten
    verdict: gates.Verdict | None = None
    make_alike: Maker | None = None  # for another size of the model, with the choices that were made for this one

    @property
    def model(self) -> ir.Model:
        return self.rewritten.model

    @functools.cached_property
    def shipped(self) -> ir.Model:
        """With the inputs and outputs that were asked for."""
        return as_shipped(self.model, self.job.ports, self.job.provider_options, self.job.state)

    @functools.cached_property
    def report(self) -> Report:
        return report_on(self.job, self.rewritten, self.verdict)


Maker = Callable[[Job], Lowered]


def lower_job(job: Job, verify: bool, reproducer: StrPath | None = None, on_htp: bool = True) -> Lowered:
    if not verify:
        job = _keeping_roundings(job)
        return Lowered(job, rewrite(job.prepared, job.settings, job.attempt, observer_for(job)))
    host.require_backend()
    start = time.monotonic()
    best = last = _until_it_passes(job, reproducer, on_htp)
    mending = [_mended] if time.monotonic() - start < _MENDING_SECONDS else []
    with suppress(OutOfTime) if not job.context else nullcontext():  # a result that passed is at hand
        for improve in (*mending, _with_finer_inputs, _without_cheap_partitions) if on_htp else ():
            for last, better in improve(best):
                best = last if better else best
    return _tried(best.job, on_htp) if job.context and best is not last else best  # the context on disk is the last's


def _tried(job: Job, on_htp: bool = True) -> Lowered:
    rewritten = rewrite(job.prepared, job.settings, job.attempt, observer_for(job))
    tolerances = rewritten.allowances(job.prepared, job.settings.tolerance)
    check = functools.partial(gates.verify, job.bench(), rewritten.model, rewritten.expected, tolerances)
    if rewritten.drops_roundings and QUANTIZED in job.attempt.speedups:
        on_cpu = check(on_htp=False)
        if on_cpu.failed or on_cpu.breaks:
            return _tried(_keeping_roundings(job), on_htp)
    verdict = check(on_htp)
    if verdict.failed and verdict.could_be_spread():
        if verdict.snr_db >= job.enough_db:
            verdict.accept_as_spread(f"it still has {verdict.snr_db:.0f} dB")
        elif job.attempt.error_is_spread:
            verdict.accept_as_spread()
    return Lowered(job, rewritten, verdict)


def _keeping_roundings(job: Job) -> Job:
    """For when nothing shows that the model does not rely on a saturation between two of its groups."""
    return job.retried(speedups=tuple(scope for scope in job.attempt.speedups if scope != QUANTIZED))


def _until_it_passes(job: Job, reproducer: StrPath | None, on_htp: bool) -> Lowered:
    lowered, number = _tried(job, on_htp), 1
    while (verdict := lowered.verdict) and (gate := verdict.failed):
        try:
            job.budget.check()
            following, dead_end = recover(job, lowered.rewritten, verdict, reproducer, f"fault-{number}")
        except OutOfTime as error:
            following, dead_end = None, str(error)
        if following and following.attempt.error_is_spread and verdict.could_be_spread():
            verdict.accept_as_spread()
            return replace(lowered, job=following)
        if following is None or number == _ATTEMPTS:
            raise GateError(f'The gate "{gate.name}" failed: {gate.detail}. {dead_end}', lowered.report)
        job, lowered, number = following, _tried(following, on_htp), number + 1
    return lowered


def _mended(first: Lowered) -> Iterator[tuple[Lowered, bool]]:
    """Attempts that may be right on an input which the model allows, and whether each is, at no cost in CPU nodes."""
    lowered = first
    for _ in range(_MENDS):
        assert first.verdict and lowered.verdict
        broken = next((each for each in lowered.verdict.breaks if each.sample.allowed), None)
        if broken is None or lowered.verdict.failed:
            return
        following = recover(lowered.job, lowered.rewritten, lowered.verdict.failing_on(broken), None, "").job
        if following is None:
            return
        lowered = _tried(following)
        verdict = lowered.verdict
        assert verdict
        right = not (verdict.failed or verdict.breaks)
        yield lowered, right and verdict.outcome.on_cpu.total() <= first.verdict.outcome.on_cpu.total()


def _with_finer_inputs(first: Lowered) -> Iterator[tuple[Lowered, bool]]:
    if first.verdict and (finer := with_inputs_through_u16(first.job, first.rewritten, first.verdict)):
        second = _tried(finer)
        yield (
            second,
            bool(second.verdict and not second.verdict.failed and second.verdict.differing < first.verdict.differing),
        )


def _without_cheap_partitions(first: Lowered) -> Iterator[tuple[Lowered, bool]]:
    if first.verdict and (nodes := cheap_partitions(first.model, first.verdict.outcome)):
        second = _tried(first.job.retried(not_worth_a_partition=nodes))
        verdict = second.verdict
        assert verdict
        yield second, not verdict.failed and verdict.outcome.partitions < first.verdict.outcome.partitions

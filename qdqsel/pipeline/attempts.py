"""Rewrite, verify, and when a gate fails, give the group at fault its next path."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from qdqsel.errors import GateError
from qdqsel.files import StrPath
from qdqsel.graph.excerpts import excerpt
from qdqsel.graph.lineage import lineage
from qdqsel.htp.activations import with_finer_inputs
from qdqsel.htp.costs import work_of
from qdqsel.passes import REWRITES
from qdqsel.passes.cheap_partitions import CHEAP_PARTITIONS, cheap_partitions
from qdqsel.passes.interface import OFF, ON
from qdqsel.passes.large_values import LARGE_VALUES, needing_headroom
from qdqsel.pipeline.findings import findings_for, node_list, record_built
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import Cost
from qdqsel.pipeline.narrowing import observer_for
from qdqsel.pipeline.recovery import broken_node, has_strays, recover
from qdqsel.pipeline.results import Made, Maker, report_on
from qdqsel.pipeline.rewrite import Rewritten, rewrite
from qdqsel.pipeline.sentinels import with_tamed_sentinels
from qdqsel.pipeline.warnings import gate_warnings, large_value_warnings
from qdqsel.policy.settings import FIRST_ATTEMPT, QUANTIZED, Attempt
from qdqsel.progress import log
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Backend
from qdqsel.verify import gates
from qdqsel.verify.bench import MANY_SAMPLES, Bench, FloatAnswers, OutOfTime
from qdqsel.verify.diagnose import groups_of, with_conversions

_MENDS = 2  # tries at a fault that only a stress sample shows
_MENDING_WORK = 60  # a model that took more to pass gets the warning instead
_WATCHING_WORK = 0.5  # of the samples on which every value is watched
_ATTEMPTS = 12  # enough for a few faults, each of which may take three tries to get past
_HELPED = 0.8  # of the error before it, under which a remedy has done something
_FINER_INPUTS = "u8 inputs now pass through u16, since the HTP's direct rounding moved a few results on your samples."


@dataclass(frozen=True)
class Lowered:
    """One attempt at a job."""

    job: Job
    rewritten: Rewritten
    attempt: Attempt
    verdict: gates.GateResults | None = None

    @property
    def model(self) -> ir.Model:
        return self.rewritten.model

    @functools.cached_property
    def made(self) -> Made:
        job, verdict, warnings = self.job, self.verdict, list(self.job.notes)
        unrefined = replace(self.attempt, refinements=frozenset())
        record_built(
            groups := findings_for(job.prepared, node_list(job.original), job.settings, unrefined), self.rewritten
        )
        if verdict and not verdict.failed:
            warnings += [*gate_warnings(job, verdict), *large_value_warnings(self.rewritten)]
        return Made(job, self.model, groups, verdict, warnings)

    @property
    def report(self) -> Report:
        return report_on(self.made)


def lowering(backend: Backend | None, reproducer: StrPath | None = None, floats: FloatAnswers | None = None) -> Maker:
    """The maker of `lower`. Without a backend, nothing is verified."""

    def make(job: Job) -> Made:
        job = with_tamed_sentinels(job)
        return (lower_job(job, job.bench(backend, floats), reproducer) if backend else lower_unverified(job)).made

    return make


def lower_unverified(job: Job, attempt: Attempt = FIRST_ATTEMPT) -> Lowered:
    """Rewrite a job's model, in the ways that need no gate."""
    job = _keeping_roundings(job)
    return Lowered(job, rewrite(job.prepared, job.settings, attempt, observer_for(job)), attempt)


def lower_job(job: Job, bench: Bench, reproducer: StrPath | None = None, attempt: Attempt = FIRST_ATTEMPT) -> Lowered:
    """Rewrite a job's model until it passes the gates, and then try what may improve it. Raises `GateError`."""
    work_before = bench.budget.work_done
    best = last = _until_it_passes(job, bench, attempt, reproducer)
    mending = [_mended] if bench.budget.work_done - work_before < _MENDING_WORK else []
    with suppress(OutOfTime) if not job.context else nullcontext():  # a result that passed is at hand
        for improve in (
            (*mending, _with_headroom, _with_finer_inputs, _without_cheap_partitions) if bench.backend else ()
        ):
            for last, better in improve(best, bench):
                best = last if better else best
    if job.context and best is not last:  # the context on disk is the last's
        best = _tried(best.job, bench, best.attempt)
    if best.verdict and best.verdict.breaks:
        best = replace(best, verdict=replace(best.verdict, broken_at=broken_node(bench, best.rewritten, best.verdict)))
    return best


def _tried(job: Job, bench: Bench, attempt: Attempt) -> Lowered:
    log.debug(
        "Rewriting, with %d paths closed and the refinements %s", len(attempt.failed), sorted(attempt.refinements)
    )
    rewritten = rewrite(job.prepared, job.settings, attempt, observer_for(job))
    if bench.backend:
        attempt, rewritten = _as_the_estimate_prefers(job, bench.backend, attempt, rewritten)
    result = (rewritten.model, rewritten.expected, rewritten.allowances(job.prepared, job.settings.tolerance))
    if rewritten.drops_roundings and QUANTIZED in job.settings.stage.speedups:
        on_cpu = gates.verify(replace(bench, backend=None), *result)
        if on_cpu.failed or on_cpu.breaks:
            return _tried(_keeping_roundings(job), bench, attempt)
    verdict = gates.verify(bench, *result)
    if verdict.failed and verdict.could_be_spread():
        if bench.floats and all(bench.floats.is_enough(each.name, each.snr_db) for each in verdict.errors):
            verdict = verdict.accepted(f"it still has {verdict.snr_db:.0f} dB")
        elif attempt.error_is_spread:
            verdict = verdict.accepted()
    if not verdict.failed and (broken := next(filter(gates.Break.is_ruinous, verdict.breaks), None)):
        verdict = verdict.failing_on(broken)
    return Lowered(job, rewritten, attempt, verdict)


def _as_the_estimate_prefers(
    job: Job, backend: Backend, attempt: Attempt, rewritten: Rewritten
) -> tuple[Attempt, Rewritten]:
    """Turn off each pass for speed that makes the model slower."""

    def cost(model: ir.Model, origins: Container[str]) -> Cost:
        """Estimate the part that the pass changes, since the whole of a large model takes minutes to compile."""
        groups = [group for group in groups_of(model) if lineage(group.node).origin in origins]
        return Cost(excerpt(model, with_conversions(groups)), job.settings.target, job.provider_options, backend)

    for name in (each.name for each in REWRITES if each.is_for_speed and not attempt.passes.get(each.name)):
        if name in rewritten.changed_by:
            plainer = rewrite(job.prepared, job.settings, attempt.with_setting(name, OFF), observer_for(job))
            with_it, without = (cost(each.model, rewritten.changed_by[name]) for each in (rewritten, plainer))
            if without.uncharged_us < with_it.uncharged_us and without.rank < with_it.rank:
                attempt, rewritten = attempt.with_setting(name, OFF), plainer
            else:
                attempt = attempt.with_setting(name, ON)
    return attempt, rewritten


def _keeping_roundings(job: Job) -> Job:
    """The job without the rewrites that merge quantized groups.

    Merging drops a saturation, which only the gates can show to be harmless.
    """
    return job.staged(speedups=tuple(scope for scope in job.settings.stage.speedups if scope != QUANTIZED))


def _until_it_passes(job: Job, bench: Bench, attempt: Attempt, reproducer: StrPath | None) -> Lowered:
    """Apply remedies until the gates pass, and then take back those that did not help."""
    lowered, number, futile = _tried(job, bench, attempt), 1, list[tuple[Attempt, Attempt]]()
    while (verdict := lowered.verdict) and (gate := verdict.failed):
        saving = None if reproducer is None else Path(reproducer, f"fault-{number}.onnx")
        try:
            bench.budget.check()
            following, dead_end = recover(job, bench, lowered.rewritten, lowered.attempt, verdict, saving)
        except OutOfTime as error:
            following, dead_end = None, str(error)
        is_ruined = any(map(gates.Break.is_ruinous, verdict.breaks))
        if following and following.error_is_spread and verdict.could_be_spread() and not is_ruined:
            lowered = replace(lowered, attempt=following, verdict=verdict.accepted())
            break
        if following is None or number == _ATTEMPTS:
            raise GateError(f'The gate "{gate.name}" failed: {gate.detail}. {dead_end}', lowered.report)
        earlier, lowered, number = lowered, _tried(lowered.job, bench, following), number + 1
        if _HELPED * _error(earlier) < _error(lowered) < math.inf:
            futile.append((earlier.attempt, following))
    return _with_remedies_taken_back(lowered, bench, futile)


def _error(lowered: Lowered) -> float:
    """The worst error on the HTP. Infinite if the model did not get that far."""
    verdict = lowered.verdict
    ran = verdict and verdict.gates[-1].name == gates.ON_HTP
    return max((each.error for each in verdict.errors), default=math.inf) if verdict and ran else math.inf


def _with_remedies_taken_back(passed: Lowered, bench: Bench, futile: Sequence[tuple[Attempt, Attempt]]) -> Lowered:
    """Turn on again each pass for speed whose loss did not lower the error, if the result is then as good."""
    names = {
        name
        for before, after in futile
        for name in after.passes
        if (before.passes.get(name), after.passes[name]) == (ON, OFF)
    }
    if not names or passed.job.context:
        return passed
    faster = replace(passed.attempt, passes={**passed.attempt.passes, **dict.fromkeys(names, ON)})
    with suppress(OutOfTime):
        again = _tried(passed.job, bench, faster)
        is_as_good = _HELPED * _error(again) <= max(_error(passed), passed.job.settings.tolerance)
        if again.verdict and not again.verdict.failed and is_as_good:
            return again
    return passed


def _mended(first: Lowered, bench: Bench) -> Iterator[tuple[Lowered, bool]]:
    """Attempts that may be right on an input which the model allows, and whether each is, at no cost in CPU nodes."""
    lowered = first
    for _ in range(_MENDS):
        assert first.verdict and lowered.verdict
        broken = next((each for each in lowered.verdict.breaks if each.sample.allowed), None)
        if broken is None or lowered.verdict.failed:
            return
        failing = lowered.verdict.failing_on(broken)
        following = recover(lowered.job, bench, lowered.rewritten, lowered.attempt, failing).attempt
        if following is None:
            return
        lowered = _tried(lowered.job, bench, following)
        verdict = lowered.verdict
        assert verdict
        right = not (verdict.failed or verdict.breaks)
        yield lowered, right and verdict.outcome.on_cpu.total() <= first.verdict.outcome.on_cpu.total()


def _with_headroom(first: Lowered, bench: Bench) -> Iterator[tuple[Lowered, bool]]:
    job, before = first.job, first.verdict
    if job.samples is None or before is None or first.rewritten.changed_by.get(LARGE_VALUES.name):
        return
    room = min(int(_WATCHING_WORK / work_of(first.model).on_cpu), MANY_SAMPLES)
    feeds = before.feeds if job.state else [*before.feeds[:2], *job.samples.pick(room)] if room else before.feeds[:2]
    if large := needing_headroom(first.model, first.rewritten.expected, feeds, job.state):
        second = _tried(job, bench, first.attempt.with_setting(LARGE_VALUES.name, large))
        assert second.verdict
        yield (
            second,
            not second.verdict.failed and second.verdict.outcome.on_cpu.total() <= before.outcome.on_cpu.total(),
        )


def _with_finer_inputs(first: Lowered, bench: Bench) -> Iterator[tuple[Lowered, bool]]:
    job, before = first.job, first.verdict
    if job.samples and before and has_strays(first.rewritten, before) and (finer := with_finer_inputs(job.prepared)):
        job = job.varied(finer, notes=(*job.notes, _FINER_INPUTS))
        second = _tried(job, job.bench(bench.backend, bench.floats), first.attempt)
        assert second.verdict
        yield second, not second.verdict.failed and second.verdict.differing < before.differing


def _without_cheap_partitions(first: Lowered, bench: Bench) -> Iterator[tuple[Lowered, bool]]:
    if first.verdict and (nodes := cheap_partitions(first.model, first.verdict.outcome)):
        second = _tried(first.job, bench, first.attempt.with_setting(CHEAP_PARTITIONS.name, nodes))
        verdict = second.verdict
        assert verdict
        yield second, not verdict.failed and verdict.outcome.partitions < first.verdict.outcome.partitions

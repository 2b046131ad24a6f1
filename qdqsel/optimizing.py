"""`optimize`: of fp16, u16, u8 and mixtures of them, the fastest model that still meets the target."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import GateError, public
from qdqsel.files import StrPath, check_output, write_text
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io as model_io
from qdqsel.graph.encodings import U16
from qdqsel.graph.ports import MODE, MODES, as_shipped
from qdqsel.pipeline.attempts import Lowered, lower_job
from qdqsel.pipeline.delivery import deliver
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import NO_ESTIMATES, charged, figures_of
from qdqsel.pipeline.options import Options
from qdqsel.pipeline.rewrite import rewrite
from qdqsel.quantization.plan import Plan
from qdqsel.quantization.request import open_with_samples, wanted_of
from qdqsel.quantization.snr_target import Seeker
from qdqsel.quantization.stages import ACTIVATIONS, base_precision, job_for_encoded, plan_quantization
from qdqsel.quantization.yardstick import Reading, Wanted, Yardstick
from qdqsel.report.html import candidates_page
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Outcome, estimate
from qdqsel.verify.quality import FLOOR_DB
from qdqsel.verify.references import in_fp16

_CHOSEN, _SHORT, _SLOWER, _FAILED = "chosen", "under the target", "slower", "refused on the HTP"
_NO_SMALLER = "no smaller"


@dataclass
class Candidate:
    name: str
    model: ir.Model  # not verified
    snr_db: float | None  # of the part that is furthest from its goal
    status: str
    prove: Callable[[Job], Lowered]  # it raises a GateError that says what falls short
    mode: str = MODES[0]
    by_head: bool = False
    outcome: Outcome = field(default_factory=Outcome)
    cost: tuple[int, float] = (0, math.inf)  # no estimate covers the nodes on the CPU, so their number comes first
    measured_on: str = "CPU"

    @property
    def weight_bytes(self) -> int:
        return model_io.weight_bytes(self.model) // (2 if self.name == "fp16" else 1)

    def to_json(self) -> dict[str, Any]:
        status = _NO_SMALLER if self.status == _SLOWER and self.outcome.lacks_estimate else self.status
        form = {"name": self.name, "mode": self.mode, "by_head": self.by_head, "status": status}
        accuracy = {"snr_db": self.snr_db, "measured_on": self.measured_on}
        return form | figures_of(self.outcome) | {"bytes": self.weight_bytes} | accuracy


@public
def optimize(
    model: ModelSource,
    output: StrPath,
    *,
    target_snr: float = 30,
    snr_outputs: Sequence[str] | None = None,
    validation: Any = None,
    io: str = "float",
    nhwc: Sequence[str] | None = None,
    html: StrPath | None = None,
    **options: Unpack[Options],
) -> Report:
    """Of the models that meet `target_snr` on held-out data, write the one that the compiler estimates fastest."""
    job, path = open_with_samples(model, output, options, validation, io, nhwc)
    page = check_output(html, path, *job.sources) if html else None
    report = deliver(
        job, lambda job: fastest(job, wanted_of(job, target_snr, FLOOR_DB, snr_outputs, "minmax")), path, verify=True
    ).report
    if page:
        write_text(page, candidates_page(report, target_snr))
    return report


def fastest(job: Job, wanted: Wanted) -> Lowered:
    plan, floats = plan_quantization(job, base_precision(job, U16), "minmax", verify=True)
    with ExitStack() as sessions:
        yardstick = Yardstick(job, plan.flat, wanted)
        candidates = [*_in_fp16(job, yardstick), *_quantized(job, plan, floats, yardstick, sessions)]
        for each in progress.track(candidates, "Estimating the candidates", len(candidates)):
            _cost(job, each, each.model)
        able = sorted((each for each in candidates if each.status != _SHORT), key=lambda each: each.cost)
        if able and not able[0].outcome.lacks_estimate:
            _try_by_head(job, able[0])
        best, lowered = _first_proven(job, able or [max(candidates, key=lambda each: each.snr_db or 0)])
    best.status = _CHOSEN
    if best.outcome.lacks_estimate:
        lowered.report.warnings.append(f"This is the smallest candidate, which may not be the fastest. {NO_ESTIMATES}")
    lowered.report.result["candidates"] = [each.to_json() for each in sorted(candidates, key=lambda each: each.cost)]
    return lowered


def _candidate(name: str, model: ir.Model, reading: Reading, prove: Callable[[Job], Lowered]) -> Candidate:
    snr_db = reading.shortfalls[0].reached if reading.shortfalls else None
    return Candidate(name, model, snr_db, _SHORT if reading.missing > 0 else _SLOWER, prove)


def _in_fp16(job: Job, yardstick: Yardstick) -> Iterator[Candidate]:
    if job.settings.target.fp16:
        model = lower_job(job, verify=False).model
        yield _candidate("fp16", model, yardstick.read(in_fp16(model)), functools.partial(_prove_fp16, yardstick))


def _prove_fp16(yardstick: Yardstick, job: Job) -> Lowered:
    lowered = lower_job(job.varied(float_model=job.truth, enough_db=yardstick.wanted.enough_db), verify=True)
    if (shortfall := yardstick.judge(lowered, Reading([], []))) and shortfall.missing > 0:
        raise yardstick.refusal(shortfall, "the HTP's fp16 arithmetic", lowered.report)

    def make_alike(other: Job) -> Lowered:
        other = other.varied(provider_options=job.provider_options).retried(by_head=job.attempt.by_head)
        return _prove_fp16(Yardstick(other, other.prepared, yardstick.wanted), other)

    lowered.make_alike = make_alike
    return lowered


def _quantized(job: Job, plan: Plan, floats: Report, yardstick: Yardstick, sessions: ExitStack) -> Iterator[Candidate]:
    """Each type as it is, and if that falls short, with what it takes to meet the target."""
    for name in ("u16", "u8"):
        fresh = replace(plan, base=base_precision(job, ACTIVATIONS[name]), promoted={}, shares={})
        seeker = Seeker(job, fresh, yardstick, sessions)
        plain, reading = seeker.plan.encoded(), seeker.reading
        seeker.reach_on_cpu()
        prove = functools.partial(_prove_quantized, seeker, floats)
        if seeker.plan.promoted:
            yield replace(_candidate(name, _lowered(job, plain), reading, prove), status=_SHORT)
            name = f"{name}, mixed"
        yield _candidate(name, _lowered(job, seeker.plan.encoded()), seeker.reading, prove)


def _lowered(job: Job, encoded: ir.Model) -> ir.Model:
    return lower_job(job_for_encoded(job, encoded), verify=False).model


def _prove_quantized(seeker: Seeker, floats: Report, job: Job) -> Lowered:
    seeker.job = job
    return seeker.prove(floats, verify=True)


def _cost(job: Job, candidate: Candidate, model: ir.Model, modes: Sequence[str] = MODES) -> bool:
    """Whether this form of the candidate is the fastest so far, in the better of the modes."""
    before, target = candidate.cost, job.settings.target
    for mode in modes:
        outcome = estimate(as_shipped(model, job.ports, {}, job.state), target, {MODE: mode})
        cost = (
            outcome.on_cpu.total(),
            candidate.weight_bytes if outcome.lacks_estimate else charged(outcome, model, target),
        )
        if math.isfinite(cost[1]) and (cost < candidate.cost or math.isinf(candidate.cost[1])):
            candidate.mode, candidate.outcome, candidate.cost = mode, outcome, cost
    return candidate.cost != before


def _try_by_head(job: Job, candidate: Candidate) -> None:
    split = rewrite(
        candidate.model, job.settings, replace(job.attempt, by_head=True, speedups=(), completing=False)
    ).model
    candidate.by_head = len(split.graph) > len(candidate.model.graph) and _cost(job, candidate, split)


def _first_proven(job: Job, able: Sequence[Candidate]) -> tuple[Candidate, Lowered]:
    """The HTP can call for more promotions, so one that passes is costed again before the rest are given up."""
    proven: list[tuple[Candidate, Lowered]] = []
    for each in able:
        if any(other.cost <= each.cost for other, _ in proven):
            break
        progress.note(f"Proving {each.name}")
        try:
            lowered = each.prove(job.varied(provider_options={MODE: each.mode}).retried(by_head=each.by_head))
        except GateError as error:
            if each is able[-1] and not proven:
                raise
            progress.note(str(error))
            each.status = _FAILED
            continue
        each.model, each.cost, result = lowered.model, (0, math.inf), lowered.report.result
        each.snr_db, each.measured_on = result.get("snr_db"), result["ran_on"]
        _cost(job, each, lowered.model, [each.mode])
        proven.append((each, lowered))
    return min(proven, key=lambda pair: pair[0].cost)

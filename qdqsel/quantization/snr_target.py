"""--target-snr: search in simulation, and confirm on the real graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.graph import io
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import made_by, operand, static_shape
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.lower import Lowered
from qdqsel.quantization.plan import Plan
from qdqsel.quantization.search import Search
from qdqsel.quantization.simulation import Simulation, worst_noise
from qdqsel.quantization.stages import finish
from qdqsel.report.findings import Promotion
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import estimate
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.feeds import Feed
from qdqsel.verify.measures import decibels, joined

_TRIALS = 4  # each raises the aim by what the last fell short, so a reachable target takes one or two
_SATURATED = 0.1  # the mean of 1 - p, weighted by p
_CONFIRMING_SAMPLES = 128  # enough to know an SNR to a fraction of a decibel
_TRIAL_MICROSECONDS = 4e5


def _search_samples(job: Job, plan: Plan) -> list[Feed]:
    """As many as keep one trial near a fixed amount of work."""
    assert job.samples is not None
    elements = sum(math.prod(static_shape(value) or ()) for node in plan.nodes for value in node.outputs)
    work = 25 * len(plan.nodes) + elements / 200 + io.weight_bytes(plan.flat) / 4000  # roughly in microseconds
    return job.samples.pick(min(max(int(_TRIAL_MICROSECONDS / (work + 1)), 3), _CONFIRMING_SAMPLES), bool(job.state))


def _saturated_logits(plan: Plan, outputs: Sequence[str], truth: Sequence[Feed]) -> list[str]:
    """Probabilities near 0 and 1 hide error that a less certain sample will show. Their logits do not."""
    names = []
    for value in (value for value in plan.flat.graph.outputs if value.name in outputs):
        p = joined(truth, value.name or "")
        while mover := made_by(value, *MOVERS):
            value = operand(mover)
        squash = made_by(value, "Softmax", "Sigmoid")
        if squash and operand(squash).producer() and (p * (1 - p)).sum() < _SATURATED * p.sum():
            names.append(operand(squash).name or "")
    return names


class _TargetSearch:
    """The simulation proposes. The real graph then says by how much it falls short, and the aim is raised by that."""

    def __init__(self, job: Job, plan: Plan, outputs: Sequence[str], target: float) -> None:
        assert job.samples is not None
        self.job, self.plan, self.outputs, self.target, self.aim = job, plan, outputs, target, target + 0.5
        self.trial_feeds = _search_samples(job, plan)
        self.feeds = job.samples.pick(_CONFIRMING_SAMPLES, bool(job.state))
        results = run_on_cpu(job.original, self.feeds, job.state)
        self.truth = [{name: each[name] for name in outputs} for each in results]
        self.on_cpu = -math.inf

    @contextmanager
    def searching(self, outputs: Sequence[str], fp16: bool) -> Iterator[Search]:
        simulation = Simulation(self.plan, self.trial_feeds, self.job.state, outputs)
        with simulation.running():
            yield Search(self.plan, simulation, fp16)

    def aim_higher(self, search: Search, reached: float, margin: float) -> None:
        self.aim = max(self.aim, search.snr_db) + min(self.target - reached, 10) + margin

    def _measure(self) -> None:
        got = run_on_cpu(self.plan.encoded(), self.feeds, self.job.state)
        self.on_cpu = decibels(worst_noise(self.truth, got, self.outputs))

    def reach_on_cpu(self, search: Search) -> None:
        for _ in range(_TRIALS):
            with progress.step(f"Searching for {self.aim:.0f} dB"):
                search.reach(self.aim)
                self._measure()
            if self.on_cpu >= self.target:
                return
            self.aim_higher(search, self.on_cpu, margin=1)

    def reach_behind_saturation(self) -> None:
        if logits := _saturated_logits(self.plan, self.outputs, self.truth):
            with progress.step("Searching behind saturated outputs"), self.searching(logits, fp16=False) as search:
                search.reach(self.target)
            self._measure()

    def confirm(self, floats: Report, verify: bool) -> Lowered:
        """The figure reported is the HTP's, unless the CPU's is below the target and lower still."""
        plan, lowered = self.plan, finish(self.job, self.plan, floats, self.outputs, verify)
        report = lowered.report
        if self.on_cpu < report.result.get("snr_db", math.inf) and (self.on_cpu < self.target or not verify):
            report.result |= {"snr_db": self.on_cpu, "snr_on": f"{', '.join(self.outputs)}, on the CPU"}
        report.promotions = [
            Promotion(lineage(plan.owner(unit)).origin, plan.owner(unit).op_type, level, plan.shares[unit])
            for unit, level in plan.promoted.items()
        ]
        return lowered

    def limit(self, search: Search) -> str:
        if self.on_cpu >= self.target:
            return f"the HTP's own arithmetic, since the CPU reaches {self.on_cpu:.1f} dB"
        left = search.largest_left()
        return (
            f"the {left[0].kind} of {lineage(self.plan.owner(left[0])).origin!r}" if left else "the calibrated ranges"
        )


def reach_target(job: Job, plan: Plan, floats: Report, outputs: Sequence[str], verify: bool, target: float) -> Lowered:
    seeker = _TargetSearch(job, plan, outputs, target)
    with seeker.searching(outputs, job.settings.target.fp16) as search:
        seeker.reach_on_cpu(search)
        seeker.reach_behind_saturation()
        for trial in range(1, _TRIALS + 1):
            tried, lowered = dict(plan.promoted), seeker.confirm(floats, verify)
            reached = lowered.report.result["snr_db"]
            if reached >= target:
                lowered.report.result |= estimate(lowered.model, job.settings.target) if verify else {}
                return lowered
            if trial < _TRIALS:
                seeker.aim_higher(search, reached, margin=2)
                seeker.reach_on_cpu(search)
            if plan.promoted == tried:
                break
        raise GateError(
            f"The target of {target:g} dB is out of reach: {reached:.1f} dB was reached, "
            f"limited by {seeker.limit(search)}. Nothing was written. Lower --target-snr.",
            lowered.report,
        )

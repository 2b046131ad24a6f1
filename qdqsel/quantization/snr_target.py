"""Reaching the goals: search in simulation, check on the CPU, and confirm on the HTP.

Only the calibration samples choose what is promoted. The held-out ones say whether that was enough.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.graph import io
from qdqsel.graph.values import static_shape
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.lower import Lowered
from qdqsel.quantization.goals import Goal, Shortfall, behind_saturation, goals_for, worst_shortfall
from qdqsel.quantization.held_out import MOST_JUDGED
from qdqsel.quantization.plan import Plan
from qdqsel.quantization.search import Search
from qdqsel.quantization.simulation import Simulation
from qdqsel.quantization.stages import finish
from qdqsel.quantization.unlike_parts import keep_parts_apart
from qdqsel.report.printable import Report
from qdqsel.report.wording import count
from qdqsel.runtime.backend import estimate
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed, stream
from qdqsel.verify.measures import joined
from qdqsel.verify.outputs import Kind, outputs_of
from qdqsel.verify.quality import parts_of, score

_TRIALS = 4  # each raises the aim by what the last fell short, so a reachable goal takes one or two
_TRIAL_MICROSECONDS = 4e5
_FIRST_MARGIN = 0.5  # decibels, since the simulation only resembles the real graph
_LARGEST_RAISE = 10  # decibels at a time: a larger shortfall is no matter of noise
_MOST_HEADROOM = 12  # 3.6 of the 16 bits
_POOR_AGREEMENT = 0.8


class Wanted(NamedTuple):
    floor: float
    target: float | None
    targeted: Container[str]  # the outputs that `target` is for
    may_clip: bool  # outliers among the calibration samples are lost on purpose


def _search_samples(job: Job, plan: Plan) -> list[Feed]:
    """As many as keep one trial near a fixed amount of work."""
    assert job.samples is not None
    elements = sum(math.prod(static_shape(value) or ()) for node in plan.nodes for value in node.outputs)
    work = 25 * len(plan.nodes) + elements / 200 + io.weight_bytes(plan.flat) / 4000  # roughly in microseconds
    return job.samples.pick(min(max(int(_TRIAL_MICROSECONDS / (work + 1)), 3), MOST_JUDGED), bool(job.state))


class _TargetSearch:
    """The simulation proposes. The real graph then says by how much it falls short, and the aim is raised by that."""

    def __init__(self, job: Job, plan: Plan, wanted: Wanted, sessions: ExitStack) -> None:
        assert job.samples is not None
        self.job, self.wanted, self.aim, self._sessions = job, wanted, _FIRST_MARGIN, sessions
        self.outputs = outputs_of(plan.flat)
        self.hidden = [output.source for output in self.outputs.values() if output.source]
        seen = job.samples.pick(MOST_JUDGED, bool(job.state))
        self.sets = [list(job.held_out), seen] if job.held_out else [seen]  # the first is the one reported
        self.truths = [self._truth(plan, feeds) for feeds in self.sets]
        self.plan = keep_parts_apart(job, plan, self.truths[-1])
        self.goals = goals_for(self.outputs.values(), self.truths[-1], wanted.floor, wanted.target, wanted.targeted)
        self.measure()

    def _truth(self, plan: Plan, feeds: Sequence[Feed]) -> list[Feed]:
        """The user's own model's outputs, and the tensors behind its labels."""
        truth = run_on_cpu(self.job.truth, feeds, self.job.state)
        behind = watch(plan.flat, self.hidden, feeds, self.job.state) if self.hidden else truth
        return [{name: seen[name] for name in self.hidden} | answer for answer, seen in zip(truth, behind)]

    def measure(self) -> None:
        with open_on_cpu(self.plan.encoded(showing=self.hidden)) as run:
            self.on_cpu = [list(stream(run, feeds, self.job.state)) for feeds in self.sets]
        judged = zip(self.truths, self.on_cpu[: 1 if self.wanted.may_clip else None])
        self.shortfalls = [each for truth, got in judged if (each := worst_shortfall(self.goals, truth, got))]

    @property
    def missing(self) -> float:
        return max((each.missing for each in self.shortfalls), default=-math.inf)

    def _opened(self, goals: Sequence[Goal], fp16: bool) -> Search:
        simulation = Simulation(self.plan, _search_samples(self.job, self.plan), self.job.state, goals)
        self._sessions.enter_context(simulation.running())
        return Search(self.plan, simulation, fp16)

    @functools.cached_property
    def search(self) -> Search:
        return self._opened(self.goals, self.job.settings.target.fp16)

    def aim_higher(self, missing: float, margin: float) -> None:
        self.aim = max(self.aim, self.search.margin_db) + min(missing, _LARGEST_RAISE) + margin

    def promote(self) -> None:
        for _ in range(_TRIALS):
            before = dict(self.plan.promoted)
            with progress.step("Searching for the largest sources of error"):
                self.search.reach(self.aim)
                if self.plan.promoted != before:
                    self.measure()
                self._widen_while_it_helps()
            if self.missing <= 0:
                return
            self.aim_higher(self.missing, margin=1)

    def _widen_while_it_helps(self) -> None:
        """If only the held-out samples fall short, they may be running over the calibrated ranges."""
        plan = self.plan
        while len(self.shortfalls) > 1 and self.shortfalls[0].missing > max(self.shortfalls[1].missing + 3, 0):
            if plan.headroom >= _MOST_HEADROOM:
                return
            before, plan.headroom = (self.missing, self.on_cpu, self.shortfalls), 2 * plan.headroom
            self.measure()
            if self.missing > before[0] - 1:
                (_, self.on_cpu, self.shortfalls), plan.headroom = before, plan.headroom / 2
                return

    def reach_behind_saturation(self) -> None:
        targeted = [goal for goal in self.goals if goal.part.output in self.wanted.targeted]
        if logits := behind_saturation(self.plan.flat, targeted, self.truths[-1]):
            with progress.step("Searching behind saturated outputs"):
                self._opened(logits, fp16=False).reach(0)
                self.measure()

    def confirm(self, floats: Report, verify: bool) -> tuple[Lowered, Shortfall | None]:
        """What the gates learn of the backend's faults is kept for the next try."""
        lowered = finish(self.job, self.plan, floats, verify)
        self.job, got, place = self.job.varied(attempt=lowered.job.attempt), self.on_cpu[0], "CPU"
        truth = self.truths[0]
        if verdict := lowered.verdict:
            place, got = lowered.report.result["ran_on"], verdict.outcome.outputs
            if self.job.held_out:
                got = got[: self.job.bench().held_out_count]
            else:
                truth = run_on_cpu(self.job.truth, verdict.feeds, self.job.state)
        self._record(lowered.report, truth, got, place)
        reals = (goal for goal in self.goals if goal.part.output in self.outputs)
        return lowered, worst_shortfall(reals, truth, got) if self.goals else None

    def _record(self, report: Report, truth: Sequence[Feed], got: Sequence[Feed], place: str) -> None:
        numeric = [
            each for each in self.outputs.values() if each.name in truth[0] and joined(truth, each.name).dtype != object
        ]
        scores = [score(self.outputs[part.output], part, truth, got) for part in parts_of(numeric, self.truths[-1])]
        samples = count(len(got), "held-out sample" if self.job.held_out else "calibration sample")
        report.result |= {"accuracy": [each._asdict() for each in scores], "measured_on": f"{samples}, on the {place}"}
        if judged := [
            (each.snr_db, each.part)
            for each in scores
            if each.snr_db is not None and each.output in self.wanted.targeted
        ]:
            report.result |= {"snr_db": min(judged)[0], "snr_on": f"{min(judged)[1]}, on the {place}"}
        for each in scores:
            output = self.outputs[each.output]
            chooses = output.is_scores or output.kind is Kind.LABELS
            if chooses and each.agreement is not None and each.agreement < _POOR_AGREEMENT:
                report.warnings.append(
                    f"Only {each.agreement:.0%} of the top choices in {each.part!r} are the float model's, "
                    f"on {samples}. If that matters, raise --min-snr."
                )

    def refusal(self, shortfall: Shortfall, report: Report | None) -> GateError:
        """It names the part that falls short, and the tensor that holds it back."""
        goal, reached, _ = shortfall
        if self.missing <= 0:
            limit = "the HTP's own arithmetic, since the CPU meets it"
        elif left := self.search.largest_left() if self.search.margin_db < self.aim else None:
            limit = self.plan.describe(left[0])
        else:
            limit = "the calibrated ranges. Add samples that are like the held-out ones"
        by_target = goal.decibels > self.wanted.floor
        what = f"The {'target' if by_target else 'floor'} of {goal.decibels:g} dB" + ", with labels that agree," * bool(
            goal.labels
        )
        if report is not None:
            report.refused = True
        return GateError(
            f"{what} is out of reach: {reached:.1f} dB was reached, limited by {limit}. That is in {goal.part.name!r}. "
            f"Nothing was written. Lower --{'target' if by_target else 'min'}-snr, or keep floats with `qdqsel lower`.",
            report,
        )


def reach_goals(job: Job, plan: Plan, floats: Report, wanted: Wanted, verify: bool) -> Lowered:
    with ExitStack() as sessions:
        seeker = _TargetSearch(job, plan, wanted, sessions)
        if seeker.missing > 0:
            seeker.promote()
        if wanted.target is not None:
            seeker.reach_behind_saturation()
        for trial in range(1, _TRIALS + 1):
            if seeker.missing > 0:  # the emulator would only take long to agree
                raise seeker.refusal(max(seeker.shortfalls, key=lambda each: each.missing), floats)
            tried, (lowered, shortfall) = dict(seeker.plan.promoted), seeker.confirm(floats, verify)
            if shortfall is None or shortfall.missing <= 0:
                break
            progress.note(f"{shortfall.goal.part.name} has only {shortfall.reached:.1f} dB on the HTP")
            if trial < _TRIALS:
                seeker.aim_higher(shortfall.missing, margin=2)
                seeker.promote()
            if seeker.plan.promoted == tried:
                raise seeker.refusal(shortfall, lowered.report)
    if verify and wanted.target is not None:
        lowered.report.result |= estimate(lowered.model, job.settings.target)
    return lowered

"""Reaching the goals: search in simulation, check on the CPU, and confirm on the HTP.

Only the calibration samples choose what is promoted. The held-out ones say whether that was enough.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.graph import io
from qdqsel.graph.values import static_shape
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.findings import node_list
from qdqsel.pipeline.job import Job
from qdqsel.quantization.goals import Goal, Shortfall, behind_saturation
from qdqsel.quantization.held_out import MOST_JUDGED
from qdqsel.quantization.plan import Plan
from qdqsel.quantization.search import Search
from qdqsel.quantization.simulation import Simulation
from qdqsel.quantization.stages import finish, plan_quantization
from qdqsel.quantization.unlike_parts import keep_parts_apart
from qdqsel.quantization.weight_edits import EQUALIZATION, WEIGHT_EDITS
from qdqsel.quantization.yardstick import Reading, Yardstick
from qdqsel.report.printable import Report
from qdqsel.runtime.feeds import Feed

_TRIALS = 4  # each raises the aim by what the last fell short, so a reachable goal takes one or two
_TRIAL_MICROSECONDS = 4e5
_FIRST_MARGIN = 0.5  # decibels, since the simulation only resembles the real graph
_LARGEST_RAISE = 10  # decibels at a time: a larger shortfall is no matter of noise
_LEAST_GAIN = 0.1  # decibels, for an edit to be kept
_MOST_HEADROOM = 12  # 3.6 of the 16 bits


def _search_samples(job: Job, plan: Plan) -> list[Feed]:
    """As many as keep one trial near a fixed amount of work."""
    assert job.samples is not None
    elements = sum(math.prod(static_shape(value) or ()) for node in plan.nodes for value in node.outputs)
    work = 25 * len(plan.nodes) + elements / 200 + io.weight_bytes(plan.flat) / 4000  # roughly in microseconds
    return job.samples.pick(min(max(int(_TRIAL_MICROSECONDS / (work + 1)), 3), MOST_JUDGED), bool(job.state))


class Seeker:
    """The simulation proposes. The real graph then says by how much it falls short, and the aim is raised by that."""

    def __init__(self, job: Job, plan: Plan, yardstick: Yardstick, sessions: ExitStack) -> None:
        self.job, self.yardstick, self._aim, self._sessions = job, yardstick, _FIRST_MARGIN, sessions
        self.plan = keep_parts_apart(job, plan, yardstick.truths[-1])
        self.reading = self._read(self.plan)
        self._edits: list[str] = []

    def _read(self, plan: Plan) -> Reading:
        return self.yardstick.read(plan.encoded(showing=self.yardstick.hidden))

    def _opened(self, goals: Sequence[Goal], fp16: bool) -> Search:
        simulation = Simulation(self.plan, _search_samples(self.job, self.plan), self.job.state, goals)
        self._sessions.enter_context(simulation.running())
        return Search(self.plan, simulation, fp16)

    @functools.cached_property
    def _search(self) -> Search:
        return self._opened(self.yardstick.goals, self.job.settings.target.fp16)

    def reach_on_cpu(self) -> None:
        self._edit_weights()
        if self.reading.missing > 0:
            self._promote()
        wanted = self.yardstick.wanted
        targeted = [goal for goal in self.yardstick.goals if goal.part.output in wanted.targeted and wanted.target]
        if logits := behind_saturation(self.plan.flat, targeted, self.yardstick.truths[-1]):
            with progress.step("Searching behind saturated outputs"):
                self._opened(logits, fp16=False).reach(0)
                self.reading = self._read(self.plan)

    def _edit_weights(self) -> None:
        """They cost nothing at run time, so they come before any promotion."""
        for name, edit in WEIGHT_EDITS.items():
            if not self.reading.shortfalls or (self.reading.missing <= 0 and self.plan.base.weights.bits == 8):
                return
            with progress.step(f"Trying {name}"):
                if (plan := edit(self.job, self.plan)) is None:
                    continue
                reading = self._read(plan)
            if reading.shortfalls[0].missing < self.reading.shortfalls[0].missing - _LEAST_GAIN:
                self.plan, self.reading = plan, reading
                self._edits.append(name)

    def _aim_higher(self, missing: float, margin: float) -> None:
        self._aim = max(self._aim, self._search.margin_db) + min(missing, _LARGEST_RAISE) + margin

    def _promote(self) -> None:
        for _ in range(_TRIALS):
            before = dict(self.plan.promoted)
            with progress.step("Searching for the largest sources of error"):
                self._search.reach(self._aim)
                if self.plan.promoted != before:
                    self.reading = self._read(self.plan)
                self._widen_while_it_helps()
            if self.reading.missing <= 0:
                return
            self._aim_higher(self.reading.missing, margin=1)

    def _widen_while_it_helps(self) -> None:
        """If only the held-out samples fall short, they may be running over the calibrated ranges."""
        while len(found := self.reading.shortfalls) > 1 and found[0].missing > max(found[1].missing + 3, 0):
            wider = replace(self.plan, headroom=2 * self.plan.headroom)
            if wider.headroom > _MOST_HEADROOM or (reading := self._read(wider)).missing > self.reading.missing - 1:
                return
            self.plan.headroom, self.reading = wider.headroom, reading

    def prove(self, floats: Report, verify: bool) -> Lowered:
        """Promote further where the HTP falls short. What the gates learn of its faults is kept for the next try."""
        self.job = self.job.varied(enough_db=self.yardstick.wanted.enough_db)
        for trial in itertools.count(1):
            if (worst := self.reading.worst) and worst.missing > 0:  # the emulator would only take long to agree
                raise self._refusal(worst, floats)
            tried, lowered = dict(self.plan.promoted), finish(self.job, self.plan, floats, verify)
            self.job = self.job.varied(attempt=lowered.job.attempt)
            shortfall = self.yardstick.judge(lowered, self.reading)
            if shortfall is None or shortfall.missing <= 0:
                break
            progress.note(f"{shortfall.goal.part.name} has only {shortfall.reached:.1f} dB on the HTP")
            if trial < _TRIALS:
                self._aim_higher(shortfall.missing, margin=2)
                self._promote()
            if self.plan.promoted == tried:
                raise self._refusal(shortfall, lowered.report)
        lowered.report.result["weight_edits"] = self._edits
        lowered.make_alike = functools.partial(self._make_alike, verify)
        return lowered

    def _make_alike(self, verify: bool, job: Job) -> Lowered:
        """Another size of the model starts from this one's choices, and only promotes more where it must."""
        lead, learnt = self.plan, self.job.attempt
        job = job.varied(provider_options=self.job.provider_options).retried(by_head=learnt.by_head)
        plan, floats = plan_quantization(job, lead.base, lead.method, verify, lead)
        if EQUALIZATION in self._edits:
            plan = WEIGHT_EDITS[EQUALIZATION](job, plan) or plan
        promoted = {unit: level for unit, level in lead.promoted.items() if unit in plan.touching}
        edits = lead.edits if node_list(lead.flat) == node_list(plan.flat) else {}
        plan = replace(plan, edits=edits, promoted=promoted, shares=dict(lead.shares), headroom=lead.headroom)
        with ExitStack() as sessions:
            seeker = Seeker(job, plan, Yardstick(job, plan.flat, self.yardstick.wanted), sessions)
            if seeker.reading.missing > 0:
                seeker._promote()
            return seeker.prove(floats, verify)

    def _refusal(self, shortfall: Shortfall, report: Report) -> GateError:
        """It names the tensor that holds the model back."""
        if self.reading.missing <= 0:
            limit = "the HTP's own arithmetic, since the CPU meets it"
        elif left := self._search.largest_left() if self._search.margin_db < self._aim else None:
            limit = self.plan.describe(left[0])
        else:
            limit = "the calibrated ranges. Add samples that are like the held-out ones"
        return self.yardstick.refusal(shortfall, limit, report)

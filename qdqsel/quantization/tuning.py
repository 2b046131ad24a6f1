"""Measuring a candidate against the float model, on the samples that may steer the search."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.htp.costs import work_of
from qdqsel.pipeline.job import Job
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.goals import Goal, Shortfall, Tally, Wanted, goals_for, tallied, worst_of
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed, stream
from qdqsel.samples.splitting import MOST_JUDGED
from qdqsel.verify.bench import FloatAnswers
from qdqsel.verify.gates import GateResults
from qdqsel.verify.measures import SILENCE
from qdqsel.verify.outputs import outputs_of
from qdqsel.verify.screening import most_extreme

_SEEN_WORK = 0.5  # of one pass over calibration samples, in the seconds of `Work`
_FEWEST_SEEN = 4
_FEW_RUNS = 8  # for which it is not worth holding the weights in float


class Accuracy(NamedTuple):
    """How near one model comes to its goals."""

    goals: Sequence[Goal]
    tallies: Sequence[Tally]  # on the tuning samples, by goal
    on_calibration: Shortfall | None = None  # the worst there, if those are other samples
    place: str = "CPU"

    @property
    def shortfalls(self) -> list[Shortfall]:
        return list(map(Tally.shortfall, self.tallies, self.goals))

    @property
    def on_tuning(self) -> Shortfall | None:
        return worst_of(self.shortfalls)

    @property
    def worst(self) -> Shortfall | None:
        return worst_of([self.on_tuning, self.on_calibration])

    @property
    def missing(self) -> float:
        """Decibels. Negative if every goal is met."""
        return self.worst.missing if self.worst else -math.inf

    @property
    def snr_db(self) -> float | None:
        """The SNR of the section that is furthest from its goal."""
        return self.worst.reached if self.worst else None


class Tuning:
    """Holds the goals, and the float model's answers to the tuning samples and to some of calibration's."""

    def __init__(self, job: Job, flat: ir.Model, wanted: Wanted) -> None:
        assert job.samples is not None
        self.job, self.wanted, self._flat = job, wanted, flat
        self.outputs = {name: each for name, each in outputs_of(flat).items() if name != TRIP_LIMIT_HIT}
        self.hidden = [output.source for output in self.outputs.values() if output.source]
        affordable = max(int(_SEEN_WORK / work_of(flat).on_cpu), _FEWEST_SEEN) if job.tuning else MOST_JUDGED
        self._seen = job.samples.pick(min(affordable, MOST_JUDGED), bool(job.state))
        self.seen_truth = self._truth(self._seen)
        self.feeds = list(job.tuning) or self._seen
        self.truth = self._truth(self.feeds) if job.tuning else self.seen_truth
        self.goals = goals_for(self.outputs.values(), self.seen_truth, wanted)

    def _truth(self, feeds: Sequence[Feed]) -> list[Feed]:
        """The user's own model's outputs, and the tensors behind its labels."""
        truth = run_on_cpu(self.job.truth, feeds, self.job.state)
        if self.job.buckets:
            truth = list(map(self.job.buckets.blanked, feeds, truth))
        behind = watch(self._flat, self.hidden, feeds, self.job.state) if self.hidden else truth
        return [{name: seen[name] for name in self.hidden} | answer for answer, seen in zip(truth, behind)]

    def measure(self, model: ir.Model, calibrated: bool) -> Accuracy:
        """Run a model on the CPU. If it was `calibrated`, it must hold on those samples too."""
        goals, state = (
            [goal for goal in self.goals if calibrated or goal.section.output in self.outputs],
            self.job.state,
        )
        clips = METHODS[self.wanted.method] > 0  # outliers among the calibration samples are lost on purpose
        with open_on_cpu(model, many_runs=len(self.feeds) > _FEW_RUNS) as run:
            accuracy = Accuracy(goals, tallied(goals, self.truth, stream(run, self.feeds, state)))
            if not (calibrated and self.job.tuning) or clips:
                return accuracy
            seen = Accuracy(goals, tallied(goals, self.seen_truth, stream(run, self._seen, state)))
        return accuracy._replace(on_calibration=seen.on_tuning)

    @functools.cached_property
    def _extremes(self) -> list[tuple[Feed, Feed]]:
        """The calibration samples with the largest and least values, and the answers to them."""
        job = self.job
        assert job.samples is not None
        bench = job.bench()
        feeds = most_extreme(job.samples, min(bench.sample_count, bench.affordable(self._flat)), job.truth)
        return list(zip(feeds, self._truth(feeds)))

    def for_gates(self, accuracy: Accuracy) -> FloatAnswers:
        """What the HTP is to run: in turn, the tuning samples that came out worst and the most extreme of the rest."""
        pairs = list(zip(self.feeds, self.truth))
        if not self.job.state:  # a stream keeps its order
            noise = sum(
                (each.noise / max(each.noise.sum(), SILENCE) for each in accuracy.tallies), np.zeros(len(pairs))
            )
            worst_first = [pairs[n] for n in np.argsort(-noise, kind="stable")]
            others = self._extremes if self.job.tuning else []
            pairs = [pair for both in itertools.zip_longest(worst_first, others) for pair in both if pair]
        answers = [{name: truth[name] for name in self.outputs} for _, truth in pairs]
        return FloatAnswers([feed for feed, _ in pairs], answers, self.wanted.enough_db)

    def on_htp(self, on_cpu: Accuracy, gates: GateResults) -> Accuracy:
        """The accuracy with the HTP's answers. A sample that it did not run gets the noise that it added elsewhere."""
        number = {id(feed): n for n, feed in enumerate(self.feeds)}
        ran = {number[id(feed)]: got for feed, got in zip(gates.feeds, gates.outcome.outputs) if id(feed) in number}
        known = [
            (goal, tally) for goal, tally in zip(on_cpu.goals, on_cpu.tallies) if goal.section.output in self.outputs
        ]
        goals, rows, tallies = [goal for goal, _ in known], list(ran), []
        for (_, cpu), htp in zip(known, tallied(goals, [self.truth[n] for n in rows], ran.values())):
            noise = cpu.noise + max(float(np.mean(htp.noise - cpu.noise[rows])), 0)
            noise[rows] = htp.noise
            tallies.append(cpu._replace(noise=noise))
        return Accuracy(goals, tallies, place=gates.outcome.place)

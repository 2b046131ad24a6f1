"""Measuring a candidate against the float model, on the samples that may steer the search."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.calls import as_calls
from qdqsel.exam.metrics import Score
from qdqsel.exam.standard import Standard
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.htp.costs import work_of
from qdqsel.pipeline.job import Job
from qdqsel.progress import log
from qdqsel.quantization import constants
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.goals import Goal, Shortfall, feature_shortfalls, goals_for, worst_of
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed, Run, State, stream
from qdqsel.samples.splitting import FEWEST_TO_TUNE, MOST_JUDGED
from qdqsel.verify.bench import FloatAnswers
from qdqsel.verify.details import Details
from qdqsel.verify.features import Feature
from qdqsel.verify.gates import GateResults
from qdqsel.verify.outputs import Kind, outputs_of
from qdqsel.verify.quality import FLOOR_DB, Figures, Tally, counted, equal_values, real_figures, tallies_of
from qdqsel.verify.rows import aligned, row_sets
from qdqsel.verify.screening import most_extreme

_FEW_RUNS = 8  # for which it is not worth holding the weights in float


class Accuracy(NamedTuple):
    """How near one model comes to its goals."""

    goals: Sequence[Goal]
    tallies: Sequence[Tally]  # on the tuning samples, by goal
    seen: Sequence[Tally] = ()  # on calibration's, if those are others
    place: str = "CPU"
    failed_score: Score | None = None  # if the metric drops too far
    features: Sequence[Shortfall] = ()  # those that are short of what is sought, the furthest first
    details: Details | None = None  # that they come from

    def _worst(self, tallies: Sequence[Tally], spare: float) -> Shortfall | None:
        return worst_of(goal.shortfall(tally, spare) for goal, tally in zip(self.goals, tallies))

    @property
    def on_tuning(self) -> Shortfall | None:
        return self._worst(self.tallies, constants.SPARE if self.place == "CPU" else 0)

    @property
    def on_calibration(self) -> Shortfall | None:
        return self._worst(self.seen, constants.SPARE if self.place == "CPU" else 0)

    @property
    def missing(self) -> float:
        """The decibels that are still sought. Negative if there are none."""
        worst = worst_of([self.on_tuning, self.on_calibration, *self.features])
        return max(worst.missing if worst else -math.inf, constants.METRIC_STEP if self.failed_score else -math.inf)

    @property
    def unmet(self) -> Shortfall | None:
        """The goal that it misses by most, with nothing to spare."""
        floors = ((each, each.goal.floor or 0) for each in self.features)
        features = (
            Shortfall(each.goal._replace(decibels=floor), each.reached, floor - each.reached) for each, floor in floors
        )
        worst = worst_of([self._worst(self.tallies, 0), self._worst(self.seen, 0), *features])
        return worst if worst and worst.missing > 0 else None

    @property
    def meets_floors(self) -> bool:
        """Whether all is met but for targets."""
        floors = [goal._replace(decibels=goal.floor or 0) for goal in self.goals]
        return not self.failed_score and self._replace(goals=floors).unmet is None

    @property
    def has_poor_feature(self) -> bool:
        """Whether a feature is so far short that any candidate without such a one is better."""
        return any(each.missing > constants.SPARE * (self.place == "CPU") for each in self.features)

    @property
    def snr_db(self) -> float | None:
        """The SNR that falls short, or else the poorest section's."""
        return self.unmet.reached if self.unmet else min((each.snr_db for each in self.tallies), default=None)


class Tuning:
    """Holds the goals, and the float model's answers to the tuning samples and to the most telling of calibration's."""

    def __init__(self, job: Job, flat: ir.Model, standard: Standard, method: str) -> None:
        assert job.samples is not None
        self.job, self.standard, self._flat, self._row_sets = job, standard, flat, row_sets(job.prepared.graph)
        self.outputs = {name: each for name, each in outputs_of(flat).items() if name != TRIP_LIMIT_HIT}
        self.hidden = [output.source for output in self.outputs.values() if output.source]
        fewest = (
            constants.FEWEST_SEEN if job.tuning else FEWEST_TO_TUNE
        )  # shared ones are all judged, not just the extremes
        room = min(max(int(constants.SEEN_WORK / work_of(flat).on_cpu), fewest), MOST_JUDGED)
        self._seen = (
            job.samples.pick(room, consecutive=True) if job.state else most_extreme(job.samples, room, job.truth)
        )
        self.seen_truth = self._truth(self._seen)
        self.feeds = job.tuning.pick(MOST_JUDGED, bool(job.state)) if job.tuning else self._seen
        self._right = self._truth(self.feeds) if job.tuning else self.seen_truth
        self._holds_on_seen = job.tuning is not None and not METHODS[method]  # or outliers are lost on purpose
        self._carried = {
            *job.state.values(),
            *job.caches.values(),
            *(name for each in self._row_sets for name in each.axes),
        }
        if standard.metric:
            with open_on_cpu(job.truth) as right:
                standard.metric.start(job.for_users(right), next(self._calls()[0]))
        self.goals = goals_for(self.outputs.values(), self.seen_truth, standard)

    def _truth(self, feeds: Sequence[Feed]) -> list[Feed]:
        """The user's own model's outputs, and the tensors behind its labels and its order."""
        truth = run_on_cpu(self.job.truth, feeds, self.job.state)
        names = [*self.hidden, *(each.scores for each in self._row_sets)]
        behind = watch(self._flat, names, feeds, self.job.state) if names else truth
        return [{name: seen[name] for name in names if name in seen} | answer for answer, seen in zip(truth, behind)]

    def _figures(self, goals: Sequence[Goal], truth: Feed, got: Feed) -> list[Figures]:
        got, rows_found = aligned(self._row_sets, truth, got)

        def choices(goal: Goal) -> np.ndarray:
            name = goal.name
            if goal.floor is None or (name not in rows_found and self.outputs[name].kind is not Kind.LABELS):
                return np.zeros(0)
            return rows_found[name] if name in rows_found else equal_values(name, truth, got)

        return [(*real_figures(goal.section, truth, got), *counted(choices(goal))) for goal in goals]

    def _tallies(
        self, goals: Sequence[Goal], truth: Iterable[Feed], got: Iterable[Feed], details: Details
    ) -> list[Tally]:
        figures = []
        for right, mine in zip(truth, got):
            figures.append(self._figures(goals, right, mine))
            details.add(right, mine)
        return tallies_of(figures)

    def _details(self) -> Details:
        return Details(output for name, output in self.outputs.items() if name not in self._carried)

    def _short(self, features: Iterable[Feature], spare: float) -> list[Shortfall]:
        found = sorted(feature_shortfalls(features, self.standard, spare), key=lambda each: -each.missing)
        return found[: constants.MOST_FEATURE_GOALS]

    def measure(self, model: ir.Model, calibrated: bool) -> Accuracy:
        """Run a model on the CPU. If it was `calibrated`, it must hold on those samples too."""
        goals, state = [goal for goal in self.goals if calibrated or not goal.output], self.job.state
        with open_on_cpu(model, many_runs=len(self.feeds) > _FEW_RUNS or bool(self.standard.metric)) as run:
            tallies = self._tallies(goals, self._right, stream(run, self.feeds, state), details := self._details())
            checks_seen = calibrated and self._holds_on_seen
            seen = self._tallies(goals, self.seen_truth, stream(run, self._seen, state), details) if checks_seen else []
            failed_score = self._failed_score(run)
        lost = details.wrong_classes()  # which counts as if no choice agreed
        tallies = [
            tally._replace(agreeing=0 * tally.agreeing) if goal.name in lost else tally
            for goal, tally in zip(goals, tallies)
        ]
        return Accuracy(
            goals, tallies, seen, "CPU", failed_score, self._short(details.features(), constants.SPARE), details
        )

    def _calls(self) -> tuple[Iterator[Feed], State]:
        assert self.job.calls is not None
        calls, state = as_calls(self.job.contract, self.job.calls, self.job.state)
        return itertools.islice(calls, constants.MOST_SCORED), state

    def _failed_score(self, run: Run) -> Score | None:
        job, metric = self.job, self.standard.metric
        if metric is None:
            return None
        with open_on_cpu(job.truth) as right:
            score = metric.score(job.for_users(run), job.for_users(right), *self._calls())
        log.debug("The metric is %.4g, and was %.4g", score.after, score.before)
        return None if metric.allows(score) else score

    def for_gates(self, accuracy: Accuracy) -> FloatAnswers:
        """What the HTP is to run: in turn, the tuning samples that came out worst and the most extreme of the rest."""
        pairs = list(zip(self.feeds, self._right))
        if not self.job.state:  # a stream keeps its order
            margins = [tally.sample_db - goal.decibels for goal, tally in zip(accuracy.goals, accuracy.tallies)]
            worst_first = [pairs[n] for n in np.argsort(np.min(margins, 0), kind="stable")] if margins else pairs
            others = zip(self._seen, self.seen_truth) if self.job.tuning else ()
            pairs = [pair for both in itertools.zip_longest(worst_first, others) for pair in both if pair]
        answers = [{name: truth[name] for name in self.outputs} for _, truth in pairs]
        floors = (goal.floor - self.standard.extra_db for goal in self.goals if goal.floor is not None)
        enough = max(floors, default=FLOOR_DB) + constants.ABOVE_SUSPICION
        targets = {goal.name: goal.decibels for goal in self.goals}
        return FloatAnswers([feed for feed, _ in pairs], answers, enough, self.job.truth, targets)

    def on_htp(self, on_cpu: Accuracy, gates: GateResults) -> Accuracy:
        """The accuracy with the HTP's answers, for the goals that are of outputs."""
        shown = [n for n, goal in enumerate(on_cpu.goals) if not goal.output]
        goals, answers = [on_cpu.goals[n] for n in shown], dict(zip(map(id, gates.feeds), gates.outcome.outputs))
        details = self._details()

        def merged(tallies: Sequence[Tally], feeds: Sequence[Feed], truth: Sequence[Feed]) -> list[Tally]:
            rows = [n for n, feed in enumerate(feeds) if id(feed) in answers]
            there = self._tallies(goals, [truth[n] for n in rows], [answers[id(feeds[n])] for n in rows], details)
            return [tallies[n].with_htp(rows, each) for n, each in zip(shown, there)] if tallies else []

        tallies = merged(on_cpu.tallies, self.feeds, self._right)
        seen = merged(on_cpu.seen, self._seen, self.seen_truth)
        features = [*details.features(on_cpu.details), *(each.goal.feature for each in on_cpu.features)]
        return Accuracy(goals, tallies, seen, gates.outcome.place, features=self._short(filter(None, features), 0))

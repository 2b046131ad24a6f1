"""Measuring a model against the float one, on the held-out samples and on those that calibrated it."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.errors import GateError
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.job import Job
from qdqsel.quantization.goals import Shortfall, goals_for, worst_shortfall
from qdqsel.quantization.held_out import MOST_JUDGED
from qdqsel.report.printable import Report
from qdqsel.report.wording import count
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed, stream
from qdqsel.verify.measures import joined
from qdqsel.verify.outputs import Kind, outputs_of
from qdqsel.verify.quality import parts_of, score

_POOR_AGREEMENT = 0.8
_ABOVE_SUSPICION = 10  # decibels over the floor


class Wanted(NamedTuple):
    floor: float
    target: float | None
    targeted: Container[str]  # the outputs that `target` is for
    may_clip: bool  # outliers among the calibration samples are lost on purpose

    @property
    def enough_db(self) -> float:
        """A result that is this good on the HTP has no fault that would be worth a search."""
        return max(self.floor + _ABOVE_SUSPICION, self.target or 0)


class Reading(NamedTuple):
    """Of one model, on the CPU."""

    answers: list[Feed]  # to the samples that are reported on
    shortfalls: list[Shortfall]  # the worst on those, and then on the calibration samples

    @property
    def worst(self) -> Shortfall | None:
        return max(self.shortfalls, key=lambda each: each.missing, default=None)

    @property
    def missing(self) -> float:
        return self.worst.missing if self.worst else -math.inf


class Yardstick:
    def __init__(self, job: Job, flat: ir.Model, wanted: Wanted) -> None:
        assert job.samples is not None
        self.job, self.wanted = job, wanted
        self.outputs = {name: each for name, each in outputs_of(flat).items() if name != TRIP_LIMIT_HIT}
        self.hidden = [output.source for output in self.outputs.values() if output.source]
        seen = job.samples.pick(MOST_JUDGED, bool(job.state))
        self._sets = [list(job.held_out), seen] if job.held_out else [seen]  # the first is the one reported
        self.truths = [self._truth(flat, feeds) for feeds in self._sets]
        self.goals = goals_for(self.outputs.values(), self.truths[-1], wanted.floor, wanted.target, wanted.targeted)

    def _truth(self, flat: ir.Model, feeds: Sequence[Feed]) -> list[Feed]:
        """The user's own model's outputs, and the tensors behind its labels."""
        truth = run_on_cpu(self.job.truth, feeds, self.job.state)
        if self.job.buckets:
            truth = list(map(self.job.buckets.blanked, feeds, truth))
        behind = watch(flat, self.hidden, feeds, self.job.state) if self.hidden else truth
        return [{name: seen[name] for name in self.hidden} | answer for answer, seen in zip(truth, behind)]

    def read(self, model: ir.Model) -> Reading:
        with open_on_cpu(model) as run:
            answers = [
                list(stream(run, feeds, self.job.state)) for feeds in self._sets[: 1 if self.wanted.may_clip else None]
            ]
        shortfalls = (worst_shortfall(self.goals, truth, got) for truth, got in zip(self.truths, answers))
        return Reading(answers[0], list(filter(None, shortfalls)))

    def judge(self, lowered: Lowered, reading: Reading) -> Shortfall | None:
        """By what the gates got from the HTP, if they ran. The figures go into the report."""
        truth, got, place = self.truths[0], reading.answers, "CPU"
        if verdict := lowered.verdict:
            place, got = lowered.report.result["ran_on"], verdict.outcome.outputs
            if self.job.held_out:
                got = got[: lowered.job.bench().held_out_count]
            else:
                truth = run_on_cpu(self.job.truth, verdict.feeds, self.job.state)
        self._record(lowered.report, truth, got, place)
        return worst_shortfall((goal for goal in self.goals if goal.part.output in self.outputs), truth, got)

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

    def refusal(self, shortfall: Shortfall, limit: str, report: Report) -> GateError:
        goal, reached, _ = shortfall
        by_target, report.refused = goal.decibels > self.wanted.floor, True
        what = f"The {'target' if by_target else 'floor'} of {goal.decibels:g} dB"
        what += ", with labels that agree," if goal.labels else ""
        return GateError(
            f"{what} is out of reach: {reached:.1f} dB was reached, limited by {limit}. That is in {goal.part.name!r}. "
            f"Nothing was written. Lower --{'target' if by_target else 'min'}-snr, or keep floats with `qdqsel lower`.",
            report,
        )

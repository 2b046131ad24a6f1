"""What a quantized model must reach: an SNR for each section of each output, and labels that agree."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import behind, made_by, operand
from qdqsel.runtime.feeds import Feed, joined
from qdqsel.verify.measures import SILENCE, decibels
from qdqsel.verify.outputs import Kind, Output, Section
from qdqsel.verify.quality import LEAST_AGREEMENT, compared, sections_of

_SATURATED = 0.1  # the mean of 1 - p, weighted by p
_TOSS_UP_DB = 20  # with scores this much better than their goal, labels that still differ were too close to call
_ABOVE_SUSPICION = 10  # decibels over the floor


class Goal(NamedTuple):
    section: Section  # of an output, or of the real tensor behind labels
    decibels: float
    labels: str = ""  # the output that is chosen from it


class Shortfall(NamedTuple):
    goal: Goal
    reached: float
    missing: float  # decibels; negative if the goal is met


class Tally(NamedTuple):
    """What a model reaches of one goal, with an entry for each sample."""

    signal: np.ndarray
    noise: np.ndarray
    differing: np.ndarray  # the share of labels

    def shortfall(self, goal: Goal) -> Shortfall:
        reached = decibels(self.noise.sum() / max(self.signal.sum(), SILENCE))
        disagree = self.differing.mean() > 1 - LEAST_AGREEMENT
        return Shortfall(goal, reached, goal.decibels + _TOSS_UP_DB * bool(disagree) - reached)


class Wanted(NamedTuple):
    """What the user asked for."""

    floor: float
    target: float | None
    targeted: Container[str]  # the outputs that `target` is for
    method: str = "minmax"  # of calibration

    @property
    def enough_db(self) -> float:
        """The SNR on the HTP above which no fault is worth a search."""
        return max(self.floor + _ABOVE_SUSPICION, self.target or 0)


def goals_for(outputs: Iterable[Output], truth: Sequence[Feed], asked: Wanted) -> list[Goal]:
    """A goal for each section. `truth` also holds the tensors behind labels and images."""
    goals = []
    for output in outputs:
        wanted = max(asked.floor, asked.target) if asked.target and output.name in asked.targeted else asked.floor
        if output.kind is Kind.REAL:
            goals += [Goal(section, wanted) for section in sections_of([output], truth)]
        elif output.source:
            section = Section(output.source, f"{output.name}, from {output.source}")
            goals.append(Goal(section, wanted, output.name if output.kind is Kind.LABELS else ""))
    return goals


def tallied(goals: Sequence[Goal], truth: Iterable[Feed], got: Iterable[Feed]) -> list[Tally]:
    """A tally for each goal. The answers are read one at a time, and not kept."""
    figures = np.array([[_figures(goal, right, mine) for goal in goals] for right, mine in zip(truth, got)])
    return [Tally(*figures[:, n].T) for n in range(len(goals))]


def _figures(goal: Goal, truth: Feed, got: Feed) -> tuple[float, float, float]:
    right, mine = compared(goal.section, [truth], [got])
    with np.errstate(all="ignore"):
        noise = float(np.nan_to_num(np.square(right - mine).sum(), nan=math.inf, posinf=math.inf))
    differing = np.not_equal(*compared(Section(goal.labels, ""), [truth], [got])) if goal.labels else np.zeros(0)
    return float(np.square(right).sum()), noise, float(differing.mean()) if differing.size else 0.0


def worst_of(shortfalls: Iterable[Shortfall | None]) -> Shortfall | None:
    return max(filter(None, shortfalls), key=lambda each: each.missing, default=None)


def behind_saturation(model: ir.Model, goals: Iterable[Goal], truth: Sequence[Feed]) -> list[Goal]:
    """Goals for the logits behind outputs that saturate.

    Probabilities near 0 and 1 hide error that a less certain sample will show. Their logits do not.
    """
    found, outputs = [], {value.name: value for value in model.graph.outputs}
    for goal in (goal for goal in goals if goal.section.output in outputs and goal.section.where is None):
        p, squash = (
            joined(truth, goal.section.output),
            made_by(behind(outputs[goal.section.output], MOVERS), "Softmax", "Sigmoid"),
        )
        if squash and operand(squash).producer() and (p * (1 - p)).sum() < _SATURATED * p.sum():
            found.append(Goal(Section(operand(squash).name or "", goal.section.name), goal.decibels))
    return found

"""What a quantized model must reach: an SNR for each part of each output, and labels that agree."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import behind, made_by, operand
from qdqsel.runtime.feeds import Feed
from qdqsel.verify.measures import joined, noise_ratio, snr_db
from qdqsel.verify.outputs import Kind, Output, Part
from qdqsel.verify.quality import LEAST_AGREEMENT, compared, parts_of

_SATURATED = 0.1  # the mean of 1 - p, weighted by p
_TOSS_UP_DB = 20  # with scores this much better than their goal, labels that still differ were too close to call


class Goal(NamedTuple):
    part: Part  # of an output, or of the real tensor behind labels
    decibels: float
    labels: str = ""  # the output that is chosen from it


class Shortfall(NamedTuple):
    goal: Goal
    reached: float
    missing: float  # decibels; negative if the goal is met


def goals_for(
    outputs: Iterable[Output], truth: Sequence[Feed], floor: float, target: float | None, targeted: Container[str]
) -> list[Goal]:
    """`truth` also holds the tensors behind labels and images."""
    goals = []
    for output in outputs:
        wanted = max(floor, target) if target is not None and output.name in targeted else floor
        if output.kind is Kind.REAL:
            goals += [Goal(part, wanted) for part in parts_of([output], truth)]
        elif output.source:
            part = Part(output.source, f"{output.name}, from {output.source}")
            goals.append(Goal(part, wanted, output.name if output.kind is Kind.LABELS else ""))
    return goals


def worst_shortfall(goals: Iterable[Goal], truth: Sequence[Feed], got: Sequence[Feed]) -> Shortfall | None:
    """Among the goals whose tensors `got` holds, on as many samples as it has."""
    found, truth = [], truth[: len(got)]
    for goal in (goal for goal in goals if goal.part.output in got[0]):
        reached = snr_db(*compared(goal.part, truth, got))
        disagree = goal.labels and np.mean(np.equal(*compared(Part(goal.labels, ""), truth, got))) < LEAST_AGREEMENT
        found.append(Shortfall(goal, reached, goal.decibels + _TOSS_UP_DB * bool(disagree) - reached))
    return max(found, key=lambda each: each.missing, default=None)


def excess_noise(goals: Iterable[Goal], truth: Sequence[Feed], got: Sequence[Feed]) -> float:
    """The noise of the part that is furthest from its goal, as a multiple of what that allows."""
    ratios = (noise_ratio(*compared(goal.part, truth, got)) * 10 ** (goal.decibels / 10) for goal in goals)
    return min(max(ratios), 1e30)  # finite, so that shares of it can be taken


def behind_saturation(model: ir.Model, goals: Iterable[Goal], truth: Sequence[Feed]) -> list[Goal]:
    """Probabilities near 0 and 1 hide error that a less certain sample will show. Their logits do not."""
    found, outputs = [], {value.name: value for value in model.graph.outputs}
    for goal in (goal for goal in goals if goal.part.output in outputs and goal.part.where is None):
        p, squash = (
            joined(truth, goal.part.output),
            made_by(behind(outputs[goal.part.output], MOVERS), "Softmax", "Sigmoid"),
        )
        if squash and operand(squash).producer() and (p * (1 - p)).sum() < _SATURATED * p.sum():
            found.append(Goal(Part(operand(squash).name or "", goal.part.name), goal.decibels))
    return found

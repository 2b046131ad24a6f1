"""What a quantized model must reach: an SNR for each section of each output, and labels that agree."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.exam.standard import Standard
from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import behind, made_by, operand
from qdqsel.quantization import constants
from qdqsel.runtime.feeds import Feed, joined
from qdqsel.verify.details import needed_db
from qdqsel.verify.features import Feature
from qdqsel.verify.outputs import LEAST_PROBABILITY, Kind, Output, Section
from qdqsel.verify.quality import FLOOR_DB, Tally, sections_of


class Goal(NamedTuple):
    section: Section  # of an output, or of the real tensor behind labels
    decibels: float
    output: str = ""  # the labels or the image that are made from it
    floor: float | None = None  # for the worst sample
    feature: Feature | None = None  # if it is for only this part of the output, against how much that varies

    @property
    def name(self) -> str:
        """The output that it is for."""
        return self.output or self.section.output

    def shortfall(self, tally: Tally, spare: float) -> Shortfall:
        """Decibels missing, over all samples or on the worst, which needs `spare` decibels over the floor."""
        disagree = tally.agreement is not None and tally.agreement < constants.LEAST_AGREEMENT
        pooled = Shortfall(self, tally.snr_db, self.decibels + constants.TOSS_UP_DB * disagree - tally.snr_db)
        if self.floor is None or (missing := self.floor + spare - tally.worst_db) <= pooled.missing:
            return pooled
        return Shortfall(self._replace(decibels=self.floor), tally.worst_db, missing)


class Shortfall(NamedTuple):
    goal: Goal
    reached: float
    missing: float  # decibels; negative if the goal is met


def goals_for(outputs: Iterable[Output], truth: Sequence[Feed], standard: Standard) -> list[Goal]:
    """A goal for each section. `truth` also holds the tensors behind labels and images.

    Where only a metric is asked for, all goals are equal, and serve to rank the promotions.
    """
    goals = []
    for output in outputs:
        floor = standard.floor_for(output.name)
        floor = None if floor is None else floor + standard.extra_db
        wanted = max((each for each in (floor, standard.target_for(output.name)) if each is not None), default=0)
        if output.kind is Kind.REAL:
            goals += [Goal(section, wanted, floor=floor) for section in sections_of([output], truth)]
        elif output.source:
            goals.append(
                Goal(Section(output.source, f"{output.name}, from {output.source}"), wanted, output.name, floor)
            )
    return goals


def feature_shortfalls(features: Iterable[Feature], standard: Standard, spare: float) -> Iterator[Shortfall]:
    """Where a feature is under its output's floor, with `spare` decibels, or far under its target."""
    for feature in features:
        if (floor := standard.floor_for(feature.output)) is not None:
            target = standard.target_for(feature.output) or -math.inf
            wanted = max(floor + standard.extra_db, target - constants.FEATURES_UNDER_TARGET) + spare
            wanted -= constants.LESS_FOR_WIDE_FEATURES * feature.is_wide
            least = needed_db(feature) + min(floor - FLOOR_DB, 0)
            goal = Goal(Section(feature.output, feature.name), wanted, floor=least, feature=feature)
            yield from [Shortfall(goal, feature.snr_db, wanted - feature.snr_db)] * (feature.snr_db < wanted)


def worst_of(shortfalls: Iterable[Shortfall | None]) -> Shortfall | None:
    return max(filter(None, shortfalls), key=lambda each: each.missing, default=None)


def behind_saturation(model: ir.Model, goals: Iterable[Goal], truth: Sequence[Feed]) -> list[Goal]:
    """Goals for the logits behind outputs that saturate.

    Probabilities near 0 and 1 hide error that a less certain sample will show. Their logits do not.
    """
    found, outputs = [], {value.name: value for value in model.graph.outputs}
    for goal in (goal for goal in goals if goal.section.output in outputs and goal.section.where is None):
        p = joined(truth, goal.section.output)
        squash = made_by(behind(outputs[goal.section.output], MOVERS), "Softmax", "Sigmoid")
        all_low = squash is not None and squash.op_type == "Sigmoid" and p.max(initial=0) < LEAST_PROBABILITY
        if squash and operand(squash).producer() and (all_low or (p * (1 - p)).sum() < constants.SATURATED * p.sum()):
            found.append(Goal(Section(operand(squash).name or "", goal.section.name), goal.decibels + _loudness(p)))
    return found


def _loudness(p: np.ndarray) -> float:
    """The decibels by which large logits flatter their SNR. An uncertain answer feels only the error's own size."""
    p = p.clip(1e-6, 1 - 1e-6)
    power = np.average(np.square(np.log(p / (1 - p)) / 2), weights=p)
    return float(np.clip(10 * np.log10(power), 0, constants.MOST_LOUDNESS))

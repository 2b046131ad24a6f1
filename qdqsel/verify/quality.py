"""Does the model still do its job? Each section of each output, against the float model's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qdqsel.runtime.feeds import Feed, joined
from qdqsel.verify.measures import cosine, snr_db
from qdqsel.verify.outputs import Kind, Output, Section

FLOOR_DB = 20.0  # the noise is then a tenth of the signal. Below it, a model counts as ruined
LEAST_AGREEMENT = 0.95


class Score(NamedTuple):
    output: str
    part: str  # the section's name
    snr_db: float | None = None
    cosine: float | None = None
    agreement: float | None = None  # of labels; of the top class; or of an image's values, to within a step


def sections_of(outputs: Iterable[Output], truth: Sequence[Feed]) -> list[Section]:
    return [section for output in outputs for section in output.sections(joined(truth, output.name))]


def compared(section: Section, truth: Sequence[Feed], got: Sequence[Feed]) -> tuple[np.ndarray, np.ndarray]:
    """The section's numbers on both sides, where the truth is finite: a logit of -inf need only stay far down."""
    right, mine = (joined(side, section.output) for side in (truth, got))
    if right.shape != mine.shape:
        return np.ones(1), np.full(1, np.inf)
    right, mine = section.of(right).astype(float), section.of(mine).astype(float)
    return right[np.isfinite(right)], mine[np.isfinite(right)]


def score(output: Output, section: Section, truth: Sequence[Feed], got: Sequence[Feed]) -> Score:
    """One section's figures, on as many samples as `got` has."""
    truth = truth[: len(got)]
    right, mine = compared(section, truth, got)
    if output.kind in (Kind.LABELS, Kind.EXACT):
        return Score(section.output, section.name, agreement=_share(right == mine))
    figures = Score(section.output, section.name, snr_db(right, mine), cosine(right, mine))
    if output.kind is Kind.IMAGE:
        return figures._replace(agreement=_share(abs(right - mine) <= 1))
    shape = np.shape(truth[0][section.output])
    if (
        section.where is None
        and (output.is_scores or len(shape) == 2)
        and shape
        and shape[-1] > 1
        and np.isfinite(mine).all()
    ):
        agree = [_same_top(one[section.output], other[section.output]) for one, other in zip(truth, got)]
        return figures._replace(agreement=_share(np.concatenate(agree)))
    return figures


def _same_top(truth: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Whether each row has the same top choice. NaN in the truth marks padding, which takes no part."""
    padding = np.isnan(truth)
    tops = (np.where(padding, -np.inf, side).argmax(-1) for side in (truth, got))
    return np.ravel(np.equal(*tops))[~padding.all(-1).ravel()]


def _share(flags: np.ndarray) -> float:
    return float(flags.mean()) if flags.size else 1.0

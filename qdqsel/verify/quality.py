"""How near each section of each output comes to its truth, sample by sample."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from qdqsel.runtime.comparator import SILENCE, Difference, decibels, difference
from qdqsel.runtime.feeds import Feed, joined
from qdqsel.verify.outputs import CHOICES, Kind, Output, Section

FLOOR_DB = 20.0  # the noise is then a tenth of the signal. Below it, a model counts as ruined
_QUIET = 0.5  # of the usual power. A sample with less is measured against the usual one
_SILENT_STEPS, _USUAL_SHARE = 2, 1 / 16  # an answer this near zero is measured against this share of its encoding
_SILENT_SIZE = 1e-4  # what an output of nothing but zeros is measured against


Figures = tuple[float, ...]  # one sample's entries of a Tally


class Tally(NamedTuple):
    """The sums that one section's figures come from. Each field has an entry for each sample."""

    signal: np.ndarray  # the truth's energy
    noise: np.ndarray
    energy: np.ndarray  # the answer's
    size: np.ndarray  # in elements
    agreeing: np.ndarray  # of `choices`
    choices: np.ndarray  # labels, top classes, rows or pixels

    @property
    def snr_db(self) -> float:
        """Over all samples together."""
        signal = self.signal.sum() or self.size.sum() * _SILENT_SIZE**2
        return decibels(self.noise.sum() / max(signal, SILENCE))

    @property
    def _heard(self) -> np.ndarray:
        """What each sample's noise is measured against. A quiet answer has the noise of any other, and is no fault."""
        size = np.maximum(self.size, 1)
        powers = np.sort(self.signal / size)
        usual = powers[: -1 if len(powers) > 3 else None].mean()  # one loud sample must not make all others quiet
        usual = usual or powers[-1] or _SILENT_SIZE**2
        return np.where(self.signal < _QUIET * usual * size, usual * size, self.signal)

    @property
    def sample_db(self) -> np.ndarray:
        return np.array(list(map(decibels, self.noise / self._heard)))

    @property
    def worst_db(self) -> float:
        return min(float(self.sample_db.min()), self.snr_db)

    @property
    def cosine(self) -> float:
        return Difference(*(float(each.sum()) for each in self[:4])).cosine

    @property
    def agreement(self) -> float | None:
        return float(self.agreeing.sum() / self.choices.sum()) if self.choices.any() else None

    def picked_from(self, whole: Tally, rows: Sequence[int]) -> Tally:
        """These figures, for samples that were picked for being the extremes of a run on the CPU.

        Quiet ones are measured as they were there, and choices that were missed there are not counted twice.
        """
        rows = list(rows)
        raised = np.where(self.size > 0, whole._heard[rows] - self.signal, 0)
        agreeing = np.minimum(self.agreeing + whole.choices[rows] - whole.agreeing[rows], self.choices)
        return self._replace(signal=self.signal + raised, energy=self.energy + raised, agreeing=agreeing)

    def with_htp(self, rows: Sequence[int], htp: Tally) -> Tally:
        """Use the HTP's figures for the samples that it ran, and add its mean extra error to the CPU's for the rest."""
        added = np.median(np.nan_to_num(htp.noise - self.noise[list(rows)]) / np.maximum(htp.size, 1)).clip(min=0)
        figures = np.array(self._replace(noise=self.noise + added * self.size, energy=self.energy + added * self.size))
        figures[:, list(rows)] = htp
        return Tally(*figures)


def tallies_of(figures: Iterable[Sequence[Figures]]) -> list[Tally]:
    """From each sample's figures for each section."""
    return [Tally(*np.array(column, float).T) for column in zip(*figures)]


def sections_of(outputs: Iterable[Output], truth: Sequence[Feed]) -> list[Section]:
    return [section for output in outputs for section in output.sections(joined(truth, output.name))]


def paired(section: Section, truth: Sequence[Feed], got: Sequence[Feed]) -> tuple[np.ndarray, np.ndarray]:
    """The section's numbers on both sides."""
    right, mine = (joined(side, section.output) for side in (truth, got))
    return (section.of(right), section.of(mine)) if right.shape == mine.shape else (np.ones(1), np.full(1, np.inf))


def real_figures(section: Section, truth: Feed, got: Feed) -> Figures:
    """The first four entries of a tally, for one sample."""
    signal, noise, energy, size, _ = difference(*paired(section, [truth], [got]))
    raised = max(section.least_signal(size) - signal, 0)
    return signal + raised, noise, energy + raised, size


def counted(flags: np.ndarray) -> Figures:
    """The last two entries of a tally."""
    return float(flags.sum()), flags.size


def equal_values(name: str, truth: Feed, got: Feed) -> np.ndarray:
    right, mine = joined([truth], name), joined([got], name)
    return right == mine if right.shape == mine.shape else np.zeros(max(right.size, mine.size), bool)


def figures_of(output: Output, section: Section, truth: Feed, got: Feed) -> Figures:
    """One sample's figures, as suits the output's kind."""
    name = output.name
    if output.kind in CHOICES:
        return 0, 0, 0, 0, *counted(equal_values(name, truth, got))
    right, mine = output.as_reals(truth[name]), output.as_reals(got[name])
    if not isinstance(right, list) and np.shape(right) != np.shape(mine):
        return 1, math.inf, 0, 1, 0, 0
    signal, noise, energy, size = real_figures(section, {name: right}, {name: mine})
    if (encoding := output.encoding) and signal < size * (_SILENT_STEPS * encoding.step) ** 2:
        usual = size * (_USUAL_SHARE * (encoding.interval.high - encoding.interval.low)) ** 2
        signal, energy = usual, energy + usual - signal
    return signal, noise, energy, size, *counted(_same_choices(output, section, right, mine))


def _same_choices(output: Output, section: Section, truth: np.ndarray, got: np.ndarray) -> np.ndarray:
    """Whether each pixel is within a step, or each row of scores has the same top class."""
    if output.kind is Kind.IMAGE:
        return abs(truth.astype(float) - got) <= 1
    rank = 0 if isinstance(truth, list) else truth.ndim
    if section.where is None and rank and (output.is_scores or rank == 2) and truth.shape[-1] > 1:
        return np.equal(truth.argmax(-1), got.argmax(-1))
    return np.zeros(0)

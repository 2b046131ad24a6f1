"""What is compared in each answer: sections, features and classes of the outputs, and the rows after a tail."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import shapes_of
from qdqsel.exam.reference import Reference
from qdqsel.graph.excerpts import showing
from qdqsel.report.result import AccuracyRow
from qdqsel.runtime.feeds import Feed, State, joined, stream
from qdqsel.verify.details import Details
from qdqsel.verify.features import Feature
from qdqsel.verify.outputs import CHOICES, Output, Section, outputs_of
from qdqsel.verify.quality import Figures, Tally, counted, figures_of, sections_of, tallies_of
from qdqsel.verify.rows import aligned, kept_rows, row_sets

_SIZED_BY = 8  # samples, whose answers tell large sections from small ones


@dataclass(frozen=True)
class Scores:
    """What a result reached on some samples, in one place."""

    numbers: Sequence[int]  # of the samples
    tallies: list[Tally]  # by section
    details: Details
    features: list[Feature]  # the poorest first
    lengths: np.ndarray  # for each sample: the rows too many or too few after a tail, and all rows

    def picked_from(self, whole: Scores) -> Scores:
        """These scores, for samples that were picked from those of `whole`."""
        tallies = [own.picked_from(other, self.numbers) for own, other in zip(self.tallies, whole.tallies)]
        return replace(self, tallies=tallies, features=self.details.features(whole.details))


class Scorer:
    """The sections to judge. Tensors that are `shown` are where a static head hands over to its tail."""

    def __init__(self, reference: Reference, shown: Sequence[str], samples: Iterable[Feed], state: State) -> None:
        self._reference, self.shown, graph = reference, shown, reference.prepared.graph
        self.outputs, self._row_sets = self._outputs_of(reference.prepared), row_sets(graph)
        self.watched = [*shown, *(each.scores for each in self._row_sets if each.scores in reference.names)]
        self.row_axes = {v.name or "": _open_axis(v) for v in graph.outputs if v.name in reference.unshaped}
        self._in_sets = {name for each in self._row_sets for name in each.axes}
        self._unjudged_features = {*self.row_axes, *self._in_sets, *state.values()}
        self._at_size: dict[str, dict[str, Output]] = {}
        self.sections = [output.whole for output in self.outputs.values()]
        if any(output.joins for output in self.outputs.values()):
            feeds = list(itertools.islice(samples, _SIZED_BY))
            alike = [feed for feed in feeds if shapes_of(feed) == shapes_of(feeds[0])]
            with reference.running(shown) as run:
                self.sections = sections_of(self._outputs_for(feeds[0]).values(), list(stream(run, alike, state)))

    def _outputs_of(self, prepared: ir.Model) -> dict[str, Output]:
        return outputs_of(showing(prepared, self.shown) if self.shown else prepared)

    def _outputs_for(self, feed: Feed) -> dict[str, Output]:
        if (key := repr(shapes_of(feed))) not in self._at_size:
            self._at_size[key] = self._outputs_of(self._reference.prepared_for(feed))
        return self._at_size[key]

    def scores(self, numbers: Sequence[int], answers: Iterable[tuple[Feed, Feed, Feed]]) -> Scores:
        """Score samples, each given with the right answer and the result's."""
        details = Details(each for name, each in self.outputs.items() if name not in self._unjudged_features)
        figures, lengths = [], []
        for feed, truth, got in answers:
            figures.append(self._figures(feed, truth, got))
            details.add(truth, got)
            sizes = np.array(
                [[_length(side[name], axis) for side in (truth, got)] for name, axis in self.row_axes.items()]
            )
            lengths.append((np.ptp(sizes, 1).max(), sizes.max()) if sizes.size else (0, 0))
        return Scores(numbers, tallies_of(figures), details, details.features(), np.array(lengths))

    def _figures(self, feed: Feed, truth: Feed, got: Feed) -> list[Figures]:
        """One sample's figures, by section."""
        (got, rows_found), figures = aligned(self._row_sets, truth, got), []
        for section in self.sections:
            name = section.output
            if name in self.row_axes:
                figures.append(self._after_a_tail(section, truth, got))
                continue
            here = section if section.where is None else self._outputs_for(feed)[name].section_like(section)
            found = figures_of(self.outputs[name], here, truth, got)
            figures.append((*found[:4], *counted(rows_found[name])) if name in rows_found else found)
        return figures

    def _after_a_tail(self, section: Section, truth: Feed, got: Feed) -> Figures:
        """The share of rows that are found. They also get an SNR, unless a small error may have shifted them."""
        name = section.output
        right, mine = (joined([side], name) if isinstance(side[name], list) else side[name] for side in (truth, got))
        found = kept_rows(right, mine, self.row_axes[name], in_order=not self._reference.reorders_rows)
        may_shift = right.shape != mine.shape or (self.shown and name in self._reference.from_tail)
        return *((0, 0, 0, 0) if may_shift else figures_of(self.outputs[name], section, truth, got)[:4]), *counted(
            found
        )

    def must_agree(self, section: Section) -> bool:
        """Whether the section's choices are what the user reads, rather than a by-product of its numbers."""
        return self.outputs[section.output].kind in CHOICES or section.output in {*self._in_sets, *self.row_axes}


def _open_axis(value: ir.Value) -> int:
    return next((axis for axis, size in enumerate(value.shape or ()) if not isinstance(size, int)), 0)


def _length(value: np.ndarray, axis: int) -> int:
    return len(value) if isinstance(value, list) else value.shape[axis] if value.ndim > axis else 1


def accuracy_rows(scorer: Scorer, places: Sequence[Scores]) -> list[AccuracyRow]:
    """Each section's figures: the worst that any of the places gave."""

    def row(number: int, section: Section) -> AccuracyRow:
        tallies = [(each.tallies[number], each.numbers) for each in places if each.tallies[number].size.any()]
        pooled = min((tally for tally, _ in tallies), key=lambda each: each.snr_db, default=None)
        worst, numbers = min(tallies, key=lambda each: each[0].worst_db, default=(None, ()))
        shares = [share for each in places if (share := each.tallies[number].agreement) is not None]
        features = (feature for each in places for feature in each.features if feature.output == section.output)
        feature = min(features, key=lambda each: each.snr_db, default=None)
        return {
            "output": section.output,
            "part": section.name,
            "snr_db": None if pooled is None else pooled.snr_db,
            "median_snr_db": None if pooled is None else float(np.median(pooled.sample_db)),
            "worst_snr_db": None if worst is None else worst.worst_db,
            "worst_sample": None if worst is None else numbers[int(worst.sample_db.argmin())],
            "worst_feature": None if feature is None else feature.name,
            "feature_snr_db": None if feature is None else feature.snr_db,
            "cosine": None if pooled is None else pooled.cosine,
            "agreement": min(shares, default=None),
        }

    return list(itertools.starmap(row, enumerate(scorer.sections)))

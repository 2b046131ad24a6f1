"""What is compared in each answer: the sections of the outputs, or of the tensors that stand for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import shapes_of
from qdqsel.exam.reference import Reference
from qdqsel.graph.excerpts import showing
from qdqsel.report.result import AccuracyRow
from qdqsel.runtime.feeds import Feed, State, stream
from qdqsel.verify.outputs import Kind, Output, Section, outputs_of
from qdqsel.verify.quality import Figures, Tally, counted, figures_of, sections_of
from qdqsel.verify.rows import aligned, row_sets

_SIZED_BY = 8  # samples, whose answers tell large sections from small ones
_NOTHING = (0.0,) * len(Tally._fields)


class Scorer:
    """The sections to judge. Tensors that are `shown` stand for the outputs whose shapes depend on data."""

    def __init__(self, reference: Reference, shown: Sequence[str], samples: Iterable[Feed], state: State) -> None:
        self._reference, self.shown = reference, shown
        self._replaced = set(reference.unshaped) & set(reference.from_tail) if shown else set()
        self.outputs, self._row_sets = self._outputs_of(reference.prepared), row_sets(reference.prepared.graph)
        self._at_size: dict[str, dict[str, Output]] = {}
        self.sections = [Section(name, name) for name in self.outputs]
        if any(output.joins for output in self.outputs.values()):
            feeds = list(itertools.islice(samples, _SIZED_BY))
            alike = [feed for feed in feeds if shapes_of(feed) == shapes_of(feeds[0])]
            with reference.running(shown) as run:
                self.sections = sections_of(self._outputs_for(feeds[0]).values(), list(stream(run, alike, state)))

    def _outputs_of(self, prepared: ir.Model) -> dict[str, Output]:
        outputs = outputs_of(showing(prepared, self.shown) if self.shown else prepared)
        return {name: output for name, output in outputs.items() if name not in self._replaced}

    def _outputs_for(self, feed: Feed) -> dict[str, Output]:
        if (key := repr(shapes_of(feed))) not in self._at_size:
            self._at_size[key] = self._outputs_of(self._reference.prepared_for(feed))
        return self._at_size[key]

    def has_same_shapes(self, truth: Feed, got: Feed) -> bool:
        return all(_shape(truth[name]) == _shape(got[name]) for name in self._reference.unshaped)

    def figures(self, feed: Feed, truth: Feed, got: Feed) -> list[Figures]:
        """One sample's figures, by section."""
        (got, rows_found), figures = aligned(self._row_sets, truth, got), []
        for section in self.sections:
            name = section.output
            here = section if section.where is None else self._outputs_for(feed)[name].section_like(section)
            if name in self._reference.unshaped and _shape(truth[name]) != _shape(got[name]):
                figures.append(_NOTHING)  # the share of equal shapes speaks for it
            else:
                found = figures_of(self.outputs[name], here, truth, got)
                figures.append((*found[:4], *counted(rows_found[name])) if name in rows_found else found)
        return figures

    def must_agree(self, section: Section) -> bool:
        """Whether the section's choices are what the user reads, rather than a by-product of its numbers."""
        is_labels = self.outputs[section.output].kind in (Kind.LABELS, Kind.EXACT)
        return is_labels or any(section.output in each for each in self._row_sets)


def _shape(value: np.ndarray) -> object:
    return list(map(np.shape, value)) if isinstance(value, list) else value.shape


def accuracy_rows(scorer: Scorer, tallies: Sequence[Tally], numbers: Sequence[int]) -> list[AccuracyRow]:
    def row(section: Section, tally: Tally) -> AccuracyRow:
        real, each = tally.size.any(), tally.sample_db
        return {
            "output": section.output,
            "part": section.name,
            "snr_db": tally.snr_db if real else None,
            "median_snr_db": float(np.median(each)) if real else None,
            "worst_snr_db": tally.worst_db if real else None,
            "worst_sample": numbers[int(each.argmin())] if real else None,
            "cosine": tally.cosine if real else None,
            "agreement": tally.agreement,
        }

    return list(map(row, scorer.sections, tallies))

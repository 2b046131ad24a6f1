"""A model with the user's options, checked and applied."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from qdqsel.frontend.keeping import mark_kept
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import JUDGED_AS_IMPORTED, Dialect
from qdqsel.graph.values import walk
from qdqsel.htp.ports import PortChanges
from qdqsel.lengths import sizing
from qdqsel.lengths.buckets import Buckets
from qdqsel.lengths.decoders import Decoder
from qdqsel.policy.settings import Settings
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import Feed, State
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.kernel_check import kernel_check
from qdqsel.samples.checked import Samples
from qdqsel.samples.for_cuts import SampleReader
from qdqsel.verify.bench import Bench, Budget, FloatAnswers


class Decoding(NamedTuple):
    decoder: Decoder
    exam: Samples  # the decoder's own steps
    noun: str  # what one of those is called in a report


@dataclass
class Job:
    """What is to be lowered, for which target, and how it will be run."""

    label: str
    original: ir.Model  # named and sorted, with its inputs fixed, and otherwise as the user wrote it
    settings: Settings
    samples: Samples | None = None
    tuning: Samples | None = None  # they set no range, and say when a search may stop
    exam: Samples | None = None  # they shape nothing
    state: State = field(default_factory=dict)
    sources: Sequence[object] = ()  # the files that it was read from
    reader: SampleReader | None = None  # for further samples
    buckets: Buckets | None = None  # the sizes to make, of which this job is one
    decoding: Decoding | None = None  # if `original` is one step of the user's decoder
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by place: the patterns of the nodes kept there
    float_model: ir.Model | None = None  # what `original` was before the user's encodings were applied
    tail: ir.Model | None = None  # what follows, if `original` is only the static head
    ports: PortChanges = field(default_factory=PortChanges)
    provider_options: Mapping[str, str] = field(default_factory=dict)
    context: Path | None = None  # where the HTP gate compiles the model to, alone in a folder
    budget: Budget = field(default_factory=Budget)
    notes: Sequence[str] = ()  # for the report

    @functools.cached_property
    def prepared(self) -> ir.Model:
        """The model in standard, static ONNX."""
        return self.prepare(self.original.clone())

    def prepare(self, model: ir.Model) -> ir.Model:
        """Import and simplify a model in place, and mark the nodes that the user wants kept."""
        names = [node.name or "" for node in walk(model.graph)] if any(self.kept.values()) else []
        prepared = prepare(model, infer_foreign, kernel_check(model)).model
        mark_kept(prepared, names, self.kept)
        return prepared

    @property
    def dialects(self) -> frozenset[Dialect]:
        return DIALECTS.get(self.prepared) or frozenset()

    @property
    def reference(self) -> ir.Model:
        """What the model means: the user's own file, unless its dialect rounds in ways that are not kept."""
        return self.prepared if self.dialects & JUDGED_AS_IMPORTED else self.original

    @property
    def truth(self) -> ir.Model:
        """What a quantized result should come close to."""
        return self.float_model or self.reference

    def varied(self, prepared: ir.Model | None = None, **changes: Any) -> Job:
        """A copy with these fields changed, which need not be prepared again."""
        job = replace(self, **changes)
        job.prepared = prepared or self.prepared
        return job

    def staged(self, **changes: Any) -> Job:
        """A copy with these fields of its `Stage` changed."""
        return self.varied(settings=self.settings.staged(**changes))

    def bench(self, backend: Backend | None = None, floats: FloatAnswers | None = None) -> Bench:
        return Bench(
            self.reference, self.prepared, self.settings, backend, self.samples, self.state, self.budget, floats,
            self.context, self.provider_options, self.ports,
        )  # fmt: skip

    @property
    def for_ranges(self) -> Samples:
        """The samples as calibration takes them, without the padding that is of no account."""
        assert self.samples is not None
        if not (buckets := self.buckets):
            return self.samples
        return self.samples.mapped(functools.partial(buckets.filled, sizes=sizing.sizes_of(self.original, buckets)))

    def feeds(self) -> list[Feed]:
        return self.bench().feeds()

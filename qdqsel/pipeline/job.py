"""A model with the user's options, checked and applied."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qdqsel.frontend.keeping import mark_kept
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import JUDGED_AS_IMPORTED, Dialect
from qdqsel.graph.ports import PortChanges
from qdqsel.graph.values import fed_inputs, shape_of, walk
from qdqsel.policy.settings import Attempt, Settings
from qdqsel.runtime.buckets import Buckets
from qdqsel.runtime.feeds import Feed, State
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.verify.bench import Bench, Budget
from qdqsel.verify.part_samples import SampleReader
from qdqsel.verify.samples import Samples


@dataclass
class Job:
    label: str
    original: ir.Model  # named and sorted, with its inputs fixed, and otherwise as the user wrote it
    settings: Settings
    samples: Samples | None = None
    state: State = field(default_factory=dict)
    sources: Sequence[object] = ()  # the files that it was read from
    context: Path | None = None  # where the HTP gate compiles the model to, alone in a folder
    provider_options: Mapping[str, str] = field(default_factory=dict)
    ports: PortChanges = field(default_factory=PortChanges)
    reader: SampleReader | None = None  # for further samples
    buckets: Buckets | None = None  # the sizes to make, of which this job is one
    unpadded: Samples | None = None  # with buckets: the samples at their own lengths
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by place: the patterns of the nodes kept there
    notes: Sequence[str] = ()  # for the report
    attempt: Attempt = field(default_factory=Attempt)
    budget: Budget = field(default_factory=Budget)
    held_out: Sequence[Feed] = ()  # samples that shape nothing, and only judge
    enough_db: float = math.inf  # against `float_model`. With this much, no fault is looked for
    float_model: ir.Model | None = None  # the truth, if `original` was quantized from it

    @functools.cached_property
    def prepared(self) -> ir.Model:
        return self.prepare(self.original.clone())

    def prepare(self, model: ir.Model) -> ir.Model:
        """In place."""
        names = [node.name or "" for node in walk(model.graph)] if any(self.kept.values()) else []
        prepared = prepare(model, infer_foreign).model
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
        job = replace(self, **changes)
        job.prepared = prepared or self.prepared
        return job

    def retried(self, **changes: Any) -> Job:
        return self.varied(attempt=replace(self.attempt, **changes))

    def bench(self) -> Bench:
        return Bench(
            self.reference, self.prepared, self.settings, self.samples, self.state, self.budget, self.held_out,
            self.float_model, self.context, self.provider_options, self.ports,
        )  # fmt: skip

    def read_samples(self, source: Any) -> Samples:
        """In the shapes of this job."""
        assert self.reader is not None
        samples = self.reader.read(source)
        return self.fitted(samples) if self.buckets else samples

    def fitted(self, samples: Samples) -> Samples:
        """Padded or cut to this job's bucket."""
        assert self.buckets is not None
        sizes = self.buckets.lengths({value.name or "": shape_of(value) for value in fed_inputs(self.original.graph)})
        return samples.mapped(functools.partial(self.buckets.fitted, sizes=sizes))

    def feeds(self) -> list[Feed]:
        return self.bench().feeds()

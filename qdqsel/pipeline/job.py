"""A model with the user's options, checked and applied."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qdqsel.adapters.artifact import Artifact
from qdqsel.adapters.buckets import Sizes
from qdqsel.adapters.contract import Contract
from qdqsel.frontend.keeping import mark_kept
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import JUDGED_AS_IMPORTED, Dialect
from qdqsel.graph.values import walk
from qdqsel.htp.port_changes import PortChanges
from qdqsel.policy.settings import Settings
from qdqsel.report.findings import Gate
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import Feed, Run, State
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.kernel_check import kernel_check
from qdqsel.runtime.wrapping import Adapter, around
from qdqsel.samples.checked import Samples
from qdqsel.verify.bench import Bench, Budget, FloatAnswers


@dataclass
class Job:
    """One static model that is to be lowered, for which target, and how the user's calls reach it."""

    label: str
    users: ir.Model  # the user's model, with its own inputs and outputs
    original: ir.Model  # named and sorted, with its inputs fixed, and otherwise as the user wrote it
    settings: Settings
    calls: Samples | None = None  # of `users`, without those that are held out
    exam: Samples | None = None  # of `users`
    noun: str = "sample"  # what one of the exam's is called in a report
    samples: Samples | None = None  # of `original`
    tuning: Samples | None = None  # they set no range, and say when a search may stop
    unpadded: Samples | None = None  # `samples` without padding that is of no account, if they have any
    state: State = field(default_factory=dict)
    caches: State = field(default_factory=dict)  # pasts that the host fills, and the outputs that it fills them with
    sources: Sequence[object] = ()  # the files that it was read from
    folder: Artifact | None = None  # if it was read from a folder of ours
    contract: Contract = field(default_factory=Contract)
    sizes: Sizes = ()  # which of the contract's static models this is
    inner: Sequence[Adapter] = ()  # between that model's ports and `original`
    kept: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by place: the patterns of the nodes kept there
    float_model: ir.Model | None = None  # what `original` was before the user's encodings were applied
    ports: PortChanges = field(default_factory=PortChanges)
    provider_options: Mapping[str, str] = field(default_factory=dict)
    context: Path | None = None  # where the HTP gate compiles the model to, alone in a folder
    budget: Budget = field(default_factory=Budget)
    notes: Sequence[str] = ()  # for the report
    checks: Sequence[Gate] = ()  # that its adapters have passed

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
            self.context, self.provider_options, self.ports, self.caches,
        )  # fmt: skip

    @property
    def for_ranges(self) -> Samples:
        """The samples as calibration takes them."""
        assert self.samples is not None
        return self.unpadded or self.samples

    def for_users(self, run: Run) -> Run:
        """Make a session on this job's model answer the user's own calls."""
        adapted = around([*self.contract.adapters(self.sizes), *self.inner], run)
        return self.contract.runner(lambda _: adapted)

    def feeds(self) -> list[Feed]:
        return self.bench().feeds()

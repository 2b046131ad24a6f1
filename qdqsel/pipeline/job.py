"""A model with the user's options, checked and applied."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import QdqselError, unknown
from qdqsel.files import StrPath
from qdqsel.frontend import loading
from qdqsel.frontend.inputs import fix_shapes, freeze_inputs
from qdqsel.frontend.keeping import mark_kept
from qdqsel.frontend.loading import ModelSource
from qdqsel.frontend.opsets import WORKING
from qdqsel.frontend.prepare import prepare
from qdqsel.frontend.structure import normalize
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import JUDGED_AS_IMPORTED, Dialect
from qdqsel.graph.ports import PortChanges, usage_of
from qdqsel.graph.values import fed_inputs, walk
from qdqsel.htp.targets import find_target
from qdqsel.policy import tolerances
from qdqsel.policy.by_rules import patchable
from qdqsel.policy.decision import CPU, FLOAT
from qdqsel.policy.settings import DEFAULT_TOLERANCE, POLICIES, Attempt, Settings
from qdqsel.runtime.feeds import Feed, State
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.verify.bench import Bench, Budget
from qdqsel.verify.samples import Samples


class Options(TypedDict, total=False):
    """What every command takes. docs/python.md describes each."""

    arch: str | None
    soc: str | int | None
    policy: str | None
    tolerance: float | str | None
    tolerances: StrPath | None
    data: Any
    shape: Mapping[str, Sequence[int]] | None
    freeze: Mapping[str, Any] | None
    state: Mapping[str, str] | None
    max_trips: int | None
    node_budget: int | None
    patch: Sequence[str] | None
    keep_float: Sequence[str] | None
    keep_cpu: Sequence[str] | None
    gate_samples: int | None
    gate_seconds: float | None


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

    def feeds(self) -> list[Feed]:
        return self.bench().feeds()


def _whole(options: Mapping[str, Any], name: str, least: int, most: int) -> int | None:
    value = options.get(name)
    if value is not None and not (isinstance(value, int) and least <= value <= most):
        raise QdqselError(f"--{name.replace('_', '-')} must be a whole number from {least} to {most:,}, not {value!r}.")
    return value


def listed(options: Mapping[str, Any], name: str) -> list[str]:
    """An option that takes one name or several."""
    given = options.get(name) or []
    names = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not all(isinstance(each, str) for each in names):
        raise QdqselError(f"The option {name} is a name or a list of names, not {given!r}.")
    return names


def read_settings(options: Options) -> Settings:
    for name in options:
        if name not in Options.__annotations__:
            raise unknown("option", name, Options.__annotations__)
    policy, tolerance = str(options.get("policy") or "auto").lower(), options.get("tolerance")
    if policy not in POLICIES:
        raise unknown("policy", policy, POLICIES)
    for name in ("shape", "freeze", "state"):
        if not isinstance(options.get(name) or {}, Mapping):
            raise QdqselError(
                f"The option {name} is a dict with an input's name for each key, not {options.get(name)!r}."
            )
    patches = [op.strip() for each in listed(options, "patch") for op in each.split(",")]
    spelling = {op.lower(): op for op in patchable()}
    for op in patches:
        if op.lower() not in spelling:
            raise unknown("patch", op, spelling.values())
    return Settings(
        find_target(options.get("arch"), options.get("soc")),
        policy,
        DEFAULT_TOLERANCE if tolerance is None else tolerances.parse_tolerance(tolerance),
        tolerances.load(options.get("tolerances")),
        _whole(options, "max_trips", 1, limits.NODES),
        _whole(options, "node_budget", 1, limits.NODES) or limits.UNROLLED_NODES,
        frozenset(spelling[op.lower()] for op in patches),
        calibrated=options.get("data") is not None,
    )


def _read_budget(options: Options) -> Budget:
    seconds = options.get("gate_seconds")
    if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < 1e6):
        raise QdqselError(f"--gate-seconds must be a number above zero, such as 300, not {seconds!r}.")
    return Budget(_whole(options, "gate_samples", 1, limits.NODES), seconds)


def _check_state(model: ir.Model, state: State) -> None:
    inputs, outputs = (
        {value.name or "": value for value in side} for side in (fed_inputs(model.graph), model.graph.outputs)
    )
    for name, source in state.items():
        if name not in inputs:
            raise unknown("state input", name, inputs)
        if source not in outputs:
            raise unknown("state output", source, outputs)


def open_job(source: ModelSource | ir.Model, options: Options, data_folder: StrPath | None = None) -> Job:
    settings, budget = read_settings(options), _read_budget(options)
    model = source if isinstance(source, ir.Model) else loading.load(source, data_folder)
    if any(node.op_type == "EPContext" for node in model.graph):
        raise QdqselError(
            "The model is a compiled context. Give the original model; or to run it, pass its path to "
            "qdqsel.InferenceSession, with the manifest that `qdqsel compile` wrote beside it."
        )
    normalize(model)
    frozen, state, data = options.get("freeze") or {}, options.get("state") or {}, options.get("data")
    fix_shapes(model, options.get("shape") or {})
    freeze_inputs(model, frozen)
    _check_state(model, state)
    samples = None if data is None else Samples(data, model, frozen, state)
    if samples:
        fix_shapes(model, samples.shapes)
    attempt = Attempt(opset=max(model.opset_imports.get("", 0), WORKING))
    sources = [source, data, options.get("tolerances"), *loading.data_files(model)]
    label = "the model" if isinstance(source, ir.Model) else loading.label(source)
    return Job(
        label,
        model,
        settings,
        samples,
        state,
        sources,
        provider_options=usage_of(model.metadata_props).provider_options,
        kept={place: listed(options, f"keep_{place}") for place in (FLOAT, CPU)},
        notes=samples.notes if samples else (),
        attempt=attempt,
        budget=budget,
    )

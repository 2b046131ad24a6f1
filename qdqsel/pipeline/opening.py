"""From a file and the user's options to a job."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from qdqsel.errors import QdqselError, unknown
from qdqsel.files import StrPath
from qdqsel.frontend import loading
from qdqsel.frontend.cuts import cut
from qdqsel.frontend.inputs import fix_shapes, freeze_inputs
from qdqsel.frontend.loading import ModelSource
from qdqsel.frontend.opsets import WORKING
from qdqsel.frontend.structure import normalize
from qdqsel.graph.values import fed_inputs, static_shape
from qdqsel.htp.ports import checked_ports, forget_lost_ports, usage_of
from qdqsel.lengths import sizing
from qdqsel.lengths.caches import ADVICE
from qdqsel.lengths.options import read_buckets
from qdqsel.options import Options
from qdqsel.patterns.caches import has_open_cache
from qdqsel.pipeline.decoding import NONE_HELD, open_decoder
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.settings import listed, read_budget, read_cache_length, read_settings
from qdqsel.policy.decision import CPU, FLOAT
from qdqsel.runtime.feeds import State
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.samples.checked import Samples, UnlikeShapes
from qdqsel.samples.for_cuts import SampleReader


def _check_state(model: ir.Model, state: State) -> None:
    inputs, outputs = (
        {value.name or "": value for value in side} for side in (fed_inputs(model.graph), model.graph.outputs)
    )
    for name, source in state.items():
        if name not in inputs:
            raise unknown("state input", name, inputs)
        if source not in outputs:
            raise unknown("state output", source, outputs)


def load_model(source: ModelSource | ir.Model, data_folder: StrPath | None = None) -> ir.Model:
    model = source if isinstance(source, ir.Model) else loading.load(source, data_folder)
    if any(node.op_type == "EPContext" for node in model.graph):
        raise QdqselError(
            "The model is a compiled context. Give the original model; or to run it, pass its path to "
            "qdqsel.InferenceSession, with the manifest that `qdqsel compile` wrote beside it."
        )
    normalize(model)
    checked_ports(model)
    return model


def _fix_and_cut(model: ir.Model, options: Options) -> ir.Model | None:
    """Apply --shape, --freeze, --from and --to. Returns the model from before the cut, if that has other inputs."""
    starts, ends = listed(options, "from_"), listed(options, "to")

    def fix(at_the_cut: bool) -> None:
        shapes, frozen = (options.get("shape") or {}).items(), (options.get("freeze") or {}).items()
        fix_shapes(model, {name: shape for name, shape in shapes if (name in starts) == at_the_cut})
        freeze_inputs(model, {name: value for name, value in frozen if (name in starts) == at_the_cut})

    fix(at_the_cut=False)
    whole = model.clone() if starts else None
    if starts or ends:
        cut(model, starts, ends, infer_foreign)
        fix(at_the_cut=True)
    return whole


def apply_cuts(model: ir.Model, options: Options, ragged: bool) -> SampleReader:
    """Fix and cut a model in place, as the options ask, and return what reads its samples."""
    state, inputs = options.get("state") or {}, [value.name or "" for value in model.graph.inputs]
    whole = _fix_and_cut(model, options)
    _check_state(model, state)
    forget_lost_ports(model)
    return SampleReader(model, whole, [*inputs, *(options.get("freeze") or ())], state, ragged)


def check_fed_back(prepared: ir.Model, state: State) -> None:
    """Refuse state whose output does not fit its input."""
    ports = {value.name: value for value in (*prepared.graph.outputs, *prepared.graph.inputs)}
    for name, source in state.items():
        taken, given = ((each.dtype, static_shape(each)) for each in (ports[name], ports[source]))
        if taken != given and taken[1] is not None and given[1] is not None:
            raise QdqselError(
                f"--state cannot feed {source!r}, which is {given[0]} {list(given[1])}, back into {name!r}, which is "
                f"{taken[0]} {list(taken[1])}. For a cache that grows, pass --cache-length N instead."
            )


def _read(reader: SampleReader, data: Any) -> tuple[Samples | None, list[str]]:
    """The samples, and what the user should know of them and of the model."""
    advice = [ADVICE] * (not reader.state and has_open_cache(reader.model.graph))
    try:
        samples = None if data is None else reader.read(data)
    except UnlikeShapes as error:
        raise QdqselError(ADVICE) if advice else error from None
    return samples, [*advice, *(samples.notes if samples else ())]


def open_job(
    source: ModelSource | ir.Model, options: Options, data_folder: StrPath | None = None, validation: Any = NONE_HELD
) -> Job:
    """Load a model and apply the options. With --bucket, the job is that of the largest size.

    A decoder's exam takes whole steps, so they are set aside here: the `validation` ones, or with None a fifth.
    """
    settings, budget, model = read_settings(options), read_budget(options), load_model(source, data_folder)
    state, data, slots = options.get("state") or {}, options.get("data"), read_cache_length(options)
    declared = {value.name or "": value.shape for value in model.graph.inputs}
    reader = apply_cuts(model, options, ragged=bool(options.get("bucket") or slots))
    decoding, samples, notes = open_decoder(reader, slots, data, validation) if slots else (None, *_read(reader, data))
    if decoding:
        model = decoding.decoder.step
        declared = {value.name or "": value.shape for value in model.graph.inputs}
    asked = read_buckets(model, declared, options.get("bucket"), options.get("pad_value"), state)
    if decoding and samples and not asked:
        samples = Samples(iter(samples), model)  # with no buckets, they must all be of one shape
    job = Job(
        "the model" if isinstance(source, ir.Model) else loading.label(source),
        model,
        replace(settings, opset=max(model.opset_imports.get("", 0), WORKING)),
        samples,
        state=state,
        sources=[source, data, options.get("tolerances"), *loading.data_files(model)],
        reader=reader,
        provider_options=usage_of(model.metadata_props).provider_options,
        kept={place: listed(options, f"keep_{place}") for place in (FLOAT, CPU)},
        decoding=decoding,
        notes=notes,
        budget=budget,
    )
    if asked:
        largest, buckets, notes = sizing.at_largest_size(model, asked, samples)
        fitted = samples and sizing.fitted(samples, buckets, largest)
        job = replace(job, original=largest, buckets=buckets, samples=fitted, notes=[*job.notes, *notes])
    elif samples:
        fix_shapes(model, samples.shapes)
    if state:
        check_fed_back(job.prepared, state)
    return job

"""From a file and the user's options to a job."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qdqsel.adapters.artifact import Artifact
from qdqsel.adapters.bucket_options import bucketed_names, names_a_first_axis, read_buckets
from qdqsel.adapters.caches import ADVICE
from qdqsel.adapters.calls import seeded_steps
from qdqsel.adapters.sizing import name_axes_by_their_lengths
from qdqsel.errors import QdqselError, unknown
from qdqsel.files import StrPath
from qdqsel.frontend import loading
from qdqsel.frontend.cuts import cut
from qdqsel.frontend.inputs import drop_defaults, fix_shapes, freeze_inputs, set_shapes, shared_sizes
from qdqsel.frontend.loading import ModelSource
from qdqsel.frontend.opsets import WORKING
from qdqsel.frontend.structure import normalize
from qdqsel.graph.values import fed_inputs, static_shape
from qdqsel.htp.ports import checked_ports, forget_lost_ports, usage_of
from qdqsel.options import Options
from qdqsel.patterns.caches import has_open_cache
from qdqsel.pipeline.adapting import from_folder, step_samples, with_buckets, with_cache, with_front
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.settings import listed, read_budget, read_cache_length, read_settings
from qdqsel.policy.decision import CPU, FLOAT
from qdqsel.runtime.feeds import State
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.stamps import STAMP_KEY
from qdqsel.samples.checked import Samples, UnlikeShapes
from qdqsel.samples.for_cuts import SampleReader
from qdqsel.samples.splitting import doubts, held_out, with_tuning
from qdqsel.users_code import file_of

NONE_HELD = object()  # for `validation`: nothing is calibrated, so the exam may use every sample
_SHAPING = ("bucket", "cache_length", "shape", "freeze", "state", "from_", "to")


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
    model.metadata_props.pop(STAMP_KEY, None)
    return model


def _fix_and_cut(model: ir.Model, options: Options) -> ir.Model | None:
    """Apply --shape, --freeze, --from and --to. Returns the model from before the cut, if that has other inputs."""
    starts, ends = listed(options, "from_"), listed(options, "to")
    drop_defaults(model, {*(options.get("shape") or ()), *(options.get("state") or ())})

    def fix(at_the_cut: bool) -> None:
        shapes, frozen = (options.get("shape") or {}).items(), (options.get("freeze") or {}).items()
        given = {name: shape for name, shape in shapes if (name in starts) == at_the_cut}
        others = shared_sizes(model, given, only_batch=options.get("data") is not None)
        fix_shapes(model, given)
        set_shapes(model, others)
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
    advice = [ADVICE] * (not (reader.state or reader.ragged) and has_open_cache(reader.model.graph))
    try:
        samples = None if data is None else reader.read(data)
    except UnlikeShapes as error:
        raise QdqselError(ADVICE) if advice else error from None
    if samples and not reader.ragged:
        fix_shapes(reader.model, samples.shapes)
    return samples, [*advice, *(samples.notes if samples else ())]


def _open_folder(source: object, options: Options, validation: Any) -> Artifact | None:
    if not (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
        return None
    folder = Artifact.open(Path(source))
    if validation is not NONE_HELD or any(map(options.get, _SHAPING)):
        raise QdqselError(
            f"{source} is a finished folder, whose shapes and precision are set. Give the original model."
        )
    return folder


def _with_exam(job: Job, reader: SampleReader, validation: Any, is_seeded: bool) -> Job:
    """Set the exam's samples aside: the `validation` ones, or with None a fifth."""
    noun = "step" if job.contract.cache else "sample"
    if job.calls is None or validation is NONE_HELD:
        return replace(job, exam=job.calls, noun=f"seeded {noun}" if is_seeded else noun)
    calls, exam = held_out(job.calls, bool(job.state)) if validation is None else (job.calls, reader.read(validation))
    notes = [*job.notes, *(() if job.contract.cache else doubts(calls, exam, bool(job.state)))]
    return replace(job, calls=calls, exam=exam or calls, noun=f"held-out {noun}" if exam else noun, notes=notes)


def open_job(
    source: ModelSource | ir.Model, options: Options, data_folder: StrPath | None = None, validation: Any = NONE_HELD
) -> Job:
    """Load a model or a folder, and apply the options. With buckets, the job is that of the largest size."""
    settings, budget, slots = read_settings(options), read_budget(options), read_cache_length(options)
    state, data, folder = options.get("state") or {}, options.get("data"), _open_folder(source, options, validation)
    model = load_model(folder.largest if folder else source, data_folder)
    files = [
        source,
        file_of(data) or data,
        options.get("tolerances"),
        *loading.data_files(model),
        *(folder.static.values() if folder else ()),
    ]
    if folder:
        model = folder.contract.drop_in(model, folder.contract.sizes[-1])
        settings = replace(settings, target=folder.target(options.get("arch"), options.get("soc")))
    declared = {value.name or "": value.shape for value in model.graph.inputs}
    reader = apply_cuts(model, options, ragged=bool(options.get("bucket") or slots or folder))
    reader.splits_batches = not (state or slots or folder or names_a_first_axis(options.get("bucket"), declared))
    calls, notes = _read(reader, seeded_steps(model) if slots and data is None else data)
    job = Job(
        loading.label(source),
        model,
        model,
        replace(settings, opset=max(model.opset_imports.get("", 0), WORKING)),
        calls,
        state=state,
        sources=files,
        provider_options=usage_of(model.metadata_props).provider_options,
        kept={place: listed(options, f"keep_{place}") for place in (FLOAT, CPU)},
        notes=notes,
        budget=budget,
    )
    job = replace(job, folder=folder, contract=folder.contract) if folder else with_cache(job, slots) if slots else job
    job = _with_exam(job, reader, validation, is_seeded=data is None)
    if folder:
        return from_folder(job, folder.contract.sizes[-1])
    made = {value.name for node in model.graph for value in node.outputs}
    if inner := [name for name in bucketed_names(options.get("bucket")) if name in made and not slots]:
        job = with_front(job, inner)
    return _made_static(job, options, declared if job.contract.has_own_ports else {}, tuned=validation is not NONE_HELD)


def _made_static(job: Job, options: Options, declared: Mapping[str, ir.Shape | None], tuned: bool) -> Job:
    """Give the job's model its samples, and its largest bucket or their shapes."""
    bucket, pad_value = options.get("bucket"), options.get("pad_value")
    if pad_value is not None and not bucket:
        raise QdqselError("--pad-value is for the padding of buckets. Add --bucket, or leave it out.")
    samples = step_samples(job, ragged=bool(bucket))
    if samples and not bucket:
        fix_shapes(job.original, samples.shapes)
    if samples and job.contract.front:
        name_axes_by_their_lengths(job.original, bucketed_names(bucket), samples)
    samples, tuning = with_tuning(samples, bool(job.state)) if samples and tuned else (samples, None)
    job = replace(job, samples=samples, tuning=tuning)
    if bucket:
        job = with_buckets(job, functools.partial(read_buckets, job.original, declared, bucket, pad_value, job.state))
    if job.state:
        check_fed_back(job.prepared, job.state)
    return job

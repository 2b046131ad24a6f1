"""What `quantize` and `optimize` are asked for, checked and applied to a job."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from qdqsel.errors import QdqselError, unknown
from qdqsel.exam.decoding import without_cache
from qdqsel.exam.standard import Standard, read_standard
from qdqsel.files import StrPath
from qdqsel.frontend.aimet import with_encodings
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.values import fed_inputs, rank_of
from qdqsel.htp.ports import PortChanges
from qdqsel.lengths.decoding import state_of
from qdqsel.options import Io, QuantizeOptions, common
from qdqsel.pipeline.delivery import open_for_writing
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.settings import listed
from qdqsel.report.wording import count
from qdqsel.samples.checked import Samples
from qdqsel.samples.splitting import ENOUGH_TO_EXAMINE, Sets, are_near_copies, three_sets
from qdqsel.verify.outputs import Kind, outputs_of


def open_with_samples(model: ModelSource, output: StrPath, options: QuantizeOptions) -> tuple[Job, Path]:
    """Open a job with the ports that were asked for, and its samples split."""
    validation, io = options.get("validation"), options.get("io", "float")
    if options.get("data") is None:
        raise QdqselError("Quantizing needs samples to calibrate on. Pass them with --data.")
    if io not in get_args(Io):
        raise unknown("type of inputs and outputs", io, get_args(Io))
    job, path = open_for_writing(model, output, common(options, QuantizeOptions), validation)
    images = tuple(dict.fromkeys(listed(options, "nhwc")))
    inputs = {value.name or "": value for value in fed_inputs(job.original.graph)}
    for name in images:
        if name not in inputs:
            raise unknown("input", name, inputs)
        if rank_of(inputs[name]) != 4 or name in job.state:
            raise QdqselError(f"--nhwc is for an image of 4 axes, and {name!r} is not one. Leave it out.")
    alike = tuple(state_of(job.decoding.decoder.cache).items()) if job.decoding and io == "integer" else ()
    return _with_three_sets(replace(job, ports=PortChanges(io == "integer", images, alike)), validation), path


def _with_three_sets(job: Job, validation: Any) -> Job:
    assert job.samples is not None and job.reader is not None
    if job.decoding:  # its exam's steps are set aside already
        calibration, tuning, _ = three_sets(job.samples, job.decoding.exam, False)
        return job.varied(samples=calibration, tuning=tuning)
    given = None if validation is None else job.reader.read(validation)
    sets = three_sets(job.samples, given, bool(job.state))
    notes = [*job.notes, *_doubts(sets, job.samples, bool(job.state))]
    return job.varied(samples=sets.calibration, tuning=sets.tuning, exam=sets.exam, notes=notes)


def _doubts(sets: Sets, samples: Samples, is_stream: bool) -> Iterator[str]:
    """Say why the exam's figures may flatter."""
    if sets.exam is None:
        yield (
            f"With {count(len(samples), 'sample')}, none can be held back, so the figures are from the calibration "
            "data and may flatter. Give more, or pass --validation."
        )
    elif len(sets.exam) < ENOUGH_TO_EXAMINE:
        yield (
            f"The exam has only {count(len(sets.exam), 'sample')}, so other inputs may fare much worse. "
            f"Give {4 * ENOUGH_TO_EXAMINE} or more with --data, or {ENOUGH_TO_EXAMINE} or more with --validation."
        )
    if sets.exam and not is_stream and are_near_copies(sets.exam.mapped(None), sets.calibration.mapped(None)):
        yield (
            "The exam's samples are near copies of those that calibrated the model, so its figures say little of "
            "other inputs. Add samples of other kinds to --data, or pass some with --validation."
        )


def standard_for(job: Job, options: QuantizeOptions, min_snr: float | None, target_snr: float | None) -> Standard:
    named = listed(options, "snr_outputs")
    outputs = [name for name, output in outputs_of(job.prepared).items() if output.kind is not Kind.EXACT]
    for name in (name for name in named if name not in outputs):
        raise unknown("output", name, outputs)
    fix = "Nothing was written. Add samples like the exam's to --data, or ask for more with --target-snr."
    decoder = job.decoding and job.decoding.decoder
    standard = read_standard(options, decoder.users if decoder else job.original, min_snr, target_snr, named)
    return (without_cache(standard, decoder.cache) if decoder else standard)._replace(fix=fix)


def with_given_encodings(job: Job, path: StrPath) -> Job:
    """The model with these encodings is what gets quantized, and the float model stays the truth."""
    if job.buckets or job.decoding:
        raise QdqselError("--encodings is for one size of a model. Give --shape instead of --bucket or --cache-length.")
    encoded = job.prepare(with_encodings(job.original, path))
    return job.varied(encoded, original=encoded, float_model=job.reference, sources=[*job.sources, path])

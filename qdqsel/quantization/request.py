"""What `quantize` and `optimize` are asked for, checked and applied to a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, get_args

from qdqsel.errors import QdqselError, unknown
from qdqsel.files import StrPath
from qdqsel.frontend.aimet import with_encodings
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.values import fed_inputs, rank_of
from qdqsel.htp.ports import PortChanges
from qdqsel.options import Io, QuantizeOptions, common
from qdqsel.pipeline.delivery import open_for_writing
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.settings import listed
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.goals import Wanted
from qdqsel.report.wording import count
from qdqsel.samples.splitting import FEWEST_TO_SPLIT, MOST_JUDGED, split
from qdqsel.verify.measures import MOST_DB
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
    return _with_tuning(replace(job, ports=PortChanges(io == "integer", images)), validation), path


def _with_tuning(job: Job, validation: Any) -> Job:
    """The job with samples that set no range: those given, or else a fifth of its own."""
    assert job.samples is not None
    if validation is not None:
        return replace(job, tuning=job.read_samples(validation).pick(MOST_JUDGED, bool(job.state)))
    if len(job.samples) < FEWEST_TO_SPLIT:
        note = (
            f"With {count(len(job.samples), 'sample')}, none can be held back, so the figures are from the calibration "
            f"data and may flatter. Give {FEWEST_TO_SPLIT} or more, or pass --validation."
        )
        return replace(job, notes=[*job.notes, note])
    rest, held = split(job.samples, bool(job.state))
    return replace(job, samples=rest, tuning=list(held))


def wanted_of(job: Job, target_snr: float | None, min_snr: float, named: Sequence[str] | None, method: str) -> Wanted:
    if method not in METHODS:
        raise unknown("calibration method", method, METHODS)
    if target_snr is not None and not (isinstance(target_snr, Real) and 0 < target_snr < MOST_DB):
        raise QdqselError(f"--target-snr is in decibels, such as 30, and cannot be {target_snr!r}.")
    if not (isinstance(min_snr, Real) and -MOST_DB < min_snr < MOST_DB):
        raise QdqselError(f"--min-snr is in decibels, such as 20, and cannot be {min_snr!r}.")
    outputs = [name for name, output in outputs_of(job.prepared).items() if output.kind is not Kind.EXACT]
    for name in named or ():
        if name not in outputs:
            raise unknown("output", name, outputs)
    # Someone who asks for less than the floor has said what is enough.
    floor = min_snr if target_snr is None or named else min(min_snr, target_snr)
    return Wanted(floor, target_snr, list(named or outputs), method)


def with_given_encodings(job: Job, path: StrPath) -> Job:
    """The model with these encodings is what gets quantized, and the float model stays the truth."""
    if job.buckets:
        raise QdqselError("--encodings is for one size of a model. Give --shape instead of --bucket.")
    encoded = job.prepare(with_encodings(job.original, path))
    return job.varied(encoded, original=encoded, float_model=job.reference, sources=[*job.sources, path])

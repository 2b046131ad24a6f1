"""What `quantize` and `optimize` are asked for, checked and applied to a job."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import get_args

from qdqsel.errors import QdqselError, unknown
from qdqsel.exam.metrics import metric_file
from qdqsel.exam.standard import Standard, read_standard
from qdqsel.files import StrPath
from qdqsel.frontend.aimet import with_encodings
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.values import fed_inputs, rank_of
from qdqsel.htp.port_changes import PortChanges
from qdqsel.options import Io, QuantizeOptions, common
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.publishing import check_outputs, open_for_writing
from qdqsel.pipeline.settings import listed
from qdqsel.verify.outputs import Kind, outputs_of


def open_with_samples(model: ModelSource, output: StrPath, options: QuantizeOptions) -> tuple[Job, Path]:
    """Open a job with the ports that were asked for, and its samples split."""
    validation, io = options.get("validation"), options.get("io", "float")
    if options.get("data") is None:
        raise QdqselError("Quantizing needs samples to calibrate on. Pass them with --data.")
    if io not in get_args(Io):
        raise unknown("type of inputs and outputs", io, get_args(Io))
    job, path = open_for_writing(model, output, common(options, QuantizeOptions), validation)
    job = replace(job, sources=[*job.sources, validation, metric_file(options)])
    check_outputs(job, path)
    images = tuple(dict.fromkeys(listed(options, "nhwc")))
    inputs = {value.name or "": value for value in fed_inputs(job.original.graph)}
    for name in images:
        if name not in inputs:
            raise unknown("input", name, inputs)
        if rank_of(inputs[name]) != 4 or name in job.state:
            raise QdqselError(f"--nhwc is for an image of 4 axes, and {name!r} is not one. Leave it out.")
    alike = tuple(job.caches.items()) if io == "integer" else ()
    return replace(job, ports=PortChanges(io == "integer", images, alike, tuple(job.contract.unchanging))), path


def standard_for(job: Job, options: QuantizeOptions, min_snr: float | None, target_snr: float | None) -> Standard:
    named = listed(options, "snr_outputs")
    outputs = [name for name, output in outputs_of(job.prepared).items() if output.kind is Kind.REAL or output.source]
    for name in (name for name in named if name not in outputs):
        raise unknown("output", name, outputs)
    fix = "Nothing was written. Add samples like the exam's to --data, or ask for more with --target-snr."
    return read_standard(options, job.users, job.contract.carried, min_snr, target_snr, named)._replace(fix=fix)


def with_given_encodings(job: Job, path: StrPath) -> Job:
    """The model with these encodings is what gets quantized, and the float model stays the truth."""
    if job.contract.is_folder:
        raise QdqselError("--encodings is for one size of a model. Give --shape instead of --bucket or --cache-length.")
    encoded = job.prepare(with_encodings(job.original, path))
    return job.varied(encoded, original=encoded, float_model=job.reference, sources=[*job.sources, path])

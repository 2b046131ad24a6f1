"""What `quantize` and `optimize` are asked for, checked and applied to a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from qdqsel.errors import QdqselError, unknown
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.ports import PortChanges
from qdqsel.graph.values import fed_inputs, rank_of
from qdqsel.pipeline.delivery import open_for_writing
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.options import Options, listed
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.held_out import hold_out
from qdqsel.quantization.yardstick import Wanted
from qdqsel.verify.measures import MOST_DB
from qdqsel.verify.outputs import Kind, outputs_of

_IO = ("float", "integer")


def open_with_samples(
    model: ModelSource, output: StrPath, options: Options, validation: Any, io: str, nhwc: Sequence[str] | str | None
) -> tuple[Job, Path]:
    if options.get("data") is None:
        raise QdqselError("Quantizing needs samples to calibrate on. Pass them with --data.")
    if io not in _IO:
        raise unknown("type of inputs and outputs", io, _IO)
    job, path = open_for_writing(model, output, options, validation)
    images = tuple(dict.fromkeys(listed({"nhwc": nhwc}, "nhwc")))
    inputs = {value.name or "": value for value in fed_inputs(job.original.graph)}
    for name in images:
        if name not in inputs:
            raise unknown("input", name, inputs)
        if rank_of(inputs[name]) != 4 or name in job.state:
            raise QdqselError(f"--nhwc is for an image of 4 axes, and {name!r} is not one. Leave it out.")
    return hold_out(replace(job, ports=PortChanges(io == "integer", images)), validation), path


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
    return Wanted(floor, target_snr, list(named or outputs), may_clip=METHODS[method] > 0)

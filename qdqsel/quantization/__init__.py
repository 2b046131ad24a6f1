"""`quantize`: lower in float, calibrate, insert Q/DQ, promote what needs it, and pass the gates of `lower`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Unpack

from qdqsel.errors import public, unknown
from qdqsel.files import StrPath, check_output
from qdqsel.frontend.loading import ModelSource
from qdqsel.pipeline.job import Options
from qdqsel.pipeline.latency import add_fp16_latency
from qdqsel.pipeline.lower import save
from qdqsel.quantization.request import open_with_samples, wanted_of
from qdqsel.quantization.snr_target import Seeker
from qdqsel.quantization.stages import ACTIVATIONS, WEIGHT_FORMATS, plan_quantization, with_given_encodings
from qdqsel.quantization.yardstick import Yardstick
from qdqsel.report.printable import Report
from qdqsel.verify.quality import FLOOR_DB


@public
def quantize(
    model: ModelSource,
    output: StrPath,
    *,
    activations: str = "u16",
    calibration: str = "minmax",
    target_snr: float | None = None,
    snr_outputs: Sequence[str] | None = None,
    verify: bool = True,
    min_snr: float = FLOOR_DB,
    validation: Any = None,
    encodings: StrPath | None = None,
    weights: str = "int8",
    io: str = "float",
    nhwc: Sequence[str] | None = None,
    **options: Unpack[Options],
) -> Report:
    """Quantize a float model on `data`, prove on other samples that it still does its job, and write it to `output`."""
    path = check_output(output, model)
    if activations not in ACTIVATIONS:
        raise unknown("activation type", activations, ACTIVATIONS)
    if weights not in WEIGHT_FORMATS:
        raise unknown("weight type", weights, WEIGHT_FORMATS)
    job = open_with_samples(model, options, validation, io, nhwc)
    job = job if encodings is None else with_given_encodings(job, encodings)
    check_output(path, *job.sources)
    wanted = wanted_of(job, target_snr, min_snr, snr_outputs, calibration)
    plan, floats = plan_quantization(job, activations, calibration, verify, weights)
    with ExitStack() as sessions:
        seeker = Seeker(job, plan, Yardstick(job, plan.flat, wanted), sessions)
        seeker.reach_on_cpu()
        lowered = seeker.prove(floats, verify)
    report = save(job, lowered, path)
    if verify:
        add_fp16_latency(job, lowered.model, report)
    return report

"""`quantize`: lower in float, calibrate, insert Q/DQ, promote what needs it, and pass the gates of `lower`."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Unpack

from qdqsel.errors import public, unknown
from qdqsel.files import StrPath, check_output
from qdqsel.frontend.loading import ModelSource
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.delivery import deliver
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import add_fp16_latency
from qdqsel.pipeline.options import Options
from qdqsel.quantization.request import open_with_samples, wanted_of
from qdqsel.quantization.snr_target import Seeker
from qdqsel.quantization.stages import (
    ACTIVATIONS,
    WEIGHT_FORMATS,
    base_precision,
    plan_quantization,
    with_given_encodings,
)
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
    if activations not in ACTIVATIONS:
        raise unknown("activation type", activations, ACTIVATIONS)
    if weights not in WEIGHT_FORMATS:
        raise unknown("weight type", weights, WEIGHT_FORMATS)
    job, path = open_with_samples(model, output, options, validation, io, nhwc)
    if encodings is not None:
        job = with_given_encodings(job, encodings)
        check_output(path, encodings)

    def make(job: Job) -> Lowered:
        wanted = wanted_of(job, target_snr, min_snr, snr_outputs, calibration)
        plan, floats = plan_quantization(
            job, base_precision(job, ACTIVATIONS[activations], weights), calibration, verify
        )
        with ExitStack() as sessions:
            seeker = Seeker(job, plan, Yardstick(job, plan.flat, wanted), sessions)
            seeker.reach_on_cpu()
            return seeker.prove(floats, verify)

    lowered = deliver(job, make, path, verify)
    if verify:
        add_fp16_latency(job, lowered.model, lowered.report)
    return lowered.report

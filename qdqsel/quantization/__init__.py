"""`quantize`: lower in float, calibrate, insert Q/DQ, promote what needs it, and pass the gates of `lower`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from qdqsel.errors import QdqselError, public, unknown
from qdqsel.files import StrPath, check_output
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.values import is_float
from qdqsel.pipeline.job import Job, Options, open_job
from qdqsel.pipeline.lower import save
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.snr_target import reach_target
from qdqsel.quantization.stages import ACTIVATIONS, finish, plan_quantization
from qdqsel.report.printable import Report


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
    **options: Unpack[Options],
) -> Report:
    """Quantize a float model on `data`, prove the result on the HTP, and write it to `output`."""
    path = check_output(output, model)
    if options.get("data") is None:
        raise QdqselError("Quantizing needs samples to calibrate on. Pass them with --data.")
    if activations not in ACTIVATIONS:
        raise unknown("activation type", activations, ACTIVATIONS)
    if calibration not in METHODS:
        raise unknown("calibration method", calibration, METHODS)
    if target_snr is not None and not 0 < target_snr < 200:
        raise QdqselError(f"--target-snr is in decibels, such as 30, and cannot be {target_snr}.")
    job = open_job(model, options)
    check_output(path, *job.sources)
    outputs = _judged_outputs(job, snr_outputs, needed=target_snr is not None)
    plan, report = plan_quantization(job, activations, calibration, verify)
    if target_snr is None:
        return save(job, finish(job, plan, report, outputs, verify), path)
    return save(job, reach_target(job, plan, report, outputs, verify, target_snr), path)


def _judged_outputs(job: Job, named: Sequence[str] | None, needed: bool) -> list[str]:
    floats = [value.name or "" for value in job.prepared.graph.outputs if is_float(value)]
    for name in named or ():
        if name not in floats:
            raise unknown("float output", name, floats)
    if needed and not floats:
        raise QdqselError("The model has no float output, so it has no SNR. Leave out --target-snr.")
    return list(named or floats[:1])

"""`quantize`: lower in float, calibrate, insert Q/DQ, promote what needs it, and pass the gates of `lower`."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, Unpack

from qdqsel.errors import QdqselError, public, unknown
from qdqsel.files import StrPath, check_output
from qdqsel.frontend.loading import ModelSource
from qdqsel.pipeline.job import Job, Options, open_job
from qdqsel.pipeline.lower import save
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.held_out import hold_out
from qdqsel.quantization.snr_target import Wanted, reach_goals
from qdqsel.quantization.stages import ACTIVATIONS, plan_quantization, with_given_encodings
from qdqsel.report.printable import Report
from qdqsel.verify.measures import MOST_DB
from qdqsel.verify.outputs import Kind, outputs_of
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
    **options: Unpack[Options],
) -> Report:
    """Quantize a float model on `data`, prove on other samples that it still does its job, and write it to `output`."""
    path = check_output(output, model)
    if options.get("data") is None:
        raise QdqselError("Quantizing needs samples to calibrate on. Pass them with --data.")
    if activations not in ACTIVATIONS:
        raise unknown("activation type", activations, ACTIVATIONS)
    if calibration not in METHODS:
        raise unknown("calibration method", calibration, METHODS)
    if target_snr is not None and not (isinstance(target_snr, Real) and 0 < target_snr < MOST_DB):
        raise QdqselError(f"--target-snr is in decibels, such as 30, and cannot be {target_snr!r}.")
    if not (isinstance(min_snr, Real) and -MOST_DB < min_snr < MOST_DB):
        raise QdqselError(f"--min-snr is in decibels, such as 20, and cannot be {min_snr!r}.")
    job = hold_out(open_job(model, options), validation, options.get("freeze") or ())
    job = job if encodings is None else with_given_encodings(job, encodings)
    check_output(path, *job.sources)
    # Someone who asks for less than the floor has said what is enough.
    floor = min_snr if target_snr is None or snr_outputs else min(min_snr, target_snr)
    wanted = Wanted(floor, target_snr, _targeted(job, snr_outputs), may_clip=METHODS[calibration] > 0)
    plan, report = plan_quantization(job, activations, calibration, verify)
    return save(job, reach_goals(job, plan, report, wanted, verify), path)


def _targeted(job: Job, named: Sequence[str] | None) -> list[str]:
    outputs = [name for name, output in outputs_of(job.prepared).items() if output.kind is not Kind.EXACT]
    for name in named or ():
        if name not in outputs:
            raise unknown("output", name, outputs)
    return list(named or outputs)

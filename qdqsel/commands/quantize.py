"""`quantize`: lower in float, calibrate, insert Q/DQ, promote what needs it, and pass the gates of `lower`."""

from __future__ import annotations

from typing import Unpack

from qdqsel.commands.recorded import for_each_model
from qdqsel.errors import public, unknown
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import ActivationType, CalibrationMethod, QuantizeOptions, WeightType
from qdqsel.quantization.calibration import METHODS
from qdqsel.quantization.choosing import Chooser, choose_and_publish
from qdqsel.quantization.recipe import ACTIVATIONS, WEIGHT_FORMATS, Recipe
from qdqsel.quantization.request import open_with_samples, standard_for, with_given_encodings
from qdqsel.recordings.folders import is_recording
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import backend_if
from qdqsel.writing import check_output


@public
def quantize(
    model: ModelSource,
    output: StrPath,
    *,
    activations: ActivationType = "u16",
    calibration: CalibrationMethod = "minmax",
    target_snr: float | None = None,
    verify: bool = True,
    min_snr: float | None = None,
    encodings: StrPath | None = None,
    weights: WeightType = "int8",
    **options: Unpack[QuantizeOptions],
) -> Report:
    """Quantize a float model on `data`, verify it on other samples, and write it.

    Args:
        model: A path, bytes or a `ModelProto`, or a recording. It is never changed.
        output: The file to write, or the folder if there are buckets or several models.
        activations: Their type, wherever nothing is promoted.
        calibration: How ranges are set. "percentile" cuts outliers off.
        target_snr: Promote the largest sources of error until the outputs have this many decibels.
        verify: Pass the gates on the HTP before writing.
        min_snr: Write nothing with fewer decibels on any sample. The default is 20, where no metric reads.
        encodings: A file of AIMET's encodings for this model, to be kept.
        weights: Their type, wherever nothing is promoted.
        **options: Those of `QuantizeOptions`. `data` is required.

    Raises:
        QdqselError: The model, the samples or an option is wrong.
        GateError: The target or the floor is out of reach, or the result could not be shown right. Nothing is written.
    """
    if activations not in ACTIVATIONS:
        raise unknown("activation type", activations, ACTIVATIONS)
    if weights not in WEIGHT_FORMATS:
        raise unknown("weight type", weights, WEIGHT_FORMATS)
    if calibration not in METHODS:
        raise unknown("calibration method", calibration, METHODS)
    if is_recording(model):
        own = {"activations": activations, "weights": weights, "calibration": calibration, "target_snr": target_snr}
        return for_each_model(
            quantize, model, output, {**options, **own, "min_snr": min_snr, "encodings": encodings, "verify": verify}
        )
    job, path = open_with_samples(model, output, options)
    if encodings is not None:
        job = with_given_encodings(job, encodings)
        check_output(path, encodings)

    standard = standard_for(job, options, min_snr, target_snr)
    with backend_if(verify) as backend:
        return choose_and_publish(job, path, Chooser([Recipe(activations, weights)], standard, backend, calibration))[0]

"""`optimize`: of fp16, u16, u8 and mixtures of them, the fastest model that still meets the target."""

from __future__ import annotations

from typing import Unpack

from qdqsel.commands.recorded import check_page, for_each_model
from qdqsel.errors import public
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import QuantizeOptions
from qdqsel.quantization.candidate_folder import check_candidate_folder, write_candidates
from qdqsel.quantization.choosing import Chooser, choose_and_publish
from qdqsel.quantization.recipe import plain_recipes
from qdqsel.quantization.request import open_with_samples, standard_for
from qdqsel.recordings.folders import is_recording
from qdqsel.report.html import optimize_page, recording_page
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Backend
from qdqsel.writing import check_output, write_text

_TARGET_DB = 30.0


@public
def optimize(
    model: ModelSource,
    output: StrPath,
    *,
    target_snr: float | None = None,
    html: StrPath | None = None,
    keep_candidates: StrPath | None = None,
    **options: Unpack[QuantizeOptions],
) -> Report:
    """Write the model that the compiler estimates fastest, of those that meet a target.

    Args:
        model: A path, bytes or a `ModelProto`, or a recording. It is never changed.
        output: The file to write, or the folder if there are buckets or several models.
        target_snr: The decibels that the outputs must have, in tuning. The default is 30, where no metric reads.
        html: Also write the report as a page, to this file.
        keep_candidates: Also write every candidate, unverified, to this folder. With buckets, the largest size of each.
        **options: Those of `QuantizeOptions`. `data` is required.

    Raises:
        QdqselError: The model, the samples or an option is wrong.
        GateError: No candidate meets the target on the HTP. Nothing is written.
    """
    if is_recording(model):
        page = check_page(html, model, output) if html else None
        given = {**options, "target_snr": target_snr, "keep_candidates": keep_candidates}
        report = for_each_model(optimize, model, output, given)
        if page:
            write_text(page, recording_page(report))
        return report
    job, path = open_with_samples(model, output, options)
    page = check_output(html, *job.sources, besides=path) if html else None
    standard = standard_for(job, options, None, target_snr)._replace(default_target=_TARGET_DB)
    folder = check_candidate_folder(keep_candidates, path, job.sources) if keep_candidates else None
    with Backend() as backend:
        report, chooser = choose_and_publish(job, path, Chooser(plain_recipes(job.settings.target), standard, backend))
    if folder:
        write_candidates(folder, job, report.result["candidates"], chooser.raced)
    if page:
        write_text(page, optimize_page(report, target_snr or (None if standard.metric else _TARGET_DB)))
    return report

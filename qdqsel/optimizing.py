"""`optimize`: of fp16, u16, u8 and mixtures of them, the fastest model that still meets the target."""

from __future__ import annotations

import functools
from typing import Unpack

from qdqsel.errors import public
from qdqsel.files import StrPath, check_output, write_text
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import QuantizeOptions
from qdqsel.pipeline.delivery import deliver
from qdqsel.pipeline.settings import listed
from qdqsel.quantization.choosing import Chooser
from qdqsel.quantization.recipe import plain_recipes
from qdqsel.quantization.request import open_with_samples, wanted_of
from qdqsel.report.html import candidates_page
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Backend
from qdqsel.verify.quality import FLOOR_DB


@public
def optimize(
    model: ModelSource,
    output: StrPath,
    *,
    target_snr: float = 30,
    html: StrPath | None = None,
    **options: Unpack[QuantizeOptions],
) -> Report:
    """Write the model that the compiler estimates fastest, of those that meet a target.

    Args:
        model: A path, bytes or a `ModelProto`. It is never changed.
        output: The file to write, or the folder if there are buckets.
        target_snr: The decibels that the outputs must have, on samples that set no range.
        html: Also write the candidates as a page, to this file.
        **options: Those of `QuantizeOptions`. `data` is required.

    Raises:
        QdqselError: The model, the samples or an option is wrong.
        GateError: No candidate meets the target on the HTP. Nothing is written.
    """
    job, path = open_with_samples(model, output, options)
    page = check_output(html, path, *job.sources) if html else None
    wanted = functools.partial(
        wanted_of, target_snr=target_snr, min_snr=FLOOR_DB, named=listed(options, "snr_outputs"), method="minmax"
    )
    with Backend() as backend:
        report = deliver(job, Chooser(plain_recipes(job.settings.target), wanted, backend), path, backend).report
    if page:
        write_text(page, candidates_page(report, target_snr))
    return report

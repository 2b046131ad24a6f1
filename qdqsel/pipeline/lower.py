"""`lower`: a model that runs rightly on the HTP, at the precision that it came with."""

from __future__ import annotations

import functools
from typing import Unpack

from qdqsel.errors import public
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.pipeline.attempts import lower_job
from qdqsel.pipeline.delivery import deliver, open_for_writing
from qdqsel.pipeline.options import Options
from qdqsel.report.printable import Report


@public
def lower(
    model: ModelSource,
    output: StrPath,
    *,
    verify: bool = True,
    reproducer: StrPath | None = None,
    **options: Unpack[Options],
) -> Report:
    """Rewrite a model so that the stock provider runs it rightly on the HTP, prove that, and write it to `output`."""
    job, path = open_for_writing(model, output, options)
    return deliver(job, functools.partial(lower_job, verify=verify, reproducer=reproducer), path, verify).report

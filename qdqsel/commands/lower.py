"""`lower`: a model that runs rightly on the HTP, at the precision that it came with."""

from __future__ import annotations

from typing import Unpack

from qdqsel.commands.recorded import for_each_model
from qdqsel.errors import public
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import Options
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.publishing import LOWERED, model_writer, open_for_writing, publish
from qdqsel.recordings.folders import is_recording
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import backend_if


@public
def lower(
    model: ModelSource,
    output: StrPath,
    *,
    verify: bool = True,
    reproducer: StrPath | None = None,
    **options: Unpack[Options],
) -> Report:
    """Rewrite a model so that the stock provider runs it rightly on the HTP, verify that, and write it.

    Args:
        model: A path, bytes or a `ModelProto`, or a recording. It is never changed.
        output: The file to write, or the folder if there are buckets or several models.
        verify: Pass the gates on the HTP before writing.
        reproducer: A folder in which to save each group that fails a gate.
        **options: Those of `Options`.

    Raises:
        QdqselError: The model, the samples or an option is wrong.
        GateError: The result could not be shown right. Nothing is written.
    """
    if is_recording(model):
        return for_each_model(lower, model, output, {**options, "verify": verify, "reproducer": reproducer})
    job, path = open_for_writing(model, output, options)
    with backend_if(verify) as backend:
        write = model_writer(lowering(backend, reproducer), backend)
        return publish(job, write, path, LOWERED if verify else None, backend, timed=True)

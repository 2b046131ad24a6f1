"""`compile`: lower a model and compile it ahead of time. Also the cache of compiled models that sessions share."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx
from filelock import FileLock

from qdqsel import progress
from qdqsel.errors import GateError, QdqselError, public
from qdqsel.files import StrPath, fingerprint, make_folder, sha256
from qdqsel.frontend import loading
from qdqsel.frontend.loading import ModelSource
from qdqsel.options import Options
from qdqsel.pipeline.attempts import lowering
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.making import make_whole
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.publishing import LOWERED, open_for_writing, publish
from qdqsel.pipeline.results import Made, Maker, report_on
from qdqsel.pipeline.settings import listed
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, host, provider
from qdqsel.runtime.backend import Backend, Question
from qdqsel.runtime.feeds import contents
from qdqsel.runtime.input_limits import as_metadata, limits_of
from qdqsel.runtime.stamps import take_stamp
from qdqsel.version import VERSION
from qdqsel.writing import check_companion, check_output, companions_of, staged


@public
def compile(model: ModelSource, output: StrPath, *, verify: bool = True, **options: Unpack[Options]) -> Report:
    """Lower a model and compile it ahead of time, to an EPContext model with its binary and a manifest beside it.

    Args:
        model: A path, bytes or a `ModelProto`, or a folder that qdqsel wrote. It is never changed.
        output: The file to write, or the folder if there are buckets.
        verify: Pass the gates, on the compiled files, before writing.
        **options: Those of `Options`.

    Raises:
        QdqselError: The model, the samples or an option is wrong.
        GateError: The result could not be shown right. Nothing is written.
    """
    host.require_backend()
    job, path = open_for_writing(model, output, options)
    if not job.contract.is_folder:
        contexts.check_spelling(Path(path.name), "Choose another name.")
        if not path.suffix:
            raise QdqselError(f"The provider takes a name without an extension for a folder. Name it {path}.onnx.")
        check_output(contexts.manifest_path(path), *job.sources)
        check_companion(path, check_output(path.with_name(f"{path.stem}_qnn.bin"), *job.sources))
    return _compiled(job, path, verify)


def compile_as_it_is(result: Path, path: Path) -> None:
    """Compile a result of ours for the chip that it is to run on, without lowering or verifying it again."""
    stamped = None if result.is_dir() else take_stamp(loading.parse(result), result.parent)
    chip: Options = {"arch": stamped.arch, "soc": stamped.soc_model} if stamped and not host.has_npu() else {}
    _compiled(open_job(result, chip), path, verify=False, make=unchanged)


def unchanged(job: Job) -> Made:
    return Made(job, job.original, (), None)


def _compiled(job: Job, path: Path, verify: bool, make: Maker | None = None) -> Report:
    with Backend() as backend:
        gates = backend if verify else None
        write = functools.partial(write_context, make=make or lowering(gates), backend=backend)
        return publish(job, write, path, LOWERED if verify else None, gates, timed=False)


def write_context(job: Job, path: Path, make: Maker, backend: Backend) -> Made:
    """Make a model and compile it to `path`. The gates run the context itself, loaded back from its files."""
    with staged(path) as draft:
        made = make_whole(job.varied(context=draft), make, backend)
        with nullcontext() if made.gates else progress.step("Compiling"):
            question = Question(job.settings.target.soc_model, options=job.provider_options, context=draft)
            outcome = made.gates.outcome if made.gates else backend.ask(made.shipped, question)
        if outcome.failure or not outcome.partitions:
            cause = outcome.failure or "no node runs on the HTP"
            raise GateError(f"The model cannot be compiled: {cause}. `qdqsel audit` says why.", report_on(made, True))
        contexts.add_metadata(draft, as_metadata(limits_of(made.model.metadata_props)))  # found after it was compiled
        contexts.write_manifest(draft, job.settings.target, outcome, list(made.model.opset_imports))
    return made


def _key(job: Job, source: ModelSource, options: Options, more: Mapping[str, object]) -> str:
    model = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    parts = [
        model if isinstance(model, bytes) else sha256(Path(model)),
        *map(sha256, loading.data_files(job.original)),
        (VERSION, provider.versions()),
        (job.settings.chosen(), sorted(job.state.items()), job.kept, listed(options, "to"), sorted(more.items())),
        [(value.name, str(value.shape)) for value in job.original.graph.inputs],
        sorted((name, np.asarray(value).tolist()) for name, value in (options.get("freeze") or {}).items()),
    ]
    return fingerprint(itertools.chain(parts, contents(job.samples or ())))


def cached(
    job: Job, source: ModelSource, options: Options, folder: StrPath, verify: bool, make: Maker | None
) -> tuple[Path, Report | None]:
    """A valid context for this job, made now if the folder has none. A second process waits for the first."""
    contexts.check_spelling(Path(folder), "Choose another folder for the cache, or give a relative path.")
    path = (
        make_folder(folder)
        / f"{_key(job, source, options, {'verify': verify, 'as it is': bool(make), **job.provider_options})}.onnx"
    )
    if _is_valid(path):  # needs no lock, so a read-only cache works
        return path, None
    with FileLock(path.with_suffix(".lock")):
        if _is_valid(path):
            return path, None
        for damaged in companions_of(path):
            damaged.unlink(missing_ok=True)
        return path, _compiled(job, path, verify, make)


def _is_valid(path: Path) -> bool:
    try:
        contexts.check(path)
    except QdqselError:
        return False
    return True

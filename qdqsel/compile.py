"""`compile`: lower a model and compile it ahead of time. Also the cache of compiled models that sessions share."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx
from filelock import FileLock

import qdqsel
from qdqsel import progress
from qdqsel.errors import GateError, QdqselError
from qdqsel.files import StrPath, check_output, make_folder, sha256, staged
from qdqsel.graph import io
from qdqsel.pipeline.job import Job, Options, open_job
from qdqsel.pipeline.lower import Lowered, figures, lower_job
from qdqsel.report.findings import Gate, Report
from qdqsel.runtime import contexts, provider
from qdqsel.runtime.backend import ask

_SAME_BITS = "compiled context"


def compile(model: io.ModelSource, output: StrPath, *, verify: bool = True, **options: Unpack[Options]) -> Report:
    """Write an EPContext model to `output`, with its binary and a manifest beside it."""
    path = check_output(output, model)
    job = open_job(model, options)
    for each in (path, contexts.manifest_path(path), path.with_name(f"{path.stem}_qnn.bin")):
        check_output(each, *job.sources)
    return write_context(job, lower_job(job, verify), path)


def write_context(job: Job, lowered: Lowered, path: Path, provider_options: Mapping[str, str] | None = None) -> Report:
    """If the lowered model was verified, the context must give the very same bits."""
    target, report, verdict = job.settings.target, lowered.report, lowered.verdict
    feeds = verdict.feeds[:2] if verdict else []
    with staged(path) as draft, progress.step("Compiling"):
        outcome = ask(lowered.model, target.soc_model, feeds, job.state, context=draft, extra=provider_options)
        if outcome.failure or not outcome.partitions:
            cause = outcome.failure or "no node runs on the HTP"
            raise GateError(f"The model cannot be compiled: {cause}. `qdqsel audit` says why.", report)
        if verdict:
            pairs = zip(outcome.outputs, verdict.outcome.outputs)
            same = all(np.asarray(a[name]).tolist() == np.asarray(b[name]).tolist() for a, b in pairs for name in a)
            report.gates.append(Gate(_SAME_BITS, same, f"gives {'the same' if same else 'other'} bits once loaded"))
            if not same:
                raise GateError(
                    "The compiled context does not give the lowered model's answers. Please report it.", report
                )
        contexts.write_manifest(draft, target, outcome.versions, list(lowered.model.opset_imports))
    report.result |= {**(figures(outcome) if verdict else {}), "path": str(path)}
    return report


def _key(job: Job, source: io.ModelSource, options: Options, more: Mapping[str, object]) -> str:
    digest = hashlib.sha256()

    def add(*parts: object) -> None:
        for part in parts:
            raw = part if isinstance(part, bytes) else repr(part).encode()
            digest.update(len(raw).to_bytes(8) + raw)

    if isinstance(source, onnx.ModelProto | bytes):
        add(source if isinstance(source, bytes) else source.SerializeToString())
    else:
        add(sha256(Path(source)))
    add(*map(sha256, io.data_files(job.original)), qdqsel.__version__, provider.versions(), sorted(more.items()))
    settings = job.settings
    add(
        {**vars(settings), "patch": sorted(settings.patch), "table": sorted(settings.table.items())},
        sorted(job.state.items()),
    )
    add([(value.name, str(value.shape)) for value in job.original.graph.inputs])
    add(sorted((name, np.asarray(value).tolist()) for name, value in (options.get("freeze") or {}).items()))
    for feed in job.samples or ():
        add(*(array.tolist() if array.dtype == object else array.tobytes() for array in feed.values()))
    return digest.hexdigest()[:32]


def cached(
    job: Job,
    source: io.ModelSource,
    options: Options,
    folder: StrPath,
    verify: bool,
    provider_options: Mapping[str, str],
) -> tuple[Path, Report | None]:
    """A valid context for this job, made now if the folder has none. A second process waits for the first."""
    path = make_folder(folder) / f"{_key(job, source, options, {'verify': verify, **provider_options})}.onnx"
    if _is_valid(path):  # needs no lock, so a read-only cache works
        return path, None
    with FileLock(path.with_suffix(".lock")):
        if _is_valid(path):
            return path, None
        return path, write_context(job, lower_job(job, verify), path, provider_options)


def _is_valid(path: Path) -> bool:
    try:
        contexts.check(path)
    except QdqselError:
        return False
    return True

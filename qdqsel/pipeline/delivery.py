"""Making what the user asked for, and writing it: one model, or a folder with one for each size."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

from qdqsel.exam.standard import Standard
from qdqsel.files import StrPath, check_output, staged
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io
from qdqsel.htp.ports import usage_of
from qdqsel.lengths.cache_folders import FIRST_FILE, STEP_FILE, cache_files
from qdqsel.lengths.folders import WEIGHTS_FILE, check_folder, model_file
from qdqsel.options import Options
from qdqsel.pipeline.attempts import Lowered, Maker
from qdqsel.pipeline.decoding import NONE_HELD, deliver_decoder
from qdqsel.pipeline.each_size import Bucket, deliver_buckets
from qdqsel.pipeline.examining import pass_exam
from qdqsel.pipeline.findings import in_users_terms
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import add_latency, start_untouched_estimate
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.reporting import import_warnings, placement_warnings, port_warnings
from qdqsel.pipeline.tails import made_whole
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, provider
from qdqsel.runtime.backend import Backend


def open_for_writing(
    model: ModelSource, output: StrPath, options: Options, validation: Any = NONE_HELD
) -> tuple[Job, Path]:
    """Open a job, and refuse an output that cannot be written before any work is done."""
    if not (options.get("bucket") or options.get("cache_length")):
        check_output(output, model, validation)
    path, job = Path(output), open_job(model, options, validation=validation)
    if job.buckets or job.decoding:
        written = {WEIGHTS_FILE, *map(model_file, job.buckets.sizes)} if job.buckets else {STEP_FILE}
        check_folder(
            path, cache_files(path), written | ({FIRST_FILE} if job.decoding else set()), validation, *job.sources
        )
    else:
        check_output(path, *job.sources)
        check_output(path.with_name(f"{path.name}.data"), *job.sources)
    return job, path


def deliver(job: Job, make: Maker, path: Path, backend: Backend | None, standard: Standard | None) -> Lowered:
    """Make the job's model, or each of its buckets. It appears at `path` once it has passed any exam."""
    if job.decoding:
        return deliver_decoder(job, lambda inside: _deliver(job, make, inside, backend, None), path, backend, standard)
    return _deliver(job, make, path, backend, standard)


def _deliver(job: Job, make: Maker, path: Path, backend: Backend | None, standard: Standard | None) -> Lowered:
    if job.buckets:
        write = functools.partial(_write_bucket, make=make, backend=backend)
        return deliver_buckets(job, write, path, backend, standard).lowered
    before = backend and start_untouched_estimate(job, backend)
    lowered = made_whole(job, make, backend)
    report = finish_report(job, lowered)
    with staged(path) as draft:
        io.write(lowered.shipped, draft)
        if standard:
            pass_exam(job, lowered, draft, backend, standard)
        if backend and before:
            add_latency(lowered, before, backend)
    contexts.manifest_path(path).unlink(missing_ok=True)  # of a compiled model that this one replaces
    report.result.path = str(path)
    return lowered


def _write_bucket(job: Job, path: Path, make: Maker, backend: Backend | None) -> Bucket:
    before = backend and start_untouched_estimate(job, backend)
    lowered = made_whole(job, make, backend)
    io.write_sharing(lowered.shipped, path, WEIGHTS_FILE)
    finish_report(job, lowered)
    return Bucket(lowered, add_latency(lowered, before, backend) if backend and before else None)


def finish_report(job: Job, lowered: Lowered) -> Report:
    """Put the report in the user's own terms, and add what they need to run the model."""
    report, result = lowered.report, lowered.report.result
    report.warnings += list(import_warnings(job, lowered.model))
    report.groups = in_users_terms(job.prepared, report.groups, not job.state)
    report.warnings += [*placement_warnings(report, lowered.verdict), *port_warnings(job, lowered.shipped)]
    result.provider_options = provider.plain_options(job.settings.target.soc_model, lowered.job.provider_options)
    result.io = usage_of(lowered.shipped.metadata_props).io
    return report

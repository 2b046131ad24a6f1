"""Making what the user asked for, and writing it: one model, or a folder with one for each size."""

from __future__ import annotations

import functools
from pathlib import Path

from qdqsel import progress
from qdqsel.files import StrPath, check_output
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io
from qdqsel.htp.ports import usage_of
from qdqsel.lengths.folders import WEIGHTS_FILE, check_bucket_folder
from qdqsel.options import Options
from qdqsel.pipeline.attempts import Lowered, Maker
from qdqsel.pipeline.each_size import Bucket, deliver_buckets
from qdqsel.pipeline.findings import in_users_terms
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import add_latency, cost_of, start_untouched_estimate
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.reporting import import_warnings, placement_warnings, port_warnings
from qdqsel.pipeline.tails import made_whole
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, provider
from qdqsel.runtime.backend import Backend


def open_for_writing(model: ModelSource, output: StrPath, options: Options, *inputs: object) -> tuple[Job, Path]:
    """Open a job, and refuse an output that cannot be written before any work is done."""
    check = check_bucket_folder if options.get("bucket") else check_output
    path, job = check(output, model, *inputs), open_job(model, options)
    check(path, *job.sources)
    if not job.buckets:
        check_output(path.with_name(f"{path.name}.data"), *job.sources)
    return job, path


def deliver(job: Job, make: Maker, path: Path, backend: Backend | None) -> Lowered:
    """Make the job's model, or each of its buckets, and write it to `path`."""
    if job.buckets:
        write = functools.partial(_write_bucket, make=make, backend=backend)
        return deliver_buckets(job, write, path, verify=backend is not None).lowered
    lowered = _made_and_timed(job, make, backend).lowered
    io.save(lowered.shipped, path)
    contexts.manifest_path(path).unlink(missing_ok=True)  # of a compiled model that this one replaces
    finish_report(job, lowered, path)
    return lowered


def _write_bucket(job: Job, path: Path, make: Maker, backend: Backend | None) -> Bucket:
    made = _made_and_timed(job, make, backend)
    io.write_sharing(made.lowered.shipped, path, WEIGHTS_FILE)
    finish_report(job, made.lowered, None)
    return made


def _made_and_timed(job: Job, make: Maker, backend: Backend | None) -> Bucket:
    if backend is None:
        return Bucket(made_whole(job, make, None))
    before = start_untouched_estimate(job, backend)
    lowered = made_whole(job, make, backend)
    with progress.step("Estimating the latency"):
        after = cost_of(lowered, backend).run
    add_latency(lowered.report, job.settings.target, before.result(), after)
    return Bucket(lowered, after.estimated_us)


def finish_report(job: Job, lowered: Lowered, path: Path | None) -> Report:
    """Put the report in the user's own terms, and add what they need to run the model."""
    report, result = lowered.report, lowered.report.result
    report.warnings += list(import_warnings(job, lowered.model, lowered.verdict is not None))
    report.groups = in_users_terms(job.prepared, report.groups, not job.state)
    report.warnings += [*placement_warnings(report, lowered.verdict), *port_warnings(job, lowered.shipped)]
    result.provider_options = provider.plain_options(job.settings.target.soc_model, lowered.job.provider_options)
    result.io = usage_of(lowered.shipped.metadata_props).io
    if path:
        result.path = str(path)
    return report

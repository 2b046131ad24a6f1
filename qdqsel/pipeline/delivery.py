"""Making what the user asked for, and writing it: one model, or a folder with one for each size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qdqsel import progress
from qdqsel.files import StrPath, check_output, staged_folder
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io
from qdqsel.graph.ports import usage_of
from qdqsel.pipeline.attempts import Lowered, Maker
from qdqsel.pipeline.findings import in_users_terms
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import add_latency
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.options import Options
from qdqsel.pipeline.reporting import import_warnings, placement_warnings, port_warnings
from qdqsel.pipeline.sizing import ports_of, resized, with_crops
from qdqsel.pipeline.tails import made_whole
from qdqsel.report.printable import Report
from qdqsel.runtime import contexts, provider
from qdqsel.runtime.bucket_folders import (
    MANIFEST,
    WEIGHTS_FILE,
    bucket_files,
    check_bucket_folder,
    model_file,
    write_bucket_manifest,
)
from qdqsel.runtime.buckets import Sizes, bucket_name

_FIGURES = {"partitions": max, "cpu_nodes": max, "snr_db": min, "estimated_us": max}


def open_for_writing(model: ModelSource, output: StrPath, options: Options, *inputs: object) -> tuple[Job, Path]:
    """An output that cannot be written is refused before any work is done."""
    check = check_bucket_folder if options.get("bucket") else check_output
    path, job = check(output, model, *inputs), open_job(model, options)
    check(path, *job.sources)
    if not job.buckets:
        check_output(path.with_name(f"{path.name}.data"), *job.sources)
    return job, path


def deliver(job: Job, make: Maker, path: Path, verify: bool) -> Lowered:
    if job.buckets:
        return deliver_buckets(job, make, path, verify, _write_with_shared_weights)
    lowered = made_whole(job, make)
    io.save(lowered.shipped, path)
    contexts.manifest_path(path).unlink(missing_ok=True)  # of a compiled model that this one replaces
    if lowered.verdict:
        add_latency(job, lowered.shipped, lowered.job.provider_options, lowered.report)
    written(job, lowered, path)
    return lowered


def _write_with_shared_weights(job: Job, make: Maker, path: Path) -> Lowered:
    lowered = made_whole(job, make)
    io.write_sharing(lowered.shipped, path, WEIGHTS_FILE)
    if lowered.verdict:
        add_latency(job, lowered.shipped, lowered.job.provider_options, lowered.report)
    written(job, lowered, None)
    return lowered


def deliver_buckets(
    job: Job, make: Maker, folder: Path, verify: bool, write: Callable[[Job, Maker, Path], Lowered]
) -> Lowered:
    """The largest goes first, and the others follow its choices, so that their weights are the same."""
    job, gate = with_crops(job, verify)
    buckets, reports = job.buckets, {}
    assert buckets is not None
    with staged_folder(folder, bucket_files(folder), last=MANIFEST) as draft:
        *smaller, largest = buckets.sizes
        progress.note(f"Bucket {bucket_name(largest)}")
        lead = write(job, make, draft / model_file(largest))
        for sizes in smaller:
            progress.note(f"Bucket {bucket_name(sizes)}")
            reports[sizes] = write(resized(job, sizes), lead.make_alike or make, draft / model_file(sizes)).report
        reports[largest] = lead.report
        write_bucket_manifest(draft, buckets, ports_of(job), job.settings.target, verify)
    _add_up(lead.report, reports)
    lead.report.gates += [gate] if gate else []
    lead.report.result["path"] = str(folder)
    return lead


def _add_up(report: Report, by_size: Mapping[Sizes, Report]) -> None:
    """The largest bucket's report speaks for all, so it takes on the worst of their figures."""
    rows: list[dict[str, Any]] = [
        {"sizes": list(sizes), "model": model_file(sizes)} | {key: each.result.get(key) for key in _FIGURES}
        for sizes, each in by_size.items()
    ]
    for key, worst in _FIGURES.items():
        if figures := [row[key] for row in rows if row[key] is not None]:
            report.result[key] = worst(figures)
    report.result["buckets"], known = rows, set(report.warnings)
    for sizes, each in by_size.items():
        report.warnings += [f"In bucket {bucket_name(sizes)}: {text}" for text in each.warnings if text not in known]


def written(job: Job, lowered: Lowered, path: Path | None) -> Report:
    """The last word on a model that the user gets."""
    report = lowered.report
    report.warnings += list(import_warnings(job, lowered.model, lowered.verdict is not None))
    report.groups = in_users_terms(job.prepared, report.groups, not job.state)
    report.warnings += list(placement_warnings(report))
    report.warnings += list(port_warnings(job, lowered.shipped))
    report.result["provider_options"] = provider.plain_options(
        job.settings.target.soc_model, lowered.job.provider_options
    )
    report.result["io"] = usage_of(lowered.shipped.metadata_props).io
    report.result |= {"path": str(path)} if path else {}
    return report

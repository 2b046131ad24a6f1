"""The one place that writes a result, examines it, and moves it into place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from qdqsel.adapters.artifact import Artifact
from qdqsel.adapters.buckets import bucket_name
from qdqsel.adapters.contract import WEIGHTS, Contract, earlier_files
from qdqsel.errors import GateError, NarrowMiss, QdqselError
from qdqsel.exam import Exam, ExamResult, examine
from qdqsel.exam.standard import Standard
from qdqsel.files import StrPath
from qdqsel.frontend import loading
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io
from qdqsel.options import Options
from qdqsel.pipeline.adapting import each_size, seeded_for_folder
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import cost_of, latencies_of, start_untouched_estimate
from qdqsel.pipeline.making import make_whole
from qdqsel.pipeline.opening import NONE_HELD, open_job
from qdqsel.pipeline.results import Made, Maker, assemble
from qdqsel.report.printable import Report
from qdqsel.report.result import BucketRow
from qdqsel.runtime import contexts
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.stamps import add_stamp
from qdqsel.samples.checked import Samples
from qdqsel.writing import check_clashes, check_companion, check_output, staged_folder, staged_model

Writer = Callable[[Job, Path], Made]  # makes a job's static model, and writes it to this file

_NARROW_DB = 6  # twice the error that the floor allows
_LEAST_SAVING = 0.1  # of the next larger bucket's time, for one of our choice to be kept
LOWERED = Standard(fix="Nothing was written. `qdqsel audit` with --data shows where the error grows, for --keep-cpu.")


def open_for_writing(
    model: ModelSource, output: StrPath, options: Options, validation: Any = NONE_HELD
) -> tuple[Job, Path]:
    """Open a job, and refuse an output that cannot be written before any work is done."""
    path, job = Path(output), open_job(model, options, validation=validation)
    check_outputs(job, path)
    return job, path


def check_outputs(job: Job, path: Path) -> None:
    """Refuse to write a job's result where it would replace an input, or a file of another model."""
    if not (job.contract.is_folder and path.exists()):
        check_output(path, *job.sources)
        check_output(data := path.with_name(f"{path.name}.data"), *job.sources)
        if not job.contract.is_folder and any(io.external_tensors(job.original)):
            check_companion(path, data)
    elif path.is_dir():
        for name in (earlier := earlier_files(path)):
            check_output(path / name, *job.sources)
        check_clashes(path, earlier, job.contract.files.__contains__)
    else:
        raise QdqselError(
            f"With --bucket or --cache-length the output is a folder, and {path} is a file. Choose another name."
        )


def model_writer(make: Maker, backend: Backend | None, embed: bool = False) -> Writer:
    """Write a standard ONNX file. Those of a folder share their weights."""

    def write(job: Job, file: Path) -> Made:
        made = make_whole(job, make, backend)
        if job.contract.is_folder:
            io.write_sharing(made.shipped, file, WEIGHTS)
        else:
            io.write(made.shipped, file, embed=embed)
        return made

    return write


def publish(
    job: Job, write: Writer, path: Path, standard: Standard | None, backend: Backend | None, timed: bool
) -> Report:
    """Write a job's result, which appears at `path` once it has passed any exam: on the CPU, without a backend."""
    is_folder, timer = job.contract.is_folder, backend if timed else None
    before = timer and start_untouched_estimate(job, timer)
    with staged_folder(path, earlier_files(path)) if is_folder else staged_model(path) as draft:
        lead, rows, warnings = _write_each_size(job, write, draft, backend, timer)
        job, target = lead.job, job.settings.target
        report = functools.partial(assemble, job.label, target.arch, lead, warnings=warnings)
        if is_folder:
            _write_drop_ins(job.contract, draft)
            job.contract.write_manifests(draft, target, verified=False)
        try:
            exam = _examine(lead, draft, standard, backend) if standard else None
        except GateError as error:
            raise GateError(error.message, report(refused=True)) from None
        if exam and exam.refusal and exam.missed_by < _NARROW_DB:
            raise NarrowMiss(exam.refusal, report(exam), exam.missed_by)
        if exam and exam.refusal:
            raise GateError(exam.refusal, report(exam))
        if exam and exam.verified and is_folder:
            job.contract.write_manifests(draft, target, verified=True)
        elif exam and exam.verified and not contexts.manifest_path(draft).exists():
            add_stamp(draft, target)
        latencies = latencies_of(lead, before, timer) if timer and before else None
    rows += [_row(lead, timer)] if job.sizes else []
    return report(exam, latencies, buckets=rows, path=str(path))


def _write_each_size(
    job: Job, write: Writer, draft: Path, backend: Backend | None, timer: Backend | None
) -> tuple[Made, list[BucketRow], list[str]]:
    """Write every static model. Returns the largest, and the rows and own warnings of the others."""
    jobs = each_size(job, verify=backend is not None)
    models = (
        write(each, draft / each.contract.static_file(each.sizes) if job.contract.is_folder else draft) for each in jobs
    )
    lead, rows, warnings = next(models), list[BucketRow](), list[str]()
    buckets, larger = lead.job.contract.buckets, lead
    for made in models:
        if buckets and buckets.is_automatic and timer and not _saves_time(made, larger, timer):
            (draft / lead.job.contract.static_file(made.job.sizes)).unlink()
            buckets = replace(buckets, sizes=[sizes for sizes in buckets.sizes if sizes != made.job.sizes])
            continue
        rows, larger = [_row(made, timer), *rows], made
        warnings += [
            f"In bucket {bucket_name(made.job.sizes)}: {line}" for line in made.warnings if line not in lead.warnings
        ]
    return replace(lead, job=lead.job.varied(contract=replace(lead.job.contract, buckets=buckets))), rows, warnings


def _saves_time(smaller: Made, larger: Made, timer: Backend) -> bool:
    short, long = (cost_of(each, timer).run.estimated_us for each in (smaller, larger))
    return short is None or long is None or short <= (1 - _LEAST_SAVING) * long


def _row(made: Made, timer: Backend | None) -> BucketRow:
    job, run = made.job, made.gates.outcome if made.gates else None
    return {
        "sizes": list(job.sizes),
        "model": job.contract.static_file(job.sizes),
        "partitions": run.partitions if run else None,
        "cpu_nodes": run.on_cpu.total() if run else None,
        "snr_db": made.choice.snr_db if made.choice else None,
        "estimated_us": cost_of(made, timer).run.estimated_us if timer else None,
    }


def _write_drop_ins(contract: Contract, folder: Path) -> None:
    for name, part in contract.on_cpu.items():
        io.write_sharing(part, folder / name, WEIGHTS)
    for sizes in contract.sizes:
        static = loading.load(folder / contract.static_file(sizes))
        io.write_sharing(contract.drop_in(static, sizes), folder / contract.drop_in_file(sizes), WEIGHTS)
        if contract.front:
            rest = contract.after_front(static).drop_in(static, sizes)
            io.write_sharing(rest, folder / contract.session_file(sizes), WEIGHTS)


def _examine(made: Made, draft: Path, standard: Standard, backend: Backend | None) -> ExamResult:
    job, samples = made.job, made.job.exam
    if samples is None:  # the gates' samples keep within any limit on loops
        feeds = seeded_for_folder(job) if job.folder else made.gates.feeds if made.gates else job.feeds()
        samples = Samples(feeds, job.users)
    prepared, target = None if job.float_model else job.prepared, job.settings.target
    exam = Exam(
        job.users, samples, job.noun, job.state, standard, target, job.budget.samples, job.provider_options, prepared
    )
    return examine(exam, Artifact.open(draft), backend)

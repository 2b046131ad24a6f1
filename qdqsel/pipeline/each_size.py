"""Making a job's model once for each of its buckets, and reporting on them as one."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qdqsel import progress
from qdqsel.exam.standard import Standard
from qdqsel.files import staged_folder
from qdqsel.graph.values import static_shape
from qdqsel.lengths import padding
from qdqsel.lengths.buckets import Buckets, Sizes, bucket_name, shapes_of
from qdqsel.lengths.cache_folders import cache_files
from qdqsel.lengths.folders import model_file, write_bucket_manifest
from qdqsel.lengths.sizing import fitted, ports_of, with_sizes
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.examining import pass_exam
from qdqsel.pipeline.job import Job
from qdqsel.report.findings import Gate
from qdqsel.report.result import BucketRow, Result
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.samples.checked import Samples
from qdqsel.samples.seeded import seeded_samples
from qdqsel.verify.bench import FEW_SAMPLES, Budget
from qdqsel.verify.references import without_rounding

_WORST = {"partitions": max, "cpu_nodes": max, "snr_db": min, "estimated_us": max}
_SHORTENED_FROM = 4  # samples


class Bucket(NamedTuple):
    """The model of one size."""

    lowered: Lowered
    estimated_us: int | None = None

    def row(self, sizes: Sizes) -> BucketRow:
        run = self.lowered.verdict.outcome if self.lowered.verdict else None
        return {
            "sizes": list(sizes),
            "model": model_file(sizes),
            "partitions": run.partitions if run else None,
            "cpu_nodes": run.on_cpu.total() if run else None,
            "snr_db": self.lowered.snr_db,
            "estimated_us": self.estimated_us,
        }


def deliver_buckets(
    job: Job, write: Callable[[Job, Path], Bucket], folder: Path, backend: Backend | None, standard: Standard | None
) -> Bucket:
    """Write a folder of buckets. The largest goes first and is returned, so that the others can follow its choices."""
    verify = backend is not None
    job, gate = _with_padding_known(job, verify)
    buckets, rows, warnings = job.buckets, [], dict[str, str]()
    assert buckets is not None
    with staged_folder(folder, cache_files(folder)) as draft:
        *smaller, largest = buckets.sizes
        progress.note(f"Bucket {bucket_name(largest)}")
        lead = write(job, draft / model_file(largest))
        for sizes in smaller:
            progress.note(f"Bucket {bucket_name(sizes)}")
            made = write(_resized(job, sizes), draft / model_file(sizes))
            rows.append(made.row(sizes))
            warnings |= {f"In bucket {bucket_name(sizes)}: {text}": text for text in made.lowered.report.warnings}
        write_bucket_manifest(draft, buckets, ports_of(job.prepared.graph, buckets), job.settings.target, verify)
        report = lead.lowered.report
        report.result.pop("path", None)  # it is still a draft
        report.warnings += [line for line, text in warnings.items() if text not in report.warnings]
        report.gates += [gate] if gate else []
        _take_on_the_worst(report.result, [*rows, lead.row(largest)])
        if standard:
            pass_exam(job, lead.lowered, draft, backend, standard)
    report.result.path = str(folder)
    return lead


def _take_on_the_worst(result: Result, rows: list[BucketRow]) -> None:
    """Give the largest bucket's result the worst figures of any, since it speaks for all."""
    for key, worst in _WORST.items():
        if figures := [figure for row in rows if isinstance(figure := row.get(key), int | float)]:
            result[key] = worst(figures)
    result.buckets = rows


def _resized(job: Job, sizes: Sizes) -> Job:
    assert job.buckets is not None
    model = with_sizes(job.original, job.buckets, sizes)
    return replace(
        job,
        original=model,
        samples=job.samples and fitted(job.samples, job.buckets, model),
        tuning=job.tuning and fitted(job.tuning, job.buckets, model),
        budget=Budget(job.budget.samples, job.budget.seconds),
    )


def _with_padding_known(job: Job, verify: bool) -> tuple[Job, Gate | None]:
    """Find how padding is cropped off, add shortened copies to the samples, and show that padding changes no answer."""
    buckets = job.buckets
    assert buckets is not None
    static = [value.name or "" for value in job.prepared.graph.outputs if static_shape(value) is not None]
    with progress.step("Checking that padding changes nothing"), _at_any_size(job, buckets) as run:
        buckets = replace(buckets, crops=padding.find_crops(run, buckets, job.feeds()[0], static))
        sets = {"samples": job.samples, "tuning": job.tuning, "exam": job.exam}
        sets = {name: _with_shortened(each, buckets, run) for name, each in sets.items() if each}
        if job.samples:
            feeds: Iterable[Feed] = itertools.chain(*filter(None, sets.values()))
        else:
            feeds = padding.shortened(run, buckets, seeded := seeded_samples(job.prepared, FEW_SAMPLES))
            sets["exam"] = Samples([*seeded, *feeds], with_sizes(job.original, buckets, None), ragged=True)
        gate = padding.check(run, buckets, feeds, job.settings.tolerance) if verify else None
        if samples := sets.get("samples"):
            short = (
                feed for feed in map(buckets.cut, samples) if buckets.lengths(shapes_of(feed)) != buckets.sizes[-1]
            )
            buckets = replace(buckets, inert=padding.find_inert(run, buckets, deque(short, _SHORTENED_FROM)))
    padded = {name: each and fitted(each, buckets, job.original) for name, each in sets.items()}
    return job.varied(None, buckets=buckets, **padded), gate


def _with_shortened(samples: Samples, buckets: Buckets, run: Run) -> Samples:
    plain = samples.mapped(None)
    longest = heapq.nlargest(_SHORTENED_FROM, plain, lambda feed: math.prod(buckets.lengths(shapes_of(feed))))
    return plain.extended(padding.shortened(run, buckets, longest))


@contextmanager
def _at_any_size(job: Job, buckets: Buckets) -> Iterator[Run]:
    """Run the model's meaning, without roundings that could fall either way. An importer needs to know the size."""

    def exact(model: ir.Model) -> ir.Model:
        return without_rounding(model) or model

    if job.reference is job.original:
        with open_on_cpu(exact(with_sizes(job.original, buckets, None))) as session:
            yield session
    else:
        yield lambda feed: run_on_cpu(exact(_resized(job, buckets.lengths(shapes_of(feed))).reference), [feed])[0]

"""From a job on the user's model to one on each static model: its step, its buckets, or those of a folder."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from qdqsel import progress
from qdqsel.adapters import padding
from qdqsel.adapters.buckets import Buckets, Sizes, bucket_name
from qdqsel.adapters.calls import seeded_calls, step_feeds, that_fit
from qdqsel.adapters.decoders import read_decoder
from qdqsel.adapters.sizing import at_largest_size, ports_of, with_sizes
from qdqsel.frontend import loading
from qdqsel.frontend.structure import normalize
from qdqsel.graph.values import static_shape
from qdqsel.htp.ports import usage_of
from qdqsel.pipeline.job import Job
from qdqsel.report.wording import count
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.ports import PortAdapter
from qdqsel.runtime.wrapping import around
from qdqsel.samples.checked import Samples
from qdqsel.samples.seeded import seeded_samples
from qdqsel.verify.bench import FEW_SAMPLES, Budget
from qdqsel.verify.references import without_rounding

_SHORTENED_FROM = 4  # samples


def with_cache(job: Job, slots: int) -> Job:
    """The job of a decoder's step, with the calls that its cache has room for."""
    assert job.calls is not None
    step, contract, gate = read_decoder(job.users, slots, job.calls)
    assert contract.cache is not None
    calls, notes = that_fit(contract.cache, job.calls), list(job.notes)
    if left_out := len(job.calls) - len(calls):
        notes.append(f"The cache is too short for {count(left_out, 'sample')}, which were left out.")
    return replace(
        job, original=step, contract=contract, calls=calls, caches=contract.cache.state, notes=notes, checks=[gate]
    )


def step_samples(job: Job, ragged: bool) -> Samples | None:
    """What the job's model is fed in the user's calls."""
    if job.calls is None or not job.contract.cache:
        return job.calls
    with open_on_cpu(job.original) as step:
        return Samples(step_feeds(job.contract, job.calls, step), job.original, ragged=ragged)


def with_buckets(job: Job, asked: Buckets) -> Job:
    """The job of the largest bucket."""
    sets = (job.samples, job.tuning, job.exam if _has_own_exam(job) else None)
    largest, buckets, notes = at_largest_size(job.original, asked, itertools.chain(*filter(None, sets)))
    job = replace(job, contract=replace(job.contract, buckets=buckets), notes=[*job.notes, *notes])
    return _padded(replace(job, original=largest, sizes=buckets.sizes[-1]), buckets)


def _has_own_exam(job: Job) -> bool:
    """Whether the exam's samples are further ones of the job's own model."""
    return job.exam is not job.calls and not job.contract.cache


def _padded(job: Job, buckets: Buckets) -> Job:
    bucket = buckets.at(job.sizes)
    samples, tuning = (each and each.mapped(bucket.sample) for each in (job.samples, job.tuning))
    return replace(job, samples=samples, tuning=tuning, unpadded=samples and samples.mapped(bucket.filled))


def from_folder(job: Job, sizes: Sizes) -> Job:
    """The job of one static model of a folder, with the user's calls as that gets them."""
    assert job.folder is not None
    normalize(model := loading.load(job.folder.static[sizes]))
    job, buckets = replace(job, original=model, sizes=sizes), job.contract.buckets
    if job.calls is None:
        return job
    inner = [*([buckets.at(sizes)] if buckets else []), PortAdapter(usage_of(model.metadata_props).io)]

    def cut(feed: Feed) -> Feed:
        return buckets.cut(feed, sizes) if buckets else feed

    with open_on_cpu(model) as run:
        step = around(inner, run)
        feeds = step_feeds(job.contract, job.calls, lambda feed: step(cut(feed))) if job.contract.cache else job.calls
        entered = (functools.reduce(lambda given, each: each.entered(given), inner, cut(feed)) for feed in feeds)
        return replace(job, samples=Samples(entered, model))


def seeded_for_folder(job: Job) -> list[Feed]:
    """Made-up calls of a folder, at its largest size and after a short past."""
    cache, buckets = job.contract.cache, job.contract.buckets
    sizes = {axis: size for axes, size in zip(buckets.dimensions, job.sizes) for axis in axes} if buckets else {}
    if cache:
        past = max(cache.shortest, 1)
        sizes |= dict.fromkeys(cache.tokens, 1) | dict.fromkeys(cache.pasts, past) | dict.fromkeys(cache.keys, past + 1)
    return seeded_calls(job.users, sizes)


def each_size(job: Job, verify: bool) -> Iterator[Job]:
    """A job for each static model of the result. The largest is first, so that the others can follow its choices."""
    if job.contract.buckets and not job.folder:
        job = _with_padding_known(job, job.contract.buckets, verify)
    for sizes in (job.sizes, *job.contract.sizes[:-1]):
        if sizes:
            progress.note(f"Bucket {bucket_name(sizes)}")
        yield job if sizes == job.sizes else _resized(job, sizes)


def _resized(job: Job, sizes: Sizes) -> Job:
    job, buckets = replace(job, budget=Budget(job.budget.samples, job.budget.seconds)), job.contract.buckets
    assert buckets is not None
    if job.folder:
        return from_folder(job, sizes)
    return _padded(replace(job, original=with_sizes(job.original, buckets, sizes), sizes=sizes), buckets)


def _with_padding_known(job: Job, buckets: Buckets, verify: bool) -> Job:
    """Find how padding is cropped off, add shortened copies to the samples, and show that padding changes no answer."""
    static = [value.name or "" for value in job.prepared.graph.outputs if static_shape(value) is not None]
    with progress.step("Checking that padding changes nothing"), _at_any_size(job, buckets) as run:
        buckets = replace(buckets, crops=padding.find_crops(run, buckets, job.feeds()[0], static))
        samples, tuning = (each and _with_shortened(each, buckets, run) for each in (job.samples, job.tuning))
        if samples is None:
            seeded = seeded_samples(job.prepared, FEW_SAMPLES)
            exam = Samples([*seeded, *padding.shortened(run, buckets, seeded)], job.users, ragged=True)
        else:
            exam = _with_shortened(job.exam, buckets, run) if job.exam and _has_own_exam(job) else samples
        tried = itertools.chain(*filter(None, dict.fromkeys([samples, tuning, exam])))
        checks = [padding.check(run, buckets, tried, job.settings.tolerance)] if verify else []
        short = (feed for feed in map(buckets.cut, samples or ()) if buckets.lengths(feed) != buckets.sizes[-1])
        buckets = replace(buckets, inert=padding.find_inert(run, buckets, deque(short, _SHORTENED_FROM)))
    contract = replace(job.contract, buckets=buckets)
    if not contract.cache:  # a decoder keeps its own ports and its own exam
        inputs, outputs = ports_of(job.prepared.graph, buckets)
        job, contract = job.varied(exam=exam), replace(contract, inputs=inputs, outputs=outputs)
    known = replace(job, contract=contract, samples=samples, tuning=tuning, checks=[*job.checks, *checks])
    return _padded(known, buckets).varied(job.prepared)


def _with_shortened(samples: Samples, buckets: Buckets, run: Run) -> Samples:
    plain = samples.mapped(None)
    longest = heapq.nlargest(_SHORTENED_FROM, plain, lambda feed: math.prod(buckets.lengths(feed)))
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
        yield lambda feed: run_on_cpu(exact(_resized(job, buckets.lengths(feed)).reference), [feed])[0]

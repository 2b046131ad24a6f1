"""Making a job with buckets exact: its crops, tiles and masks, and samples of every length."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import onnx_ir as ir

from qdqsel import progress
from qdqsel.adapters import padding, tiles
from qdqsel.adapters.buckets import Buckets, Halo
from qdqsel.adapters.contract import Contract
from qdqsel.adapters.lengths import Lengths
from qdqsel.adapters.masking import Masked, with_masks
from qdqsel.adapters.reading import Probed, counts_as_reals, watched
from qdqsel.adapters.sizing import coverage, empties_a_pool, ports_of, with_sizes
from qdqsel.graph.excerpts import showing
from qdqsel.graph.values import operand, static_shape
from qdqsel.pipeline.job import Job
from qdqsel.runtime.cpu import CpuError, open_on_cpu, run_on_cpu
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.samples.checked import Samples
from qdqsel.samples.seeded import seeded_samples
from qdqsel.verify.bench import FEW_SAMPLES
from qdqsel.verify.references import without_rounding

_SHORTENED_FROM, _TRIED_WITH_MASKS = 4, 8  # samples
_CROPS = {"samples": 16, "tuning": 6, "exam": 6}  # at least, from samples that need tiles


def has_own_exam(job: Job) -> bool:
    """Whether the exam's samples are further ones of the job's own model."""
    return job.exam is not job.calls and job.contract.has_own_ports


def with_padded_samples(job: Job, buckets: Buckets) -> Job:
    bucket = buckets.at(job.sizes)
    samples, tuning = (each and each.mapped(bucket.sample) for each in (job.samples, job.tuning))
    return replace(job, samples=samples, tuning=tuning, unpadded=samples and samples.mapped(bucket.filled))


def with_padding_known(job: Job, buckets: Buckets, verify: bool) -> Job:
    """Find how outputs are cropped, inputs are tiled and padding is masked, and show that all this is exact."""
    plain, step = job.original, progress.step("Checking that padding changes nothing")
    with step, _at_any_size(job, buckets) as run, _lengths_within(job, buckets) as inner:
        buckets = _with_crops_and_halos(job, buckets, run, inner)
        job = _with_every_length(job, buckets, functools.partial(_run_unless_too_short, plain, buckets, run))
        short = [feed for feed in _unpadded(job) if _is_short(feed, buckets)]
        masked = _with_masks(plain, buckets, inner, run, short[-_TRIED_WITH_MASKS:])
        buckets, checks = masked.buckets, []
        job = replace(job, original=masked.model) if buckets.length_inputs else job.varied()
        with _at_any_size(job, buckets) if buckets.length_inputs else nullcontext(run) as padded:
            if verify:
                changes = padding.changes(run, padded, buckets, _unpadded(job))
                culprit = functools.partial(_culprit, plain, masked)
                checks = [padding.check(changes, buckets, job.settings.tolerance, culprit), *tiles.gates(buckets)]
            buckets = replace(buckets, inert=padding.find_inert(padded, buckets, short[-_SHORTENED_FROM:]))
    # Samples that are made up for a masked model would have masks that mean nothing.
    samples = job.samples or (job.exam if buckets.length_inputs else None)
    known = replace(job, contract=_contract_with(job, buckets), samples=samples, checks=[*job.checks, *checks])
    return with_padded_samples(known, buckets).varied(job.prepared)


def _with_crops_and_halos(job: Job, buckets: Buckets, run: Run, inner: Lengths | None) -> Buckets:
    static = [value.name or "" for value in job.prepared.graph.outputs if static_shape(value) is not None]
    cropped = replace(buckets, crops=(inner or Lengths(run, buckets, job.feeds()[0])).crops(static))
    if inner is None or job.contract.cache:
        return cropped
    return replace(cropped, halos=tiles.find_halos(job.original.graph, Probed(inner), cropped, run, job.feeds()[0]))


def _is_short(feed: Feed, buckets: Buckets) -> bool:
    """Whether the largest bucket takes this feed, and pads it."""
    own = buckets.lengths(feed)
    return bool(buckets.fitting(own)) and own != buckets.sizes[-1]


def _contract_with(job: Job, buckets: Buckets) -> Contract:
    contract = replace(job.contract, buckets=buckets)
    if not contract.has_own_ports:
        return contract
    inputs, outputs = ports_of(job.prepared.graph, buckets)
    return replace(contract, inputs=inputs, outputs=outputs)


def halos_of(job: Job) -> Sequence[Halo]:
    """The halos alone, for a job whose sizes are still being chosen."""
    buckets, outputs = job.contract.buckets, [value.name or "" for value in job.original.graph.outputs]
    assert buckets is not None
    with _at_any_size(job, buckets) as run, _lengths_within(job, buckets) as lengths:
        cropped = replace(buckets, crops=lengths.crops(outputs)) if lengths else buckets
        return tiles.find_halos(job.original.graph, Probed(lengths), cropped, run, job.feeds()[0]) if lengths else ()


@contextmanager
def _lengths_within(job: Job, buckets: Buckets) -> Iterator[Lengths | None]:
    """The lengths of the tensors inside the job's model, if ONNX Runtime can run that as it is."""
    graph = job.original.graph
    counts = [operand(node).name or "" for node in counts_as_reals(graph)]
    with ExitStack() as stack:
        try:
            run = stack.enter_context(open_on_cpu(showing(with_sizes(job.original, buckets, None), watched(graph))))
            lengths = Lengths(run, buckets, job.feeds()[0], counts)
        except CpuError:
            lengths = None
        yield lengths


def _with_masks(plain: ir.Model, buckets: Buckets, inner: Lengths | None, run: Run, short: Sequence[Feed]) -> Masked:
    """The model with masks, if padding reaches an answer without them."""
    changes = padding.changes(run, run, replace(buckets, sizes=buckets.sizes[-1:]), short) if inner else []
    if inner is None or not changes or changes[0].error < padding.VISIBLE:
        return Masked(plain, buckets)
    masked = with_masks(plain, buckets, inner, short)
    return masked if masked.buckets.length_inputs else Masked(plain, buckets)


def _culprit(plain: ir.Model, masked: Masked, feed: Feed) -> str:
    before, after = (with_sizes(each, masked.buckets, None) for each in (plain, masked.model))
    return padding.first_to_change(before, after, masked.buckets, feed)


def _unpadded(job: Job) -> Iterator[Feed]:
    """Every sample of the job's model, as the user gave it."""
    sets = (job.samples, job.tuning, job.exam if job.contract.has_own_ports else None)
    return itertools.chain(*dict.fromkeys(filter(None, sets)))


def _run_unless_too_short(model: ir.Model, buckets: Buckets, run: Run, feed: Feed) -> Feed:
    if empties_a_pool(model, buckets, buckets.lengths(feed)):
        raise CpuError("The input is shorter than a pool's window.")
    return run(feed)


def _with_every_length(job: Job, buckets: Buckets, run: Run) -> Job:
    """The job with its samples unpadded, crops in place of those that need tiles, and shortened copies."""
    if job.samples is None:
        seeded = seeded_samples(job.prepared, FEW_SAMPLES)
        return job.varied(exam=Samples([*seeded, *padding.shortened(run, buckets, seeded)], job.users, ragged=True))
    sets = {"samples": job.samples, "tuning": job.tuning, "exam": job.exam if has_own_exam(job) else None}
    cropped = {name: _cropped(job, each.mapped(None), buckets, _CROPS[name]) for name, each in sets.items() if each}
    notes = [*job.notes, *coverage(buckets, itertools.chain(*cropped.values()))]
    whole = {name: _with_shortened(each, buckets, run) for name, each in cropped.items()}
    exam = whole.get("exam", whole["samples"]) if job.contract.has_own_ports else job.exam
    return job.varied(samples=whole["samples"], tuning=whole.get("tuning"), exam=exam, notes=notes)


def _cropped(job: Job, samples: Samples, buckets: Buckets, wanted: int) -> Samples:
    if not buckets.halos or all(buckets.fitting(buckets.lengths(feed)) for feed in samples):
        return samples
    crops = tiles.crops_of(buckets, samples, -(-wanted // len(samples)))
    return Samples(crops, with_sizes(job.original, buckets, None), ragged=True)


def _with_shortened(samples: Samples, buckets: Buckets, run: Run) -> Samples:
    longest = heapq.nlargest(_SHORTENED_FROM, samples, lambda feed: math.prod(buckets.lengths(feed)))
    return samples.extended(padding.shortened(run, buckets, longest))


@contextmanager
def _at_any_size(job: Job, buckets: Buckets) -> Iterator[Run]:
    """Run the model's meaning, without roundings that could fall either way. An importer needs to know the size."""

    def exact(model: ir.Model) -> ir.Model:
        return without_rounding(model) or model

    if job.reference is job.original:
        with open_on_cpu(exact(with_sizes(job.original, buckets, None))) as session:
            yield session
    else:

        def run(feed: Feed) -> Feed:
            sized = replace(job, original=with_sizes(job.original, buckets, buckets.lengths(feed)))
            return run_on_cpu(exact(sized.reference), [feed])[0]

        yield run

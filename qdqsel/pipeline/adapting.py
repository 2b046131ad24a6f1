"""From a job on the user's model to one on each static model: its step, its buckets, or those of a folder."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from qdqsel import progress
from qdqsel.adapters.artifact import standard_form
from qdqsel.adapters.automatic_sizes import ROOM, sizes_for
from qdqsel.adapters.buckets import Axis, Buckets, Sizes, bucket_name
from qdqsel.adapters.calls import seeded_calls, step_feeds, that_fit
from qdqsel.adapters.contract import Contract, NodeArg
from qdqsel.adapters.decoders import read_decoder
from qdqsel.adapters.fronts import split_front
from qdqsel.adapters.sizing import at_largest_size, with_sizes
from qdqsel.errors import QdqselError
from qdqsel.frontend import loading
from qdqsel.frontend.structure import normalize
from qdqsel.graph.values import fed_inputs
from qdqsel.htp.ports import usage_of
from qdqsel.pipeline.bucketing import has_own_exam, with_padded_samples, with_padding_known
from qdqsel.pipeline.job import Job
from qdqsel.report.wording import count
from qdqsel.runtime.cpu import CpuError, open_on_cpu, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.ports import PortAdapter
from qdqsel.runtime.wrapping import around
from qdqsel.samples.checked import Samples
from qdqsel.verify.bench import Budget


def with_cache(job: Job, slots: int) -> Job:
    """The job of a decoder's step, with the calls that its cache has room for."""
    assert job.calls is not None
    step, contract, gate = read_decoder(job.users, slots, job.calls, job.state)
    assert contract.cache is not None
    calls, notes = that_fit(contract.cache, job.calls), list(job.notes)
    if left_out := len(job.calls) - len(calls):
        notes.append(f"The cache is too short for {count(left_out, 'sample')}, which were left out.")
    return replace(
        job,
        original=step,
        contract=contract,
        calls=calls,
        caches=contract.cache.state,
        notes=notes,
        checks=[gate],
        state={},
    )


def with_front(job: Job, tensors: Sequence[str]) -> Job:
    """The job of what follows these tensors, which are bucketed and are no inputs."""
    front, rest = split_front(job.original, tensors)
    if job.calls is None:
        raise QdqselError(f"{tensors[0]!r} is computed in the model, so its buckets need real inputs. Pass --data.")
    inputs, outputs = (
        [NodeArg.of(value) for value in side] for side in (fed_inputs(job.users.graph), job.users.graph.outputs)
    )
    return replace(job, original=rest, contract=Contract(inputs, outputs, front=standard_form(front)))


def step_samples(job: Job, ragged: bool) -> Samples | None:
    """What the job's model is fed in the user's calls."""
    if job.calls is None or job.contract.has_own_ports:
        return job.calls
    if job.contract.front:
        return Samples(_after_the_front(job), job.original, list(job.calls.shapes), ragged=True)
    with open_on_cpu(job.original) as step:
        return Samples(step_feeds(job.contract, job.calls, step), job.original, ragged=ragged)


def _after_the_front(job: Job) -> Iterator[Feed]:
    assert job.calls is not None and job.contract.front is not None
    return watch(job.contract.front, (), progress.track(job.calls, "Running the front", len(job.calls)), {})


def with_buckets(job: Job, read: Callable[[Callable[[Sequence[Axis]], list[Sizes]]], Buckets]) -> Job:
    """The job of the largest bucket. Sizes of our own choice have as much room as the model takes."""
    sets = list(filter(None, (job.samples, job.tuning, job.exam if has_own_exam(job) else None)))
    for room in ROOM:
        asked = read(lambda axes, room=room: sizes_for(itertools.chain(*sets) if sets else None, room, axes))  # type: ignore[misc]
        largest, buckets = at_largest_size(job.original, asked, itertools.chain(*sets))
        sized = replace(job, contract=replace(job.contract, buckets=buckets), original=largest, sizes=buckets.sizes[-1])
        if not buckets.is_automatic or _runs(with_padded_samples(sized, buckets)):
            break
    return with_padded_samples(sized, buckets)


def _runs(job: Job) -> bool:
    assert job.samples is not None
    try:
        return bool(run_on_cpu(job.original, job.samples.pick(1)))
    except CpuError:
        return False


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
        feeds = _after_the_front(job) if job.contract.front else feeds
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
        job = with_padding_known(job, job.contract.buckets, verify)
    for sizes in (job.sizes, *reversed(job.contract.sizes[:-1])):
        if sizes:
            progress.note(f"Bucket {bucket_name(sizes)}")
        yield job if sizes == job.sizes else _resized(job, sizes)


def _resized(job: Job, sizes: Sizes) -> Job:
    job, buckets = replace(job, budget=Budget(job.budget.samples, job.budget.seconds)), job.contract.buckets
    assert buckets is not None
    if job.folder:
        return from_folder(job, sizes)
    return with_padded_samples(replace(job, original=with_sizes(job.original, buckets, sizes), sizes=sizes), buckets)

"""Ranges for what the samples never show: an input that did not vary, and a branch that none of them took."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.lineage import lineage
from qdqsel.graph.values import fed_inputs
from qdqsel.pipeline.job import Job
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.runtime.feeds import Feed, Fresh, stream
from qdqsel.samples.observe import Statistics, observe
from qdqsel.samples.seeded import integer_range, real_range
from qdqsel.samples.streams import long_stream
from qdqsel.samples.stress import Stress, answered, is_mask

_SAMPLES, _MOST_BRANCHES = 16, 8
_MOST_GROWTH = 64  # times what the samples gave. More comes of an input that the branch was there to keep out
_STRETCH, _REPEATS, _LATE_FRAMES = 8, 24, 127  # the last are watched


def ranges_beyond_samples(
    job: Job, flat: ir.Model, values: Sequence[ir.Value], found: Mapping[str, Statistics]
) -> Iterator[tuple[str, Statistics]]:
    """Further statistics of the values that were `found` on the samples."""
    names = {value.name for value in values}
    for model, feeds in (*_with_varied_inputs(job, flat), *_with_branches_taken(job, flat, values, found)):
        own = [v for v in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)) if v.name in names]
        for name, each in observe(model, own, feeds, len(feeds), job.state).items():
            known = found[name].interval().reach if found[name].seen else 0
            if each.seen and not 0 < _MOST_GROWTH * known < each.interval().reach:
                yield name, each


def _with_varied_inputs(job: Job, flat: ir.Model) -> Iterator[tuple[ir.Model, list[Feed]]]:
    """Samples in which the inputs vary that never did. Where none did, there is too little to tell which can."""
    samples, inputs = iter(job.for_ranges), {value.name or "": value for value in fed_inputs(job.prepared.graph)}
    first, fixed = next(samples), inputs.keys() - {*job.state, *job.caches}
    given = len(fixed)
    for feed in samples:
        if not (fixed := {name for name in fixed if np.array_equal(feed[name], first[name])}):
            return
    fixed = (
        {name for name in fixed if first[name].size == 1 or not is_mask(inputs[name])} if len(fixed) < given else set()
    )
    rng, feeds = np.random.default_rng(0), job.for_ranges.pick(_SAMPLES) if fixed else []
    varied = [
        Stress("", feed | {name: _varied(inputs[name], feed[name], rng) for name in sorted(fixed)}, True)
        for feed in feeds
    ]
    if answerable := [sample.feed for sample, _ in answered(flat, varied)]:
        yield flat, answerable


def _varied(value: ir.Value, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if x.dtype.kind == "f":
        return np.asarray(x * rng.choice([0.5, 2]) if x.any() else rng.uniform(*real_range(value), x.shape), x.dtype)
    if x.dtype.kind in "iu" and (ends := integer_range(value)):
        return np.asarray(rng.integers(*ends, x.shape, endpoint=True), x.dtype)
    return np.asarray(~x) if x.dtype.kind == "b" else x


def _with_branches_taken(
    job: Job, flat: ir.Model, values: Sequence[ir.Value], found: Mapping[str, Statistics]
) -> Iterator[tuple[ir.Model, list[Feed]]]:
    """For each branch that no sample took: a copy of the model that always takes it."""
    unseen = (value for value in values if value.name in found and not found[value.name or ""].seen)
    branches = dict.fromkeys(lineage(node).guards for value in unseen if (node := value.producer()))
    for guards in list(filter(None, branches))[:_MOST_BRANCHES]:
        editor, wanted = Editor(flat.clone()), dict(guards)
        for value in [value for node in editor.model.graph for value in node.outputs if value.name in wanted]:
            forced = editor.constant(np.full([1] * len(value.shape or ()), wanted[value.name or ""]))
            editor.replace(value, forced)
            value.name = editor.name(f"{value.name}:unforced")
        feeds = job.for_ranges.pick(_SAMPLES, bool(job.state))
        yield (
            editor.model,
            [feed | {name: np.full_like(feed[name], wanted[name]) for name in wanted.keys() & feed} for feed in feeds],
        )


def late_in_a_stream(job: Job, flat: ir.Model, values: Sequence[ir.Value]) -> dict[str, Statistics]:
    """What the values reach while short stretches of the samples repeat, which builds a state up further."""
    if not job.state:
        return {}
    (feeds, once), state = long_stream(job.for_ranges, job.prepared), job.state
    repeated = (feeds[start : start + _STRETCH] * _REPEATS for start in range(0, once, _STRETCH))
    feeds = [*feeds[:once], *itertools.islice(itertools.chain.from_iterable(repeated), len(feeds))]
    every, late = -(-len(feeds) // _LATE_FRAMES), list[Feed]()
    with open_on_cpu(job.prepared) as run:
        for number, answer in enumerate(stream(run, feeds[:-1], state), 1):
            if number % every == 0:
                late.append(Fresh(feeds[number] | {name: answer[source] for name, source in state.items()}))
    return observe(flat, values, late, len(late), state)

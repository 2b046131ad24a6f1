"""--cache-length: a decoder as it was exported, read, made into one step, and shown to answer as it did."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.errors import GateError, QdqselError
from qdqsel.graph.editing import Editor
from qdqsel.graph.ops import names
from qdqsel.graph.values import fed_inputs, operand, rank_of, reads
from qdqsel.lengths.buckets import Axis
from qdqsel.lengths.caches import Cache, Entry
from qdqsel.lengths.merged import unmerged
from qdqsel.lengths.padding import difference
from qdqsel.lengths.stepping import step_of
from qdqsel.patterns.caches import growing_caches
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.samples.stress import is_mask

_SAME = 1e-3  # of an output's range, or of an fp16 model's own rounding
_FUSED = names("GroupQueryAttention MultiHeadAttention Attention DecoderMaskedMultiHeadAttention")


class Decoder(NamedTuple):
    """The user's decoder, and how its step stands in for it."""

    users: ir.Model  # as it was given
    first: ir.Model | None  # of a merged decoder
    step: ir.Model  # in float. Axes that have nothing to do with the cache are still open
    cache: Cache
    gate: Gate

    @contextmanager
    def starting(self) -> Iterator[Run | None]:
        with open_on_cpu(self.first) if self.first else nullcontext() as first:
            yield first


def read_decoder(model: ir.Model, slots: int, samples: Iterable[Feed]) -> Decoder:
    """Find a decoder's cache, and make its step. Raises `GateError` for a form that cannot be made static."""
    inner, start, first = unmerged(model)
    growing = growing_caches(inner.graph)
    if not growing:
        raise no_cache(inner.graph)
    entries = [Entry(each.past.name or "", each.present.name or "", each.axis) for each in growing]
    cache = Cache(slots, Editor(model).name("cache_position"), entries, *growing_axes(inner.graph), start=start)
    with open_on_cpu(first) if first else nullcontext() as run_first:
        cache = _confirmed(cache, (cache.started(feed, run_first)[0] for feed in samples))
        feed = cache.started(next(iter(samples)), run_first)[0]
    step = step_of(inner, cache, feed)
    cache = replace(cache, shortest=step.shortest)
    with open_on_cpu(inner) as right, open_on_cpu(step.model) as run:
        gate = _gate(cache, feed, right, run, step.suspect)
        cache = replace(cache, by_token=_token_axes(cache, feed, right, run))
    _fix_shapes(step.model, cache)
    return Decoder(model, first, step.model, cache, gate)


def no_cache(graph: ir.Graph) -> QdqselError:
    for node in (
        node for node in graph if node.op_type in _FUSED and any(each.is_graph_output() for each in node.outputs[1:])
    ):
        return GateError(
            f"The cache grows inside {node.op_type} {node.name!r}, and that form cannot be made static. "
            "Export the model without fused attention, or build it with `qdqsel llm build`."
        )
    return QdqselError(
        "--cache-length needs a cache that grows: an input that is joined to new entries by a Concat, and is then an "
        "output as it is. The model has none. Give the decoder that takes a past, or leave the flag out."
    )


def growing_axes(graph: ir.Graph) -> tuple[list[Axis], list[Axis]]:
    """The inputs' open axes that run along all keys, and those that run along the new tokens.

    Tokens are what the first new entry is made from. Keys end a mask, unless that is a cross-attention's.
    """
    caches = growing_caches(graph)
    pasts, made_from = {each.past for each in caches}, {operand(caches[0].joint, 1)}
    for node in reversed(graph):
        if node.op_type not in ("Shape", "Size") and not made_from.isdisjoint(node.outputs):
            made_from.update(reads(node))
    others = [value for value in fed_inputs(graph) if value not in pasts]
    masks = [value for value in others if is_mask(value)]
    tokens = [axis for value in others if value in made_from and value not in masks for axis in _open_axes(value)]
    crossed = {
        name for value in others if value not in made_from and value not in masks for name in _open_axes(value).values()
    }
    ends = {value: list(_open_axes(value).items()) for value in masks}
    keys = [each[-1][0] for each in ends.values() if each and (each[-1][1] is None or each[-1][1] not in crossed)]
    return keys, [*tokens, *(axis for each in ends.values() if each and each[-1][0] in keys for axis, _ in each[:-1])]


def _open_axes(value: ir.Value) -> dict[Axis, str | None]:
    """With their names. The first axis is the batch, unless it is the only one."""
    dims = list(enumerate(value.shape or ()))[rank_of(value) > 1 :]
    return {
        Axis(value.name or "", n): getattr(dim, "value", None) for n, dim in dims if not isinstance(dim, int) or dim < 0
    }


def _confirmed(cache: Cache, feeds: Iterable[Feed]) -> Cache:
    """Without the axes that only looked as if they ran along the keys."""
    keys = list(cache.keys)
    for feed in feeds:
        size = cache.length(feed) + cache.token_count(feed)
        keys = [each for each in keys if feed[each.input].shape[each.number] == size]
    return replace(cache, keys=keys)


def _filled(cache: Cache, feed: Feed, length: int) -> Feed:
    """The feed after a past of this length, of made-up entries."""
    rng, longer = np.random.default_rng(length), cache.with_past(feed, length)
    return longer | {
        name: rng.normal(size=longer[name].shape).astype(longer[name].dtype) for name, _, _ in cache.entries
    }


def _worst_change(right: Feed, got: Feed) -> tuple[float, str]:
    return max((difference(right[name], got[name]), name) for name in right)


def _gate(cache: Cache, feed: Feed, right: Run, run: Run, suspect: ir.Node | None) -> Gate:
    """The step must answer as the decoder does, whatever its empty slots hold."""

    def with_junk(given: Feed) -> Feed:
        junk = _filled(cache, feed, cache.slots)
        for name, _, axis in cache.entries:
            used = (slice(None),) * axis + (slice(given[cache.position].item()),)
            junk[name][used] = given[name][used]
        return run(given | {each.input: junk[each.input] for each in cache.entries})

    lengths, worst = (
        sorted(
            {
                cache.shortest,
                min(cache.shortest + 1, cache.slots),
                (cache.shortest + cache.slots) // 2,
                cache.slots - 1,
                cache.slots,
            }
        ),
        0.0,
    )
    allowed = _SAME * (10 if feed[cache.entries[0].input].dtype.itemsize == 2 else 1)
    for length in lengths:
        given = _filled(cache, feed, length)
        try:
            change, name = _worst_change(right(given), cache.answer(given, with_junk))
            fault = (
                ""
                if change <= allowed
                else f"{name!r} changes" + (f" by {change:.1%}" if change < math.inf else " its shape")
            )
        except CpuError as error:
            change, fault = 0, error.cause
        if fault:
            cause = (
                f"{suspect.op_type} {suspect.name!r} works across the cache's slots"
                if suspect and change < math.inf
                else "Only the cache may grow"
            )
            raise GateError(
                f"This cache cannot be made static: after a past of {length}, {fault}. "
                f"{cause}. Export the model without that."
            )
        worst = max(worst, change)
    return Gate("cache", True, f"worst change {worst:.3%} in your own model, at {count(len(lengths), 'length')}")


def _token_axes(cache: Cache, feed: Feed, right: Run, run: Run) -> dict[str, int] | None:
    """The outputs' axes of tokens. None unless the model answers two tokens at once as it does one after the other."""
    one = _filled(cache, feed, min(max(cache.shortest, 1), cache.slots - 1))
    two = dict(one)
    for name, axis in (*cache.tokens, *cache.keys):
        two[name] = np.concatenate([two[name], two[name].take([-1], axis)], axis)
    for name in {name for name, _ in cache.tokens} - {name for name, _ in cache.keys}:  # so that order matters
        two[name] = two[name] * np.array([0, 1], two[name].dtype).reshape(
            -1, *[1] * (two[name].ndim - 1 - dict(cache.tokens)[name])
        )
    try:
        single, both = right(one), right(two)
    except CpuError:
        return None
    presents = {each.output for each in cache.entries}
    grown = {name: np.flatnonzero(np.subtract(both[name].shape, single[name].shape)) for name in both.keys() - presents}
    axes = {name: int(each[0]) for name, each in sorted(grown.items()) if each.size}
    return (
        axes
        if cache.tokens and _worst_change(both, replace(cache, by_token=axes).answer(two, run))[0] <= 10 * _SAME
        else None
    )


def _fix_shapes(step: ir.Model, cache: Cache) -> None:
    sizes = dict.fromkeys(cache.tokens, 1) | dict.fromkeys(cache.keys, cache.slots + 1)
    sizes |= {Axis(name, axis): cache.slots for name, _, axis in cache.entries}
    for value in step.graph.inputs:
        value.shape = value.shape and ir.Shape(
            [sizes.get(Axis(value.name or "", n), dim) for n, dim in enumerate(value.shape)]
        )
    for value in (value for node in step.graph for value in node.outputs):
        value.shape = None  # what the exporter declared was for a cache that grows

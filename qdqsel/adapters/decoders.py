"""--cache-length: a decoder as it was exported, read, made into one step, and shown to answer as it did."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.artifact import standard_form
from qdqsel.adapters.buckets import Axis
from qdqsel.adapters.caches import Cache, Entry
from qdqsel.adapters.contract import Contract, NodeArg
from qdqsel.adapters.merged import unmerged, without_what_is_only_measured
from qdqsel.adapters.stepping import step_of
from qdqsel.errors import GateError, QdqselError
from qdqsel.graph.editing import Editor, all_values
from qdqsel.graph.ops import names
from qdqsel.graph.values import fed_inputs, is_float, operand, rank_of, reads, walk
from qdqsel.patterns.caches import fused_caches, growing_caches
from qdqsel.patterns.dynamism import descendants
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.comparator import worst_change
from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed, Run, State
from qdqsel.runtime.wrapping import around
from qdqsel.samples.stress import is_mask

_SAME = 1e-3  # of an output's range, or of an fp16 model's own rounding
_WORTH_KEEPING = 1 << 15  # elements. The HTP converts fewer in a few microseconds
_FUSED = names("GroupQueryAttention MultiHeadAttention Attention DecoderMaskedMultiHeadAttention")


class Decoder(NamedTuple):
    """The step that stands in for the user's decoder."""

    step: ir.Model  # in float. Axes that have nothing to do with the cache are still open
    contract: Contract
    gate: Gate


def read_decoder(model: ir.Model, slots: int, samples: Iterable[Feed], state: State) -> Decoder:
    """Find a decoder's cache, and make its step. Raises `GateError` for a form that cannot be made static."""
    inner, start, first = unmerged(model)
    if not (growing := growing_caches(inner.graph)):
        raise no_cache(inner.graph)
    entries = [Entry(each.past.name or "", each.present.name or "", each.axis) for each in growing]
    cache = Cache(slots, Editor(model).name("cache_position"), entries, *growing_axes(inner.graph), start=start)
    if grown := next((name for name in state if name in cache.state), None):
        raise QdqselError(f"--state is for an input of one size, and {grown!r} is a cache that grows. Leave it out.")
    cache = replace(cache, other_state=state, takes_padding=not fused_caches(model.graph))
    inputs, outputs = (list(map(NodeArg.of, side)) for side in (fed_inputs(model.graph), model.graph.outputs))
    first = first and standard_form(without_what_is_only_measured(first, _first_steps(cache, samples)))
    contract = Contract(inputs, outputs, cache, first)
    cache, feed = _confirmed(cache, samples), as_later_step(contract, next(iter(samples)))
    step = step_of(inner, cache, feed)
    cache = replace(cache, shortest=step.shortest, unchanging=_unchanging(cache, step.model, feed))
    with open_on_cpu(inner if start else model) as right, open_on_cpu(step.model) as run:
        gate = _gate(cache, feed, right, run, step.suspect, _rounds_roughly(model))
        cache = replace(cache, by_token=_token_axes(cache, feed, right, run))
    _fix_shapes(step.model, cache)
    return Decoder(step.model, replace(contract, cache=cache), gate)


def _unchanging(cache: Cache, step: ir.Model, feed: Feed) -> list[str]:
    """The large inputs that have nothing to do with the cache or the new token, as a cross-attention's keys."""
    varying = {*cache.fed_back, *(axis.input for axis in cache.step_sizes)}
    floats = (value.name or "" for value in fed_inputs(step.graph) if is_float(value) and value.uses())
    return [name for name in floats if name not in varying and feed[name].size >= _WORTH_KEEPING]


def _first_steps(cache: Cache, samples: Iterable[Feed]) -> Iterator[Feed]:
    """The samples that are first steps, each also with twice as many tokens."""
    for feed in filter(cache.is_first, samples):
        yield feed
        yield feed | {axis.input: feed[axis.input].repeat(2, axis.number) for axis in (*cache.tokens, *cache.keys)}


def as_later_step(contract: Contract, feed: Feed) -> Feed:
    """A call as the step with a past takes it. Only a merged decoder's first step differs."""
    return functools.reduce(lambda given, adapter: adapter.entered(given), contract.decoding[:-1], feed)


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

    Tokens are what the first new keys and values are made from. Keys end a mask, unless that is a cross-attention's.
    """
    caches = growing_caches(graph)
    pasts, later = {each.past for each in caches}, descendants(graph, [each.joint.outputs[0] for each in caches])
    made_from = {entry for each in caches if (entry := operand(each.joint, 1)).producer() not in later}
    for node in reversed(graph):
        if node.op_type not in ("Shape", "Size") and not made_from.isdisjoint(node.outputs):
            made_from.update(reads(node))
    others = [value for value in fed_inputs(graph) if value not in pasts]
    masks = [value for value in others if is_mask(value)]
    sources = (value for value in others if value in made_from and value not in masks)
    tokens = [axis for value in sources for axis in _open_axes(value) or _single_token(value)]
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


def _single_token(value: ir.Value) -> list[Axis]:
    """The last axis of a token or a position that was exported for one token at a time."""
    is_one = not is_float(value) and value.dtype != ir.DataType.BOOL and list(value.shape or ())[-1:] == [1]
    return [Axis(value.name or "", rank_of(value) - 1)] * is_one


def _confirmed(cache: Cache, feeds: Iterable[Feed]) -> Cache:
    """Without the axes that only looked as if they ran along the keys."""
    keys = list(cache.keys)
    for feed in feeds:
        size = cache.length(feed) + cache.token_count(feed)
        keys = [each for each in keys if each.length(feed) == size]
    return replace(cache, keys=keys)


def _with_random_past(cache: Cache, feed: Feed, length: int) -> Feed:
    rng, longer = np.random.default_rng(length), cache.with_past(feed, length)
    return longer | {name: rng.normal(size=longer[name].shape).astype(longer[name].dtype) for name in cache.state}


def _gate(cache: Cache, feed: Feed, right: Run, run: Run, suspect: ir.Node | None, is_rough: bool) -> Gate:
    """The step must answer as the decoder does, whatever its empty slots hold."""

    def with_junk(given: Feed) -> Feed:
        junk = _with_random_past(cache, feed, cache.slots)
        for axis in cache.pasts:
            used = axis.part(given, 0, given[cache.position].item())[axis.input]
            junk[axis.input][tuple(map(slice, used.shape))] = used
        return run(given | {name: junk[name] for name in cache.state})

    least, most, worst = cache.shortest, cache.slots, 0.0
    lengths = sorted({least, min(least + 1, most), (least + most) // 2, most - 1, most})
    allowed = _SAME * (10 if is_rough else 1)
    for length in lengths:
        given = _with_random_past(cache, feed, length)
        try:
            change, name = worst_change(right(given), around([cache], with_junk)(given))
        except CpuError as error:
            raise _not_static(length, error.cause, suspect) from None
        if change == math.inf:
            raise _not_static(length, f"{name!r} changes its shape", None)
        if change > allowed:
            raise _not_static(length, f"{name!r} changes by {change:.1%}", suspect)
        worst = max(worst, change)
    return Gate("cache", True, f"worst change {worst:.3%} in your own model, at {count(len(lengths), 'length')}")


def _rounds_roughly(model: ir.Model) -> bool:
    """Whether the model computes in fp16, or quantizes at run time, so that the order of a sum shows in its answers."""
    halves = (value.dtype == ir.DataType.FLOAT16 for value in all_values(model.graph))
    return any(halves) or any(node.op_type.startswith("DynamicQuantize") for node in walk(model.graph))


def _not_static(length: int, fault: str, suspect: ir.Node | None) -> GateError:
    cause = (
        f"{suspect.op_type} {suspect.name!r} works across the cache's slots" if suspect else "Only the cache may grow"
    )
    return GateError(
        f"This cache cannot be made static: after a past of {length}, {fault}. {cause}. Export the model without that."
    )


def _token_axes(cache: Cache, feed: Feed, right: Run, run: Run) -> dict[str, int] | None:
    """The outputs' axes of tokens. None unless the model answers two tokens at once as it does one after the other."""
    one = _with_random_past(cache, feed, min(max(cache.shortest, 1), cache.slots - 1))
    two, masks = dict(one), {axis.input for axis in cache.keys}
    for axis in (*cache.tokens, *cache.keys):
        two[axis.input] = np.concatenate([two[axis.input], axis.part(two, -1, None)[axis.input]], axis.number)
        if axis.input not in masks:  # so that order matters
            axis.part(two, 0, 1)[axis.input][...] = 0
    try:
        single, both = right(one), right(two)
    except CpuError:
        return None
    others = sorted(both.keys() - cache.fed_back.values())
    grown = {name: np.flatnonzero(np.subtract(both[name].shape, single[name].shape)) for name in others}
    axes = {name: int(each[0]) for name, each in grown.items() if each.size}
    if not cache.tokens:
        return None
    stepwise = replace(cache, by_token=axes, start=None).by_tokens(around([cache], run), two)
    return axes if worst_change(both, stepwise)[0] <= 10 * _SAME else None


def _fix_shapes(step: ir.Model, cache: Cache) -> None:
    sizes = cache.step_sizes
    for value in step.graph.inputs:
        value.shape = value.shape and ir.Shape(
            [sizes.get(Axis(value.name or "", n), dim) for n, dim in enumerate(value.shape)]
        )
    for value in (value for node in step.graph for value in node.outputs):
        value.shape = None  # what the exporter declared was for a cache that grows

"""The calls that a result is calibrated and examined on. A decoder's go on until its cache is full."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Axis
from qdqsel.adapters.caches import Cache
from qdqsel.adapters.contract import Contract
from qdqsel.adapters.decoders import as_later_step, growing_axes, no_cache
from qdqsel.adapters.merged import unmerged
from qdqsel.adapters.sizing import declared_shapes
from qdqsel.errors import QdqselError
from qdqsel.frontend.inputs import set_shapes
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.values import fed_inputs, feed_type, is_float
from qdqsel.patterns.caches import growing_caches
from qdqsel.runtime.feeds import Feed, Fresh, Run, State, stream
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.wrapping import around
from qdqsel.samples.checked import Samples
from qdqsel.samples.seeded import seeded_samples
from qdqsel.samples.stress import is_mask

_RUNS, _STEPS_KEPT = 3, 16  # that go on, and of each for calibration
_SEEDED = 8  # calls


class Continuation:
    """Goes on from a recorded step. Tokens come from the other steps in turn, and positions count up."""

    def __init__(self, cache: Cache, recorded: Iterable[Feed]) -> None:
        axes = [axis for axis in cache.tokens if axis.input not in {each.input for each in cache.keys}]
        self._cache, self._tokens, offsets = cache, list[Feed](), defaultdict[Axis, set[int]](set)
        for feed in recorded:
            self._tokens.append(last := {axis.input: axis.part(feed, -1, None)[axis.input].copy() for axis in axes})
            masks = (feed[axis.input] for axis in cache.keys)
            seen = [np.count_nonzero(mask[0]) for mask in masks if mask.ndim == 2 and mask.dtype.kind != "f"]
            keys = min(seen, default=cache.length(feed) + cache.token_count(feed))
            for axis in (axis for axis in axes if feed[axis.input].dtype.kind == "i"):
                offsets[axis].add(int(last[axis.input].flat[0] - keys))
        self._positions = [axis for axis, each in offsets.items() if len(each) == 1 and abs(min(each) + 1) <= 2]

    def run_from(self, feed: Feed, turn: int) -> Iterator[Feed]:
        """The feeds from this one on, until the cache is full. Those after the first have zeros for their past."""
        cache = self._cache
        while cache.fits(feed):
            yield feed
            counted = {axis.input: axis.part(feed, -1, None)[axis.input] + 1 for axis in self._positions}
            feed = cache.with_past(feed, cache.length(feed) + cache.token_count(feed))
            feed, turn = feed | self._tokens[turn % len(self._tokens)] | counted, turn + 1


def _runs(contract: Contract, recorded: Samples, most: int) -> Iterator[Iterator[Feed]]:
    """Runs to the last slot: one from the step with the shortest past, and others from all over."""
    assert contract.cache is not None
    starts = [min(recorded, key=contract.cache.length), *recorded.pick(2 * most - 1)[1::2]][:most]
    continuation = Continuation(contract.cache, recorded)
    for number, start in enumerate(starts):
        yield continuation.run_from(as_later_step(contract, start), number * len(recorded) // most)


def step_feeds(contract: Contract, recorded: Samples, step: Run) -> Iterator[Feed]:
    """What the step is fed in the recorded calls, and at lengths all the way up to the last slot."""
    cache, fed = contract.cache, list[Feed]()
    assert cache is not None

    def noted(feed: Feed) -> Feed:
        fed.append(feed)
        return step(feed)

    def answer(feed: Feed) -> Feed:
        fed.clear()
        return cache.by_tokens(around(contract.decoding, noted), feed)

    for feed in recorded:
        answer(feed)
        yield from fed
    every = -(-cache.slots // _STEPS_KEPT)
    for number, run in enumerate(_runs(contract, recorded, _RUNS)):
        for _ in itertools.islice(stream(answer, run, cache.fed_back), 1, None):
            if (length := fed[-1][cache.position].item()) % every == number % every or length == cache.slots:
                yield fed[-1]


def as_calls(contract: Contract, samples: Samples, state: State) -> tuple[Samples | list[Feed], State]:
    """The user's samples as calls that a result can take, and what each hands on to the next."""
    if contract.cache:
        return _decoded(contract, samples), contract.cache.fed_back
    return samples.mapped(contract.buckets.cut) if contract.buckets and not contract.front else samples, state


def _decoded(contract: Contract, recorded: Samples) -> list[Feed]:
    """Runs to the last slot, in which each model is fed its own cache; and then each recorded step by itself."""
    cache, feeds = contract.cache, list[Feed]()
    assert cache is not None
    recorded = that_fit(cache, recorded)
    for run in _runs(contract, recorded, 2):
        feeds += [Fresh(next(run)), *(feed | {name: _weightless(feed[name]) for name in cache.state} for feed in run)]
    return [*feeds, *map(Fresh, recorded)]


def that_fit(cache: Cache, recorded: Samples) -> Samples:
    if not (fitting := [n for n, feed in enumerate(recorded) if cache.fits(feed)]):
        raise QdqselError(
            f"Every sample has a past of more than {cache.slots}. Raise --cache-length, or give shorter ones."
        )
    return recorded.subset(fitting)


def _weightless(past: np.ndarray) -> np.ndarray:
    """Zeros of its shape that take no memory. The model's own cache takes their place."""
    return np.broadcast_to(np.zeros((), past.dtype), past.shape)


def seeded_steps(model: ir.Model) -> list[Feed]:
    """Made-up steps after a past of one."""
    graph = unmerged(model).decoder.graph
    if not (caches := growing_caches(graph)):
        raise no_cache(graph)
    (keys, tokens), pasts = growing_axes(graph), [Axis(each.past.name or "", each.axis) for each in caches]
    return seeded_calls(model, dict.fromkeys(keys, 2) | dict.fromkeys([*tokens, *pasts], 1))


def seeded_calls(model: ir.Model, sizes: Mapping[Axis, int]) -> list[Feed]:
    """Made-up calls of a model with these sizes on its open axes, with nothing masked."""
    inputs, static = {value.name or "": value for value in fed_inputs(model.graph)}, unmerged(model).decoder.clone()
    shapes = declared_shapes(inputs.values(), sizes)
    set_shapes(static, {value.name or "": shapes[value.name or ""] for value in fed_inputs(static.graph)})
    ones = {name: np.ones(shapes[name], feed_type(value)) for name, value in inputs.items()}
    masks = {name: ones[name] * (not is_float(value)) for name, value in inputs.items() if is_mask(value)}
    return [ones | feed | masks for feed in seeded_samples(prepare(static, infer_foreign).model, _SEEDED)]

"""Samples for a decoder: its recorded steps, and runs that go on from them until the cache is full."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from qdqsel.lengths.caches import Cache
from qdqsel.runtime.feeds import Feed, Fresh, Run, State, stream
from qdqsel.samples.checked import Samples

_RUNS, _STEPS_KEPT = 3, 16  # that go on, and of each for calibration


class Continuation:
    """Goes on from a recorded step. Tokens come from the other steps in turn, and positions count up."""

    def __init__(self, cache: Cache, recorded: Iterable[Feed]) -> None:
        names = {each.input for each in cache.tokens} - {each.input for each in cache.keys}
        self._cache, self._tokens, offsets = cache, list[Feed](), defaultdict[str, set[int]](set)
        for feed in recorded:
            length = 0 if cache.is_first(feed) else cache.length(feed)
            self._tokens.append({name: feed[name].take([-1], axis) for name, axis in cache.tokens if name in names})
            seen = [
                int(np.count_nonzero(feed[name][0]))
                for name, _ in cache.keys
                if feed[name].ndim == 2 and feed[name].dtype.kind != "f"
            ]
            for name in (name for name in names if feed[name].dtype.kind == "i"):
                offsets[name].add(
                    int(self._tokens[-1][name].flat[0]) - min(seen, default=length + cache.token_count(feed))
                )
        self._counting = {name for name, each in offsets.items() if len(each) == 1 and abs(min(each) + 1) <= 2}

    def following(self, feed: Feed, turn: int) -> Feed:
        """The feed after this one, with zeros for its past."""
        cache = self._cache
        following = cache.with_past(feed, cache.length(feed) + cache.token_count(feed))
        counted = {name: feed[name].take([-1], axis) + 1 for name, axis in cache.tokens if name in self._counting}
        return following | self._tokens[turn % len(self._tokens)] | counted

    def run_from(self, feed: Feed, turn: int) -> Iterator[Feed]:
        """The feeds from this one on, until the cache is full."""
        while self._cache.length(feed) + self._cache.token_count(feed) - 1 <= self._cache.slots:
            yield feed
            feed, turn = self.following(feed, turn), turn + 1


def state_of(cache: Cache) -> State:
    return {each.input: each.output for each in cache.entries}


def fits(cache: Cache, feed: Feed) -> bool:
    return (0 if cache.is_first(feed) else cache.length(feed)) + cache.token_count(feed) - 1 <= cache.slots


def _starts(cache: Cache, recorded: Samples, most: int) -> list[Feed]:
    """The steps to go on from: one with the shortest past, and others from all over."""
    shortest = min(recorded, key=lambda feed: 0 if cache.is_first(feed) else cache.length(feed))
    return [shortest, *recorded.pick(2 * most - 1)[1::2]][:most]


def step_feeds(cache: Cache, recorded: Samples, step: Run, first: Run | None) -> Iterator[Feed]:
    """What the step is fed in the recorded calls, and at lengths all the way up to the last slot."""
    fed = list[Feed]()

    def answer(feed: Feed) -> Feed:
        fed.clear()
        return cache.answer(feed, lambda given: fed.append(given) or step(given), first)  # type: ignore[func-returns-value]

    for feed in recorded:
        answer(feed)
        yield from fed
    continuation, every = Continuation(cache, recorded), -(-cache.slots // _STEPS_KEPT)
    for number, start in enumerate(_starts(cache, recorded, _RUNS)):
        run = continuation.run_from(cache.started(start, first)[0], number * len(recorded) // _RUNS)
        for _ in itertools.islice(stream(answer, run, state_of(cache)), 1, None):
            if (length := fed[-1][cache.position].item()) % every == number % every or length == cache.slots:
                yield fed[-1]


def exam_feeds(cache: Cache, recorded: Samples, first: Run | None) -> list[Feed]:
    """Runs to the last slot, in which each model is fed its own cache; and then each recorded step by itself."""
    continuation, feeds = Continuation(cache, recorded), list[Feed]()
    for number, start in enumerate(_starts(cache, recorded, 2)):
        run = continuation.run_from(cache.started(start, first)[0], number * len(recorded) // 2)
        feeds += [
            Fresh(next(run)),
            *(feed | {name: _weightless(feed[name]) for name in state_of(cache)} for feed in run),
        ]
    return [*feeds, *map(Fresh, recorded)]


def _weightless(past: np.ndarray) -> np.ndarray:
    """Zeros of its shape that take no memory. The model's own cache takes their place."""
    return np.broadcast_to(np.zeros((), past.dtype), past.shape)

"""Running a decoder whose cache grows on a model of one step, whose cache has a fixed number of slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.lengths.buckets import Axis
from qdqsel.report.wording import count
from qdqsel.runtime.feeds import Feed, Run

ADVICE = (
    "The past's length varies: this is a cache that grows, and the HTP needs one shape. "
    "Pass --cache-length N, with the longest past that you need."
)


class Entry(NamedTuple):
    """One tensor of the cache. The step's output holds only the new entries."""

    input: str
    output: str
    axis: int


class Start(NamedTuple):
    """How a merged decoder takes its first step."""

    flag: str  # the input that is false in it
    computed: Mapping[str, str]  # the outputs that only it makes: the input that takes each in later steps
    placeholders: Mapping[str, Sequence[int]]  # the shapes of the zeros that later steps give instead


def resized(array: np.ndarray, axis: int, size: int, fill: object = 0) -> np.ndarray:
    """Cut or filled up, at the end of the axis."""
    kept = array[(slice(None),) * axis + (slice(size),)]
    rest = np.full((*array.shape[:axis], size - kept.shape[axis], *array.shape[axis + 1 :]), fill, array.dtype)
    return np.concatenate([kept, rest], axis)


@dataclass(frozen=True)
class Cache:
    """The contract between a caller's feeds and the step. docs/caches.md describes it."""

    slots: int
    position: str  # the step's input for the number of slots in use
    entries: Sequence[Entry]
    keys: Sequence[Axis]  # these have a place for each entry of the past, and then for each new token
    tokens: Sequence[Axis]
    by_token: Mapping[str, int] | None = None  # the outputs' axes of tokens. None if it takes only one at a time
    shortest: int = 0  # past that the model takes
    start: Start | None = None

    def length(self, feed: Feed) -> int:
        lengths = {feed[name].shape[axis] for name, _, axis in self.entries}
        if len(lengths) > 1:
            raise QdqselError(
                f"The cache's tensors must be equally long, not {' and '.join(map(str, sorted(lengths)))}."
            )
        return lengths.pop()

    def token_count(self, feed: Feed) -> int:
        return max((feed[name].shape[axis] for name, axis in self.tokens), default=1)

    def is_first(self, feed: Feed) -> bool:
        return self.start is not None and not feed[self.start.flag].all()

    def with_past(self, feed: Feed, length: int) -> Feed:
        """The feed of its first token alone, after a past that is cut or filled up to this length."""
        changed = feed | {name: resized(feed[name], axis, length) for name, _, axis in self.entries}
        for name, axis in self.tokens:
            changed[name] = resized(changed[name], axis, 1)
        return changed | {
            name: resized(changed[name], axis, length + 1, _shown(feed[name])) for name, axis in self.keys
        }

    def started(self, feed: Feed, first: Run | None) -> tuple[Feed, Feed]:
        """The feed as a step with a past takes it, and the outputs that no step gives."""
        if self.start is None or first is None or not self.is_first(feed):
            shapes = self.start.placeholders if self.start else {}
            given = {name: np.zeros(shape, feed[self.entries[0].input].dtype) for name, shape in shapes.items()}
        else:
            given = first(feed)
            feed = feed | {self.start.computed[name]: array for name, array in given.items()}
        empty = {name: resized(feed[name], axis, 0) for name, _, axis in self.entries} if self.is_first(feed) else {}
        return feed | empty | ({self.start.flag: np.ones_like(feed[self.start.flag])} if self.start else {}), given

    def answer(self, feed: Feed, step: Run, first: Run | None = None) -> Feed:
        """What the user's model would return, from one step for each token. `first` starts a merged decoder."""
        (feed, results), answers = self.started(feed, first), []
        self._check(feed, length := self.length(feed), tokens := self.token_count(feed))
        past = {name: feed[name] for name, _, _ in self.entries}
        for token in range(tokens):
            answers.append(step(self._slotted(feed | past, token, length + token)))
            past = {name: np.concatenate([past[name], answers[-1][new]], axis) for name, new, axis in self.entries}
        axes = self.by_token or {}
        joined = {name: np.concatenate([each[name] for each in answers], axis) for name, axis in axes.items()}
        return results | answers[-1] | joined | {new: past[name] for name, new, _ in self.entries}

    def _slotted(self, feed: Feed, token: int, length: int) -> Feed:
        given = feed | {name: resized(feed[name], axis, self.slots) for name, _, axis in self.entries}
        for name, axis in self.tokens:
            given[name] = given[name].take([token], axis)
        for name, axis in self.keys:
            given[name] = resized(resized(given[name], axis, length + 1), axis, self.slots + 1)
        return given | {self.position: np.array([length], np.int32)}

    def _check(self, feed: Feed, length: int, tokens: int) -> None:
        if length + tokens - 1 > self.slots:
            raise QdqselError(
                f"The input is too long: its last token has a past of {length + tokens - 1}, and the cache has "
                f"{self.slots} slots. Shorten it, or write the folder with a larger --cache-length."
            )
        if length < self.shortest or tokens < 1 or (tokens > 1 and self.by_token is None):
            takes = "tokens" if self.by_token is not None else "one token at a time"
            raise QdqselError(f"The model takes {takes}, after a past of {self.shortest} or more. Correct the feed.")
        for axes, size in ((self.tokens, tokens), (self.keys, length + tokens)):
            for each in (each for each in axes if feed[each.input].shape[each.number] != size):
                raise QdqselError(
                    f"The axis {each} must be {size} long, for {count(tokens, 'token')} after a past of {length}."
                )


def _shown(mask: np.ndarray) -> int:
    """What a mask holds for a key that is seen. One that is added to the scores has nothing above zero."""
    return int(mask.dtype.kind != "f" or (mask > 0).any())

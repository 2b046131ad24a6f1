"""The adapter for a decoder whose cache grows: put the past into fixed slots, and append the new entry to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Axis
from qdqsel.runtime.feeds import Feed, Run, State
from qdqsel.runtime.wrapping import Adapter, Values, Wrapper

ADVICE = (
    "The past's length varies: this is a cache that grows, and the HTP needs one shape. "
    "Pass --cache-length N, with the longest past that you need."
)


class Entry(msgspec.Struct, frozen=True):
    """One tensor of the cache. The step's output holds only the new entries."""

    input: str
    output: str
    axis: int


class Start(msgspec.Struct, frozen=True):
    """How a merged decoder takes its first step."""

    flag: str  # the input that is false in it
    computed: Mapping[str, str]  # the outputs that only it makes: the input that takes each in later steps
    placeholders: Mapping[str, Sequence[int]]  # the shapes of the zeros that later steps give instead


@dataclass(frozen=True, eq=False)
class Cache(Adapter):
    """The contract between a caller's feeds and the step, as cache.json holds it. docs/caches.md describes it."""

    slots: int
    position: str  # the step's input for the number of slots in use
    entries: Sequence[Entry]
    keys: Sequence[Axis]  # these have a place for each entry of the past, and then for each new token
    tokens: Sequence[Axis]
    by_token: Mapping[str, int] | None = None  # the outputs' axes of tokens. None if it takes only one at a time
    shortest: int = 0  # past that the model takes
    start: Start | None = None
    other_state: Mapping[str, str] = field(default_factory=dict)  # inputs of one size, and the outputs that feed them
    takes_padding: bool = True  # or else each mask of the keys must be all ones
    unchanging: Sequence[str] = ()  # the large inputs that stay the same through a sequence. Version 1 has none

    @property
    def pasts(self) -> list[Axis]:
        return [Axis(each.input, each.axis) for each in self.entries]

    @property
    def state(self) -> State:
        return {each.input: each.output for each in self.entries}

    @property
    def fed_back(self) -> State:
        """All that one call hands on to the next."""
        return {**self.state, **self.other_state}

    @property
    def step_sizes(self) -> dict[Axis, int]:
        """The step's size along each axis that varies from call to call."""
        sizes = ((self.tokens, 1), (self.keys, self.slots + 1), (self.pasts, self.slots))
        return {axis: size for axes, size in sizes for axis in axes}

    def is_first(self, feed: Feed) -> bool:
        return self.start is not None and not feed[self.start.flag].all()

    def length(self, feed: Feed) -> int:
        """The length of a feed's past. That of a first step is only a placeholder."""
        return 0 if self.is_first(feed) else self.pasts[0].length(feed)

    def token_count(self, feed: Feed) -> int:
        return max((axis.length(feed) for axis in self.tokens), default=1)

    def fits(self, feed: Feed) -> bool:
        return self.length(feed) + self.token_count(feed) - 1 <= self.slots

    def enter(self, w: Wrapper, given: Values) -> Values:
        def length_of(axis: Axis) -> ir.Value:
            return w.length(given[axis.input], axis.number)

        past = length_of(self.pasts[0])
        too_long = (
            f"The input is too long: the cache has {self.slots} slots. Shorten the past, or raise --cache-length."
        )
        checks = [(w.op("LessOrEqual", past, self.slots), too_long)]
        checks.append((w.op("GreaterOrEqual", past, self.shortest), f"The past must hold {self.shortest} or more."))
        for axes, length, rule in (
            (self.pasts[1:], past, f"as long as {self.pasts[0]}"),
            (self.tokens, 1, "1 long, since the model takes one token at a time"),
            (self.keys, w.op("Add", past, 1), "as long as the past and the new token together"),
        ):
            checks += [(w.op("Equal", length_of(axis), length), f"The axis {axis} must be {rule}.") for axis in axes]
        for axis in () if self.takes_padding else self.keys:
            least = w.op("ReduceMin", w.cast(given[axis.input], ir.DataType.INT64), keepdims=0)
            checks.append((w.op("Greater", least, w.op("Mul", past, 0)), f"The mask {axis.input} must be all ones."))
        for holds, message in checks:  # each waits for the last, so that the first to fail is the one that is reported
            past = w.checked(past, w.op("And", holds, w.op("Equal", past, past)), message)
        slotted = {self.position: w.cast(past, ir.DataType.INT32)}
        for axis, size in self.step_sizes.items():
            slotted[axis.input] = w.resized((given | slotted)[axis.input], axis.number, size)
        return slotted

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        pairs = ((each, given[each.input], results[each.output]) for each in self.entries)
        return {each.output: w.op("Concat", past, new, axis=each.axis, dtype=past.dtype) for each, past, new in pairs}

    def by_tokens(self, step: Run, feed: Feed) -> Feed:
        """Answer a prompt, with one step for each of its tokens."""
        count = self.token_count(feed)
        if count < 2 or self.by_token is None:  # the step refuses what it cannot take
            return step(feed)
        answers, computed = list[Feed](), self.start.computed if self.start and self.is_first(feed) else {}
        for token in range(count):
            given = dict(feed)
            for axis in self.tokens:
                given |= axis.part(given, token, token + 1)
            for axis in self.keys:
                given |= axis.part(given, 0, token + 1 - count or None)
            answers.append(step(given))
            feed = feed | {name: answers[-1][present] for name, present in self.fed_back.items()}
            feed |= {taker: answers[0][name] for name, taker in computed.items()}
            feed |= {self.start.flag: np.ones_like(feed[self.start.flag])} if self.start else {}
        joined = {name: np.concatenate([each[name] for each in answers], axis) for name, axis in self.by_token.items()}
        return answers[-1] | joined | {name: answers[0][name] for name in computed}

    def with_past(self, feed: Feed, length: int) -> Feed:
        """A sample of the feed's first token alone, after a past that is cut or filled up to this length."""
        changed = dict(feed)
        for axes, size in ((self.pasts, length), (self.tokens, 1), (self.keys, length + 1)):
            for axis in axes:
                kept = axis.part(changed, 0, size)[axis.input]
                widths = [(0, (size - have) * (n == axis.number)) for n, have in enumerate(kept.shape)]
                fill = _shown(feed[axis.input]) if axes is self.keys else 0
                changed[axis.input] = np.pad(kept, widths, constant_values=fill)
        return changed


def _shown(mask: np.ndarray) -> int:
    """What a mask holds for a key that is seen. One that is added to the scores has nothing above zero."""
    return int(mask.dtype.kind != "f" or (mask > 0).any())

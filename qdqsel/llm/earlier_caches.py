"""The caches of bundles of formats 1 and 2."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from qdqsel.llm.cache import KVCache
from qdqsel.llm.config import Config
from qdqsel.llm.graphs import past_names
from qdqsel.llm.rope import rotation
from qdqsel.runtime.feeds import Feed

_MASKED = -100.0  # hides a token, and unlike float-min leaves the scores their precision


def _token_axis(name: str) -> int:
    return 2 if name.startswith("key") else 1


class Format1Cache:
    """One store, laid out anew for each call, whose past is `tokens` short. Its methods are those of `KVCache`."""

    def __init__(self, first: Feed, config: Config, context: int) -> None:
        self.context, self._config = context, config
        self.length = self.position = 1  # tokens held, and tokens seen
        self._store = {name: np.repeat(array, context, _token_axis(name)) for name, array in first.items()}

    def _view(self, name: str) -> np.ndarray:
        return np.moveaxis(self._store[name], _token_axis(name), 0)

    def takes(self, chunk: int) -> int:
        """A whole chunk, until its padding would push real tokens out of view."""
        return chunk if self.length + chunk <= self.context else 0

    def rewind(self, position: int) -> None:
        self.length = self.position = position if self.position == self.length else 1

    def feed(self, tokens: int) -> Feed:
        room = self.context - tokens
        held = min(self.length, room)
        slots = np.r_[0, self.length - held + 1 : self.length, np.zeros(room - held, int)]
        visible = np.hstack([np.broadcast_to(np.arange(room) < held, (tokens, room)), np.tri(tokens, dtype=bool)])
        past = {f"past_{name}": array.take(slots, _token_axis(name)) for name, array in self._store.items()}
        return (
            past
            | rotation(self._config.frequencies, self.position + np.arange(tokens))
            | {"mask": np.where(visible, 0, _MASKED).astype(np.float32)}
        )

    def append(self, outputs: Feed, count: int) -> None:
        dropped = max(self.length + count - self.context, 0)
        end = self.length - dropped
        for name in self._store:
            view = self._view(name)
            view[1:end] = view[1 + dropped : self.length].copy()
            view[end : end + count] = np.moveaxis(outputs[name], _token_axis(name), 0)[:count]
        self.length, self.position = end + count, self.position + count


class Format2Cache(KVCache):
    """Each head's keys and values are inputs of their own."""

    @staticmethod
    def _inputs(layer: int, keys: np.ndarray, values: np.ndarray) -> Iterable[tuple[str, np.ndarray]]:
        stores = zip(past_names(layer), (keys, values))
        return [(f"{name}_{head}", each) for name, store in stores for head, each in enumerate(store)]

    def takes(self, chunk: int) -> int:
        return chunk

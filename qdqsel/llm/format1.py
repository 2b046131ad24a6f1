"""The cache of a bundle of format 1, whose graphs take all heads in one tensor, and a past that is `tokens` short."""

from __future__ import annotations

import numpy as np

from qdqsel.llm.config import Config
from qdqsel.runtime.feeds import Feed

_MASKED = -100.0  # hides a token, and unlike float-min leaves the scores their precision


def _token_axis(name: str) -> int:
    return 2 if name.startswith("key") else 1


class Format1Cache:
    """One store, laid out anew for each call. Its methods are those of `KVCache`."""

    def __init__(self, first: Feed, config: Config, context: int) -> None:
        self.context, self._config = context, config
        self.length = self.position = 1  # tokens held, and tokens seen
        self._store = {name: np.repeat(array, context, _token_axis(name)) for name, array in first.items()}

    def _view(self, name: str) -> np.ndarray:
        return np.moveaxis(self._store[name], _token_axis(name), 0)

    def takes(self, tokens: int) -> bool:
        """Whether a call of this many tokens fits: not once padding would push real tokens out of view."""
        return self.length + tokens <= self.context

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
            | self._config.rotation(self.position + np.arange(tokens))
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

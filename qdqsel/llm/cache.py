"""The KV cache: one store, laid out on demand for a graph of either length."""

from __future__ import annotations

import numpy as np

from qdqsel.llm.graphs import cache_names, token_axis
from qdqsel.runtime.feeds import Feed

MASKED = -100.0  # hides a token, and unlike float-min leaves the scores their precision


class KVCache:
    """The first token and the latest ones. Attention leans on the first, so the window slides past the rest."""

    def __init__(self, first: Feed, context: int) -> None:
        self.context = context
        self.length = self.position = 1  # tokens held, and tokens seen
        self._store = {name: np.repeat(array, context, token_axis(name)) for name, array in first.items()}

    def _view(self, name: str) -> np.ndarray:
        return np.moveaxis(self._store[name], token_axis(name), 0)

    def feed(self, tokens: int) -> Feed:
        """The past and the mask, for a graph that takes this many tokens."""
        room = self.context - tokens
        held = min(self.length, room)
        slots = np.r_[0, self.length - held + 1 : self.length, np.zeros(room - held, int)]
        visible = np.hstack([np.broadcast_to(np.arange(room) < held, (tokens, room)), np.tri(tokens, dtype=bool)])
        past = {cache_names(name).past: array.take(slots, token_axis(name)) for name, array in self._store.items()}
        return past | {"mask": np.where(visible, 0, MASKED).astype(np.float32)}

    def append(self, outputs: Feed, count: int) -> None:
        """Keep the first `count` of a call's tokens. The rest were padding."""
        dropped = max(self.length + count - self.context, 0)
        end = self.length - dropped
        for name in self._store:
            view = self._view(name)
            view[1:end] = view[1 + dropped : self.length].copy()
            view[end : end + count] = np.moveaxis(outputs[name], token_axis(name), 0)[:count]
        self.length, self.position = end + count, self.position + count

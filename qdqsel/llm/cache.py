"""The KV cache. The graphs read it where it lies, so a call costs the host only the new tokens."""

from __future__ import annotations

from typing import Any

import numpy as np

from qdqsel.llm.config import Config
from qdqsel.llm.graphs import new_names, past_names
from qdqsel.runtime.feeds import Feed


class KVCache:
    """The first token, and a ring of the latest ones. Attention leans on the first, so it is never dropped."""

    def __init__(self, first: Feed, config: Config, slots: int, window: int | None = None) -> None:
        """Start a cache.

        `first` has the first token's keys and values, for some layers. A token sees `window` of them.
        """
        self._config, self._window, self._ring = config, window or slots, slots - 1
        layers = [layer for layer in range(config.layers) if new_names(layer)[0] in first]
        self._names = [[new_names(layer)[side] for layer in layers] for side in (0, 1)]
        dtype, heads = np.result_type(np.uint8, *first.values()), (len(layers), config.kv_heads)
        keys, values = (
            np.empty((*heads, config.head_dim, slots), dtype),
            np.empty((*heads, slots, config.head_dim), dtype),
        )
        self._by_token = (keys.transpose(0, 3, 1, 2), values.transpose(0, 2, 1, 3))
        self._past = {
            name: store[n, head]
            for n, layer in enumerate(layers)
            for head in range(config.kv_heads)
            for name, store in zip(past_names(layer, head), (keys, values))
        }
        self._write(first, slice(None), slice(1))  # an unused slot is hidden, and must hold an ordinary key
        self._positions, self.position = np.full(slots, -self._window), 1  # of each slot's token, and of the next

    def _write(self, outputs: Feed, slots: Any, tokens: slice) -> None:
        for store, names in zip(self._by_token, self._names):
            if names:
                store[:, slots] = np.array([outputs[name] for name in names])[:, tokens]

    def takes(self, tokens: int) -> bool:
        return True

    def feed(self, tokens: int, position: int | None = None) -> Feed:
        """All that a graph of this many tokens reads, but the tokens."""
        positions = (self.position if position is None else position) + np.arange(tokens)
        ages = positions[:, None] - np.concatenate([self._positions, positions])
        hidden = (ages < 0) | (ages >= self._window - 1)
        hidden[:, 0] = False
        mask = hidden.repeat(self._config.heads // self._config.kv_heads, 0).astype(np.float32)
        return (
            self._past
            | {name: each[:, None] for name, each in self._config.rotation(positions).items()}
            | {"mask": mask}
        )

    def append(self, outputs: Feed, count: int) -> None:
        """Keep the first `count` of a call's tokens. The rest were padding."""
        positions = self.position + np.arange(count)
        slots = 1 + (positions - 1) % self._ring
        self._write(outputs, slots, slice(count))
        self._positions[slots], self.position = positions, self.position + count

    def rewind(self, position: int) -> None:
        """Forget the tokens from this position on, or all if the ring has lost some before it."""
        self.position = position if self.position <= self._window else 1
        self._positions[self._positions >= self.position] = -self._window

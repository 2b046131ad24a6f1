"""The KV cache. The graphs read it where it lies, so a call costs the host only the new tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from qdqsel.llm.config import Config
from qdqsel.llm.graphs import new_names, past_names
from qdqsel.llm.rope import rotation
from qdqsel.runtime.feeds import Feed


class KVCache:
    """The first token, and a ring of the latest ones. Attention leans on the first, so it is never dropped."""

    def __init__(self, first: Feed, config: Config, slots: int, context: int | None = None) -> None:
        """Start a cache from the first token's keys and values, for some layers. A token sees `context` tokens."""
        self._config, self._context, self._ring = config, context or slots, slots - 1
        layers = [layer for layer in range(config.layers) if new_names(layer)[0] in first]
        self._names = [[new_names(layer)[side] for layer in layers] for side in (0, 1)]
        dtype, heads = np.result_type(np.uint8, *first.values()), (len(layers), config.kv_heads)
        keys, values = (np.empty((*heads, *axes), dtype) for axes in itertools.permutations((config.head_dim, slots)))
        self._by_token = (keys.transpose(0, 3, 1, 2), values.transpose(0, 2, 1, 3))
        self._past = dict(itertools.chain(*map(self._inputs, layers, keys, values)))
        self._write(first, slice(None), slice(1))  # an unused slot is hidden, but calibration sees its scores
        self._positions, self.position = np.full(slots, -self._context), 1  # of each slot's token, and of the next

    @staticmethod
    def _inputs(layer: int, keys: np.ndarray, values: np.ndarray) -> Iterable[tuple[str, np.ndarray]]:
        return zip(past_names(layer), (keys.reshape(1, *values.shape), values[None]))

    def _write(self, outputs: Feed, slots: Any, tokens: slice) -> None:
        for store, names in zip(self._by_token, self._names):
            if names:
                store[:, slots] = np.array([outputs[name] for name in names])[:, tokens]

    def takes(self, chunk: int) -> int:
        """How many tokens of a prompt go into the next call, or 0 if they must go one at a time.

        The first token counts towards the first chunk, as in onnxruntime-genai, so that both give the same bits.
        """
        return chunk - (self.position == 1)

    def feed(self, tokens: int, position: int | None = None) -> Feed:
        """All that a graph of this many tokens reads, but the tokens."""
        positions = (self.position if position is None else position) + np.arange(tokens)
        ages = positions[:, None] - np.concatenate([self._positions, positions])
        hidden = (ages < 0) | (ages >= self._context - 1)
        hidden[:, 0], ages[:, 0] = False, positions
        feed, queries = self._past.copy(), self._config.heads // self._config.kv_heads
        for suffix, frequencies, window in self._config.views:
            feed |= {name + suffix: each[:, None] for name, each in rotation(frequencies, positions).items()}
            feed[f"mask{suffix}"] = (hidden | (ages >= window)).repeat(queries, 0).astype(np.float32)
        return feed

    def append(self, outputs: Feed, count: int) -> None:
        """Keep the first `count` of a call's tokens. The rest were padding."""
        positions = self.position + np.arange(count)
        slots = 1 + (positions - 1) % self._ring
        self._write(outputs, slots, slice(count))
        self._positions[slots], self.position = positions, self.position + count

    def rewind(self, position: int) -> None:
        """Forget the tokens from this position on, or all if the ring has lost some before it."""
        self.position = position if self.position <= self._context else 1
        self._positions[self._positions >= self.position] = -self._context

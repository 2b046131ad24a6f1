"""A checkpoint as a row of blocks, with weights that compute the same and round better.

A block is a layer, or a slice of the output head. Every matrix is [inputs, outputs].
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qdqsel.llm.checkpoint import EMBEDDINGS, Checkpoint
from qdqsel.llm.config import Config

_HEAD_WEIGHTS = 32 << 20  # in one slice, which keeps a large vocabulary from filling the memory, or a part
_CACHE_HEADROOM = 1.05  # 8 bits can spare little
Weights = dict[str, np.ndarray]


class Block(NamedTuple):
    name: str
    reads: str
    writes: str
    weights: Weights
    layer: int | None = None  # None for a slice of the head


def _orthogonal(size: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(size).standard_normal((size, size)))[0].astype(np.float32)


def _normed(x: np.ndarray, config: Config) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + config.epsilon)


def head_slices(config: Config) -> list[slice]:
    number = math.ceil(config.vocabulary * config.hidden / _HEAD_WEIGHTS)
    size = math.ceil(config.vocabulary / number)
    return [slice(start, min(start + size, config.vocabulary)) for start in range(0, config.vocabulary, size)]


class Rotated:
    """The residual stream is turned by a random rotation, which spreads its few large channels over all.

    An RMS norm without weights does not notice, so each norm's weights go into the matrices after it.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self._turn, self._turn_values = _orthogonal(self.config.hidden), _orthogonal(self.config.head_dim)

    def _rows(self, name: str, rows: slice) -> np.ndarray:
        return self.checkpoint.read(name, (self.config.vocabulary, self.config.hidden), rows)

    def embeddings(self, dtype: type = np.float16) -> np.ndarray:
        parts = (self._rows(EMBEDDINGS, rows) @ self._turn for rows in head_slices(self.config))
        return np.concatenate([each.astype(dtype) for each in parts])

    def head(self) -> Iterator[Block]:
        config = self.config
        into = self.checkpoint.read("model.norm.weight", (config.hidden,))[:, None] * self._turn
        for number, rows in enumerate(head_slices(config)):
            weight = into.T @ self._rows(EMBEDDINGS if config.tied else "lm_head.weight", rows).T
            yield Block(f"head.{number}", f"x_{config.layers}", f"logits_{number}", {"head": weight})

    def layer(self, number: int, seen: np.ndarray) -> Block:
        """One layer's block. `seen` holds rows of its input, by which the keys and values are brought into ±1."""
        config, prefix, weights = self.config, f"model.layers.{number}", Weights()
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def read(name: str, *shape: int) -> np.ndarray:
            return self.checkpoint.read(f"{prefix}.{name}", shape)

        for module, norm, readers, writer, width in (
            ("self_attn", "input", {"q": queries, "k": keys, "v": keys}, "o", queries),
            ("mlp", "post_attention", {"gate": config.inner, "up": config.inner}, "down", config.inner),
        ):
            into = read(f"{norm}_layernorm.weight", config.hidden)[:, None] * self._turn
            for name, size in (*readers.items(), (writer, config.hidden)):
                stored = f"{module}.{name}_proj"
                if name == writer:
                    weights[name] = read(f"{stored}.weight", size, width).T @ self._turn
                else:
                    weights[name] = into.T @ read(f"{stored}.weight", size, config.hidden).T
                if f"{prefix}.{stored}.bias" in self.checkpoint:
                    bias = read(f"{stored}.bias", size)
                    weights[f"{name}.bias"] = bias @ self._turn if name == writer else bias
        for name in "qk" if config.qk_norm else ():
            weights[f"{name}.norm"] = read(f"self_attn.{name}_norm.weight", config.head_dim)
        self._fit_keys(weights, _normed(seen, config))
        self._fit_values(weights, _normed(seen, config))
        return Block(prefix, f"x_{number}", f"x_{number + 1}", weights, number)

    def _heads(self, weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
        return (x @ weights[name] + weights.get(f"{name}.bias", 0)).reshape(len(x), -1, self.config.head_dim)

    def _fit_keys(self, weights: Weights, x: np.ndarray) -> None:
        """RoPE turns pairs of channels. Each is scaled by its greatest length, and its queries the other way."""
        config, keys = self.config, self._heads(weights, "k", x)
        keys = _normed(keys, config) * weights["k.norm"] if config.qk_norm else keys
        lengths = np.hypot(*np.split(keys, 2, axis=-1)).max(0)
        reach = np.tile(np.maximum(lengths, lengths.max() / 1000 + 1e-9), 2) * _CACHE_HEADROOM
        for name, factors in (
            ("k", 1 / reach),
            ("q", reach.repeat(config.heads // config.kv_heads, 0) / math.sqrt(config.head_dim)),
        ):
            if config.qk_norm:
                weights[f"{name}.norm"] = weights[f"{name}.norm"] * factors
            else:
                weights |= {each: weights[each] * factors.ravel() for each in weights.keys() & {name, f"{name}.bias"}}

    def _fit_values(self, weights: Weights, x: np.ndarray) -> None:
        """Bring the values into ±1. Each head's values are turned and scaled, and the output's matrix undoes that."""
        config, turn = self.config, self._turn_values
        reach = (abs(self._heads(weights, "v", x) @ turn).max((0, 2))[:, None] + 1e-9) * _CACHE_HEADROOM
        for name in weights.keys() & {"v", "v.bias"}:
            by_head = weights[name].reshape(-1, config.kv_heads, config.head_dim)
            weights[name] = (by_head @ turn / reach).reshape(weights[name].shape)
        rows = weights["o"].reshape(config.kv_heads, -1, config.head_dim, config.hidden)
        weights["o"] = (turn.T @ rows * reach[..., None, None]).reshape(weights["o"].shape)

"""A checkpoint as a row of blocks, with weights that compute the same and round better.

A block is a layer, or a slice of the output head. Every matrix is [inputs, outputs].
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from qdqsel.llm.checkpoint import Checkpoint
from qdqsel.llm.config import Config
from qdqsel.llm.rope import paired_order

_HEAD_WEIGHTS = 32 << 20  # in one slice, which keeps a large vocabulary from filling the memory, or a part
_CACHE_HEADROOM = 1.05  # 8 bits can spare little
_LARGEST_HADAMARD = 256
_EMBEDDINGS, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MODULES = {"self_attn": (("q", "k", "v"), "o"), "mlp": (("gate", "up"), "down")}  # their first and last matrices
Weights = dict[str, np.ndarray]


class Block(NamedTuple):
    name: str
    reads: str
    writes: str
    weights: Weights
    layer: int | None = None  # None for a slice of the head


def _orthogonal(size: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(size).standard_normal((size, size)))[0].astype(np.float32)


def _hadamard(size: int) -> np.ndarray:
    """An orthogonal matrix that rounds without error, since its entries differ only in sign. `size` is a power of 2."""
    rows = np.arange(size)
    signs = np.random.default_rng(size).integers(2, size=(size, 1)) + np.bitwise_count(rows[:, None] & rows)
    return ((-1.0) ** signs / math.sqrt(size)).astype(np.float32)


def _normed(x: np.ndarray, config: Config) -> np.ndarray:
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + config.epsilon)


def head_slices(config: Config) -> list[slice]:
    number = math.ceil(config.vocabulary * config.hidden / _HEAD_WEIGHTS)
    size = math.ceil(config.vocabulary / number)
    return [slice(start, min(start + size, config.vocabulary)) for start in range(0, config.vocabulary, size)]


def matrix_shapes(config: Config) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each of a layer's matrices."""
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    widths = {"q": queries, "k": keys, "v": keys, "gate": config.inner, "up": config.inner}
    readers = {name: (config.hidden, width) for name, width in widths.items()}
    return readers | {"o": (queries, config.hidden), "down": (config.inner, config.hidden)}


def block_weights(config: Config) -> list[int]:
    """How many weights each block has: the layers, and then the slices of the head."""
    layer = sum(map(math.prod, matrix_shapes(config).values()))
    return [layer] * config.layers + [(rows.stop - rows.start) * config.hidden for rows in head_slices(config)]


class Rotated:
    """The residual stream is turned by a random rotation, which spreads its few large channels over all.

    An RMS norm without weights does not notice, so each norm's weights go into the matrices after it. Where a norm
    follows a module, no matrix comes after it, and the graph turns its result by a small Hadamard matrix.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self._family, self._factors = checkpoint.architecture.family, checkpoint.architecture.factors
        hidden, self._turn_values = self.config.hidden, _orthogonal(self.config.head_dim)
        self._small_turn = _hadamard(math.gcd(hidden, _LARGEST_HADAMARD))
        repeats = np.eye(hidden // len(self._small_turn), dtype=np.float32)
        self._turn = np.kron(repeats, self._small_turn) if self._family.output_norms else _orthogonal(hidden)

    def _rows(self, name: str, tied_to: str, rows: slice) -> np.ndarray:
        """Rows of the embeddings or the head. As in transformers, a tie only stands in for one that is not stored."""
        stored = tied_to if self.config.tied and name not in self.checkpoint else name
        return self.checkpoint.read(stored, (self.config.vocabulary, self.config.hidden), rows)

    def _norm(self, name: str, size: int) -> np.ndarray:
        return self.checkpoint.read(f"{name}.weight", (size,)) + self._family.norm_offset

    def embeddings(self, dtype: type = np.float16) -> np.ndarray:
        turn = self._turn * self._factors.embeddings
        parts = (self._rows(_EMBEDDINGS, _HEAD, rows) @ turn for rows in head_slices(self.config))
        return np.concatenate([each.astype(dtype) for each in parts])

    def head(self, number: int) -> Block:
        config = self.config
        into = self._norm("model.norm", config.hidden)[:, None] * self._turn * self._factors.logits
        weight = into.T @ self._rows(_HEAD, _EMBEDDINGS, head_slices(config)[number]).T
        return Block(f"head.{number}", f"x_{config.layers}", f"logits_{number}", {"head": weight})

    def layer(self, number: int, seen: np.ndarray) -> Block:
        """One layer's block. `seen` holds rows of its input, by which the keys and values are brought into ±1."""
        config, family, prefix, weights = self.config, self._family, f"model.layers.{number}", Weights()
        for side, (module, (readers, writer)) in enumerate(_MODULES.items()):
            into = self._norm(f"{prefix}.{family.input_norms[side]}", config.hidden)[:, None] * self._turn
            for name in readers:
                weights |= self._linear(f"{prefix}.{module}", name)
                weights[name] = into.T @ weights[name]
            last = self._linear(f"{prefix}.{module}", writer)
            if family.output_norms:
                norm = self._norm(f"{prefix}.{family.output_norms[side]}", config.hidden)
                weights |= last | {f"{writer}.norm": norm, f"{writer}.turn": self._small_turn}
            else:
                weights |= {name: each @ (self._turn * self._factors.residuals) for name, each in last.items()}
        for name in "qk" if config.qk_norm else ():
            weights[f"{name}.norm"] = self._norm(f"{prefix}.self_attn.{name}_norm", config.head_dim)
        seen = _normed(seen, config)
        self._pair_channels(weights)
        self._fit_keys(weights, seen)
        self._fit_values(weights, seen)
        return Block(prefix, f"x_{number}", f"x_{number + 1}", weights, number)

    def _linear(self, module: str, name: str) -> Weights:
        """One matrix, and its bias if it has one, also where several are stored as one."""
        shapes, fused = matrix_shapes(self.config), self._family.fused
        together = [each for each in fused if fused[each] == fused.get(name)] or [name]
        ends = dict(zip(together, itertools.accumulate(shapes[each][1] for each in together)))
        (inputs, outputs), total = shapes[name], ends[together[-1]]
        stored, rows = f"{module}.{fused.get(name, name)}_proj", slice(ends[name] - outputs, ends[name])
        found = {name: self.checkpoint.read(f"{stored}.weight", (total, inputs), rows).T}
        if f"{stored}.bias" in self.checkpoint:
            found[f"{name}.bias"] = self.checkpoint.read(f"{stored}.bias", (total,), rows)
        return found

    def _pair_channels(self, weights: Weights) -> None:
        order = paired_order(self.config.frequencies)
        for name in weights.keys() & {f"{side}{kind}" for side in "qk" for kind in ("", ".bias", ".norm")}:
            weights[name] = weights[name].reshape(-1, len(order)).take(order, 1).reshape(weights[name].shape)

    def _heads(self, weights: Weights, name: str, x: np.ndarray) -> np.ndarray:
        return (x @ weights[name] + weights.get(f"{name}.bias", 0)).reshape(len(x), -1, self.config.head_dim)

    def _fit_keys(self, weights: Weights, x: np.ndarray) -> None:
        """Bring the keys into ±1. A pair that RoPE turns is scaled by its greatest length, and its queries back."""
        config, keys = self.config, self._heads(weights, "k", x)
        keys = _normed(keys, config) * weights["k.norm"] if config.qk_norm else keys
        lengths = np.hypot(*np.split(keys, 2, axis=-1)).max(0)
        reach = np.tile(np.maximum(lengths, lengths.max() / 1000 + 1e-9), 2) * _CACHE_HEADROOM
        gains = np.where(np.tile(config.frequencies, 2), self.checkpoint.architecture.rope_gain**2, 1)
        scales = (gains * (self._factors.scores or config.head_dim**-0.5)).astype(np.float32)
        for name, factors in (("k", 1 / reach), ("q", reach.repeat(config.heads // config.kv_heads, 0) * scales)):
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

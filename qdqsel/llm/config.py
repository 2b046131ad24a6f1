"""A decoder's architecture, read from a checkpoint's config.json."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qdqsel.errors import QdqselError

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# What the graphs do. A checkpoint that sets one of these to anything else is refused.
_ASSUMED = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    epsilon: float
    qk_norm: bool
    tied: bool
    positions: int
    frequencies: Sequence[float]  # RoPE's, in radians a token
    inner: int = 0  # the feed-forward width, which bundles of format 1 do not record

    def rotation(self, positions: np.ndarray) -> dict[str, np.ndarray]:
        """RoPE is x·cos + swap_halves(x)·sin, with the sign folded into sin."""
        angles = np.outer(positions, self.frequencies)
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        return {"cos": np.hstack([cos, cos]), "sin": np.hstack([-sin, sin])}


def _refuse(setting: str, value: object, supported: object) -> QdqselError:
    return QdqselError(f"The checkpoint has {setting} = {value!r}, which is not supported. Use one with {supported}.")


def _frequencies(raw: Mapping[str, Any], head_dim: int) -> list[float]:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _refuse("partial_rotary_factor", rope["partial_rotary_factor"], "1")
    frequencies = float(rope.get("rope_theta", raw.get("rope_theta", 10000))) ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":  # long waves are slowed, short ones kept, and those between blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise _refuse("the RoPE type", kind, "default, linear or llama3 RoPE")
    return frequencies.tolist()


def read_config(raw: Mapping[str, Any]) -> Config:
    family = raw.get("model_type")
    if family not in _FAMILIES:
        raise _refuse("model_type", family, ", ".join(_FAMILIES))
    for setting, value in _ASSUMED.items():
        if raw.get(setting) not in (value, None):
            raise _refuse(setting, raw[setting], f"{setting} = {value!r}")
    if others := set(raw.get("layer_types") or ()) - {"full_attention"}:
        raise _refuse("layer_types", sorted(others), "full attention in every layer")
    try:
        hidden, heads = int(raw["hidden_size"]), int(raw["num_attention_heads"])
        head_dim = int(raw.get("head_dim") or (128 if family == "qwen3" else hidden // heads))
        window = raw.get("sliding_window", 4096) if family == "mistral" else None  # within it, attention is full
        return Config(
            layers=int(raw["num_hidden_layers"]),
            hidden=hidden,
            heads=heads,
            kv_heads=int(raw.get("num_key_value_heads") or heads),
            head_dim=head_dim,
            vocabulary=int(raw["vocab_size"]),
            epsilon=float(raw.get("rms_norm_eps", 1e-6)),
            qk_norm=family == "qwen3",
            tied=bool(raw.get("tie_word_embeddings", False)),
            positions=min(int(raw.get("max_position_embeddings", 2048)), window or sys.maxsize),
            frequencies=_frequencies(raw, head_dim),
            inner=int(raw["intermediate_size"]),
        )
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise QdqselError(f"The checkpoint's config.json lacks a valid {error}. Download it again.") from None

"""Rotary positions, as a config.json describes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.llm.families import Raw

FULL, WINDOWED = "full_attention", "sliding_attention"


class Rope(NamedTuple):
    frequencies: list[float]  # in radians a token, for each pair of channels. Those that do not turn have 0
    gain: float  # on the channels that turn


def unsupported(setting: str, value: object, supported: object) -> QdqselError:
    return QdqselError(f"The checkpoint has {setting} = {value!r}, which is not supported. Use one with {supported}.")


def _llama3(rope: Raw, frequencies: np.ndarray, context: int) -> Rope:
    """Long waves are slowed, short ones kept, and those between blended."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clip(0, 1)
    return Rope(list(frequencies * (kept + (1 - kept) / rope["factor"])), 1)


def _longrope(rope: Raw, frequencies: np.ndarray, context: int) -> Rope:
    """Apply longrope's short factors. A change to the long ones, in mid-text, would void all cached keys."""
    trained = rope["original_max_position_embeddings"]
    if context > trained:
        raise QdqselError(
            f"This model changes its rotary positions once a text has over {trained:,} tokens, which a compiled graph "
            f"cannot follow. Use --context {trained} or less."
        )
    stretch = max(rope.get("factor") or rope["max_position_embeddings"] / trained, 1)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(trained))
    return Rope(list(frequencies / rope["short_factor"]), gain)


_KINDS: dict[str, Callable[[Raw, np.ndarray, int], Rope]] = {
    "default": lambda rope, frequencies, context: Rope(list(frequencies), 1),
    "linear": lambda rope, frequencies, context: Rope(list(frequencies / rope["factor"]), 1),
    "llama3": _llama3,
    "longrope": _longrope,
    "su": _longrope,  # its first name
}


def _settings(raw: Raw, layer_type: str) -> Raw:
    """RoPE's settings for one type of layer, from any of the places where transformers has kept them."""
    if layer_type == WINDOWED and "rope_local_base_freq" in raw:
        return {"rope_theta": raw["rope_local_base_freq"], **(raw.get("rope_parameters") or {}).get(WINDOWED, {})}
    given: Any = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    trained = {key: raw[key] for key in ("original_max_position_embeddings",) if key in raw}
    return {**raw, **given.get(layer_type, given), **trained}


def read_rope(raw: Raw, layer_type: str, head_dim: int, context: int) -> Rope:
    rope = _settings(raw, layer_type)
    kind, turning = rope.get("rope_type", rope.get("type", "default")), rope.get("partial_rotary_factor") or 1
    if kind not in _KINDS:
        raise unsupported("the RoPE type", kind, "default, linear, llama3 or longrope RoPE")
    channels = int(head_dim * turning)
    found = _KINDS[kind](rope, float(rope["rope_theta"]) ** -(np.arange(0, channels, 2) / channels), context)
    return found._replace(frequencies=np.pad(found.frequencies, (0, (head_dim - channels) // 2)).tolist())


def rotation(frequencies: Sequence[float], positions: np.ndarray) -> dict[str, np.ndarray]:
    """RoPE is x·cos + swap_halves(x)·sin, with the sign folded into sin."""
    angles = np.outer(positions, frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    return {"cos": np.hstack([cos, cos]), "sin": np.hstack([-sin, sin])}


def paired_order(frequencies: Sequence[float]) -> np.ndarray:
    """An order of a head's channels in which each lies half a head from its partner, also if only some turn."""
    pairs, turning = len(frequencies), np.count_nonzero(frequencies)
    return np.hstack([np.arange(2 * turning).reshape(2, -1), np.arange(2 * turning, 2 * pairs).reshape(2, -1)]).ravel()

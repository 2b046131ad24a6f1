"""A decoder's architecture, read from a checkpoint's config.json."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qdqsel.errors import QdqselError
from qdqsel.llm.families import FAMILIES, Factors, Family, Raw
from qdqsel.llm.rope import FULL, WINDOWED, read_rope, unsupported

_DEFAULTS = {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048, "rope_theta": 10000, "hidden_act": "silu"}
SILU, GELU = "silu", "gelu_pytorch_tanh"
# What the graphs do. A checkpoint that sets one of these to anything else is refused.
_ASSUMED = {
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "quantization_config": None,
}


class View(NamedTuple):
    """How a layer sees the past. The host makes a cos, a sin and a mask for each view."""

    suffix: str  # of those inputs' names
    frequencies: Sequence[float]
    window: float


@dataclass(frozen=True)
class Config:
    """The fields that have defaults are those which earlier bundles do not record."""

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
    inner: int = 0  # the feed-forward width
    activation: str = SILU
    window: int = 0
    windowed_layers: Sequence[int] = ()
    windowed_frequencies: Sequence[float] = ()
    layers_without_rope: Sequence[int] = ()

    def view(self, layer: int) -> View:
        if layer in self.windowed_layers:
            return View("_windowed", self.windowed_frequencies, self.window)
        return View("", self.frequencies, math.inf)

    @functools.cached_property
    def views(self) -> list[View]:
        return list({view.suffix: view for view in map(self.view, range(self.layers))}.values())


class Architecture(NamedTuple):
    """All that config.json says: what a bundle keeps, and what only the weights take in."""

    config: Config
    family: Family
    factors: Factors
    rope_gain: float


def _layer_types(raw: Raw, family: Family, layers: int) -> list[str]:
    types = raw.get("layer_types") or [WINDOWED if family.has_window(raw, n) else FULL for n in range(layers)]
    if others := set(types) - {FULL, WINDOWED}:
        raise unsupported("layer_types", sorted(others), "full or sliding attention in every layer")
    return types if raw.get("sliding_window") else [FULL] * layers


def read_architecture(given: Raw, context: int) -> Architecture:
    if (family := FAMILIES.get(str(given.get("model_type")))) is None:
        raise unsupported("model_type", given.get("model_type"), ", ".join(FAMILIES))
    raw = {**_DEFAULTS, **family.defaults, **given}
    for setting, value in _ASSUMED.items():
        if raw.get(setting) not in (value, None):
            raise unsupported(setting, raw[setting], f"{setting} = {value!r}")
    if (activation := raw.get("hidden_activation") or raw["hidden_act"]) not in (SILU, GELU):
        raise unsupported("the activation", activation, f"{SILU} or {GELU}")
    try:
        layers, hidden, heads = (int(raw[key]) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
        head_dim, types = int(raw.get("head_dim") or hidden // heads), _layer_types(raw, family, layers)
        full, windowed = (read_rope(raw, each, head_dim, context) for each in (FULL, WINDOWED))
        config = Config(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=int(raw.get("num_key_value_heads") or heads),
            head_dim=head_dim,
            vocabulary=int(raw["vocab_size"]),
            epsilon=float(raw["rms_norm_eps"]),
            qk_norm=family.qk_norm,
            tied=bool(raw.get("tie_word_embeddings")),
            positions=int(raw["max_position_embeddings"]),
            frequencies=full.frequencies,
            inner=int(raw["intermediate_size"]),
            activation=activation,
            window=int(raw.get("sliding_window") or 0),
            windowed_layers=[n for n in range(layers) if types[n] == WINDOWED],
            windowed_frequencies=windowed.frequencies,
            layers_without_rope=[n for n in range(layers) if not family.has_rope(raw, n)],
        )
        return Architecture(config, family, family.factors(raw), full.gain)
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise QdqselError(f"The checkpoint's config.json lacks a valid {error}. Download it again.") from None

"""The families of decoders, by how each differs from Llama."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

Raw = Mapping[str, Any]  # a config.json
LayerTest = Callable[[Raw, int], bool]


class Factors(NamedTuple):
    """Constant factors, which all go into the weights."""

    embeddings: float = 1.0
    scores: float | None = None  # 1 / sqrt(head_dim), unless it is given
    residuals: float = 1.0
    logits: float = 1.0


class Family(NamedTuple):
    defaults: Raw = MappingProxyType({})  # what transformers takes for a key that config.json leaves out
    has_window: LayerTest = lambda raw, layer: False  # unless config.json lists its layer_types
    has_rope: LayerTest = lambda raw, layer: True
    factors: Callable[[Raw], Factors] = lambda raw: Factors()
    qk_norm: bool = False
    norm_offset: float = 0.0  # added to each norm's stored weights
    input_norms: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")  # of attention, and of the MLP
    output_norms: tuple[str, ...] = ()
    fused: Mapping[str, str] = MappingProxyType({})  # matrices that are stored in one tensor, in this order
    keeps_tokenizer_file: bool = False  # transformers runs tokenizer.json as it is, whichever class is named


def _always(raw: Raw, layer: int) -> bool:
    return True


def _qwen_window(raw: Raw, layer: int) -> bool:
    return bool(raw.get("use_sliding_window")) and layer >= raw.get("max_window_layers", 28)


def _smol_rope(raw: Raw, layer: int) -> bool:
    listed = raw.get("no_rope_layers")  # which, despite its name, holds a 1 for each layer that has RoPE
    return bool(listed[layer] if listed else (layer + 1) % raw.get("no_rope_layer_interval", 4))


def _granite_factors(raw: Raw) -> Factors:
    multipliers = (raw.get(f"{name}_multiplier", 1.0) for name in ("embedding", "attention", "residual"))
    return Factors(*multipliers)._replace(logits=1 / raw.get("logits_scaling", 1.0))


_QWEN = {"sliding_window": 4096, "max_position_embeddings": 32768}
FAMILIES = {
    "llama": Family(),
    "mistral": Family(
        {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072},
        _always,
        keeps_tokenizer_file=True,
    ),
    "qwen2": Family(_QWEN, _qwen_window),
    "qwen3": Family(_QWEN | {"head_dim": 128}, _qwen_window, qk_norm=True),
    "granite": Family(factors=_granite_factors, keeps_tokenizer_file=True),
    "smollm3": Family(
        {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True, "max_position_embeddings": 32768},
        has_window=lambda raw, layer: bool(raw.get("use_sliding_window")) and not _smol_rope(raw, layer),
        has_rope=_smol_rope,
    ),
    "phi3": Family(
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        has_window=_always,
        fused={"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"},
        keeps_tokenizer_file=True,
    ),
    "gemma3_text": Family(
        {
            "head_dim": 256,
            "num_key_value_heads": 4,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
        has_window=lambda raw, layer: bool((layer + 1) % raw.get("sliding_window_pattern", 6)),
        factors=lambda raw: Factors(raw["hidden_size"] ** 0.5, raw.get("query_pre_attn_scalar", 256) ** -0.5),
        qk_norm=True,
        norm_offset=1.0,
        input_norms=("input_layernorm", "pre_feedforward_layernorm"),
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    ),
}

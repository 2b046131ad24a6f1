"""The fused ops of hybrid decoders, such as LFM2 and Qwen3.5: a causal convolution, and attention by a state."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from qdqsel.frontend.dialects.registry import contrib, imports, padded, refuse
from qdqsel.graph.attention import join_heads, split_heads
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.ops import RMS_OPSET

_imports = functools.partial(imports, Dialect.FUSED)


def _silu(x: Term) -> Term:
    return x * x.apply("Sigmoid")


@_imports(*contrib("CausalConvWithState"))
def causal_conv(
    e: Emitter, x: Term, weight: Term, bias: Term | None = None, past: Term | None = None, *,
    ndim: int = 1, activation: str = "none", dilation: int = 1, state_channels_last: int = -1, **layouts: int,
) -> list[Term]:  # fmt: skip
    """A depthwise Conv over the last positions of the call before, and then these."""
    refuse(several_spatial_axes=ndim != 1, state_channels_last=state_channels_last > 0, **layouts)
    kept = (weight.shape[2] - 1) * dilation
    whole = e.concat([past or e.const(np.zeros((*x.shape[:2], kept), x.dtype)), x], 2)
    y = whole.apply("Conv", weight, bias, group=x.shape[1], dilations=[dilation])
    return [y if activation == "none" else _silu(y), whole.slice(2, x.shape[2], whole.shape[2])]


@_imports(*contrib("LinearAttentionGate"))
def gate(_: Emitter, a: Term, bias: Term, scale: Term, b: Term | None = None) -> list[Term | None]:
    return [(a + bias).apply("Softplus") * scale, b and b.apply("Sigmoid")]


@_imports(*contrib("GatedRMSNorm"))
def gated_norm(
    e: Emitter, x: Term, scale: Term, gate: Term, *, activation: str = "silu", epsilon: float = 1e-5
) -> Term:
    e.editor.raise_opset(RMS_OPSET)
    normal = x.reshape(-1, scale.size).apply("RMSNormalization", scale, axis=-1, epsilon=epsilon).reshape(*x.shape)
    return normal * (gate.apply("Sigmoid") if activation == "sigmoid" else _silu(gate))


@_imports(*contrib("LinearAttention"))
def linear_attention(
    e: Emitter, *inputs: Any, q_num_heads: int, kv_num_heads: int, update_rule: str = "gated_delta", scale: float = 0,
    state_window: int = 0, chunk_size: int = 0,
) -> list[Term]:  # fmt: skip
    """Token by token, each head's state decays, takes in a key and its value, and is read by the queries."""
    refuse(state_window=state_window)
    q, k, v, state, decay, beta = padded(inputs, 6)
    size, (batch, tokens, _) = q.shape[2] // q_num_heads, q.shape
    q, k, v = split_heads(q, q_num_heads), split_heads(k, k.shape[2] // size), split_heads(v, kv_num_heads)
    q, k = (x.take(np.arange(max(kv_num_heads, x.shape[1])) // max(kv_num_heads // x.shape[1], 1), 1) for x in (q, k))
    state = state or e.const(np.zeros((batch, kv_num_heads, size, v.shape[3]), q.dtype))
    kept = split_heads(decay.apply("Exp"), kv_num_heads) if "gated" in update_rule else None
    rate = split_heads(beta, beta.shape[2]) if "delta" in update_rule else None
    answers = []
    for token in range(tokens):
        query, key, value = (x.slice(2, token, token + 1) for x in (q, k, v))
        state = state * kept.slice(2, token, token + 1).T if kept else state
        state += key.T * ((value - key @ state) * rate.slice(2, token, token + 1) if rate else value)
        answers.append((query.reshape(batch, kv_num_heads, -1, size) @ state).reshape(batch, -1, 1, v.shape[3]))
    return [join_heads(e.concat(answers, 2)) * (scale or size**-0.5), state]

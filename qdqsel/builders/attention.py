"""Attention, spelled out. ONNX's own definition tests for -inf, which the HTP does not have."""

from __future__ import annotations

from typing import Any

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.attention import attend, hiding, join_heads, split_heads
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.htp.kernels import FP16_MAX


@builds("Attention")
def attention(
    e: Emitter,
    q: Term,
    k: Term,
    v: Term,
    mask: Term | None = None,
    past_k: Term | None = None,
    past_v: Term | None = None,
    *,
    level: float,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    is_causal: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    **_: Any,
) -> list[Term]:
    """Build attention from standard ops. A query that is masked throughout gives zeros."""
    packed = q.rank == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_k and past_v:
        k, v = e.concat([past_k, k], 2), e.concat([past_v, v], 2)
    visible, biases = None, []
    if mask is not None:
        visible = mask if mask.dtype == np.bool_ else mask > -FP16_MAX
        biases.append(hiding(mask, level) if mask.dtype == np.bool_ else mask.clip(level, None))
    if is_causal:
        earlier = e.const(np.tri(q.shape[2], k.shape[2], past_k.shape[2] if past_k else 0, bool))
        visible = visible and visible & earlier
        biases.append(hiding(earlier, level))
    y = attend(q, k, v, scale or q.shape[3] ** -0.5, biases, softcap)
    if visible is not None:
        y *= e.where(visible, e.const(1, y.dtype), 0).reduce("ReduceMax", [-1])
    return [join_heads(y) if packed else y, k, v]

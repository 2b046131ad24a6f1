"""Attention, spelled out. ONNX's own definition tests for -inf, which the HTP does not have."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.builders.emitter import Emitter, Term
from qdqsel.builders.registry import builds
from qdqsel.htp.kernels import FP16_MAX


def split_heads(x: Term, heads: int) -> Term:
    """From [batch, tokens, heads · size] to [batch, heads, tokens, size]."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def join_heads(x: Term) -> Term:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def attend(q: Term, k: Term, v: Term, scale: float, biases: Sequence[Term] = (), softcap: float = 0) -> Term:
    """softmax(q·kᵀ·scale + biases)·v. Query heads that share a key head are stacked as rows, so none is repeated."""
    batch, heads, tokens, size = q.shape
    scores = (q.reshape(batch, k.shape[1], -1, size) @ k.T).reshape(batch, heads, tokens, -1)
    scores = (scores * (scale / softcap)).apply("Tanh") * softcap if softcap else scores * scale
    weights = functools.reduce(operator.add, biases, scores).apply("Softmax", axis=-1)
    return (weights.reshape(batch, k.shape[1], -1, k.shape[2]) @ v).reshape(batch, heads, tokens, -1)


def hiding(visible: Term, level: float) -> Term:
    """The bias that leaves only the visible scores."""
    return visible.e.where(visible, visible.e.const(0, np.float32), level)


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
    """A query that may see nothing gives zeros."""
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

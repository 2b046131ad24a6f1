"""ONNX Runtime's fused attention ops and its rotary embedding, spelled out."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.frontend.dialects.registry import contrib, imports, padded, refuse
from qdqsel.graph.attention import attend, hiding, join_heads, sees_any, split_heads
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.patterns.masks import ABSORBING, MASK_LEVEL

_imports = functools.partial(imports, Dialect.FUSED)
_LOWEST = float(np.finfo(np.float32).min)
_FILTER = -1e4  # ONNX Runtime's default for a masked score, which also fits fp16


def _padding(mask: Term, batch: int, keys: int) -> Term:
    """Which keys are visible, from a length for each batch, an end and a start, or flags for each key or pair."""
    if mask.rank > 1:
        refuse(a_mask_of_rank_4=mask.rank > 3)
        return (mask > 0).reshape(batch, 1, -1, keys)
    refuse(packed_sequences=mask.size not in (batch, 2 * batch))
    visible = mask.slice(0, 0, batch).reshape(batch, 1, 1, 1) > np.arange(keys)
    return (
        visible
        if mask.size == batch
        else visible & ~(mask.slice(0, batch, 2 * batch).reshape(batch, 1, 1, 1) > np.arange(keys))
    )


def _attended(
    q: Term, k: Term, v: Term, mask: Term | None, bias: Term | None, *,
    past: int, scale: float = 0, unidirectional: int = 0, mask_filter_value: float = _FILTER,
) -> Term:  # fmt: skip
    (batch, _, tokens, size), keys = q.shape, k.shape[2]
    earlier = np.tri(tokens, keys, past, bool)
    earlier[-1] = True  # the kernel lets the last query see every key, even where there are more keys than queries
    causal, biases = q.e.const(earlier) if unidirectional and tokens > 1 else None, []
    if mask and mask_filter_value <= MASK_LEVEL:
        visible = _padding(mask, batch, keys)
        visible = visible & causal if causal else visible
        if math.prod(visible.shape[:-1]) > 1:  # one row may be masked throughout, beside others that matter
            seeing = sees_any(visible)
            if mask_filter_value <= ABSORBING:  # the kernel's scores are then lost, and it weighs all keys alike
                q, bias = q.e.where(seeing, q, 0), bias and q.e.where(seeing, bias, 0)
            visible = visible | (~seeing & causal if causal and mask_filter_value > _LOWEST else ~seeing)
        biases.append(hiding(visible, mask_filter_value))
    else:
        biases += [hiding(_padding(mask, batch, keys), mask_filter_value)] if mask else []
        biases += [hiding(causal, _LOWEST)] if causal else []
    return join_heads(attend(q, k, v, scale or size**-0.5, [*biases, *filter(None, [bias])]))


@_imports(*contrib("Attention"))
def packed_attention(
    e: Emitter, x: Term, w: Term, bias: Term | None = None, mask: Term | None = None, past: Term | None = None,
    added: Term | None = None, past_length: Term | None = None, *, num_heads: int, qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0, past_present_share_buffer: int = 0, rotary_embedding_dim: int = 0, **form: Any,
) -> list[Term | None]:  # fmt: skip
    """One weight holds the three projections side by side."""
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer or past_length)
    edges = itertools.pairwise([0, *itertools.accumulate(qkv_hidden_sizes or [w.shape[1] // 3] * 3)])
    q, k, v = (split_heads(x @ w.slice(1, *ends) + (bias.slice(0, *ends) if bias else 0), num_heads) for ends in edges)
    if past:
        k, v = e.concat([past.at(0), k], 2), e.concat([past.at(1), v], 2)
    return [
        _attended(q, k, v, mask, added, past=k.shape[2] - q.shape[2], **form),
        e.stack([k, v]) if e.wants(1) else None,
    ]


@_imports(*contrib("MultiHeadAttention"))
def multi_head_attention(e: Emitter, *inputs: Any, num_heads: int, **form: Any) -> list[Term]:
    q, k, v, bias, mask, added, past_k, past_v, past_length, indirection = padded(inputs, 10)
    refuse(packed_inputs=not (k and v), a_shared_buffer=past_length or indirection, its_scores=e.wants(3))
    width = q.shape[2]
    biases = [bias.slice(0, *ends) if bias else 0 for ends in ((0, width), (width, 2 * width), (2 * width, 1 << 30))]
    q, k, v = (split_heads(x + b, num_heads) if x.rank == 3 else x for x, b in zip((q, k, v), biases))
    if past_k and past_v:
        k, v = e.concat([past_k, k], 2), e.concat([past_v, v], 2)
    return [_attended(q, k, v, mask, added, past=past_k.shape[2] if past_k else 0, **form), k, v]


def _rotated(x: Term, positions: Term, cos: Term, sin: Term, interleaved: int, streams: Any = None) -> Term:
    """Turn each pair of elements by its angle. x is [batch, heads, tokens, size], and `positions` [batch, tokens].

    With `streams`, there is a stack of such positions, and each pair takes its own from the one that that names.
    """
    half, size = cos.shape[1], x.shape[3]
    first = np.arange(0, 2 * half, 2) if interleaved else np.arange(half)
    second = first + (1 if interleaved else half)
    partner, (cosines, sines) = np.arange(size), np.zeros((2, cos.shape[0], size), np.float32)
    partner[first], partner[second], cosines[:] = second, first, 1
    cosines[:, first] = cosines[:, second] = cos.array
    sines[:, first], sines[:, second] = -sin.array, sin.array
    owner = np.zeros(size, int)
    owner[first] = owner[second] = 0 if streams is None else streams

    def looked_up(table: np.ndarray) -> Term:
        stacked = [positions] if streams is None else map(positions.at, range(positions.shape[0]))
        parts = (x.e.const(table * (owner == number)).take(each) for number, each in enumerate(stacked))
        return functools.reduce(operator.add, parts).unsqueeze(1)

    along, across = looked_up(cosines), looked_up(sines)
    return x * along + x.take(partner, 3) * across


@_imports(*contrib("RotaryEmbedding"))
def rotary_embedding(
    _: Emitter, x: Term, positions: Term, cos: Term, sin: Term, *, interleaved: int = 0, num_heads: int = 0,
    rotary_embedding_dim: int = 0, scale: float = 1.0, is_packed_batching: int = 0,
) -> Term:  # fmt: skip
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if half := rotary_embedding_dim // 2:  # the kernel takes rows of this width, however wide the cache is
        cos, sin = (each.reshape(-1).slice(0, 0, len(each.array) * half).reshape(-1, half) for each in (cos, sin))
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.rank < 2:  # only the first token's
        positions = positions.reshape(1, 1).cast(np.int32) + np.arange(heads.shape[2])
    turned = _rotated(heads, positions, cos, sin, interleaved)
    return turned if x.rank == 4 else join_heads(turned)


@_imports(*contrib("MRotaryEmbedding"))
def multimodal_rotary_embedding(
    _: Emitter, x: Term, positions: Term, cos: Term, sin: Term, *, mrope_section: Sequence[int], mrope_layout: int = 0,
    interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0, scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Term:  # fmt: skip
    """Each pair turns by its position in time, in height or in width."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    refuse(a_cache_of_another_width=rotary_embedding_dim not in (0, 2 * cos.shape[1]))
    pairs, streams = np.arange(cos.shape[1]), np.repeat(range(3), mrope_section)
    if mrope_layout:
        streams = np.where(pairs // 3 < np.array(mrope_section)[pairs % 3], pairs % 3, 0)
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    turned = _rotated(heads, positions, cos, sin, interleaved, streams)
    return turned if x.rank == 4 else join_heads(turned)


def _cached(past: Term | None, new: Term, slots: Term, room: int) -> Term:
    """The cache, with the new tokens in it.

    `slots` [batch, room] counts from the first new token. The past stays before those, and zeros follow.
    """
    e, (batch, heads, tokens, size) = new.e, new.shape
    rows = slots.clip(0, tokens - 1).unsqueeze(1) + np.arange(batch * heads).reshape(batch, heads, 1) * tokens
    placed = new if tokens == 1 else new.reshape(-1, size).take(rows)
    slots = slots.reshape(batch, 1, room, 1)
    present = e.where(slots < tokens, placed, 0)
    if past is None or not past.size:
        return present
    padding = e.const(np.zeros((batch, heads, room - past.shape[2], size), past.dtype))
    return e.where(slots < 0, e.concat([past, padding], 2), present)


@_imports(*contrib("GroupQueryAttention"))
def group_query_attention(
    e: Emitter, *inputs: Any, num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0,
    local_window_size: int = -1, do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = 0,
    qk_output: int = 0, causal: int = 1,
) -> list[Term]:  # fmt: skip
    """The cache is a buffer, of which `last` says how much is in use once these tokens have joined it."""
    q, k, v, past_k, past_v, last, total, cos, sin, positions, added = padded(inputs, 11)
    refuse(
        smooth_softmax=smooth_softmax > 0, qk_output=qk_output, no_causal_mask=not causal, later_inputs=any(inputs[11:])
    )
    if k is None:
        edges, size = (0, num_heads, num_heads + kv_num_heads, num_heads + 2 * kv_num_heads), q.shape[2]
        q, k, v = (q.slice(2, a * size // edges[3], b * size // edges[3]) for a, b in itertools.pairwise(edges))
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    (batch, _, tokens, size), length = q.shape, total.array.item()
    room, last = max(length, past_k.shape[2] if past_k else 0), last.reshape(batch, 1)
    start = e.const(np.zeros((batch, 1)), np.int32) if tokens == length else last - (tokens - 1)  # a prompt is padded
    own = start + np.arange(tokens)
    if positions and tokens == length:  # in a prompt, the kernel counts on from the very first
        positions = positions.reshape(1, -1).slice(1, 0, 1).cast(np.int32) + np.arange(tokens)
    if do_rotary:
        q, k = (_rotated(x, positions or own.apply("Max", 0), cos, sin, rotary_interleaved) for x in (q, k))
    k, v = (_cached(past, new, np.arange(room) - start, room) for past, new in ((past_k, k), (past_v, v)))
    own, keys = own.reshape(batch, 1, tokens, 1), np.arange(room)
    visible = (own >= keys) & (last.reshape(batch, 1, 1, 1) >= keys)
    visible = visible & (own < keys + local_window_size) if local_window_size > 0 else visible
    refuse(a_bias_shorter_than_the_cache=added and added.shape[3] != room)
    biases = [hiding(visible, _LOWEST), *filter(None, [added])]
    y = join_heads(attend(q, k, v, scale or size**-0.5, biases, softcap))
    return [y if local_window_size else y * 0, k, v]  # an empty window sees nothing

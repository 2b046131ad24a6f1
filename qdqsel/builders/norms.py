"""Normalisations, brought to LayerNormalization over the last axis where they can be."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qdqsel.builders.elementwise import exp, log, sqrt
from qdqsel.builders.linear import mix_along
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.ops import RMS_OPSET
from qdqsel.graph.values import attributes, input_at, is_constant, made_by, only_consumer, operand
from qdqsel.patterns.formulas import Norm


def _standardized(x: Term, axis: int, epsilon: float, op: str = "LayerNormalization") -> Term:
    leading = x.shape[: axis % x.rank]
    rows = x.reshape(*(leading if len(leading) < 4 else [math.prod(leading)]), -1)  # the kernel stops at rank 4
    return rows.apply(op, np.ones(rows.shape[-1]), axis=-1, epsilon=epsilon).reshape(*x.shape)


def _per_channel(parameter: Term, rank: int) -> Term:
    return parameter.reshape(-1, *[1] * (rank - 2))


@builds("fuse_norm")
def fuse_norm(e: Emitter, *_: Term, matched: Norm) -> Term:
    if not matched.centred:
        e.editor.raise_opset(RMS_OPSET)
    op = "LayerNormalization" if matched.centred else "RMSNormalization"
    return _standardized(e.term(matched.x), matched.axis, matched.epsilon, op)


@builds("LayerNormalization", "RMSNormalization")
def layer_norm(
    e: Emitter, x: Term, scale: Term, bias: Term | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> list[Term | None]:
    y = _standardized(x, axis, epsilon, e.node.op_type) * scale
    outputs: list[Term | None] = [y if bias is None else y + bias]
    if e.wants(1) or e.wants(2):
        axes = range(axis % x.rank, x.rank)
        mean = x.reduce("ReduceMean", axes)
        deviation = x - mean
        outputs += [mean, 1 / sqrt((deviation * deviation).reduce("ReduceMean", axes) + epsilon)]
    return outputs


@builds("GroupNormalization")
def group_norm(
    _: Emitter, x: Term, scale: Term, bias: Term, *, num_groups: int, epsilon: float = 1e-5, **__: Any
) -> Term:
    y = _standardized(x.reshape(x.shape[0], num_groups, -1), -1, epsilon).reshape(*x.shape)
    return y * _per_channel(scale, x.rank) + _per_channel(bias, x.rank)


@builds("BatchNormalization")
def batch_norm(
    e: Emitter, x: Term, scale: Term, bias: Term, mean: Term, variance: Term, *, epsilon: float = 1e-5, **_: Any
) -> Term:
    """A scale and a shift, folded into the convolution before it if there is one."""
    factor = scale / sqrt(variance + epsilon)
    shift = bias - mean * factor
    conv = made_by(x.value, "Conv", "ConvTranspose")
    if conv is None or only_consumer(x.value) is None or not all(map(is_constant, [shift.value, *conv.inputs[1:]])):
        return x * _per_channel(factor, x.rank) + _per_channel(shift, x.rank)
    w, given = e.term(operand(conv, 1)).array, attributes(conv)
    if conv.op_type == "Conv":
        w = w * factor.array.reshape(-1, *[1] * (w.ndim - 1))
    else:  # [groups * inputs, outputs, ...]
        grouped = w.reshape(given.get("group", 1), -1, w.shape[1], math.prod(w.shape[2:]))
        w = (grouped * factor.array.reshape(len(grouped), 1, -1, 1)).reshape(w.shape)
    if old_bias := input_at(conv, 2):
        shift += e.term(old_bias) * factor
    return e.op(conv.op_type, e.term(operand(conv)), w, shift, **given)


@builds("norm_as_depthwise")
def norm_as_depthwise(
    _: Emitter, x: Term, scale: Term, bias: Term, mean: Term, variance: Term, *, epsilon: float = 1e-5, **__: Any
) -> Term:
    """A scale and a shift as one depthwise Conv. It has a second tap of zero, since one tap is miscomputed in u16."""
    factor = scale / sqrt(variance + epsilon)
    taps = np.pad(factor.array.reshape(-1, 1, 1, 1), [(0, 0), (0, 0), (0, 0), (0, 1)])
    return x.apply("Conv", taps, bias - mean * factor, group=x.shape[1], pads=[0, 0, 0, 1])


@builds("LpNormalization")
def lp_norm(_: Emitter, x: Term, *, axis: int = -1, p: int = 2) -> Term:
    length = abs(x).reduce("ReduceSum", [axis]) if p == 1 else x.reduce("ReduceL2", [axis])
    return (x / x.e.where(length > 0, length, 1)).within(-1, 1)


@builds("LRN")
def local_response_norm(
    _: Emitter, x: Term, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Term:
    offsets = np.arange(x.shape[1]) - np.arange(x.shape[1])[:, None]
    window = (offsets >= -((size - 1) // 2)) & (offsets <= size // 2)
    return x * exp(log(mix_along(x * x, 1, window * (alpha / size)) + bias) * -beta)

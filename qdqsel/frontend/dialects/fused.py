"""ONNX Runtime's fused norms, activations and products, spelled out."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.frontend.dialects.registry import contrib, imports, padded, refuse
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.ops import RMS_OPSET, UNARY

_imports = functools.partial(imports, Dialect.FUSED)
_SKIP_EPSILON = 1e-12  # ONNX Runtime's default for the ops that came from BERT


def _norm(op: str, x: Term, *parameters: Term | None, **form: Any) -> Term:
    if op == "RMSNormalization":
        x.e.editor.raise_opset(RMS_OPSET)
    return x.apply(op, *parameters, **form)


@_imports("SimplifiedLayerNormalization", *contrib("SimplifiedLayerNormalization"))
def rms_norm(e: Emitter, x: Term, scale: Term, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Term:
    refuse(its_statistics=e.wants(1))
    return _norm("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)


@_imports(*contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"))
def skip_norm(e: Emitter, x: Term, skip: Term, scale: Term, *rest: Any, epsilon: float = _SKIP_EPSILON) -> list[Any]:
    refuse(its_statistics=e.wants(1) or e.wants(2))
    centred = e.node.op_type == "SkipLayerNormalization"
    shift, bias = padded(rest, 2) if centred else [None, *padded(rest, 1)]
    total = x + (bias or 0) + skip
    y = _norm("LayerNormalization" if centred else "RMSNormalization", total, scale, shift, epsilon=epsilon)
    return [y, None, None, total]


@_imports(*contrib("EmbedLayerNormalization"))
def embed_norm(
    e: Emitter, ids: Term, *rest: Any, epsilon: float = _SKIP_EPSILON, mask_index_type: int = 1
) -> list[Any]:
    """Import a fused embedding and norm. Its second output is the number of tokens that each mask shows."""
    segment_ids, words, positions, segments, scale, shift, mask, position_ids = padded(rest, 8)
    total = words.take(ids) + (positions.take(position_ids) if position_ids else positions.slice(0, 0, ids.shape[1]))
    total += segments.take(segment_ids) if segment_ids else 0
    lengths = (
        mask.equals(1).cast(np.int32).reduce("ReduceSum", [1], 0) if mask else e.const(np.zeros(ids.shape[0]), np.int32)
    )
    return [total.apply("LayerNormalization", scale, shift, epsilon=epsilon), lengths, total]


@_imports(*contrib("Gelu", "BiasGelu", "FastGelu"))
def gelu(e: Emitter, x: Term, bias: Term | None = None) -> Term:
    return (x + (bias or 0)).apply("Gelu", approximate="tanh" if e.node.op_type == "FastGelu" else None)


@_imports(*contrib("QuickGelu"))
def quick_gelu(_: Emitter, x: Term, *, alpha: float = 1.702) -> Term:
    return x * (x * alpha).apply("Sigmoid")


@_imports(*contrib("FusedMatMul", "TransposeMatMul"))
def fused_matmul(
    _: Emitter,
    a: Term,
    b: Term,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Term:
    def arranged(x: Term, batch_moved: int, transposed: int) -> Term:
        x = x.move_axis(0, -2) if batch_moved else x
        return x.T if transposed and x.rank > 1 else x

    a, b = arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)
    return a @ (b * alpha) if b.is_constant else (a @ b) * alpha


def _activated(x: Term, activation: str, parameters: Sequence[float | None]) -> Term:
    refuse(**{f"the activation {activation}": activation not in ("", *UNARY)})
    if activation == "Clip":
        return x.clip(*parameters)
    named = dict(zip(("alpha", "beta", "gamma"), parameters))
    return x.apply(activation, **named) if activation else x


@_imports(*contrib("FusedConv"))
def fused_conv(
    _: Emitter, x: Term, w: Term, bias: Term | None = None, added: Term | None = None, *,
    activation: str = "", activation_params: Sequence[float] = (), **form: Any,
) -> Term:  # fmt: skip
    return _activated(x.apply("Conv", w, bias, **form) + (added or 0), activation, activation_params)


@_imports(*contrib("FusedGemm"))
def fused_gemm(e: Emitter, *inputs: Term | None, activation: str = "", **form: Any) -> Term:
    parameters = [form.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")]
    return _activated(e.op("Gemm", *inputs, **form), activation, parameters)

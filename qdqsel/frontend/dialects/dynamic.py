"""Dynamic quantization: the weights stay as they are, and the inputs are no longer rounded.

The HTP needs its encodings in advance, so a scale that is worked out for each input cannot be kept.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.attention import packed_attention
from qdqsel.frontend.dialects.qoperator import real
from qdqsel.frontend.dialects.registry import contrib, imports, padded, refuse
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.ops import DEQUANTIZE
from qdqsel.graph.values import attributes, made_by, operand

_imports = functools.partial(imports, Dialect.DYNAMIC)
_DYNAMIC = "DynamicQuantizeLinear"


def _operand(x: Term, scale: Term, zero_point: Term | None, axis: int = -1) -> Term:
    """The real numbers behind dynamically rounded integers, or behind stored ones."""
    rounding = made_by(x.value, _DYNAMIC)
    if rounding is None:
        by_channel = x.is_constant and _is_along(scale, x, axis) and (not zero_point or _is_along(zero_point, x, axis))
        refuse(a_scale_or_zero_point_for_each_row=not by_channel and max(scale.size, (zero_point or scale).size) > 1)
        is_uneven = zero_point and zero_point.size > scale.size
        return real(x, scale * np.ones(x.shape[axis]) if is_uneven else scale, zero_point, axis)
    refuse(another_tensors_scale=[scale.value, zero_point and zero_point.value] != list(rounding.outputs[1:]))
    return x.e.term(operand(rounding))


def _is_along(parameter: Term, weight: Term, axis: int) -> bool:
    """Whether it is one number, or one for each output channel. A Conv's stand before its positions."""
    after = (weight.rank - 2) * (axis == 0 and parameter.rank > 1)
    return parameter.size == 1 or parameter.size == weight.shape[axis] == parameter.shape[-1 - after :][0]


def _product(op: str, a: Term, b: Term, scale: Term, zero_point: Term | None, **form: Any) -> Term:
    """A product by stored integers. A scale for each row or batch cannot go into the weight, and follows instead."""
    axis = 0 if op == "Conv" else -1
    if made_by(b.value, _DYNAMIC) or (
        _is_along(scale, b, axis) and (op != "Conv" or scale.rank != 1 or scale.size == 1)
    ):
        return a.apply(op, _operand(b, scale, zero_point, axis), **form)
    return a.apply(op, _operand(b, a.e.const(1, np.float32), zero_point, axis), **form) * scale


def _rescaled_product(node: ir.Node) -> tuple[ir.Node, list[ir.Value]] | None:
    """The integer product and its operands' scales, in Cast(product) · (scale · scale)."""
    for slot in (0, 1):
        cast, scales = made_by(node.inputs[slot], "Cast"), made_by(node.inputs[1 - slot], "Mul")
        product = cast and made_by(cast.inputs[0], "MatMulInteger", "ConvInteger")
        rounding = product and made_by(product.inputs[0], _DYNAMIC)
        if product and scales and rounding and rounding.outputs[1] in scales.inputs:
            other = operand(scales, int(scales.inputs[0] is rounding.outputs[1]))
            return product, [rounding.outputs[1], other]
    return None


@_imports("Mul", when=_rescaled_product)
def integer_product(e: Emitter, *_: Term, matched: tuple[ir.Node, list[ir.Value]]) -> Term:
    product, scales = matched
    a, b, a_zero, b_zero = padded(e.terms(product.inputs), 4)
    op = product.op_type.removesuffix("Integer")
    return _product(op, _operand(a, e.term(scales[0]), a_zero), b, e.term(scales[1]), b_zero, **attributes(product))


@_imports(DEQUANTIZE, when=lambda node: made_by(node.inputs[0], _DYNAMIC))
def round_trip(_: Emitter, x: Term, scale: Term, zero_point: Term | None = None, **__: Any) -> Term:
    return _operand(x, scale, zero_point)


@_imports(*contrib("DynamicQuantizeMatMul"))
def fused_matmul(_: Emitter, a: Term, b: Term, scale: Term, zero: Term | None = None, bias: Term | None = None) -> Term:
    return _product("MatMul", a, b, scale, zero) + (bias or 0)


@_imports(*contrib("MatMulIntegerToFloat"))
def matmul_to_float(_: Emitter, a: Term, b: Term, a_scale: Term, b_scale: Term, *rest: Any) -> Term:
    a_zero, b_zero, bias = padded(rest, 3)
    a_scale, by_row = (a_scale, 1) if a_scale.size == 1 else (a.e.const(1, np.float32), a_scale)
    return _product("MatMul", _operand(a, a_scale, a_zero), b, b_scale, b_zero) * by_row + (bias or 0)


@_imports(*contrib("QAttention"))
def attention(e: Emitter, x: Term, w: Term, bias: Term, *rest: Any, **form: Any) -> list[Term | None]:
    x_scale, w_scale, mask, x_zero, w_zero, past = padded(rest, 6)
    return packed_attention(e, _operand(x, x_scale, x_zero), _operand(w, w_scale, w_zero), bias, mask, past, **form)


@_imports(*contrib("DynamicQuantizeLSTM"))
def lstm(e: Emitter, x: Term, w: Term, r: Term, *rest: Any, **form: Any) -> list[Term]:
    """Import a dynamically quantized LSTM.

    Its weights are stored transposed, with a scale for each direction, or for each row of each.
    """

    def weight(stored: Term, scale: Term, zero_point: Term) -> Term:
        if stored.shape[0] == 1:
            return real(stored.T, scale, zero_point, 1)
        sides = [real(stored.T.slice(0, n, n + 1), scale.at(n), zero_point.at(n), 1) for n in range(stored.shape[0])]
        return e.const(np.concatenate([side.array for side in sides]))

    return e.ops("LSTM", [x, weight(w, *rest[5:7]), weight(r, *rest[7:9]), *rest[:5]], len(e.node.outputs), **form)

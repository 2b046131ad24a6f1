"""QOperator models: each integer op becomes DQ, the float op and Q, with the same integers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.registry import contrib, imports, padded, refuse
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import Encoding, encoding_of
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, QUANTIZE, data_inputs, data_outputs, names
from qdqsel.graph.values import attributes, is_constant, made_by, operand

_imports = functools.partial(imports, Dialect.QOPERATOR)
_ON_INTEGERS = (MOVERS - {"Identity"}) | names("Resize ReduceMax ReduceMin ArgMax ArgMin Concat")


def real(x: Term, scale: Term, zero_point: Term | None, axis: int = 0) -> Term:
    """The reals that integers stand for. `axis` matters if there is a scale for each channel."""
    if scale.size == 1:
        return x.apply(DEQUANTIZE, scale.reshape(), zero_point and zero_point.reshape())
    refuse(run_time_scales=not scale.is_constant or (zero_point and not zero_point.is_constant))
    zeros = zero_point and x.e.const(np.broadcast_to(zero_point.array.ravel(), scale.size).copy())
    return x.apply(DEQUANTIZE, scale.reshape(-1), zeros, axis=axis)


def _rounded(y: Term, scale: Term, zero_point: Term | None, like: Term) -> Term:
    return y.apply(QUANTIZE, scale.reshape(), zero_point.reshape() if zero_point else y.e.const(0, like.dtype))


def _channels_first(x: Term, channels_last: int, op: Callable[[Term], Term]) -> Term:
    return op(x.move_axis(-1, 1)).move_axis(1, -1) if channels_last else op(x)


@_imports("QLinearConv", *contrib("QLinearConv", "QLinearConvTranspose"))
def convolution(e: Emitter, x: Term, *rest: Any, channels_last: int = 0, **form: Any) -> Term:
    x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = padded(rest, 8)
    op = e.node.op_type.removeprefix("QLinear")
    refuse(grouped_channel_scales=op == "ConvTranspose" and w_scale.size > 1 and form.get("group", 1) > 1)
    weight, bias = real(w, w_scale, w_zero, int(op == "ConvTranspose")), bias and real(bias, x_scale * w_scale, None)
    y = _channels_first(real(x, x_scale, x_zero), channels_last, lambda x: x.apply(op, weight, bias, **form))
    return _rounded(y, y_scale, y_zero, x)


@_imports("QLinearMatMul")
def matmul(_: Emitter, a: Term, a_scale: Term, a_zero: Term, b: Term, b_scale: Term, b_zero: Term, *y: Term) -> Term:
    refuse(row_scales=a_scale.size > 1 or b_scale.rank > 1)
    return _rounded(real(a, a_scale, a_zero) @ real(b, b_scale, b_zero, -1), y[0], y[1], a)


@_imports(*contrib("QGemm"))
def gemm(_: Emitter, a: Term, *rest: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Term:
    a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = padded(rest, 8)
    if c and b_scale.size > 1:  # each column has its own scale, and so its own bias
        c = c.apply("Expand", np.array([b_scale.size]))
    bias = c and real(c, a_scale * b_scale * alpha, None, -1)
    form = {"alpha": alpha, "transA": transA, "transB": transB}
    y = real(a, a_scale, a_zero).apply("Gemm", real(b, b_scale, b_zero, int(not transB)), bias, **form)
    return _rounded(y, y_scale, y_zero, a) if y_scale else y


@_imports(*contrib("QLinearAdd", "QLinearMul"))
def binary(e: Emitter, a: Term, *rest: Any) -> Term:
    a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = padded(rest, 7)
    y = real(a, a_scale, a_zero).apply(e.node.op_type.removeprefix("QLinear"), real(b, b_scale, b_zero))
    return _rounded(y, y_scale, y_zero, a)


def _with_whole_windows(
    sizes: Sequence[int], kernel_shape: Sequence[int], strides: Sequence[int] = (), pads: Sequence[int] = (), **_: Any
) -> dict[str, Any]:
    """Pads that fill a pool's last windows. The integer kernel divides even those by the full size, unlike ONNX's."""
    before, after = np.reshape(pads or [0] * 2 * len(sizes), (2, -1))
    after = after + (np.array(kernel_shape) - sizes - before - after) % (strides or 1)
    return {"ceil_mode": 0, "pads": [*before.tolist(), *after.tolist()]}


@_imports(*contrib("QLinearSigmoid", "QLinearLeakyRelu", "QLinearAveragePool", "QLinearGlobalAveragePool"))
def unary(e: Emitter, x: Term, *rest: Any, channels_last: int = 0, **form: Any) -> Term:
    x_scale, x_zero, y_scale, y_zero = padded(rest, 4)
    op = e.node.op_type.removeprefix("QLinear")
    if form.get("ceil_mode") and form.get("count_include_pad"):
        form |= _with_whole_windows(x.shape[1:-1] if channels_last else x.shape[2:], **form)
    y = _channels_first(real(x, x_scale, x_zero), channels_last, lambda x: x.apply(op, **form))
    return _rounded(y, y_scale, y_zero, x)


@_imports(*contrib("QLinearSoftmax"))
def softmax(_: Emitter, x: Term, *rest: Any, axis: int = -1, opset: int = 13) -> Term:
    """Import a QLinearSoftmax. Before opset 13, Softmax spanned every axis from `axis` on."""
    x_scale, x_zero, y_scale, y_zero = padded(rest, 4)
    rows = real(x, x_scale, x_zero).reshape(*(x.shape if opset >= 13 else (*x.shape[: axis % x.rank], -1)))
    return _rounded(rows.apply("Softmax", axis=axis % x.rank).reshape(*x.shape), y_scale, y_zero, x)


@_imports(*contrib("QLinearConcat"))
def concat(e: Emitter, y_scale: Term, y_zero: Term, *triples: Term, axis: int) -> Term:
    parts = map(real, triples[::3], triples[1::3], triples[2::3])
    return _rounded(e.concat(list(parts), axis), y_scale, y_zero, triples[0])


@_imports(*contrib("QLinearWhere"))
def where(e: Emitter, condition: Term, *rest: Any) -> Term:
    return _rounded(e.where(condition, real(*rest[:3]), real(*rest[3:6])), rest[6], rest[7], rest[0])


def _shared_encoding(node: ir.Node) -> Encoding | None:
    """The encoding of a standard op's inputs, if they are integers that come straight from Qs."""
    sources = [made_by(value, QUANTIZE) for value in node.inputs[: None if node.op_type == "Concat" else 1]]
    if not all(sources):
        return None
    encoding, *others = {source and encoding_of(source) for source in sources}
    return encoding if encoding and encoding.per_tensor and not others else None


@_imports(*_ON_INTEGERS, when=_shared_encoding)
def on_integers(e: Emitter, *inputs: Any, matched: Encoding, **_: Any) -> list[Term]:
    """An op that moves or picks integers does the same to the reals that they stand for."""
    op, scale, zero_point = e.node.op_type, e.const(matched.scale), e.const(matched.zero_point)
    given = [real(x, scale, zero_point) if slot in data_inputs(op) else x for slot, x in enumerate(inputs)]
    if op == "Pad":
        fill = given[2].array if len(given) > 2 and given[2] else np.zeros((), matched.dtype)
        given[2:3] = [e.const(matched.dequantize(fill))]
    results = enumerate(e.again(*given))
    return [_rounded(y, scale, zero_point, zero_point) if slot in data_outputs(op) else y for slot, y in results]


def _lookup_in_integers(node: ir.Node) -> ir.Node | None:
    lookup, encoding = made_by(node.inputs[0], "Gather"), encoding_of(node)
    return lookup if lookup and is_constant(lookup.inputs[0]) and encoding and encoding.per_tensor else None


@_imports(DEQUANTIZE, when=_lookup_in_integers)
def embedding(e: Emitter, _: Term, scale: Term, zero_point: Term | None = None, *, matched: ir.Node, **__: Any) -> Term:
    """The rows of a stored table are looked up and then dequantized. The HTP wants it the other way round."""
    table, ids = map(e.term, (operand(matched), operand(matched, 1)))
    return real(table, scale, zero_point).apply("Gather", ids, **attributes(matched))

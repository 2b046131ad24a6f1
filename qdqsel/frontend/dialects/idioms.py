"""Standard ops that depend on data in general, in the forms where exporters use them for something simpler."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.registry import imports, refuse
from qdqsel.graph.attention import sees_any
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import scalar
from qdqsel.graph.ops import BROADCASTING, DEQUANTIZE, MOVERS, PRODUCTS, QDQ, RESHAPES, UNARY
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import attribute, attributes, behind, is_constant, is_float, made_by, op_of, operand
from qdqsel.patterns.formulas import with_number

_imports = functools.partial(imports, Dialect.IDIOM)
_ELEMENTWISE = UNARY | BROADCASTING | QDQ | {"Cast"}
_HAIR = 1e-3  # by which a weighted sum of equal bytes can fall short of them


def _fixed_length(node: ir.Node) -> int | None:
    """n, in Range(start, start + n, step)."""
    start, limit = (behind(operand(node, slot), {"Cast", *RESHAPES}) for slot in (0, 1))
    shifted = with_number(limit, "Add")
    same = (
        shifted and behind(shifted[0], {"Cast", *RESHAPES}) is start and not is_float(start) and not is_constant(start)
    )
    return int(shifted[1]) if shifted and same and is_constant(node.inputs[2]) else None


@_imports("Range", when=_fixed_length)
def shifted_range(_: Emitter, start: Term, __: Term, step: Term, *, matched: int, **___: Any) -> Term:
    return start.reshape(1) + np.arange(0, matched, step.array.item())


def _mask_behind(indices: ir.Value | None) -> ir.Value | None:
    """m, in Transpose(NonZero(m))."""
    transpose = made_by(indices, "Transpose")
    found = transpose and attribute(transpose, "perm", (1, 0))[0] and made_by(transpose.inputs[0], "NonZero")
    return operand(found) if found else None


@_imports("ScatterND", when=lambda node: _mask_behind(node.inputs[1]))
def masked_assignment(
    e: Emitter, x: Term, _: Term, updates: Term, *, matched: ir.Value, reduction: str = "none"
) -> Term:
    """x[mask] = f(y[mask]) is where(mask, f(y), x), if f treats each element alike."""
    refuse(a_reduction=reduction != "none")
    mask = e.term(matched)

    def everywhere(value: ir.Value | None) -> Term | None:
        if value is None or (is_constant(value) and e.term(value).size == 1):
            return None if value is None else e.term(value).reshape()
        node = value.producer()
        if (
            node
            and op_of(node) == "GatherND"
            and _mask_behind(node.inputs[1]) is matched
            and not attribute(node, "batch_dims")
        ):
            refuse(tensors_of_unlike_shapes=e.term(operand(node)).shape != x.shape)
            return e.term(operand(node))
        if node and op_of(node) == "Expand":
            return everywhere(node.inputs[0])
        if node is None or op_of(node) not in _ELEMENTWISE:
            raise Unbuildable("what it assigns depends on how many elements are chosen")
        return e.op(node.op_type, *map(everywhere, node.inputs), **attributes(node))

    chosen = mask if mask.dtype == np.bool_ else ~mask.equals(0)
    return e.where(chosen.reshape(*mask.shape, *[1] * (x.rank - mask.rank)), everywhere(updates.value), x)


def _guarded_softmax(where: ir.Node) -> ir.Value | None:
    """p, in PyTorch's Where(IsNaN(p), 0, p) for p = softmax(scores), if the graph shows which scores can be -inf."""
    test, p = made_by(where.inputs[0], "IsNaN"), operand(where, 2)
    if test is None or scalar(where.inputs[1]) != 0 or behind(operand(test), QDQ) is not behind(p, QDQ):
        return None
    softmax = made_by(behind(p, QDQ), "Softmax")
    return p if softmax and p.shape == where.outputs[0].shape and _masks_are_known(operand(softmax)) else None


def _masks_are_known(scores: ir.Value) -> bool:
    """Products and quantized values are finite. An input, or any other op, might bring -inf."""
    node = made_by(scores, "Add", "Where", "Mul", "Div", "Expand", *RESHAPES)
    if node and node.op_type in ("Mul", "Div"):
        return (scalar(node.inputs[1]) or 0) > 0 and _masks_are_known(operand(node))
    if node:
        return all(_masks_are_known(value) for _, value in real_inputs(node))
    return is_constant(scores) or made_by(scores, DEQUANTIZE, "Einsum", *PRODUCTS) is not None


def _finite(x: Term) -> Term:
    """Which scores are above -inf, in as small a shape as broadcasts to theirs."""
    e, node = x.e, x.value.producer()
    if x.is_constant and not np.isfinite(x.array).all():
        return e.const(np.isfinite(x.array))
    if x.is_constant or node is None or op_of(node) in {DEQUANTIZE, "Einsum", *PRODUCTS}:
        return e.const(True)
    first, *others = (_finite(e.term(value)) for _, value in real_inputs(node))
    if all(scalar(each.value) is True for each in (first, *others)):
        return e.const(True)
    if node.op_type == "Where":
        return e.where(e.term(operand(node)), first, others[0])
    if node.op_type in RESHAPES:
        return first.apply("Expand", np.array(e.term(operand(node)).shape)).reshape(*x.shape)
    return functools.reduce(operator.and_, others, first)


@_imports("Where", when=_guarded_softmax)
def nan_guard(e: Emitter, *_: Term, matched: ir.Value) -> Term:
    """Replace the guard against NaN after a Softmax.

    Only a row that is masked throughout is NaN. The mask tells those rows, and mostly it has none.
    """
    p, softmax = e.term(matched), behind(matched, QDQ).producer()
    assert softmax is not None
    finite = _finite(e.term(operand(softmax)))
    finite = finite.reshape(*[1] * (p.rank - finite.rank), *finite.shape)
    return e.where(sees_any(finite, attribute(softmax, "axis", -1)), p, 0)


def _zero_behind(value: ir.Value | None, sign: float) -> ir.Value | None:
    """x, if the value is a function of x that has an infinity of this sign just where x is zero."""
    node = made_by(value, "Pow", "Div", "Reciprocal", "Log")
    if node is None or (node.op_type == "Log") != (sign < 0):
        return None
    if node.op_type == "Div":
        return operand(node, 1) if (scalar(node.inputs[0]) or 0) > 0 else None
    return operand(node) if node.op_type != "Pow" or (scalar(node.inputs[1]) or 0) < 0 else None


def _tested_zero(node: ir.Node) -> ir.Value | None:
    if node.op_type == "IsInf":
        signs = [sign for sign, name in ((1, "positive"), (-1, "negative")) if attribute(node, f"detect_{name}", 1)]
    else:
        signs = [each for each in [scalar(node.inputs[1])] if each in (math.inf, -math.inf)]  # type: ignore[misc]
    return next(filter(None, (_zero_behind(node.inputs[0], sign) for sign in signs)), None)


@_imports("IsInf", "Equal", when=_tested_zero)
def division_by_zero(e: Emitter, *_: Term, matched: ir.Value, **__: Any) -> Term:
    """Rewrite a test for the infinity of 1 / x as a test of x, since the HTP gives a finite number there."""
    return e.term(matched).equals(0).reshape(*e.result.shape)


def _byte_stages(cast: ir.Node) -> list[ir.Node]:
    """The ops from an input of bytes to this Cast to float, if they resize or pad it."""
    stages, value = list[ir.Node](), operand(cast)
    while value.dtype == ir.DataType.UINT8 and (node := made_by(value, "Resize", *MOVERS)) and len(node.outputs) == 1:
        stages.insert(0, node)
        value = operand(node)
    is_wanted = attribute(cast, "to") == ir.DataType.FLOAT and value.is_graph_input()
    return stages if is_wanted and any(node.op_type in ("Resize", "Pad") for node in stages) else []


@_imports("Cast", when=_byte_stages)
def bytes_as_floats_first(e: Emitter, _: Term, *, matched: list[ir.Node], **__: Any) -> Term:
    """Resize and pad an image as floats, since the HTP does neither to plain bytes."""
    x = e.term(operand(matched[0])).cast(np.float32)
    for node in matched:
        others = (
            each and (each.cast(np.float32) if each.dtype == np.uint8 else each) for each in e.terms(node.inputs[1:])
        )
        x = x.apply(node.op_type, *others, **attributes(node))
        if node.op_type == "Resize" and attribute(node, "mode", "nearest") != "nearest":
            x = (
                (x + (0.5 if attribute(node, "antialias") else _HAIR)).apply("Floor").clip(0, 255)
            )  # as ONNX Runtime rounds
    return x

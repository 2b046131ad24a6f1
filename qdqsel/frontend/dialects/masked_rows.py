"""Rows that are masked throughout, as by an empty history, or by padding beside a window or a causal mask.

Float's lowest value swallows the scores, so such a row weighs all keys alike. The milder mask that the HTP needs would
not, so the row's scores are set to zero first.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.registry import imports
from qdqsel.graph.attention import sees_any
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import constant, scalar
from qdqsel.graph.ops import PLAIN_MOVERS
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.ranges import known_range
from qdqsel.graph.values import (
    attribute,
    attributes,
    is_constant,
    is_float,
    made_by,
    only_consumer,
    op_of,
    operand,
    rank_of,
    static_shape,
)
from qdqsel.patterns.masks import ABSORBING

_DEPTH = 8  # ops between a mask's constant and the scores


def _absorbs(value: ir.Value, depth: int = _DEPTH) -> bool:
    """Whether the value is made with a finite constant that swallows a score."""
    if is_constant(value):
        return is_float(value) and -math.inf < known_range(value).low <= ABSORBING
    node = made_by(value, "Add", "Mul", "Where", "Concat", *PLAIN_MOVERS) if depth else None
    levels = (each for _, each in real_inputs(node) if node.op_type != "Mul" or is_constant(each)) if node else ()
    return any(_absorbs(each, depth - 1) for each in levels)


def _mask_slot(add: ir.Node) -> list[int]:
    softmax = only_consumer(add.outputs[0])
    if op_of(softmax) != "Softmax" or not softmax or not all(each and static_shape(each) for each in add.inputs):
        return []
    if attribute(softmax, "axis", -1) not in (-1, rank_of(add.outputs[0]) - 1):
        return []
    masks = [slot for slot in (0, 1) if _absorbs(operand(add, slot))]
    if len(masks) != 1 or not rank_of(mask := operand(add, masks[0])):
        return []
    return masks if (array := constant(mask)) is None or (array.max(-1) <= ABSORBING).any() else []


def _visible(mask: Term) -> Term:
    """Flags for the scores that a mask leaves, from its conditions, so that nothing else reads its levels."""
    e, node = mask.e, mask.value.producer()
    if mask.is_constant:
        return e.const(mask.array > ABSORBING)
    if node is None or not _absorbs(mask.value):
        return e.const(True)
    inputs = [e.term(value) for _, value in real_inputs(node)]
    if node.op_type == "Mul":
        return next(each for each in inputs if not each.is_constant) < 0.5
    parts = list(map(_visible, inputs))
    if node.op_type in ("Add", "Where"):
        return parts[0] & parts[1] if node.op_type == "Add" else _either(e.term(operand(node)), *parts)
    whole = [_spread(part, each.shape) for part, each in zip(parts, inputs)]
    others = () if node.op_type == "Concat" else e.terms(node.inputs[1:])
    return e.ops(node.op_type, [*whole, *others], len(node.outputs), **attributes(node))[mask.value.index() or 0]


def _either(condition: Term, a: Term, b: Term) -> Term:
    if {scalar(a.value), scalar(b.value)} == {True, False}:
        return condition if scalar(a.value) else ~condition
    return condition.e.where(condition, a, b)


def _spread(x: Term, shape: tuple[int, ...]) -> Term:
    return x if x.shape == shape else x.apply("Expand", np.array(shape))


def _zeroed(scores: Term, kept: Term) -> Term:
    """Zero the other rows. That is done to the queries if it can be, since the HTP fuses what follows their product."""
    e, node = scores.e, made_by(scores.value, "Mul", "Div", "MatMul")
    if (
        node is None
        or only_consumer(scores.value) is None
        or (node.op_type != "MatMul" and scalar(node.inputs[1]) is None)
    ):
        return e.where(kept, scores, 0)
    first, second = (e.term(operand(node, slot)) for slot in (0, 1))
    if node.op_type != "MatMul":
        return _zeroed(first, kept).apply(node.op_type, second)
    is_plain = first.rank == second.rank == scores.rank >= kept.rank
    return _times(first, e.where(kept, e.const(1, first.dtype), 0)) @ second if is_plain else e.where(kept, scores, 0)


def _times(queries: Term, factor: Term) -> Term:
    """One factor for all goes before the split into heads, where it costs least."""
    e, node = queries.e, made_by(queries.value, "Reshape", "Transpose")
    if math.prod(factor.shape) > 1:
        return queries * factor
    if node is None:
        return queries * factor.reshape(1)
    return e.op(node.op_type, _times(e.term(operand(node)), factor), *e.terms(node.inputs[1:]), **attributes(node))


@imports(Dialect.IDIOM, "Add", when=_mask_slot)
def masked_scores(e: Emitter, *inputs: Term, matched: list[int]) -> Term:
    mask, scores = inputs[matched[0]], inputs[1 - matched[0]]
    return _zeroed(scores, sees_any(_visible(mask))) + mask

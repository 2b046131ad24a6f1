"""PyTorch's EmbeddingBag over bags of one size. It is exported as a Loop, and is one reduction."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.registry import imports
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import constant, scalar
from qdqsel.graph.values import attribute, input_at, is_constant, is_float, made_by, operand, reads, static_shape, walk

# What the exporter's loop holds besides its reduction. A mean divides its last bag by hand.
_BOOKKEEPING = {"Add", "Sub", "Less", "Greater", "Equal", "If", "Identity", "Reshape", "Slice", "Cast", "CastLike"}
_FORMS = {
    frozenset({"SequenceInsert", "ReduceSum"}): "ReduceSum",
    frozenset({"SequenceInsert", "ReduceMax"}): "ReduceMax",
    frozenset({"SequenceInsert", "ReduceMean", "ReduceSum", "Div"}): "ReduceMean",
}


class Bags(NamedTuple):
    rows: ir.Value  # the embeddings of all bags, end to end
    number: int
    reduction: str


def _bags(concat: ir.Node) -> Bags | None:
    loop = made_by(concat.inputs[0], "Loop")
    if loop is None or attribute(concat, "axis") != 0 or attribute(concat, "new_axis") or len(loop.inputs) != 4:
        return None
    nodes = list(walk(attribute(loop, "body")))
    reduction = _FORMS.get(frozenset(node.op_type for node in nodes) - _BOOKKEEPING - {"Constant"})
    varying = {value for value in reads(loop) if is_float(value) and not is_constant(value)} - set(loop.inputs)
    cut = {operand(node) for node in nodes if node.op_type == "Slice"}
    starts_empty = made_by(loop.inputs[3], "SequenceEmpty") and scalar(loop.inputs[2]) == 0
    if not (reduction and starts_empty and len(varying) == 1 and len(cut - varying) == 1):
        return None
    (rows,), offsets = varying, constant((cut - varying).pop())
    only_reduced = all(node.op_type in ("Slice", "CastLike") for node in nodes if rows in node.inputs) and all(
        made_by(node.inputs[0], "Slice") for node in nodes if node.op_type.startswith("Reduce")
    )
    counts = {scalar(input_at(node, 1)) for node in nodes if node.op_type == "Less"}
    shape, count = static_shape(rows), counts.pop() if len(counts) == 1 else None
    if not (only_reduced and shape and count and offsets is not None):
        return None
    evenly = np.array_equal(offsets[: int(count) + 1], np.linspace(0, shape[0], int(count) + 1))
    return Bags(rows, int(count), reduction) if evenly else None


@imports(Dialect.IDIOM, "ConcatFromSequence", when=_bags)
def embedding_bag(e: Emitter, *_: Term, matched: Bags, **__: Any) -> Term:
    rows = e.term(matched.rows)
    return rows.reshape(matched.number, -1, *rows.shape[1:]).reduce(matched.reduction, [1], keepdims=0)

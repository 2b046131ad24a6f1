"""Standard ops whose shapes depend on data, in the forms where exporters use them for something static."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.registry import imports, refuse
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.ops import BROADCASTING, QDQ, RESHAPES, UNARY
from qdqsel.graph.patterns import with_number
from qdqsel.graph.values import attribute, attributes, behind, is_constant, is_float, made_by, op_of, operand

_imports = functools.partial(imports, Dialect.IDIOM)
_ELEMENTWISE = UNARY | BROADCASTING | QDQ | {"Cast"}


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

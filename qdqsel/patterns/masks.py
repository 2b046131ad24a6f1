"""Masks: the extreme constants and inputs that hide a score from a Softmax."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.encodings import constant
from qdqsel.graph.ops import MOVERS, QDQ, names
from qdqsel.graph.values import is_constant, is_float, op_of, operand
from qdqsel.patterns.chains import moved_on

MASK_LEVEL = -1e3  # a constant at or below this, on its way to a Softmax, is a mask
ABSORBING = -1e9  # added to this or less, a score is lost in float32
_LARGEST_MASK = 4096 * 4096  # a larger constant is a weight, and not worth reading
_CARRY_FLAGS = MOVERS | QDQ | names("Cast Sub Mul Concat Trilu Where Min Max")
_CARRY_MASKS = (MOVERS - {"Pad"}) | {"Add", "Where", "Cast", "Concat", "Min"}


def softmaxes_masked_by(mask: ir.Value) -> list[ir.Node]:
    """The Softmax nodes that this value reaches, unscaled. Empty if it also goes anywhere else."""
    found, queue, seen = [], [[mask]], set[ir.Node]()
    while queue:
        for value in queue.pop():
            readers = [reader for reader in value.consumers() if reader not in seen and op_of(reader) != "Shape"]
            if value.is_graph_output() or any(op_of(each) not in {"Softmax", *_CARRY_MASKS} for each in readers):
                return []
            seen.update(readers)
            found += [reader for reader in readers if reader.op_type == "Softmax"]
            queue += [list(reader.outputs) for reader in readers if reader.op_type != "Softmax"]
    return found


def mask_slots(node: ir.Node, level: float = MASK_LEVEL) -> list[int]:
    """The slots of an Add, Mul or Where that hold a mask constant at or below `level`."""
    slots = [
        slot
        for slot, value in enumerate(node.inputs)
        if value is not None and value.const_value is not None and value.dtype == ir.DataType.FLOAT
        if 0 < value.const_value.size <= _LARGEST_MASK
        and (array := constant(value)) is not None
        and array.min() <= level
    ]
    if not slots or (node.op_type == "Mul" and not _is_added_flag(node, 1 - slots[0])):
        return []
    return slots if softmaxes_masked_by(node.outputs[0]) else []


def _is_added_flag(product: ir.Node, slot: int) -> bool:
    """A mask multiplies flags, and is then added to the scores. A temperature multiplies the scores themselves."""
    factor = operand(product, slot)
    while (node := factor.producer()) is not None and is_float(factor) and not is_constant(factor):
        varying = [value for value in node.inputs if value is not None and not is_constant(value)]
        if op_of(node) not in _CARRY_FLAGS or not varying:
            return False
        factor = varying[0]
    ends = [product.outputs[0], *(value for node in moved_on(product.outputs[0]) for value in node.outputs)]
    return not any(op_of(reader) == "Softmax" for value in ends for reader in value.consumers())

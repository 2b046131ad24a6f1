"""Which nodes form one DQ -> op -> Q group? Selectors read structure alone: no type, attribute, scale or target."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.group import Group
from qdqsel.graph.ops import CLAMPS, CONTROL_FLOW, DEQUANTIZE, QUANTIZE
from qdqsel.graph.values import op_of
from qdqsel.selectors.control import select_control_flow
from qdqsel.selectors.single_op import is_folded_activation, select_requantize, select_single_op


def select(node: ir.Node) -> Group | None:
    """The group whose op is this node, or None for a node that belongs to a neighbour's group or stands alone."""
    op = op_of(node)
    if op == DEQUANTIZE or (op in CLAMPS and is_folded_activation(node)):
        return None
    if op == QUANTIZE:
        return select_requantize(node)
    return select_control_flow(node) if op in CONTROL_FLOW else select_single_op(node, op)

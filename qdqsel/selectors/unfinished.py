"""Half-quantized graphs, as quantization-aware training exports them: Q/DQ nodes on a product's inputs alone.

DQ ─┐
DQ ─┴─ Conv ─ Add ─ Relu ─ Q      the Conv, Add and Relu are unfinished

So are the parts of an imported op that stood between DQ and Q.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from qdqsel.graph.annotations import IMPORTED_FROM
from qdqsel.graph.ops import DEQUANTIZE, PRODUCTS, QDQ, QUANTIZE, data_inputs
from qdqsel.graph.values import bodies, is_constant, made_by
from qdqsel.selectors.single_op import select_single_op


def unfinished(graph: ir.Graph) -> list[ir.Node]:
    """The ops that start such a stretch, and those that compute on from them with no Q between, in graph order."""
    found: dict[ir.Node | None, None] = {}
    for node in graph:
        may_start = node.op_type in PRODUCTS or IMPORTED_FROM.get(node)
        if node.op_type in QDQ or not (found or may_start) or bodies(node) or node.domain:
            continue
        data = [value for slot, value in enumerate(node.inputs) if value and slot in data_inputs(node.op_type)]
        if (may_start and _starts(node, data)) or any(value.producer() in found for value in data):
            found[node] = None
    return list(filter(None, found))


def _starts(node: ir.Node, data: Sequence[ir.Value]) -> bool:
    if node.op_type in PRODUCTS and all(made_by(value, DEQUANTIZE) for value in data[:2]):
        return not is_constant(data[0]) and not select_single_op(node, node.op_type).quantized
    sources = [made_by(value, DEQUANTIZE) for value in data if not is_constant(value)]
    return bool(sources) and all(sources) and _leads_to_q(node) and not select_single_op(node, node.op_type).quantized


def _leads_to_q(node: ir.Node) -> bool:
    """Whether it is a part of an imported op whose results are all quantized."""
    whole = IMPORTED_FROM.get(node)
    return bool(whole and node.successors()) and all(
        after.op_type == QUANTIZE or (IMPORTED_FROM.get(after) == whole and _leads_to_q(after))
        for after in node.successors()
    )

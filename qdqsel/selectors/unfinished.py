"""Half-quantized graphs, as quantization-aware training exports them: Q/DQ nodes on a product's inputs alone.

DQ ─┐
DQ ─┴─ Conv ─ Add ─ Relu ─ Q      the Conv, Add and Relu are unfinished
"""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.ops import DEQUANTIZE, PRODUCTS, QDQ, data_inputs
from qdqsel.graph.values import bodies, is_constant, made_by
from qdqsel.selectors.single_op import select_single_op


def unfinished(graph: ir.Graph) -> list[ir.Node]:
    """Those products, and the ops that compute on from them with no Q between, in graph order."""
    found: dict[ir.Node | None, None] = {}
    for node in graph:
        if node.op_type in QDQ or (not found and node.op_type not in PRODUCTS) or bodies(node) or node.domain:
            continue
        data = [value for slot, value in enumerate(node.inputs) if value and slot in data_inputs(node.op_type)]
        starts = (
            node.op_type in PRODUCTS
            and all(made_by(value, DEQUANTIZE) for value in data[:2])
            and not is_constant(data[0])
        )
        if (starts and not select_single_op(node, node.op_type).quantized) or any(v.producer() in found for v in data):
            found[node] = None
    return list(filter(None, found))

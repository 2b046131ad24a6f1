"""Writing Q/DQ nodes, and which of an op's values they can stand around."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import (
    Encoding,
    carried_encoding,
    constant,
    encoding_of,
)
from qdqsel.graph.lineage import Lineage, lineage, set_lineage
from qdqsel.graph.ops import (
    DEQUANTIZE,
    QUANTIZE,
    RESHAPES,
    data_inputs,
    data_outputs,
)
from qdqsel.graph.values import (
    constant_value,
    is_float,
    is_used,
    made_by,
    operand,
    rank_of,
    static_shape,
)


def qdq_nodes(editor: Editor, value: ir.Value, encoding: Encoding, parent: Lineage) -> list[ir.Node]:
    """The nodes that pass `value` through an encoding: Q and DQ, or for a constant its integers and a DQ."""
    parameters = [editor.constant(encoding.scale), editor.constant(encoding.zero_point)]
    layout = (
        {}
        if encoding.per_tensor
        else {"axis": encoding.axis} | ({"block_size": encoding.block_size} if encoding.block_size else {})
    )
    nodes, array = [], constant(value)
    if array is None:
        nodes.append(editor.node(QUANTIZE, [value, *parameters], parent.origin, **layout))
        integers = nodes[0].outputs[0]
        integers.type, integers.shape = parameters[1].type, value.shape
    else:
        # Never shared: the provider gives an initializer one encoding, whichever DQ reads it.
        integers = constant_value(encoding.quantize(array))
    nodes.append(editor.node(DEQUANTIZE, [integers, *parameters], parent.origin, **layout))
    nodes[-1].outputs[0].type, nodes[-1].outputs[0].shape = value.type, value.shape
    for node in nodes:
        set_lineage(node, parent._replace(generated=True))
    return nodes


def insert_qdq(editor: Editor, node: ir.Node, value: ir.Value, encoding: Encoding, after: bool = False) -> ir.Value:
    """Pass `value` through an encoding: before `node`, for it to read, or after it, for all the value's readers."""
    nodes = qdq_nodes(editor, value, encoding, lineage(node))
    editor.insert(nodes, node, after)
    if after:
        editor.replace(value, nodes[-1].outputs[0], keep=nodes)
    return nodes[-1].outputs[0]


def real_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    slots = data_inputs(node.op_type)
    return [(slot, value) for slot, value in enumerate(node.inputs) if value and slot in slots and is_float(value)]


def real_outputs(node: ir.Node) -> list[ir.Value]:
    slots = data_outputs(node.op_type)
    return [value for slot, value in enumerate(node.outputs) if slot in slots and is_float(value) and is_used(value)]


def before_reshapes(value: ir.Value, max_rank: float) -> tuple[ir.Value, list[Encoding]]:
    """The value that this one is a reshape of, and the encodings that it passes through above `max_rank`."""
    encodings: list[Encoding] = []
    while True:
        reshape, dequantize = made_by(value, *RESHAPES), made_by(value, DEQUANTIZE)
        quantize = dequantize and rank_of(value) > max_rank and made_by(dequantize.inputs[0], QUANTIZE)
        if reshape and static_shape(operand(reshape)) is not None:
            value = operand(reshape)
        elif (
            quantize
            and (carried := carried_encoding(value))
            and carried.per_tensor
            and carried == encoding_of(quantize)
        ):
            value, encodings = operand(quantize), [carried, *encodings]
        else:
            return value, encodings

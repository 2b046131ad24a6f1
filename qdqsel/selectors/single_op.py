"""Groups of one op, by the slot tables of `graph.ops`. Recurrent ops are rows of those tables like any other.

  DQ ─┐
  DQ ─┼─ op ─ [Relu | Clip] ─ Q
index ┘
"""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.group import REQUANTIZE, Decline, Group, Port
from qdqsel.graph.ops import CLAMPS, DEQUANTIZE, PRODUCTS, QUANTIZE, data_inputs, data_outputs, names
from qdqsel.graph.values import is_constant, is_used, made_by, only_consumer, op_of, operand

_FUSE_ACTIVATIONS = PRODUCTS | names("Add Sub Mul Div")


def input_port(value: ir.Value) -> Port:
    dequantize = value.producer()
    return Port(value, (dequantize,) if dequantize and op_of(dequantize) == DEQUANTIZE else ())


def quantizers(value: ir.Value) -> tuple[ir.Node, ...]:
    return tuple(node for node, slot in value.uses() if slot == 0 and op_of(node) == QUANTIZE)


def escape(port: Port) -> Decline | None:
    """Why an output is seen in float, if it is."""
    if port.value.is_graph_output():
        return Decline("output-is-graph-output", port.value.name or "")
    if len(port.boundary) < len(port.value.uses()):
        return Decline("output-not-quantized", port.value.name or "")
    return None


def _trailing_activation(node: ir.Node) -> ir.Node | None:
    reader = only_consumer(node.outputs[0]) if node.op_type in _FUSE_ACTIVATIONS else None
    if reader is None or op_of(reader) not in CLAMPS or reader.graph is not node.graph:
        return None
    fixed = all(bound is None or is_constant(bound) for bound in reader.inputs[1:])
    return reader if fixed and reader.inputs[0] is node.outputs[0] else None


def select_single_op(node: ir.Node, op: str) -> Group:
    activation = _trailing_activation(node)
    inputs = [None if value is None else input_port(value) for value in node.inputs]
    outputs = [Port(value, quantizers(value)) if is_used(value) else None for value in (activation or node).outputs]
    reads, writes = data_inputs(op), data_outputs(op)
    data = [port for slot, port in enumerate(inputs) if port and slot in reads]
    results = [port for slot, port in enumerate(outputs) if port and slot in writes]
    declined: tuple[Decline, ...] = ()
    if data and (any(port.boundary for port in data) or any(port.boundary for port in results)):
        unquantized = (port for port in data if not port.boundary and not port.is_constant)
        declined = (
            *(Decline("input-not-quantized", port.value.name or "") for port in unquantized),
            *filter(None, map(escape, results)),
        )
        if not declined:
            return Group(node, op, inputs, outputs, quantized=True, activation=activation)
    return unfolded(node, op, declined)


def unfolded(node: ir.Node, op: str, declined: tuple[Decline, ...] = ()) -> Group:
    inputs = [None if value is None else Port(value) for value in node.inputs]
    return Group(
        node, op, inputs, [Port(value) if is_used(value) else None for value in node.outputs], declined=declined
    )


def is_folded_activation(node: ir.Node) -> bool:
    producer = made_by(node.inputs[0], *_FUSE_ACTIVATIONS)
    return producer is not None and select_single_op(producer, producer.op_type).activation is node


def select_requantize(quantize: ir.Node) -> Group | None:
    """A Q that reads a DQ is a group with no op between them."""
    source = input_port(operand(quantize))
    if not source.boundary or source.is_constant:
        return None
    return Group(quantize, REQUANTIZE, [source], [Port(quantize.outputs[0], (quantize,))], quantized=True)

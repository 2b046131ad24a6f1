"""An If, Loop or Scan, folded with its whole boundary.

DQ ─ Loop ─ Q                     the outer nodes
      └ body: Q … DQ              each body's outermost nodes, and what it captures from outer scopes
"""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.group import Body, Group, Port
from qdqsel.graph.values import bodies, captured, is_constant, is_used
from qdqsel.selectors.single_op import input_port, quantizers


def _body(graph: ir.Graph) -> Body:
    def entry(value: ir.Value) -> Port:
        inside = tuple(node for node in quantizers(value) if node.graph is graph)
        return Port(value, inside + input_port(value).boundary)

    captures = [entry(value) for value in captured(graph) if not is_constant(value)]
    return Body(graph, list(map(entry, graph.inputs)), captures, list(map(input_port, graph.outputs)))


def select_control_flow(node: ir.Node) -> Group:
    """Outputs need no Q: they may be counters or flags, and a body that ends in a DQ has set their encoding."""
    inputs = [None if value is None else input_port(value) for value in node.inputs]
    outputs = [Port(value, quantizers(value)) if is_used(value) else None for value in node.outputs]
    group = Group(node, node.op_type, inputs, outputs, bodies=tuple(map(_body, bodies(node))))
    group.quantized = len(group.members()) > 1
    return group

"""Copies of a model with its insides shown, or with only some of its nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from qdqsel.graph.editing import remove_dead
from qdqsel.graph.values import is_constant, is_used, reads


def showing(model: ir.Model, shown: Iterable[str], only: bool = False) -> ir.Model:
    """With these values of the main graph as further outputs, or as the only ones."""
    copy = model.clone()
    values = {value.name: value for node in copy.graph for value in node.outputs} | {
        v.name: v for v in copy.graph.outputs
    }
    if only:
        copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in shown if not values[name].is_graph_output())
    remove_dead(copy.graph)
    return copy


def part(model: ir.Model, nodes: Sequence[ir.Node]) -> ir.Model:
    """These nodes of the main graph alone. What crosses the cut becomes an input or an output."""
    inside = set(nodes)
    leaving = {value for node in model.graph if node not in inside for value in reads(node)}
    made = [value for node in nodes for value in node.outputs if is_used(value) and not is_constant(value)]
    copy = showing(model, [v.name or "" for v in made if v in leaving or v.is_graph_output()], only=True)
    kept = {node.name for node in nodes}
    for node in list(copy.graph):
        for value in node.outputs if node.name not in kept and not is_constant(node.outputs[0]) else ():
            stand_in = ir.Value(name=value.name, type=value.type, shape=value.shape)
            value.replace_all_uses_with(stand_in)
            copy.graph.inputs.append(stand_in)
    remove_dead(copy.graph)
    used = [value for value in copy.graph.inputs if value.uses()]
    copy.graph.inputs.clear()
    copy.graph.inputs.extend(used)
    return copy

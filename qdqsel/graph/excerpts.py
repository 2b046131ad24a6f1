"""Copies of a model with its insides shown, with only some of its nodes, or cut into segments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import carried_encoding
from qdqsel.graph.ops import DEQUANTIZE
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import is_constant, is_used, operand, reads


def showing(model: ir.Model, shown: Iterable[str], only: bool = False) -> ir.Model:
    """A copy with these values of the main graph as further outputs, or as the only ones."""
    copy = model.clone()
    values = {value.name: value for node in copy.graph for value in node.outputs} | {
        v.name: v for v in copy.graph.outputs
    }
    if only:
        copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in shown if not values[name].is_graph_output())
    remove_dead(copy.graph)
    return copy


def excerpt(model: ir.Model, nodes: Sequence[ir.Node]) -> ir.Model:
    """A model of these nodes of the main graph alone. What crosses the cut becomes an input or an output."""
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


class Severed(NamedTuple):
    model: ir.Model
    sources: dict[str, str]  # each new input: the value of the whole model that it stands for
    segment_of: dict[str, int]  # each output: the segment that makes it


def sever(model: ir.Model, segments: Sequence[Sequence[ir.Node]]) -> Severed:
    """A copy in which no value passes from one segment to another.

    Each becomes an output, and an input in the same encoding.
    """
    editor, sources = Editor(model.clone()), {}
    graph, place = editor.model.graph, dict[str | None, int]()
    for number, segment in enumerate(segments):
        place |= {node.name: number for node in segment if node.op_type != DEQUANTIZE and node.name not in place}
    for node in [node for node in graph if node.name not in place and node.inputs and node.inputs[0]]:
        if (before := operand(node).producer()) and before.name in place:  # a DQ goes with the Q before it
            place[node.name] = place[before.name]
    for value in [value for node in graph if node.name in place for value in node.outputs if not is_constant(value)]:
        home = place[getattr(value.producer(), "name", None)]
        away = [use for use in value.uses() if use.node.graph is graph and place.get(use.node.name, home) != home]
        if not away or not isinstance(value.type, ir.TensorType):
            continue
        fed = ir.Value(name=editor.name(f"{value.name}:fed"), type=value.type, shape=value.shape)
        graph.inputs.append(fed)
        sources[fed.name or ""], encoding = value.name or "", carried_encoding(value)
        for reader, slot in away:
            reader.replace_input_with(slot, insert_qdq(editor, reader, fed, encoding) if encoding else fed)
        if not value.is_graph_output():
            graph.outputs.append(value)
    made = {value.name or "": place.get(getattr(value.producer(), "name", None), 0) for value in graph.outputs}
    return Severed(editor.model, sources, made)

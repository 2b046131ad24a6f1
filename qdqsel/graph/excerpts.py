"""Copies of a model with its insides shown, with only some of its nodes, or cut into segments."""

from __future__ import annotations

import copy
import itertools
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
    clone = model.clone()
    values = {value.name: value for node in clone.graph for value in node.outputs} | {
        v.name: v for v in clone.graph.outputs
    }
    if only:
        clone.graph.outputs.clear()
    clone.graph.outputs.extend(values[name] for name in shown if not values[name].is_graph_output())
    remove_dead(clone.graph)
    return clone


def excerpt(model: ir.Model, nodes: Sequence[ir.Node]) -> ir.Model:
    """A model of these nodes of the main graph alone. What crosses the cut becomes an input or an output."""
    inside = set(nodes)
    leaving = {value for node in model.graph if node not in inside for value in reads(node)}
    made = [value for node in nodes for value in node.outputs if is_used(value) and not is_constant(value)]
    outputs = list(dict.fromkeys(value for value in made if value in leaving or value.is_graph_output()))
    needed, kept = set(outputs), list[ir.Node]()
    for node in reversed(model.graph):
        if not needed.isdisjoint(node.outputs) and (node in inside or is_constant(node.outputs[0])):
            needed.update(reads(node))
            kept.append(node)
    outside = needed.difference(value for node in kept for value in node.outputs)
    fed = itertools.chain(model.graph.inputs, (value for node in model.graph for value in node.outputs))
    view = ir.GraphView(
        [value for value in fed if value in outside],
        outputs,
        nodes=kept[::-1],
        initializers=[value for value in model.graph.initializers.values() if value in outside],
        opset_imports=model.opset_imports,
        name=model.graph.name,
        doc_string=model.graph.doc_string,
        metadata_props=model.graph.metadata_props,
    )
    shell = copy.copy(model)  # around a view, so that a small excerpt of a large model is cheap to clone
    shell.graph = view  # type: ignore[assignment]
    return shell.clone()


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

"""Keeping nodes on the CPU inside a Loop of one trip. The provider takes neither a Loop nor its body."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor, all_graphs, detach, remove_dead
from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.values import bodies, numpy_type, reads, stored, walk

# In a node's metadata, and so in the saved model: this Loop only keeps its body off the HTP.
PINNED = "qdqsel.pinned_to_cpu"
_MOST_IN_A_BODY = 127  # bytes. ONNX Runtime keeps a larger constant apart from its graph


def one_trip(
    editor: Editor, nodes: Sequence[ir.Node], results: Sequence[ir.Value], stem: str
) -> tuple[list[ir.Value], ir.Graph]:
    """The inputs and the body of a Loop whose last outputs are `results`. The nodes must be in no graph.

    What they read at run time is carried through the Loop, and never captured. The provider miscounts the edges of
    captured values, tries to put what comes before and after in one partition, and then gives up on the whole model.
    """
    inside = {*nodes, None}
    read = dict.fromkeys(value for node in nodes for value in reads(node) if value.producer() not in inside)
    read = {value: None for value in read if value.const_value is None}
    initial = [editor.constant(np.int64(1)), editor.constant(True), *read]
    arguments = [ir.Value(name=editor.name(f"{stem}/in"), type=value.type, shape=value.shape) for value in initial]
    inside |= {inner for node in nodes for body in bodies(node) for inner in walk(body)}
    for value, argument in zip(read, arguments[2:]):
        for reader, slot in [use for use in value.uses() if use.node in inside]:
            reader.replace_input_with(slot, argument)
    passed = [editor.node("Identity", [argument], stem) for argument in arguments[1:]]
    for identity, argument in zip(passed, arguments[1:]):
        identity.outputs[0].type, identity.outputs[0].shape = argument.type, argument.shape
    for result in results:
        initial.append(editor.constant(np.zeros((), numpy_type(result))))
        arguments.append(ir.Value(name=editor.name(f"{stem}/unused"), type=result.type))
    outputs = [*(identity.outputs[0] for identity in passed), *results]
    return initial, ir.Graph(arguments, outputs, nodes=[*passed, *nodes], name=editor.name(f"{stem}/on_cpu"))


def pin(editor: Editor, nodes: Collection[ir.Node]) -> None:
    """Keep nodes on the CPU. Each run of these nodes of the main graph goes into one Loop."""
    chosen = set(nodes)
    runs = [list(run) for pinned, run in itertools.groupby(editor.model.graph, chosen.__contains__) if pinned]
    for run in runs:
        _pin_run(editor, run)


def _pin_run(editor: Editor, run: list[ir.Node]) -> None:
    graph, inside, parent = (
        editor.model.graph,
        {*run, *(n for node in run for b in bodies(node) for n in walk(b))},
        lineage(run[0]),
    )
    made = (value for node in run for value in node.outputs)
    results = [value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())]
    # The Loop's outputs cannot be had before its body, so a stand-in holds their readers meanwhile.
    stand_in = editor.node("Loop", [], parent.origin, len(results))
    graph.insert_after(run[-1], stand_in)
    for result, held in zip(results, stand_in.outputs):
        editor.replace(result, held, keep=[node for node in result.consumers() if node in inside])
    graph.remove(run)
    initial, body = one_trip(editor, run, results, parent.origin)
    loop = editor.node("Loop", initial, parent.origin, len(body.outputs) - 1, body=body)
    loop.metadata_props[PINNED] = "1"
    set_lineage(loop, parent._replace(generated=True))
    editor.insert([loop], stand_in)
    for output, inner in zip(loop.outputs, body.outputs[1:]):
        output.type, output.shape = inner.type, inner.shape
    for held, output in zip(stand_in.outputs, loop.outputs[-len(results) :]):
        editor.replace(held, output)
    detach(stand_in)


def with_weights_passed_in(model: ir.Model) -> ir.Model:
    """A copy in which the bodies get their weights at run time, from one Loop that only hands them on.

    ONNX Runtime cannot write a compiled context in which a body holds a weight, and drops one that it captures.
    """
    if not _weights_in_bodies(model):
        return model
    editor = Editor(model.clone())
    graph, weights = editor.model.graph, _weights_in_bodies(editor.model)
    copies = [editor.constant(np.asarray(stored(weight))) for weight in weights]
    arguments = [editor.constant(np.int64(1)), editor.constant(True), *copies]
    inner = [ir.Value(name=editor.name("weights/in"), type=each.type, shape=each.shape) for each in arguments]
    passed = [editor.node("Identity", [each], "weights") for each in inner[1:]]
    body = ir.Graph(inner, [each.outputs[0] for each in passed], nodes=passed, name=editor.name("weights"))
    loop = editor.node("Loop", arguments, "weights", len(weights), body=body)
    for value, like in zip((*body.outputs, *loop.outputs), (*arguments[1:], *copies)):
        value.type, value.shape = like.type, like.shape
    editor.insert([loop], graph[0])
    for weight, output in zip(weights, loop.outputs):
        for reader, slot in list(weight.uses()):
            reader.replace_input_with(slot, output)
    remove_dead(graph)
    return editor.model


def _weights_in_bodies(model: ir.Model) -> list[ir.Value]:
    held = (value for body in list(all_graphs(model.graph))[1:] for value in body.initializers.values())
    return [value for value in held if value.const_value and value.const_value.nbytes > _MOST_IN_A_BODY]

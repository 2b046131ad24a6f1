"""One sweep that infers shapes and folds constants together, since each feeds the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import invalid_node
from qdqsel.graph.annotations import INVALID
from qdqsel.graph.constant_folding import Typed, fold
from qdqsel.graph.editing import Editor, detach, remove_dead
from qdqsel.graph.encodings import constant, encoding_of, scalar
from qdqsel.graph.inference import InvalidNode, check_schema, infer, schema
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import CONTROL_FLOW, DEQUANTIZE, QUANTIZE
from qdqsel.graph.trips import outline
from qdqsel.graph.values import bodies, input_at, is_constant, made_by, op_of, operand, static_shape

Upgrade = Callable[[Editor, ir.Node], None]
Inference = Callable[[ir.Node, Mapping[str, int]], list[Typed] | None]  # for a node and the model's opsets
_NEUTRAL = {"Max": -math.inf, "Min": math.inf}


class Intake(NamedTuple):
    """What the first sweep does besides. It also trusts no shape that the model declares for a standard op."""

    upgrades: Mapping[ir.Node, Upgrade]
    check: Callable[[ir.Node], None]  # raises InvalidNode
    import_node: Callable[[Editor, ir.Node], list[ir.Node] | None]  # the standard nodes that it put in the node's place
    infer_foreign: Inference | None


def simplify(editor: Editor, intake: Intake | None = None) -> None:
    _sweep(editor, editor.model.graph, intake)
    remove_dead(editor.model.graph)


def _sweep(editor: Editor, graph: ir.Graph, intake: Intake | None) -> None:
    for node in graph:
        upgrade = intake and intake.upgrades.get(node)
        try:
            for each in _upgraded(editor, node, upgrade) if upgrade else (node,):
                _visit(editor, each, intake)
        except InvalidNode as error:
            if intake is None and lineage(node).generated:
                raise
            if graph is editor.model.graph:
                raise invalid_node(node.op_type, node.name, error) from None
            INVALID.set(node, str(error))  # in a body, it may never run


def _upgraded(editor: Editor, node: ir.Node, upgrade: Upgrade) -> list[ir.Node]:
    """The nodes that the upgrade put before this one, which the sweep has passed, and then the node."""
    before = [value for value in node.inputs if value is not None]
    upgrade(editor, node)
    readers = dict.fromkeys(reader for value in before for reader in value.consumers())
    added = [reader for reader in readers if reader is not node and lineage(reader).generated]
    return [*sorted(added, key=lambda each: any(earlier in added for earlier in each.predecessors())), node]


def _visit(editor: Editor, node: ir.Node, intake: Intake | None) -> None:
    op, inputs, outputs, opset = op_of(node), node.inputs, node.outputs, editor.opset
    if op in CONTROL_FLOW:
        _visit_control_flow(editor, node, intake)
        return
    if intake is None and all(value.type is not None and static_shape(value) is not None for value in outputs):
        results: list[Typed] = [(value.type, value.shape) for value in outputs]
    else:
        results = infer(node, inputs, opset)
        for value, (kind, shape) in zip(outputs, results):
            _assign(value, kind, shape)
        if intake and _taken_in(editor, node, intake):
            return
    if op == DEQUANTIZE:
        return
    if op in _NEUTRAL and (kept := _beside_neutral(node)) is not None:
        op, inputs = "Identity", (kept,)
        node.resize_inputs(1)
        node.replace_input_with(0, kept)
        node.op_type = op
    if op == "Slice" and _takes_all(node):
        op, inputs = "Identity", inputs[:1]
        node.resize_inputs(1)
        node.op_type = op
    if (op == "Identity" or (op == "Cast" and _keeps_type(node))) and (
        outputs[0].is_graph_output() or not is_constant(inputs[0])
    ):
        _skip_identity(editor, node)
    elif op == QUANTIZE and _undoes_its_input(node):
        editor.replace(outputs[0], operand(made_by(inputs[0], DEQUANTIZE) or node))
        detach(node)
    elif constants := fold(node, inputs, results, opset):
        for value, replacement in zip(outputs, constants):
            editor.replace(value, replacement)
        detach(node)


def _taken_in(editor: Editor, node: ir.Node, intake: Intake) -> bool:
    """Check one of the user's nodes, and say whether other nodes have taken its place."""
    intake.check(node)
    if (imported := intake.import_node(editor, node)) is not None:
        for each in imported:
            _visit(editor, each, None)
        return True
    if intake.infer_foreign and (node.domain or schema(node.op_type, editor.opset) is None):
        for value, (kind, shape) in zip(node.outputs, intake.infer_foreign(node, editor.model.opset_imports) or ()):
            _assign(value, kind, shape)
    return False


def _visit_control_flow(editor: Editor, node: ir.Node, intake: Intake | None) -> None:
    if intake:
        check_schema(node, editor.opset)
        intake.check(node)
    if intake and any(inner in intake.upgrades or inner.domain for body in bodies(node) for inner in body):
        _sweep_bodies(editor, node, intake)  # following the trips needs today's form of every op
        intake = intake._replace(upgrades={})
    found = outline(node, editor.opset, limits.UNROLLED_NODES)
    for body in bodies(node):
        for value, argument in zip(body.inputs, found.arguments):
            _assign(value, argument.type, argument.shape)
    _sweep_bodies(editor, node, intake)
    for value, result in zip(node.outputs, found.results):
        _assign(value, result.type, result.shape)
        if result.const_value is not None and result.graph is None and not value.is_graph_output():
            editor.replace(value, result)


def _sweep_bodies(editor: Editor, node: ir.Node, intake: Intake | None) -> None:
    for body in bodies(node):
        _sweep(editor, body, intake)


def _assign(value: ir.Value, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> None:
    if kind is not None:
        value.type = kind
    # A declared shape fills in what inference cannot know, such as the length that a custom op returns.
    if shape is not None and (value.shape is None or shape.is_static() or len(shape) != len(value.shape)):
        value.shape = shape


def _beside_neutral(node: ir.Node) -> ir.Value | None:
    """x, in max(x, -inf) or min(x, inf), which JAX exports and which no encoding can hold."""
    for x, other in (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ():
        if x is not None and x.shape == node.outputs[0].shape and scalar(other) == _NEUTRAL[node.op_type]:
            return x
    return None


def _takes_all(node: ir.Node) -> bool:
    """Whether a Slice gives its whole input, in order."""
    shape, steps = static_shape(operand(node)), input_at(node, 4)
    forwards = steps is None or ((array := constant(steps)) is not None and bool((array > 0).all()))
    return forwards and shape is not None and shape == static_shape(node.outputs[0]) and not node.attributes


def _keeps_type(cast: ir.Node) -> bool:
    return operand(cast).dtype is not None and operand(cast).dtype == cast.outputs[0].dtype


def _undoes_its_input(quantize: ir.Node) -> bool:
    dequantize = made_by(quantize.inputs[0], DEQUANTIZE)
    encoding = dequantize and encoding_of(dequantize)
    return encoding is not None and encoding == encoding_of(quantize)


def _skip_identity(editor: Editor, node: ir.Node) -> None:
    source, result = operand(node), node.outputs[0]
    producer = source.producer()
    needed = producer is None or producer.graph is not node.graph or source.is_graph_output()
    if result.is_graph_output() and needed:
        node.op_type = "Identity"
        node.attributes.clear()
    else:
        editor.replace(result, source)
        detach(node)

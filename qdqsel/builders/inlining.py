"""Copying a body into the graph around it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.annotations import INVALID
from qdqsel.graph.editing import Editor, all_values
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.ops import DEQUANTIZE, INDEX_SLOTS
from qdqsel.graph.values import attribute, is_constant, op_of, walk
from qdqsel.patterns.formulas import is_non_negative

Scope = dict[ir.Value, ir.Value]


class Inliner:
    """Copies a body into the graph around it, once for each call. All copies share its weights."""

    def __init__(self, e: Emitter, body: ir.Graph) -> None:
        self.e, self.body = e, body
        self._weights: dict[ir.Node, list[Term]] = {}

    def __call__(self, arguments: Sequence[Term] = (), live: Term | None = None, when: bool = True) -> list[Term]:
        """The copy's results matter only if `live` equals `when`, but it always runs."""
        guards = self.e.parent.guards
        if live is not None and not live.is_constant:
            guards = (*guards, (live.value.name or "", when))
        scope = {value: term.value for value, term in zip(self.body.inputs, arguments)}
        for node in self.body:
            results = self._weights.get(node) or self._copy(node, scope, guards)
            if node.op_type == DEQUANTIZE and is_constant(node.outputs[0]):
                self._weights[node] = results
            scope.update((old, new.value) for old, new in zip(node.outputs, results))
        return [self.e.term(scope.get(value) or self._outer(value)) for value in self.body.outputs]

    def _outer(self, value: ir.Value) -> ir.Value:
        own = value.graph is self.body and value.const_value is not None
        return self.e.const(self.e.term(value).array).value if own else value

    def _copy(self, node: ir.Node, scope: Scope, guards: tuple[tuple[str, bool], ...]) -> list[Term]:
        e, origin = self.e, lineage(node)
        if fault := INVALID.get(node):
            raise Unbuildable(f"its {node.op_type} is invalid: {fault}")
        inputs = [e.term(scope.get(value) or self._outer(value)) if value else None for value in node.inputs]
        if guards:
            inputs = _made_safe(node, inputs)
        copy = copy_node(e.editor, node, [x.value if x else None for x in inputs], scope)
        return e.add(copy, origin._replace(guards=guards), arithmetic=False)


def copy_node(editor: Editor, node: ir.Node, inputs: Sequence[ir.Value | None], scope: Scope) -> ir.Node:
    """Copy a node, with fresh names. `scope` replaces the values that its bodies capture."""
    attributes = {
        name: _copy_body(editor, found.value, scope) if found.type is ir.AttributeType.GRAPH else found
        for name, found in node.attributes.items()
    }
    copy = editor.node(node.op_type, inputs, lineage(node).origin, len(node.outputs), **attributes)
    copy.domain = node.domain
    copy.metadata_props.update(node.metadata_props)
    for new, old in zip(copy.outputs, node.outputs):
        new.type, new.shape = old.type, old.shape
    return copy


def _copy_body(editor: Editor, body: ir.Graph, scope: Scope) -> ir.Graph:
    copy = body.clone(allow_outer_scope_values=True)
    for node in walk(copy):
        set_lineage(node, lineage(node))
        node.name = editor.name(node.name or node.op_type)
        for slot, value in enumerate(node.inputs):
            if value is not None and value in scope:
                editor.register(scope[value])
                node.replace_input_with(slot, scope[value])
    for value in list(all_values(copy)):
        value.name = value.name and editor.name(value.name)
    return copy


def _made_safe(node: ir.Node, inputs: list[Term | None]) -> list[Term | None]:
    """Out of its turn, a node may see any values. None of them may fail the run."""
    op, first, second = op_of(node), *[*inputs, None, None][:2]
    if first is None or second is None:
        return inputs
    if op in ("Div", "Mod") and second.dtype.kind in "iu":
        second = second.e.where(second.equals(0), 1, second)
    elif INDEX_SLOTS.get(op) == 1 and op.endswith("ND"):
        sizes = np.array(first.shape[attribute(node, "batch_dims", 0) :][: second.shape[-1]])
        second = second.apply("Min", sizes - 1).apply("Max", -sizes)
    elif INDEX_SLOTS.get(op) == 1:
        size = first.shape[attribute(node, "axis", 0)]
        second = second.clip(0 if is_non_negative(second.value) else -size, size - 1)
    return [first, second, *inputs[2:]]

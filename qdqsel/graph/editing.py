"""Changing a graph: fresh names, constants, replacing values and removing what is dead."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.values import bodies, constant_value, is_used, stored, walk

_SHARED_SIZE = 64  # constants up to this many elements are stored once


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    yield graph
    for node in graph:
        for body in bodies(node):
            yield from all_graphs(body)


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for scope in all_graphs(graph):
        yield from scope.inputs
        yield from (value for value in scope.initializers.values() if not value.is_graph_input())
        for node in scope:
            yield from node.outputs


class Editor:
    """Adds to one model. Names are unique across all its scopes, and all new constants live in its main graph."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken: set[str | None] = set()
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._constants: dict[tuple[object, ...], ir.Value] = {}

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def raise_opset(self, least: int) -> None:
        """Raise the model's opset, for an op that a later one brought. Opsets 22 and 23 only add ops and types."""
        self.model.opset_imports[""] = max(self.opset, least)

    def name(self, stem: str) -> str:
        if not self._taken:
            graph = self.model.graph
            self._taken = {None, *(value.name for value in all_values(graph)), *(node.name for node in walk(graph))}
        name = stem
        while name in self._taken:
            name = f"{stem}_{next(self._counters[stem])}"
        self._taken.add(name)
        return name

    def constant(self, array: Any) -> ir.Value:
        """A constant that joins the model when a node that reads it is inserted."""
        array = np.asarray(array)
        if array.size > _SHARED_SIZE:
            return constant_value(array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = constant_value(array)
        return self._constants[key]

    def register(self, value: ir.Value | None, stem: str = "const") -> None:
        if value is not None and value.const_value is not None and not value.is_initializer():
            value.name = value.name or self.name(stem)
            self.model.graph.register_initializer(value)

    def node(self, op: str, inputs: Sequence[ir.Value | None], stem: str, outputs: int = 1, **attrs: Any) -> ir.Node:
        """A named node that belongs to no graph yet."""
        node = ir.node(op, inputs, attrs, num_outputs=outputs, name=self.name(f"{stem}/{op}"))
        for output in node.outputs:
            output.name = self.name(f"{node.name}:out")
        return node

    def append(self, op: str, inputs: Sequence[Any], stem: str, outputs: int = 1, **attrs: Any) -> Sequence[ir.Value]:
        """Add a node at the end of the main graph. Inputs that are not values become constants."""
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        for value in values:
            self.register(value, f"{stem}/const")
        self.model.graph.append(node := self.node(op, values, stem, outputs, **attrs))
        return node.outputs

    def insert(self, nodes: Sequence[ir.Node], beside: ir.Node, after: bool = False) -> None:
        assert beside.graph is not None
        for node in nodes:
            for value in node.inputs:
                self.register(value)
        (beside.graph.insert_after if after else beside.graph.insert_before)(beside, nodes)

    def add(
        self, op: str, inputs: Sequence[ir.Value | None], beside: ir.Node, after: bool = False, **attrs: Any
    ) -> ir.Value:
        """Insert one node that works on behalf of `beside`. Its result has the type and shape of its first input."""
        parent = lineage(beside)
        node = self.node(op, inputs, parent.origin, **attrs)
        set_lineage(node, parent._replace(role=(parent.role, op), generated=True))
        self.insert([node], beside, after)
        if inputs[0] is not None and inputs[0].type is not None:
            node.outputs[0].type, node.outputs[0].shape = inputs[0].type, inputs[0].shape
        return node.outputs[0]

    def replace(self, old: ir.Value, new: ir.Value, keep: Sequence[ir.Node] = ()) -> None:
        """Make every reader of `old`, except the nodes in `keep`, read `new`. A graph output keeps its name."""
        self.register(new, old.name or "const")
        for node, slot in old.uses():
            if node not in keep:
                node.replace_input_with(slot, new)
        producer, graph = old.producer(), old.graph
        if not old.is_graph_output() or producer is None or graph is None:
            return
        source = new.producer()
        if source is None or source.graph is not graph or new.is_graph_output():
            new = self.add("Identity", [new], producer if source is None or source.graph is not graph else source, True)
        self.take_name(old, new)
        new.type = new.type or old.type
        if new.shape is None:
            new.shape = old.shape
        for slot, output in enumerate(graph.outputs[:]):  # a slice is far quicker to walk
            if output is old:
                graph.outputs[slot] = new

    def take_name(self, old: ir.Value, new: ir.Value) -> None:
        name, old.name = old.name, self.name(f"{old.name}:before")
        new.name = name


def detach(node: ir.Node) -> None:
    """Take a node out of its graph, and out of the uses of all that it and its bodies read."""
    for inner in (node, *(inner for body in bodies(node) for inner in walk(body))):
        for slot in range(len(inner.inputs)):
            inner.replace_input_with(slot, None)
    if node.graph is not None:
        node.graph.remove(node)


def return_constants_to_bodies(editor: Editor) -> None:
    """Give each body its own constants.

    ONNX Runtime's optimiser fails on a body whose DQ reads its weight from an outer scope.
    """
    main = editor.model.graph
    for body in list(all_graphs(main))[1:]:
        read = dict.fromkeys(value for node in body for value in node.inputs if value and value.const_value is not None)
        for value in (value for value in read if value.graph is main and not value.is_graph_output()):
            if all(reader.graph is body for reader in value.consumers()):
                body.register_initializer(main.initializers.pop(value.name or ""))
                continue
            copy = constant_value(np.asarray(stored(value)), editor.name(value.name or ""))
            body.register_initializer(copy)
            for reader, slot in value.uses():
                if reader.graph is body:
                    reader.replace_input_with(slot, copy)


def remove_dead(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for body in bodies(node):
                remove_dead(body)
        else:
            detach(node)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]

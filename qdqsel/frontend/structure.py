"""A graph's structure, checked as it comes in: functions inlined, nodes sorted and everything named once."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qdqsel import limits
from qdqsel.errors import QdqselError, gist
from qdqsel.graph.editing import all_graphs, all_values
from qdqsel.graph.values import bodies, input_at, op_of, walk


def normalize(model: ir.Model) -> None:
    """Check the graph's structure and give everything a unique name. The model computes what it did, as it did."""
    if model.functions:
        _check_function_sizes(model)
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ir.passes.PreconditionError, ValueError, RuntimeError) as error:
            raise QdqselError(
                f"The model's local functions cannot be inlined: {gist(error)}. Export it again."
            ) from None
    if not _is_sorted(model.graph, set()):
        try:
            model.graph.sort()
        except ValueError:
            raise QdqselError("The model's graph has a cycle, which ONNX forbids. Export it again.") from None
        if not _is_sorted(model.graph, set()):
            raise QdqselError("A node reads a value from outside its scope, or from itself. Export the model again.")
    nodes = list(walk(model.graph))
    if not all(isinstance(node.op_type, str) and isinstance(node.domain, str) for node in nodes):
        raise QdqselError("An op's name is not valid UTF-8. Export the model again.")
    _make_unique(nodes, "node")
    for node in (node for node in nodes if op_of(node) == "com.microsoft.MultiHeadAttention" and input_at(node, 6)):
        node.resize_outputs(max(len(node.outputs), 3))  # with nowhere to put its present, the kernel reads wrong keys
        for value in node.outputs[1:3]:
            value.name = value.name or f"{node.name}:present"
    graph = model.graph
    _make_unique(dict.fromkeys((*graph.inputs, *graph.outputs, *all_values(graph))), "")
    for scope in all_graphs(graph):
        for value in scope.initializers.values():
            _check_tensor(value)
    for value in graph.inputs:
        if value.type is None:
            raise QdqselError(f"The input {value.name!r} has no type. Export the model again.")


def _check_function_sizes(model: ir.Model) -> None:
    """Functions that call each other can be small on disk and enormous once inlined."""
    sizes: dict[ir.OperatorIdentifier, int] = {}

    def size(graph: ir.Graph, depth: int) -> int:
        if depth > limits.NESTING:
            raise QdqselError(
                f"The model's functions call themselves, or nest over {limits.NESTING} deep. Inline them."
            )
        total = 0
        for node in walk(graph):
            key = node.op_identifier()
            if key in model.functions and key not in sizes:
                sizes[key] = size(model.functions[key].graph, depth + 1)
            total += sizes.get(key, 1)
        return total

    if size(model.graph, 0) > limits.NODES:
        raise QdqselError(f"With its functions inlined, the model has more than {limits.NODES:,} nodes. Split it.")


def _is_sorted(graph: ir.Graph, known: set[ir.Value | None]) -> bool:
    known.update((None, *graph.inputs, *graph.initializers.values()))
    for node in graph:
        if not _are_known(node.inputs, known) or not all(_is_sorted(body, known) for body in bodies(node)):
            return False
        known.update(node.outputs)
    return _are_known(graph.outputs, known)


def _are_known(values: Iterable[ir.Value | None], known: set[ir.Value | None]) -> bool:
    if known.issuperset(values):
        return True
    for value in values:
        if value is not None and value not in known and value.producer() is None:
            raise QdqselError(f"The value {value.name!r} is read, but nothing produces it. Export the model again.")
    return False


def _make_unique(items: Iterable[Any], fallback: str) -> None:
    """The first holder of a name keeps it. With no fallback, an empty name stays: it marks an absent output."""
    listed = list(items)
    taken, seen = {item.name for item in listed}, set()
    for number, item in enumerate(listed):
        if not isinstance(item.name or "", str):
            raise QdqselError(f"The name {item.name!r} is not valid UTF-8. Export the model again.")
        if item.name in seen or (fallback and not item.name):
            name = f"{item.name or fallback}_{number}"
            while name in taken:
                name += "_"
            item.name = name
            taken.add(name)
        if item.name:
            seen.add(item.name)


def _check_tensor(value: ir.Value) -> None:
    tensor = value.const_value
    if not isinstance(tensor, ir.TensorProtoTensor) or tensor.dtype == ir.DataType.STRING:
        return
    try:
        if tensor.raw.HasField("raw_data"):
            whole = len(tensor.raw.raw_data) == tensor.nbytes and min(tensor.raw.dims, default=0) >= 0
        else:
            whole = tensor.numpy().shape == tuple(tensor.raw.dims)
    except (ValueError, TypeError, AssertionError):
        whole = False
    if not whole:
        raise QdqselError(f"The initializer {value.name!r} does not match its type and shape. Export the model again.")
    if not (value.is_graph_input() and value.shape is not None):  # a default need not have every shape that is allowed
        value.type, value.shape = ir.TensorType(tensor.dtype), tensor.shape

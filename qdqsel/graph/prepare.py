"""From a loaded model to one that selectors can rely on: sorted, named, with fixed inputs, shapes and no clutter."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from qdqsel import limits
from qdqsel.errors import QdqselError, gist, unknown
from qdqsel.graph import opsets
from qdqsel.graph.editing import Editor, all_graphs, all_values
from qdqsel.graph.encodings import Encoding, encoding_of
from qdqsel.graph.ops import QDQ
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import bodies, fed_inputs, numpy_type, static_shape, walk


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
    value.type, value.shape = ir.TensorType(tensor.dtype), tensor.shape


def _input(model: ir.Model, name: str) -> ir.Value:
    inputs = {value.name or "": value for value in model.graph.inputs}
    if name not in inputs:
        raise unknown("input", name, inputs)
    return inputs[name]


def fits(value: ir.Value, shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape may be fed to the input."""
    if value.shape is None:
        return True
    fixed = (not isinstance(dim, int) or dim < 0 or dim == size for dim, size in zip(value.shape, shape))
    return len(shape) == len(value.shape) and all(fixed)


def fix_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Each input is fixed apart from the others, since exporters give unrelated dimensions the same name."""
    changed = False
    for name, shape in shapes.items():
        value = _input(model, name)
        if not all(isinstance(size, int | np.integer) and 0 <= size < 1 << 31 for size in shape):
            raise QdqselError(f"The shape of {name!r} must be whole numbers, like 1,3,224,224, not {shape}.")
        if not fits(value, shape):
            raise QdqselError(f"The shape {list(shape)} does not fit {name!r}, which is {value.shape}. Correct it.")
        changed |= static_shape(value) != tuple(shape)
        value.shape = ir.Shape(map(int, shape))
    for node in walk(model.graph) if changed else ():
        for value in node.outputs if not node.domain else ():
            if not value.is_graph_output():
                value.shape = None  # often left over from the size that the model was traced with


def freeze_inputs(model: ir.Model, frozen: Mapping[str, Any]) -> None:
    for name, given in frozen.items():
        value = _input(model, name)
        dtype = numpy_type(value)
        try:
            exact = np.asarray(given)
            with np.errstate(all="ignore"):
                array = exact.astype(dtype)
            if exact.dtype.kind not in "biuf" or (dtype.kind != "f" and not np.array_equal(array, exact)):
                raise ValueError
        except (ValueError, OverflowError, TypeError):
            raise QdqselError(f"Cannot freeze {name!r} to {given}: it takes {dtype} values.") from None
        shape = static_shape(value)
        if shape is not None and array.size in (1, math.prod(shape)):
            array = np.broadcast_to(array.reshape(()), shape) if array.size == 1 else array.reshape(shape)
        elif value.shape is not None and array.ndim < len(value.shape):
            array = array.reshape((1,) * (len(value.shape) - array.ndim) + array.shape)
        if not fits(value, array.shape):
            raise QdqselError(f"Cannot freeze {name!r} to {array.size} values: its shape is {value.shape}.")
        model.graph.inputs.remove(value)
        value.const_value, value.shape = ir.Tensor(np.array(array), name=name), ir.Shape(array.shape)
        model.graph.initializers[name] = value


def prepare(model: ir.Model) -> Editor:
    """Upgrade the opset, infer shapes and fold constants."""
    graph, editor = model.graph, Editor(model)
    fed = fed_inputs(graph)  # old exporters list every weight as an input
    graph.inputs.clear()
    graph.inputs.extend(fed)
    for body in list(all_graphs(graph))[1:]:
        body.meta["is_body"] = True
        # In the main graph, one copy of each weight serves all copies of the body.
        for name in [name for name, value in body.initializers.items() if not value.is_graph_output()]:
            graph.register_initializer(body.initializers.pop(name))
    upgrades = opsets.outdated_nodes(model)
    for node in walk(graph):
        while len(node.outputs) > 1 and not node.outputs[-1].name:
            node.resize_outputs(len(node.outputs) - 1)
    simplify(editor, upgrades)
    _check_scales(graph)
    return editor


def _check_scales(graph: ir.Graph) -> None:
    checked: set[tuple[ir.Value | None, ...]] = set()
    for node in walk(graph):
        if node.op_type not in QDQ or (key := tuple(node.inputs[1:])) in checked:
            continue
        checked.add(key)
        encoding = encoding_of(node)
        if encoding is None:
            continue
        usable = 0 < abs(encoding.scale.item()) < math.inf if encoding.per_tensor else np.isfinite(encoding.scale).all()
        if not usable or encoding.scale.size != encoding.zero_point.size or not _spans_its_axis(node, encoding):
            raise QdqselError(
                f"{node.op_type} {node.name!r} has a scale that is zero, not finite or of the wrong size. "
                "Quantize the model again."
            )


def _spans_its_axis(node: ir.Node, encoding: Encoding) -> bool:
    if encoding.per_tensor or (shape := static_shape(node.outputs[0])) is None:
        return True
    if not -len(shape) <= encoding.axis < len(shape):
        return False
    expected = [shape[encoding.axis]]
    if encoding.block_size > 0:
        expected = list(shape)
        expected[encoding.axis] = -(-shape[encoding.axis] // encoding.block_size)
    return list(encoding.scale.shape) == expected

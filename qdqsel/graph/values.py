"""Small questions about values and nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.ops import DEQUANTIZE, QDQ

FLOATS = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE, ir.DataType.BFLOAT16})
_GRAPH = ir.AttributeType.GRAPH


def op_of(node: ir.Node | None) -> str:
    """The op's name, with its domain unless that is the standard one. Both domains' Q and DQ count as standard."""
    if node is None:
        return ""
    domain, op = node.domain, node.op_type
    return op if not domain or (op in QDQ and domain == "com.microsoft") else f"{domain}.{op}"


def made_by(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The value's producer, if it is one of `ops`."""
    node = None if value is None else value.producer()
    return node if op_of(node) in ops else None


def only_consumer(value: ir.Value) -> ir.Node | None:
    uses = value.uses()
    return next(iter(uses)).node if len(uses) == 1 and not value.is_graph_output() else None


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def input_at(node: ir.Node, slot: int) -> ir.Value | None:
    return node.inputs[slot] if slot < len(node.inputs) else None


def operand(node: ir.Node, slot: int = 0) -> ir.Value:
    """An input that the op requires."""
    value = node.inputs[slot]
    assert value is not None
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: found.value for name, found in node.attributes.items()}


def bodies(node: ir.Node) -> list[ir.Graph]:
    given = node.attributes.data
    return [found.value for found in given.values() if found.type is _GRAPH] if given else []


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node at any depth, each before the nodes of its bodies."""
    for node in graph:
        yield node
        for body in bodies(node):
            yield from walk(body)


def captured(body: ir.Graph) -> list[ir.Value]:
    """The values that a body, or a body inside it, reads from outer scopes."""
    own = {*body.inputs, *body.initializers.values()}
    read: dict[ir.Value | None, None] = {}
    for node in body:
        read.update(dict.fromkeys(reads(node)))
        own.update(node.outputs)
    return [value for value in (*read, *body.outputs) if value is not None and value not in own]


def reads(node: ir.Node) -> list[ir.Value]:
    """All that a node depends on."""
    return [value for value in itertools.chain(node.inputs, *map(captured, bodies(node))) if value is not None]


def fed_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that a caller must feed."""
    return [value for value in graph.inputs if not value.is_initializer()]


def is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in FLOATS


def static_shape(value: ir.Value) -> tuple[int, ...] | None:
    shape = value.shape
    if shape is None:
        return None
    dims: Any = shape.dims
    for dim in dims:
        if type(dim) is not int or dim < 0:
            return None
    return dims


def rank_of(value: ir.Value) -> int:
    """0 if it is unknown."""
    return 0 if value.shape is None else len(value.shape)


def shape_of(value: ir.Value) -> tuple[int, ...]:
    """A shape that is known to be static."""
    shape = static_shape(value)
    assert shape is not None, value
    return shape


def numpy_type(value: ir.Value) -> np.dtype:
    assert value.dtype is not None, value
    return value.dtype.numpy()


def feed_type(value: ir.Value) -> np.dtype:
    """The type of its samples. NumPy has no bf16 of its own."""
    return np.dtype(np.float32) if value.dtype == ir.DataType.BFLOAT16 else numpy_type(value)


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor behind an initializer or a Constant node."""
    if value is None or value.const_value is not None:
        return None if value is None else value.const_value
    return ir.convenience.get_const_tensor(value) if made_by(value, "Constant") else None


def stored(value: ir.Value | None) -> np.ndarray | None:
    """The array behind an initializer or a Constant node."""
    tensor = stored_tensor(value)
    return None if tensor is None else array_of(tensor)


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    array = tensor.numpy().copy()
    tensor.release()  # a mapping that stays open counts as resident memory
    return array


def is_constant(value: ir.Value | None) -> bool:
    """Whether the value is stored in the model, as it is or behind a DQ."""
    if value is None:
        return False
    node = value.producer()
    if node is None:
        return value.const_value is not None
    if node.op_type == DEQUANTIZE:
        return all(source is None or is_constant(source) for source in node.inputs)
    return node.op_type == "Constant"


def constant_value(array: np.ndarray | np.generic | ir.TensorProtocol, name: str | None = None) -> ir.Value:
    """A constant that belongs to no graph yet."""
    tensor = ir.Tensor(np.asarray(array, order="C")) if isinstance(array, np.ndarray | np.generic) else array
    return ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )


def behind(value: ir.Value, ops: Container[str]) -> ir.Value:
    """The value that these ops made this one from."""
    while (node := value.producer()) is not None and op_of(node) in ops:
        value = operand(node)
    return value


def size_of(value: ir.Value) -> int:
    """0 if it is not known."""
    shape = static_shape(value)
    return 0 if shape is None else math.prod(shape)

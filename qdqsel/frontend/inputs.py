"""--shape and --freeze: fixing a model's inputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError, unknown
from qdqsel.graph.values import fed_inputs, numpy_type, static_shape, walk


def _input(model: ir.Model, name: str) -> ir.Value:
    inputs = {value.name or "": value for value in model.graph.inputs}
    if name not in inputs:
        raise unknown("input", name, inputs)
    return inputs[name]


def drop_defaults(model: ir.Model, names: Container[str | None]) -> None:
    """Make these inputs required. Any other that has a default is taken for a constant."""
    for value in model.graph.inputs:
        if value.name in names and value.is_initializer():
            del model.graph.initializers[value.name or ""]
            value.const_value = None


def fits(value: ir.Value, shape: Sequence[int]) -> bool:
    """Whether a tensor of this shape may be fed to the input."""
    if value.shape is None:
        return True
    fixed = (not isinstance(dim, int) or dim < 0 or dim == size for dim, size in zip(value.shape, shape))
    return len(shape) == len(value.shape) and all(fixed)


def fix_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    """Fix each input's shape, apart from the others, since exporters give unrelated dimensions the same name."""
    for name, shape in shapes.items():
        value = _input(model, name)
        if not all(isinstance(size, int | np.integer) and 0 <= size < 1 << 31 for size in shape):
            raise QdqselError(f"The shape of {name!r} must be whole numbers, like 1,3,224,224, not {shape}.")
        if not fits(value, shape):
            raise QdqselError(f"The shape {list(shape)} does not fit {name!r}, which is {value.shape}. Correct it.")
    set_shapes(model, {name: list(map(int, shape)) for name, shape in shapes.items()})


def shared_sizes(model: ir.Model, shapes: Mapping[str, Sequence[int]], only_batch: bool) -> dict[str, list[Any]]:
    """The shapes of the other inputs, with the sizes that these `shapes` give to the axes that they name alike.

    Exporters also give unrelated axes one name. So where samples will tell, only a first axis is taken from here.
    """
    inputs = {value.name or "": list(value.shape or ()) for value in fed_inputs(model.graph)}
    sizes = defaultdict[str, set[int]](set)
    for name, shape in shapes.items():
        for dim, size in zip(inputs.get(name, ()), shape):
            if isinstance(dim, ir.SymbolicDim) and dim.value and isinstance(size, int | np.integer):
                sizes[dim.value].add(int(size))
    known: dict[object, int] = {name: min(each) for name, each in sizes.items() if len(each) == 1}
    settled = {
        name: [
            dim if axis and only_batch else known.get(getattr(dim, "value", None), dim) for axis, dim in enumerate(dims)
        ]
        for name, dims in inputs.items()
    }
    return {name: dims for name, dims in settled.items() if name not in shapes and dims != inputs[name]}


def set_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | None]]) -> None:
    changed = False
    for name, shape in shapes.items():
        value = _input(model, name)
        changed |= static_shape(value) != tuple(shape)
        value.shape = ir.Shape(shape)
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

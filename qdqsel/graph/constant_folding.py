"""Computing an op whose inputs are all constant."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import QdqselError, gist
from qdqsel.graph.annotations import CARRIED_ENCODING
from qdqsel.graph.encodings import Encoding, carried_encoding, constant, encoding_of, integer_limits, scalar
from qdqsel.graph.ops import CONTROL_FLOW, DEQUANTIZE, MOVERS, QDQ, QUANTIZE, RANDOM, RECURRENT, RMS_OPSET
from qdqsel.graph.values import attributes, constant_value, is_constant, is_float, made_by, static_shape, stored_tensor

Inputs = Sequence[ir.Value | None]
Typed = tuple[ir.TypeProtocol | None, ir.Shape | None]
_LAZY_BYTES = 1 << 20  # larger results are computed when they are read, and never held
_NOT_COMPUTABLE = (ValueError, IndexError)  # what NumPy raises on an index or shape that does not fit
_NEVER = RANDOM | CONTROL_FLOW | RECURRENT | {"Dropout"}
_PER_AXIS_MOVERS = {"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Slice", "Gather"}


def _slice(x: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts, ends)):
        index[n if axes is None else axes[n]] = slice(int(start), int(end), 1 if steps is None else int(steps[n]))
    return x[tuple(index)]


# The common ops, which would otherwise spend their time in the reference evaluator's set-up.
_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Less": np.less,
    "Greater": np.greater,
    "Equal": np.equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Where": np.where,
    "Slice": _slice,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    **dict.fromkeys(("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"), lambda x, *_, **__: x),
}


def fold(node: ir.Node, inputs: Inputs, results: Sequence[Typed], opset: int) -> list[ir.Value] | None:
    """The node's outputs as constants, given stand-ins for its inputs, or None if they are not known yet."""
    op = node.op_type
    if node.domain or op in _NEVER:
        return None
    if op in ("Shape", "Size"):
        return _measure(node, inputs[0])
    if op == "And" and any(value and scalar(value) is False for value in inputs) and results[0][1] == ():
        return [constant_value(np.array(False))]
    if not all(value is None or is_constant(value) for value in inputs):
        return None
    if op == "Constant":
        tensor = stored_tensor(node.outputs[0])
        return None if tensor is None else [constant_value(tensor)]
    if not all(isinstance(kind, ir.TensorType) for kind, _ in results):
        return None
    sources = [_frozen(value) for value in inputs]
    compute = _computation(node, opset)
    if compute is None:
        return None
    shapes = [shape.numpy() if shape is not None and shape.is_static() else None for _, shape in results]
    dtypes = [kind.dtype for kind, _ in results if isinstance(kind, ir.TensorType)]
    size = max(math.prod(shape or ()) * dtype.numpy().itemsize for shape, dtype in zip(shapes, dtypes))
    if size > limits.FOLDED_BYTES:
        return None

    def outputs(arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        with np.errstate(all="ignore"):
            made = [np.asarray(array) for array in compute(*arrays)]
        return [array if shape is None else array.reshape(shape) for array, shape in zip(made, shapes)]

    def evaluate() -> list[ir.Tensor]:
        arrays = outputs([source() for source in sources])
        return [ir.Tensor(np.asarray(array, dtype.numpy(), order="C")) for array, dtype in zip(arrays, dtypes)]

    if size > _LAZY_BYTES and len(results) == 1 and shapes[0] is not None and (op in _NUMPY or op in QDQ):
        tensors: Sequence[Any] = [ir.LazyTensor(_deferred(evaluate, node), dtypes[0], ir.Shape(shapes[0]))]
    else:
        try:
            tensors = evaluate()
        except _NOT_COMPUTABLE:  # the op stays in the graph, where ONNX Runtime computes it or names the fault
            return None
    values = [constant_value(tensor) for tensor in tensors]
    if len(values) == 1 and is_float(values[0]):
        CARRIED_ENCODING.set(values[0], _encoding_kept(node, inputs, outputs))
    return values


def evaluated(node: ir.Node, arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    """The first result of an op that is the same in every opset that we work in."""
    compute = _computation(node, RMS_OPSET)
    assert compute is not None
    return np.asarray(compute(*arrays)[0])


def _deferred(evaluate: Callable[[], list[ir.Tensor]], node: ir.Node) -> Callable[[], ir.Tensor]:
    label = f"{node.op_type} {node.name!r}"

    def run() -> ir.Tensor:
        try:
            return evaluate()[0]
        except _NOT_COMPUTABLE as error:
            raise QdqselError(f"{label} fails on its constant inputs: {gist(error)}. Export the model again.") from None

    return run


def _measure(node: ir.Node, value: ir.Value | None) -> list[ir.Value] | None:
    if value is None or value.shape is None:
        return None
    given = attributes(node)
    dims = value.shape.dims[given.get("start", 0) : given.get("end")]
    sizes = [dim for dim in dims if isinstance(dim, int) and dim >= 0]
    if len(sizes) < len(dims):
        return None
    return [constant_value(np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64))]


def _frozen(value: ir.Value | None) -> Callable[[], np.ndarray | None]:
    """A way to read the constant that still works after its DQ has left the graph."""
    dequantize = made_by(value, DEQUANTIZE)
    if dequantize is None or (encoding := encoding_of(dequantize)) is None:
        tensor = stored_tensor(value)
        return functools.partial(constant, None if tensor is None else constant_value(tensor))
    integers = _frozen(dequantize.inputs[0])
    return lambda: encoding.dequantize(np.asarray(integers()))


def _computation(node: ir.Node, opset: int) -> Callable[..., Sequence[Any]] | None:
    op, given = node.op_type, attributes(node)
    if op in _NUMPY:
        return lambda *arrays: [_NUMPY[op](*arrays, **given)]
    if op in QDQ:
        encoding = encoding_of(node)
        if encoding is None or integer_limits(encoding.dtype) is None:
            return None
        return lambda x, *_: [encoding.quantize(x) if op == QUANTIZE else encoding.dequantize(x)]

    def by_reference(*arrays: np.ndarray | None) -> Sequence[Any]:
        from onnx.reference import ReferenceEvaluator

        feeds = {f"in{slot}": array for slot, array in enumerate(arrays) if array is not None}
        proto = bare_proto(node, [array is not None for array in arrays])
        try:
            return ReferenceEvaluator(proto, opsets={"": opset}).run(None, feeds)  # type: ignore[return-value]
        except Exception as error:  # it raises all sorts on a form that it lacks
            raise ValueError(error) from error

    return by_reference


def bare_proto(node: ir.Node, present: Sequence[bool]) -> Any:
    """The node alone, with inputs in0, in1, ... and outputs out0, out1, ..."""
    proto = ir.serde.serialize_node(ir.Node(node.domain, node.op_type, [], node.attributes.values(), num_outputs=0))
    proto.input.extend(f"in{slot}" if there else "" for slot, there in enumerate(present))
    proto.output.extend(f"out{slot}" for slot in range(len(node.outputs)))
    return proto


def _encoding_kept(node: ir.Node, inputs: Inputs, outputs: Callable[..., list[np.ndarray]]) -> Encoding | None:
    """A quantized weight that is moved about or scaled still has an encoding that stores it without loss."""
    op, source = node.op_type, inputs[0] if inputs else None
    if op == DEQUANTIZE:
        return encoding_of(node)
    carried = None if source is None else carried_encoding(source)
    if source is None or carried is None or carried.block_size:
        return None
    if op == "Mul" and (factor := scalar(inputs[1])):
        low, high = integer_limits(carried.dtype) or (0, 0)
        zero_point = carried.zero_point if factor > 0 or carried.dtype.kind == "i" else low + high - carried.zero_point
        return Encoding.of(carried.scale * abs(factor), zero_point, carried.dtype, carried.axis)
    if carried.per_tensor:
        return carried if op in MOVERS else None
    shape = static_shape(source)
    if op not in _PER_AXIS_MOVERS or shape is None:
        return None
    channels = np.indices(shape, np.int32, sparse=True)[carried.axis]
    (moved,) = outputs([np.broadcast_to(channels, shape), *map(constant, inputs[1:])])
    for axis in range(moved.ndim if moved.size else 0):
        rows = np.moveaxis(moved, axis, 0).reshape(moved.shape[axis], -1)
        if (rows == rows[:, :1]).all():
            return Encoding(carried.scale[rows[:, 0]], carried.zero_point[rows[:, 0]], axis)
    return None

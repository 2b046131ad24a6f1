"""The types and shapes of one node's outputs, by ONNX's own rules, remembered so that large graphs are quick."""

from __future__ import annotations

import functools
from typing import Any, cast

import onnx
import onnx_ir as ir

from qdqsel.graph.constant_folding import Inputs, Typed, bare_proto
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE, is_parameter
from qdqsel.graph.values import array_of, input_at, operand

_PARAMETER_SIZE = 4096  # a larger constant is no shape or list of axes
_REMEMBERED = 100_000  # a few tens of megabytes
_known: dict[tuple[object, ...], list[Typed]] = {}


class InvalidNode(Exception):
    """The node breaks its op's rules."""


@functools.cache
def schema(op: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


def infer(node: ir.Node, inputs: Inputs, opset: int) -> list[Typed]:
    """Given stand-ins for the node's inputs. An op that ONNX does not define keeps what the model declares."""
    op = node.op_type
    # Until opset 22, ONNX counts a last window that lies wholly in the padding. The CPU provider never has.
    rules = None if node.domain else schema(op, max(opset, 22) if op.endswith("Pool") else opset)
    if rules is None or any(value is not None and value.type is None for value in inputs):
        check_schema(node, opset)
        return [(output.type, output.shape) for output in node.outputs]
    if (quick := _quick(node, inputs)) is not None:
        return quick
    data = {
        slot: value.const_value
        for slot, value in enumerate(inputs)
        if value is not None and value.const_value is not None and is_parameter(op, slot)
        if value.const_value.size <= _PARAMETER_SIZE
    }
    settings = [(name, found.value) for name, found in node.attributes.items()]
    key: Any = (
        op,
        opset,
        len(node.outputs),
        repr(settings) if settings else "",
        *(value and (value.dtype, type(value.type), value.shape is not None and value.shape.dims) for value in inputs),
        *((slot, tensor.tobytes()) for slot, tensor in data.items()),
    )
    if key not in _known:
        check_schema(node, opset)
        if len(_known) > _REMEMBERED:
            _known.clear()
        _known[key] = _ask_onnx(rules, node, inputs, data, opset)
    return _known[key]


def check_schema(node: ir.Node, opset: int) -> None:
    """Check that a node has the inputs and attributes of its op, also where shape inference cannot run."""
    rules = None if node.domain else schema(node.op_type, opset)
    if rules is None:
        return
    for slot, formal in enumerate(rules.inputs):
        if formal.option == onnx.defs.OpSchema.FormalParameterOption.Single and input_at(node, slot) is None:
            raise InvalidNode(f"its input {formal.name} is missing")
    for name in {*node.attributes, *(name for name, formal in rules.attributes.items() if formal.required)}:
        formal_attribute, found = rules.attributes.get(name), node.attributes.get(name)
        if formal_attribute is None or found is None or found.type.name != cast(Any, formal_attribute.type).name:
            raise InvalidNode(f"its attribute {name!r} is missing, unknown or of the wrong type")


def _quick(node: ir.Node, inputs: Inputs) -> list[Typed] | None:
    """Plain Q and DQ nodes, which are most of a quantized model."""
    op = node.op_type
    if (op != QUANTIZE and op != DEQUANTIZE) or len(inputs) != 3 or len(node.outputs) != 1 or node.attributes:
        return None
    x, scale, zero_point = inputs
    if x is None or scale is None or zero_point is None or scale.shape is None or scale.shape.dims:
        return None
    if op == QUANTIZE:
        return [(zero_point.type, x.shape)] if x.dtype == scale.dtype else None
    return [(scale.type, x.shape)] if x.dtype == zero_point.dtype else None


def type_proto(value: ir.Value) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    if value.type is not None:
        ir.serde.serialize_type_into(proto, value.type)
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto


def _ask_onnx(
    rules: onnx.defs.OpSchema, node: ir.Node, inputs: Inputs, data: dict[int, ir.TensorProtocol], opset: int
) -> list[Typed]:
    arrays = {slot: array_of(tensor) for slot, tensor in data.items()}
    if node.op_type == "Pad" and 3 in arrays:  # axes may be int32, which ONNX's inference cannot read
        arrays[3] = arrays[3].astype("int64")
    try:
        found = onnx.shape_inference.infer_node_outputs(
            rules,
            bare_proto(node, [value is not None for value in inputs]),
            {f"in{slot}": type_proto(value) for slot, value in enumerate(inputs) if value is not None},
            {f"in{slot}": onnx.numpy_helper.from_array(array) for slot, array in arrays.items()},
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise InvalidNode(str(error)) from None
    protos = [found.get(f"out{slot}", onnx.TypeProto()) for slot in range(len(node.outputs))]
    results = [
        (ir.serde.deserialize_type_proto_for_type(proto), ir.serde.deserialize_type_proto_for_shape(proto))
        for proto in protos
    ]
    if node.op_type in ("GroupNormalization", "MeanVarianceNormalization"):  # their schemas infer nothing
        return [((inputs[0] or operand(node)).type, (inputs[0] or operand(node)).shape)]
    return results

"""fp16 and bf16 models, as float32 ones with the same inputs and outputs. The HTP runs every float in fp16 anyway."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.editing import Editor, all_graphs, all_values, detach, remove_dead
from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.ops import QDQ, QUANTIZE
from qdqsel.graph.values import array_of, only_consumer, op_of, shape_of, stored, walk

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")
_WORTH_HALVING = 1024  # elements
_MIXED_Q_OPSET = 23  # the first in which a Q's input may have another type than its scale


def widen(editor: Editor) -> None:
    graph = editor.model.graph
    constants = (
        found.value for node in walk(graph) if node.op_type == "Constant" for found in node.attributes.values()
    )
    weights = (value for scope in all_graphs(graph) for value in scope.initializers.values())
    if not len(graph) or not any(
        getattr(each, "dtype", None) in _HALVES for each in (*graph.inputs, *weights, *constants)
    ):
        return
    to_float32(editor, _HALVES)
    DIALECTS.set(editor.model, frozenset({Dialect.HALF}))


def to_float32(editor: Editor, types: Container[object]) -> None:
    """Compute in float32 wherever the model has one of these types. Its inputs and outputs keep theirs."""
    graph = editor.model.graph
    ends = {value: value.dtype for value in (*graph.inputs, *graph.outputs) if value.dtype in types}
    for value in all_values(graph):
        if value.const_value is not None and value.const_value.dtype in types:
            value.const_value, value.dtype = _as_float32(value.const_value), ir.DataType.FLOAT
        elif value.dtype in types:
            value.type = ir.TensorType(ir.DataType.FLOAT)
    for node in walk(graph):
        for name, found in list(node.attributes.items()):
            if name in _TYPE_ATTRIBUTES and found.value in types:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif found.type is ir.AttributeType.TENSOR and found.value.dtype in types:
                node.attributes[name] = ir.AttrTensor(name, _as_float32(found.value))
    for value, dtype in ends.items():
        _keep_type(editor, value, dtype)


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """A tensor that is converted when it is read, so that a large model is never held twice."""
    return ir.LazyTensor(
        lambda: ir.Tensor(array_of(tensor).astype(np.float32)),
        ir.DataType.FLOAT,
        ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )


def _keep_type(editor: Editor, value: ir.Value, dtype: Any) -> None:
    graph, is_input = editor.model.graph, value.is_graph_input()
    node = editor.node("Cast", [value], value.name or "", to=ir.DataType.FLOAT if is_input else dtype)
    set_lineage(node, lineage(node)._replace(generated=True))
    result = node.outputs[0]
    (value if is_input else result).type, result.shape = ir.TensorType(dtype), value.shape
    if is_input:
        for reader, slot in value.uses():
            if reader is not node:
                reader.replace_input_with(slot, result)
        graph.insert_before(graph[0], node)
    else:
        graph.append(node)
        editor.take_name(value, result)
        graph.outputs[:] = [result if output is value else output for output in graph.outputs]


def store_in_fp16(editor: Editor) -> None:
    """Float weights that fp16 holds exactly go back to it, behind a Cast that ONNX Runtime folds as it loads them."""
    graph = editor.model.graph
    for value in list(graph.initializers.values()):
        array = (
            stored(value) if value.dtype == ir.DataType.FLOAT and math.prod(shape_of(value)) >= _WORTH_HALVING else None
        )
        if array is None or value.is_graph_output() or any(op_of(reader) in QDQ for reader in value.consumers()):
            continue
        with np.errstate(over="ignore"):
            half = array.astype(np.float16)
        if np.array_equal(half, array):
            wide = editor.add("Cast", [editor.constant(half)], graph[0], to=ir.DataType.FLOAT)
            wide.type = value.type
            editor.replace(value, wide)
    remove_dead(graph)


def quantize_inputs_directly(editor: Editor) -> None:
    """Drop the Cast to float32 after an fp16 input that is only quantized."""
    for value in editor.model.graph.inputs:
        cast = only_consumer(value) if value.dtype == ir.DataType.FLOAT16 else None
        if cast is None or cast.op_type != "Cast" or (wide := cast.outputs[0]).dtype != ir.DataType.FLOAT:
            continue
        if not wide.is_graph_output() and all((op_of(node), slot) == (QUANTIZE, 0) for node, slot in wide.uses()):
            editor.raise_opset(_MIXED_Q_OPSET)
            editor.replace(wide, value)
            detach(cast)

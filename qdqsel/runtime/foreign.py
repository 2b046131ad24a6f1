"""The shapes of ops that ONNX does not define, asked of ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from qdqsel.graph.constant_folding import Typed, bare_proto
from qdqsel.graph.inference import type_proto
from qdqsel.graph.values import array_of, bodies, numpy_type, shape_of, static_shape
from qdqsel.runtime import provider

_PARAMETER_SIZE = 64  # a larger constant is no shape or list of axes
_TYPES = {f"tensor({dtype.name.lower()})": ir.TensorType(dtype) for dtype in ir.DataType}


def infer_foreign(node: ir.Node, opsets: Mapping[str, int]) -> list[Typed] | None:
    """A node's output types, from a session that holds it alone. None if ONNX Runtime does not know it either."""
    given = {f"in{slot}": value for slot, value in enumerate(node.inputs) if value is not None}
    if bodies(node) or any(value.type is None for value in given.values()):
        return None
    constants = {name: value.const_value for name, value in given.items() if value.const_value is not None}
    small = {name: array_of(tensor) for name, tensor in constants.items() if tensor.size <= _PARAMETER_SIZE}
    results = [f"out{slot}" for slot in range(len(node.outputs))]
    # A session gives the same empty shape for a scalar and for an unknown rank. The Shape of it tells them apart.
    readers = [onnx.helper.make_node("Shape", [name], [f"{name}_shape"]) for name in results]
    graph = onnx.helper.make_graph(
        [bare_proto(node, [value is not None for value in node.inputs]), *readers],
        "alone",
        [onnx.helper.make_value_info(name, type_proto(value)) for name, value in given.items() if name not in small],
        [onnx.ValueInfoProto(name=name + end) for name in results for end in ("", "_shape")],
        [onnx.numpy_helper.from_array(array, name) for name, array in small.items()],
    )
    return _ask(graph.SerializeToString(), tuple(opsets.items()))


def session_of(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> ort.InferenceSession:
    """A quiet session of a few nodes, as they are."""
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    provider.add_custom_ops(options, {node.domain for node in graph.node})
    imported = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    model = onnx.helper.make_model(graph, opset_imports=imported, ir_version=10).SerializeToString()
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)


@functools.lru_cache(maxsize=256)  # the layers of a model repeat
def _ask(serialized: bytes, opsets: tuple[tuple[str, int], ...]) -> list[Typed] | None:
    graph = onnx.GraphProto.FromString(serialized)
    try:
        session = session_of(graph, dict(opsets))
        outputs = session.get_outputs()
        shapes = [
            result.shape if shape.shape == [len(result.shape)] else None
            for result, shape in zip(outputs[::2], outputs[1::2])
        ]
        if graph.node[0].domain == "ai.onnx.ml" and (zeros := _zeros(graph)) is not None:
            shapes = [shape.tolist() for shape in session.run(None, zeros)[1::2]]  # few of these infer their shapes
    except Exception:  # ONNX Runtime's errors share no narrower base. What the model declares then stands
        return None
    return [
        (_TYPES.get(each.type), None if shape is None else ir.Shape(shape)) for each, shape in zip(outputs[::2], shapes)
    ]


def _zeros(graph: onnx.GraphProto) -> dict[str, np.ndarray] | None:
    values = [ir.serde.deserialize_value_info_proto(each, None) for each in graph.input]
    if any(static_shape(value) is None or value.dtype == ir.DataType.STRING for value in values):
        return None
    return {value.name or "": np.zeros(shape_of(value), numpy_type(value)) for value in values}

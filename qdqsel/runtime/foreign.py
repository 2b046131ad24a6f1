"""The shapes of ops that ONNX does not define, asked of ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir
import onnxruntime as ort

from qdqsel.graph.folding import Typed, bare_proto
from qdqsel.graph.inference import type_proto
from qdqsel.graph.values import array_of, bodies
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
    imported = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    return _ask(onnx.helper.make_model(graph, opset_imports=imported, ir_version=10).SerializeToString(), node.domain)


@functools.lru_cache(maxsize=256)  # the layers of a model repeat
def _ask(model: bytes, domain: str) -> list[Typed] | None:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    try:
        provider.add_custom_ops(options, [domain])
        outputs = ort.InferenceSession(
            model, options, providers=["CPUExecutionProvider"], enable_fallback=0
        ).get_outputs()
    except Exception:  # ONNX Runtime's errors share no narrower base. What the model declares then stands
        return None
    return [
        (_TYPES.get(result.type), ir.Shape(result.shape) if shape.shape == [len(result.shape)] else None)
        for result, shape in zip(outputs[::2], outputs[1::2])
    ]

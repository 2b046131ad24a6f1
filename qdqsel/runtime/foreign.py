"""The shapes of ops that ONNX does not define, asked of ONNX Runtime."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir
import onnxruntime as ort

from qdqsel.files import scratch
from qdqsel.graph.folding import Typed, bare_proto
from qdqsel.graph.inference import type_proto
from qdqsel.graph.values import array_of, behind, bodies
from qdqsel.runtime import provider

_PARAMETER_SIZE = 64  # a larger constant is no shape or list of axes


def infer_foreign(node: ir.Node, opsets: Mapping[str, int]) -> list[Typed] | None:
    """From a session that holds the node alone. None if ONNX Runtime does not know it either."""
    given = {f"in{slot}": value for slot, value in enumerate(node.inputs) if value is not None}
    if bodies(node) or any(value.type is None for value in given.values()):
        return None
    constants = {name: value.const_value for name, value in given.items() if value.const_value is not None}
    small = {name: array_of(tensor) for name, tensor in constants.items() if tensor.size <= _PARAMETER_SIZE}
    # ONNX Runtime saves what it inferred only for the values inside a graph.
    readers = [onnx.helper.make_node("Identity", [f"out{slot}"], [f"end{slot}"]) for slot in range(len(node.outputs))]
    graph = onnx.helper.make_graph(
        [bare_proto(node, [value is not None for value in node.inputs]), *readers],
        "alone",
        [onnx.helper.make_value_info(name, type_proto(value)) for name, value in given.items() if name not in small],
        [onnx.ValueInfoProto(name=reader.output[0]) for reader in readers],
        [onnx.numpy_helper.from_array(array, name) for name, array in small.items()],
    )
    imported = [onnx.helper.make_opsetid(*each) for each in opsets.items()]
    return _ask(onnx.helper.make_model(graph, opset_imports=imported, ir_version=10).SerializeToString(), node.domain)


@functools.lru_cache(maxsize=256)  # the layers of a model repeat
def _ask(model: bytes, domain: str) -> list[Typed] | None:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    options.intra_op_num_threads = 1
    with scratch() as folder:
        options.optimized_model_filepath = str(folder / "inferred.onnx")
        try:
            provider.add_custom_ops(options, [domain])
            ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=0)
        except Exception:  # ONNX Runtime's errors share no narrower base. What the model declares then stands
            return None
        results = [behind(end, {"Identity"}) for end in ir.load(folder / "inferred.onnx").graph.outputs]
    return [(value.type, value.shape) for value in results]

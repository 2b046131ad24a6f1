"""Small float models, and the QDQ models that an ordinary quantizer would make of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qdqsel.frontend.prepare import prepare
from qdqsel.frontend.structure import normalize
from qdqsel.graph.editing import remove_dead
from qdqsel.graph.encodings import I32, U8, Encoding, Interval, carried_encoding, interval_of
from qdqsel.graph.ops import CONTROL_FLOW, MOVERS, RECURRENT, WEIGHTED
from qdqsel.graph.qdq import insert_qdq, real_inputs, real_outputs
from qdqsel.graph.values import is_constant, operand, stored, walk
from qdqsel.htp.weights import bias_encoding
from qdqsel.runtime.cpu import watch
from qdqsel.runtime.feeds import Feed

OPSET = 21
_BODY_REACH = 3.0  # of values inside bodies, which cannot be watched


class Fixed(NamedTuple):
    """An input that is stored in the model."""

    value: Any


class Example(NamedTuple):
    model: onnx.ModelProto
    feeds: list[Feed]


def assemble(
    nodes: Sequence[onnx.NodeProto], given: Mapping[str, Any], outputs: Sequence[str], opset: int = OPSET
) -> Example:
    """Make a model of nodes. `given` holds an array for each input and a Fixed for each initializer."""
    feed = {name: np.asarray(value) for name, value in given.items() if not isinstance(value, Fixed)}
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
    ]
    fixed = [numpy_helper.from_array(np.asarray(x.value), name) for name, x in given.items() if isinstance(x, Fixed)]
    graph = helper.make_graph(nodes, "example", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], fixed)
    model = ir.from_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10))
    normalize(model)
    for value, inferred in zip(model.graph.outputs, prepare(model.clone()).model.graph.outputs):
        value.type, value.shape = inferred.type, inferred.shape
    return Example(ir.to_proto(model), [feed])


def single_op(
    op: str, *inputs: Any, outputs: Sequence[bool] = (True,), opset: int = OPSET, **attributes: Any
) -> Example:
    given = {f"in{slot}": value for slot, value in enumerate(inputs) if value is not None}
    names = [f"out{slot}" if present else "" for slot, present in enumerate(outputs)]
    reads = ["" if value is None else f"in{slot}" for slot, value in enumerate(inputs)]
    return assemble(
        [helper.make_node(op, reads, names, name=op.lower(), **attributes)], given, list(filter(None, names)), opset
    )


def from_text(text: str, given: Mapping[str, Any], outputs: Sequence[str] = ("y",)) -> Example:
    """Make a model of a list of nodes in ONNX's own syntax."""
    return assemble(onnx.parser.parse_graph(f"example () => () {{ {text} }}").node, given, outputs)


def with_qdq(example: Example, activations: np.dtype, weights: np.dtype = U8) -> Example:
    """Q/DQ on every tensor, per tensor and from the samples' own ranges, with no thought for the HTP."""
    model = ir.from_proto(onnx.ModelProto.FromString(example.model.SerializeToString()))
    editor = prepare(model)
    names = [
        value.name or "" for node in model.graph for value in node.outputs if value.uses() or value.is_graph_output()
    ]
    spans: dict[str | None, Interval] = {}
    for seen in watch(model, names, example.feeds, {}):
        for name, array in seen.items():
            if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                spans[name] = interval_of(array).join(spans.get(name, Interval(0, 0)))
    for number, node in enumerate(list(walk(model.graph))):
        # Bodies are calibrated apart from their surroundings, so their encodings differ.
        fallback = Interval(-_BODY_REACH, _BODY_REACH + number % 3 / 4)
        for slot, value in real_inputs(node):
            if value.const_value is not None or value.is_graph_input():
                encoding = next(_input_encodings(node, slot, activations, weights, spans.get(value.name, fallback)))
                node.replace_input_with(slot, insert_qdq(editor, node, value, encoding))
        for value in real_outputs(node):
            moved = carried_encoding(operand(node)) if node.op_type in MOVERS else None
            insert_qdq(
                editor, node, value, moved or Encoding.covering(spans.get(value.name, fallback), activations), True
            )
    remove_dead(model.graph)
    return Example(ir.to_proto(model), example.feeds)


def _input_encodings(
    node: ir.Node, slot: int, activations: np.dtype, weights: np.dtype, span: Interval
) -> Iterator[Encoding]:
    """The first that applies."""
    value, op = operand(node, slot), node.op_type
    if is_constant(value):
        span = interval_of(np.asarray(stored(value)))
        x, w = (
            (carried_encoding(operand(node, n)) for n in (0, 1))
            if slot > 1 and op not in CONTROL_FLOW
            else (None, None)
        )
        if x and w and slot == (3 if op in RECURRENT else 2) and op in WEIGHTED | RECURRENT:
            exact = bias_encoding(x, w)
            yield exact if span.reach < exact.step * 2**31 else Encoding.of(span.reach / 2**30, 0, I32)
        if slot in ((1, 2) if op in RECURRENT else (1,)) and op in WEIGHTED | RECURRENT:
            yield Encoding.covering(span, weights)
        yield Encoding.dyadic(span, activations) if span.low == span.high else Encoding.covering(span, activations)
    yield Encoding.covering(span, activations)

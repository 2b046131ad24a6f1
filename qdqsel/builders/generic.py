"""Builders that work for any op."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.folding import bare_proto
from qdqsel.graph.inference import schema, type_proto
from qdqsel.graph.lineage import PINNED, set_lineage
from qdqsel.graph.ops import DEQUANTIZE, RECURRENT
from qdqsel.graph.ranges import known_range
from qdqsel.graph.recurrent import put_sequence_first
from qdqsel.graph.values import is_float, made_by


@builds("reencode")
def reencode(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term]:
    """The op as it is. Its Q/DQ nodes are then chosen anew, by the provider's rules."""
    return e.again(*inputs)


@builds("identity")
def identity(_: Emitter, x: Term, *__: Term | None, **___: Any) -> Term:
    return x


@builds("rescale")
def rescale(e: Emitter, x: Term, **_: Any) -> list[Term]:
    """DQ → Q becomes DQ → Mul by 1 → Q, which no optimiser merges away."""
    scaled = e.op("Mul", x, 1.0)
    quantized = e.again(scaled, *(None if value is None else e.term(value) for value in e.node.inputs[1:]))
    e.verbatim(quantized)
    return quantized


@builds("degrade")
def degrade(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term]:
    """DQ → op → Q becomes DQ → Max → op → Q, with float constants.

    The Max changes no value. It keeps the provider from folding the group back into an integer kernel.
    """
    plain = [x if x is None or not x.is_constant else e.const(x.array) for x in inputs]
    for slot, x in enumerate(plain):
        if x is not None and is_float(x.value) and made_by(x.value, DEQUANTIZE):
            plain[slot] = x.apply("Max", max(known_range(x.value).low, float(np.finfo(x.dtype).min)))
            break
    return e.again(*plain)


@builds("pin_to_cpu")
def pin_to_cpu(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term | None]:
    """The op inside a Loop of one trip. The provider takes neither a Loop nor its body."""
    editor, origin, old = e.editor, e.parent.origin, e.node
    node = editor.node(old.op_type, old.inputs, origin, len(old.outputs), **old.attributes)
    node.domain = old.domain
    set_lineage(node, e.parent._replace(generated=True))
    slots = [slot for slot in range(len(old.outputs)) if e.wants(slot)]
    for new, value in zip(node.outputs, old.outputs):
        new.type, new.shape = value.type, value.shape

    def argument(dtype: ir.DataType | None, shape: ir.Shape | None) -> ir.Value:
        return ir.val(editor.name(f"{origin}/argument"), dtype, shape)

    arguments = [argument(ir.DataType.INT64, ir.Shape([])), argument(ir.DataType.BOOL, ir.Shape([]))]
    arguments += [argument(old.outputs[slot].dtype, None) for slot in slots]
    going = editor.node("Identity", arguments[1:2], origin)
    going.outputs[0].type, going.outputs[0].shape = arguments[1].type, arguments[1].shape
    outputs = [*going.outputs, *(node.outputs[slot] for slot in slots)]
    body = ir.Graph(arguments, outputs, nodes=[going, node], name=editor.name(f"{origin}/on_cpu"))
    if old.op_type in RECURRENT:
        put_sequence_first(editor, node)
    unused = [e.const(np.zeros((), e.term(old.outputs[slot]).dtype)) for slot in slots]
    results = e.ops("Loop", [e.const(1, np.int64), e.const(True), *unused], len(slots), body=body)
    next(reversed(e.nodes)).metadata_props[PINNED] = "1"
    by_slot = dict(zip(slots, results))
    return [by_slot.get(slot) for slot in range(len(old.outputs))]


@builds("function_body")
def function_body(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term | None]:
    """The op as ONNX itself defines it."""
    function, given = _definition(e.node, e.editor.opset)
    scope: dict[str, Term | None] = dict(zip(function.input, inputs))
    for proto in function.node:
        attributes = {}
        for attribute in proto.attribute:
            found = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if found is not None and found.HasField("g"):
                raise Unbuildable("ONNX defines it with control flow")
            if found is not None:
                attributes[attribute.name] = ir.serde.deserialize_attribute(found).value
        results = e.ops(proto.op_type, [scope.get(name) for name in proto.input], len(proto.output), **attributes)
        scope.update(zip(filter(None, proto.output), results))
    return [scope.get(name) for name in function.output]


def _definition(node: ir.Node, opset: int) -> tuple[onnx.FunctionProto, dict[str, onnx.AttributeProto]]:
    rules: Any = schema(node.op_type, opset)
    proto = bare_proto(node, [value is not None for value in node.inputs])
    given = {name: each.default_value for name, each in rules.attributes.items() if each.default_value.name}
    given.update({attribute.name: attribute for attribute in proto.attribute})
    if rules.has_context_dependent_function:
        version = max(each for each in rules.context_dependent_function_opset_versions if each <= opset)
        types = [(type_proto(value) if value else onnx.TypeProto()).SerializeToString() for value in node.inputs]
        raw = rules.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)
    else:
        raw = rules.get_function_with_opset_version(
            max(each for each in rules.function_opset_versions if each <= opset)
        )
    return onnx.FunctionProto.FromString(raw), given

"""An op as ONNX itself defines it, in other ops."""

from __future__ import annotations

from typing import Any

import onnx
import onnx_ir as ir

from qdqsel.graph.constant_folding import bare_proto
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.inference import schema, type_proto


def function_body(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term | None]:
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

"""One model after another."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from qdqsel.graph.editing import Editor


def append(editor: Editor, model: ir.Model, given: Mapping[str, ir.Value] | None = None) -> dict[str, ir.Value]:
    """Add a copy of its nodes, and return its outputs by name.

    Each of its inputs is the value of that name, by default among the inputs and outputs, or else becomes a new input.
    """
    graph, copy = editor.model.graph, model.clone().graph
    ends = dict(given or {value.name or "": value for value in (*graph.inputs, *graph.outputs)})
    for value in copy.inputs:
        if (name := value.name or "") not in ends:
            ends[name] = ir.Value(name=editor.name(name), type=value.type, shape=value.shape)
            graph.inputs.append(ends[name])
        value.replace_all_uses_with(ends[name])
    results, weights, nodes = {v.name or "": v for v in copy.outputs}, list(copy.initializers.values()), list(copy)
    copy.outputs.clear()
    copy.initializers.clear()
    copy.remove(nodes)
    named: list[ir.Node | ir.Value] = [*weights, *nodes, *(v for node in nodes for v in node.outputs if v.name)]
    for each in named:
        each.name = editor.name(each.name or "")
    for weight in weights:
        graph.register_initializer(weight)
    graph.extend(nodes)
    for domain, version in model.opset_imports.items():
        editor.model.opset_imports[domain] = max(version, editor.model.opset_imports.get(domain, 0))
    return results

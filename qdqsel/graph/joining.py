"""One model after another."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.editing import Editor


def append(editor: Editor, model: ir.Model) -> dict[str, ir.Value]:
    """Add a copy of its nodes, and return its outputs by name.

    Each of its inputs is the input or output of that name, or else becomes a new input.
    """
    graph, copy = editor.model.graph, model.clone().graph
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for value in copy.inputs:
        if value.name not in ends:
            ends[value.name] = ir.Value(name=editor.name(value.name or ""), type=value.type, shape=value.shape)
            graph.inputs.append(ends[value.name])
        value.replace_all_uses_with(ends[value.name])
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

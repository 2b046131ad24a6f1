"""To a model that selectors can rely on: in one opset, checked, with shapes and no clutter."""

from __future__ import annotations

import functools

import onnx_ir as ir

from qdqsel.frontend import opsets
from qdqsel.frontend.dialects import ImportCheck, half, import_node, later
from qdqsel.frontend.validation import check_node
from qdqsel.graph.annotations import IS_BODY
from qdqsel.graph.editing import Editor, all_graphs
from qdqsel.graph.simplify import Inference, Intake, simplify
from qdqsel.graph.values import fed_inputs, walk


def prepare(model: ir.Model, infer_foreign: Inference | None = None, check_import: ImportCheck | None = None) -> Editor:
    """Import dialects, upgrade the opset, infer shapes and fold constants, checking each node on the way.

    `infer_foreign` gives the results of ops that ONNX does not define. `check_import` refuses a wrong import.
    """
    graph, editor = model.graph, Editor(model)
    fed = fed_inputs(graph)  # old exporters list every weight as an input
    for value in (value for value in graph.inputs if value.const_value is not None):
        value.shape = ir.Shape(value.const_value.shape.numpy())  # type: ignore[union-attr]
    graph.inputs.clear()
    graph.inputs.extend(fed)
    for body in list(all_graphs(graph))[1:]:
        IS_BODY.set(body, True)
        # In the main graph, one copy of each weight serves all copies of the body.
        for name in [name for name, value in body.initializers.items() if not value.is_graph_output()]:
            graph.register_initializer(body.initializers.pop(name))
    upgrades = opsets.outdated_nodes(model)
    for node in walk(graph):
        while len(node.outputs) > 1 and not node.outputs[-1].name:
            node.resize_outputs(len(node.outputs) - 1)
    half.widen(editor)
    simplify(editor, Intake(upgrades, check_node, functools.partial(import_node, check=check_import), infer_foreign))
    later.step_down(editor)
    used = {node.domain for node in walk(graph)} if len(model.opset_imports) > 1 else {""}
    for domain in model.opset_imports.keys() - used - {""}:
        del model.opset_imports[domain]
    return editor

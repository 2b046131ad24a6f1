"""To a model that selectors can rely on: in one opset, checked, with shapes and no clutter."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.frontend import opsets
from qdqsel.frontend.validation import check_node
from qdqsel.graph.annotations import IS_BODY
from qdqsel.graph.editing import Editor, all_graphs
from qdqsel.graph.simplify import Intake, simplify
from qdqsel.graph.values import fed_inputs, walk


def prepare(model: ir.Model) -> Editor:
    """Upgrade the opset, infer shapes and fold constants, checking each node on the way."""
    graph, editor = model.graph, Editor(model)
    fed = fed_inputs(graph)  # old exporters list every weight as an input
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
    simplify(editor, Intake(upgrades, check_node))
    return editor

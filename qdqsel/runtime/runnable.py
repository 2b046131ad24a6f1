"""What the CPU provider needs changed in a model, to load it and to run it quickly."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import constant
from qdqsel.graph.ops import DEQUANTIZE, RECURRENT
from qdqsel.graph.recurrent import put_sequence_first
from qdqsel.graph.values import attribute, is_constant, op_of, walk

_MANY_READERS = 4  # below this, the copies cost less than cloning the model


def runnable(model: ir.Model) -> ir.Model:
    """The same model, in a form that the CPU provider loads, and in which it dequantizes no weight at every step."""
    if not any(_is_batch_first(node) or _is_shared_weight(node) for node in walk(model.graph)):
        return model
    editor = Editor(model.clone())
    for node in list(walk(editor.model.graph)):
        if _is_batch_first(node):
            put_sequence_first(editor, node)
        elif _is_shared_weight(node) and (array := constant(node.outputs[0])) is not None:
            editor.replace(node.outputs[0], editor.constant(array))
    remove_dead(editor.model.graph)
    return editor.model


def _is_batch_first(node: ir.Node) -> bool:
    return op_of(node) in RECURRENT and bool(attribute(node, "layout"))


def _is_shared_weight(node: ir.Node) -> bool:
    """Whether a DQ's weight has several readers. ONNX Runtime gives each its own copy, even unoptimised."""
    if op_of(node) != DEQUANTIZE or len((weight := node.outputs[0]).uses()) < _MANY_READERS:
        return False
    return weight.dtype == ir.DataType.FLOAT and is_constant(weight) and not weight.is_graph_output()

"""--from and --to: a part of a model, as a model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qdqsel.errors import QdqselError, unknown
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.excerpts import showing
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.simplify import Inference
from qdqsel.graph.values import attributes, fed_inputs, input_at, is_used, made_by
from qdqsel.patterns.chains import after_rounding
from qdqsel.patterns.dynamism import descendants


def cut(model: ir.Model, starts: Sequence[str], ends: Sequence[str], infer_foreign: Inference) -> None:
    """Cut a model in place, at these tensors.

    Without `ends`, the outputs are those that depend on `starts`. A cut tensor keeps its encoding.
    """
    graph, editor = model.graph, Editor(model)
    made = {value.name or "": value for node in graph for value in node.outputs if value.name}
    inputs = {value.name or "": value for value in fed_inputs(graph)}
    for name in (*starts, *ends):
        if name not in made and not (name in inputs and name not in ends):
            raise _no_such_tensor(model, name, made)
    sources = [(inputs | made)[name] for name in dict.fromkeys(starts)]
    _learn_types(model, [made[name] for name in (*starts, *ends) if name in made], infer_foreign)
    after = {value for node in descendants(graph, sources) for value in node.outputs}
    results = [_rounded(editor, made[name]) for name in dict.fromkeys(ends)] or [v for v in graph.outputs if v in after]
    graph.outputs.clear()
    graph.outputs.extend(results)
    fed = [value if value.is_graph_input() else _as_input(editor, value) for value in sources]
    remove_dead(graph)
    for value in (value for value in fed if not value.uses()):
        raise QdqselError(f"No output of the part depends on {value.name!r}. Check the order of --from and --to.")
    for value in [value for value in graph.inputs if not is_used(value)]:
        graph.inputs.remove(value)
    remove_dead(graph)


def _no_such_tensor(model: ir.Model, name: str, made: Iterable[str]) -> QdqselError:
    for node in (node for node in model.graph if node.name == name):
        return QdqselError(f"{name!r} is a node, and a cut is at a tensor. Its result is {node.outputs[0].name!r}.")
    return unknown("tensor", name, made)


def _learn_types(model: ir.Model, values: Sequence[ir.Value], infer_foreign: Inference) -> None:
    """Find the types of the cut tensors. ONNX's own inference goes first, since preparing widens fp16."""
    probe = showing(model, [value.name or "" for value in values], only=True)
    probe = ShapeInferencePass(strict_mode=False)(probe).model if any(v.type is None for v in values) else probe
    found = {value.name: value for value in prepare(probe, infer_foreign).model.graph.outputs}
    for value in values:
        value.type, value.shape = value.type or found[value.name].type, found[value.name].shape
        if not isinstance(value.type, ir.TensorType):
            raise QdqselError(f"{value.name!r} is not a tensor of a known type. Cut before or after it.")


def _rounded(editor: Editor, value: ir.Value) -> ir.Value:
    """What its readers see, under its name. Without its Q, the op before it would run in float."""
    if (rounded := after_rounding(value)) is not value:
        rounded.type, rounded.shape = value.type, value.shape
        editor.take_name(value, rounded)
    return rounded


def _as_input(editor: Editor, value: ir.Value) -> ir.Value:
    fed, dequantize = ir.Value(type=value.type, shape=value.shape), made_by(value, DEQUANTIZE)
    editor.take_name(value, fed)
    editor.model.graph.inputs.append(fed)
    if dequantize and input_at(dequantize, 2):
        quantize = editor.node(QUANTIZE, [fed, *dequantize.inputs[1:]], fed.name or "", **attributes(dequantize))
        quantize.domain = dequantize.domain
        editor.insert([quantize], dequantize)
        dequantize.replace_input_with(0, quantize.outputs[0])
    else:
        value.replace_all_uses_with(fed, replace_graph_outputs=True)
    return fed

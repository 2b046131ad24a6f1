"""Copies of a model that answer "what if": without rounding, in fp16, cut short, or with its insides shown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import constant, encoding_of, grid_of
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, ORDERINGS, QDQ, QUANTIZE, RECURRENT, names
from qdqsel.graph.recurrent import put_sequence_first
from qdqsel.graph.values import (
    attribute,
    is_constant,
    is_float,
    is_used,
    made_by,
    op_of,
    operand,
    reads,
    static_shape,
    walk,
)

_JUMPING = ORDERINGS | names("Floor Ceil Round Sign ArgMax ArgMin TopK Hardmax Cast ThresholdedRelu Shrink Mod")
_MANY_READERS = 4
_FP16_MAX = np.float32(65504)
_NUDGE = 0.005  # of a tensor's range: a little over one u8 step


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
    """ONNX Runtime gives each reader its own copy of a DQ, even with optimisation off."""
    if op_of(node) != DEQUANTIZE or len((weight := node.outputs[0]).uses()) < _MANY_READERS:
        return False
    return weight.dtype == ir.DataType.FLOAT and is_constant(weight) and not weight.is_graph_output()


def without_rounding(model: ir.Model) -> ir.Model | None:
    """The float reference: activations keep only their saturation, which is often a folded Relu. None if it is one."""
    editor, changed = Editor(model.clone()), False
    for node in list(walk(editor.model.graph)):
        quantize = made_by(node.inputs[0], QUANTIZE) if op_of(node) == DEQUANTIZE else None
        encoding = encoding_of(quantize) if quantize and not is_constant(quantize.inputs[0]) else None
        if quantize is None or encoding is None or not encoding.per_tensor or encoding != encoding_of(node):
            continue
        most = float(np.finfo(encoding.scale.dtype).max)
        low, high = (
            editor.constant(np.clip(end, -most, most).astype(encoding.scale.dtype)) for end in encoding.interval
        )
        floor = editor.add("Max", [quantize.inputs[0], low], node)
        editor.replace(node.outputs[0], editor.add("Min", [floor, high], node))
        changed = True
    remove_dead(editor.model.graph)
    return editor.model if changed else None


def in_fp16(model: ir.Model) -> ir.Model:
    """Every float32 operand is rounded as fp16 rounds. Nothing overflows: that would be a fault, not noise."""
    editor = Editor(model.clone())
    rounded: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def round_before(node: ir.Node, value: ir.Value) -> ir.Value:
        half = editor.add("Cast", [value], node, to=ir.DataType.FLOAT16)
        back = editor.add("Cast", [half], node, to=ir.DataType.FLOAT)
        fits = editor.add("Less", [editor.add("Abs", [value], node), editor.constant(_FP16_MAX)], node)
        result = editor.add("Where", [fits, back, value], node)
        half.type, fits.type = ir.TensorType(ir.DataType.FLOAT16), ir.TensorType(ir.DataType.BOOL)
        back.type = result.type = value.type
        return result

    for node in list(walk(editor.model.graph)):
        for slot, value in enumerate(node.inputs):
            skipped = node.op_type in ("Cast", "Range", "Clip", *QDQ) or (
                slot and node.op_type in ("Resize", "Upsample")
            )
            if value is not None and value.dtype == ir.DataType.FLOAT and not skipped and not node.domain:
                if (value, node.graph) not in rounded:
                    rounded[value, node.graph] = round_before(node, value)
                node.replace_input_with(slot, rounded[value, node.graph])
    return editor.model


def _is_computed(value: ir.Value) -> bool:
    """Otherwise both providers see the very same numbers, and have no excuse for deciding differently."""
    while (node := value.producer()) is not None and (node.op_type in QDQ or node.op_type in MOVERS):
        value = operand(node)
    return node is not None and not is_constant(value)


def nudged(model: ir.Model, sign: int, seed: int | None) -> ir.Model | None:
    """Every op that can jump sees its computed input a little off: all one way, or with a seed, this way and that."""
    editor, changed, rng = Editor(model.clone()), False, np.random.default_rng(seed)
    for node in list(walk(editor.model.graph)):
        if op_of(node) not in _JUMPING or (node.op_type == "Cast" and is_float(node.outputs[0])):
            continue
        slots = (0, 1) if node.op_type in ORDERINGS else (0,)
        slot = next((n for n in slots if is_float(node.inputs[n]) and _is_computed(operand(node, n))), None)
        if slot is None or (value := operand(node, slot)).dtype != ir.DataType.FLOAT:
            continue
        shape, grid = static_shape(value), grid_of(value)
        pattern = np.float32(sign) * (rng.choice([-1, 1], shape) if seed is not None and shape else 1)
        if grid:
            offset = editor.constant(np.float32(pattern * _NUDGE * (grid.interval.high - grid.interval.low)))
        else:
            offset = editor.add("Mul", [value, editor.constant(np.float32(pattern * 2**-9))], node)
        node.replace_input_with(slot, editor.add("Add", [value, offset], node))
        changed = True
    return editor.model if changed else None


def showing(model: ir.Model, shown: Iterable[str], only: bool = False) -> ir.Model:
    """With these values of the main graph as further outputs, or as the only ones."""
    copy = model.clone()
    values = {value.name: value for node in copy.graph for value in node.outputs} | {
        v.name: v for v in copy.graph.outputs
    }
    if only:
        copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in shown if not values[name].is_graph_output())
    remove_dead(copy.graph)
    return copy


def part(model: ir.Model, nodes: Sequence[ir.Node]) -> ir.Model:
    """These nodes of the main graph alone. What crosses the cut becomes an input or an output."""
    inside = set(nodes)
    leaving = {value for node in model.graph if node not in inside for value in reads(node)}
    made = [value for node in nodes for value in node.outputs if is_used(value) and not is_constant(value)]
    copy = showing(model, [v.name or "" for v in made if v in leaving or v.is_graph_output()], only=True)
    kept = {node.name for node in nodes}
    for node in list(copy.graph):
        for value in node.outputs if node.name not in kept and not is_constant(node.outputs[0]) else ():
            stand_in = ir.Value(name=value.name, type=value.type, shape=value.shape)
            value.replace_all_uses_with(stand_in)
            copy.graph.inputs.append(stand_in)
    remove_dead(copy.graph)
    used = [value for value in copy.graph.inputs if value.uses()]
    copy.graph.inputs.clear()
    copy.graph.inputs.extend(used)
    return copy

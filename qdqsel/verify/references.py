"""Copies of a model to measure its own noise by: without rounding, in fp16, dithered, or with its ties nudged."""

from __future__ import annotations

from collections.abc import Container

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import carried_encoding, encoding_of, interval_of, scalar
from qdqsel.graph.ops import DEQUANTIZE, ORDERINGS, QDQ, QUANTIZE, names
from qdqsel.graph.values import array_of, is_constant, is_float, made_by, op_of, operand, static_shape, walk
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.patterns.indices import is_count
from qdqsel.verify.outputs import is_computed

_JUMPING = ORDERINGS | names("Floor Ceil Round Sign ArgMax ArgMin TopK Hardmax Cast ThresholdedRelu Shrink Mod")
_FLOAT_NUDGE = 2**-9  # of each value: a few roundings in fp16
_SPLITTER = 2**13 + 1  # in Veltkamp's splitting, it leaves 11 of a float32's 24 bits
_NUDGE = 0.005  # of a tensor's range: a little over one u8 step
_DITHER = 1 / 1024  # of a tensor's peak. It moves enough values by a step to double the noise of their rounding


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


def in_fp16(model: ir.Model, scaled: Container[str | None] = ()) -> ir.Model:
    """Every float32 operand is rounded as fp16 rounds. Nothing overflows: that would be a fault, not noise.

    Nor does anything underflow in the nodes that would be `scaled` for that.
    """
    editor = Editor(model.clone())
    rounded: dict[tuple[ir.Value, ir.Graph | None], ir.Value] = {}

    def round_before(node: ir.Node, value: ir.Value) -> ir.Value:
        if node.name in scaled:
            large = editor.add("Mul", [value, editor.constant(np.float32(_SPLITTER))], node)
            return editor.add("Sub", [large, editor.add("Sub", [large, value], node)], node)
        weight = None if value.const_value is None else array_of(value.const_value)
        if weight is not None and interval_of(weight).reach < FP16_MAX:  # the nodes below would hold four copies of it
            stored = editor.add("Cast", [editor.constant(weight.astype(np.float16))], node, to=ir.DataType.FLOAT)
            stored.type = value.type
            return stored
        half = editor.add("Cast", [value], node, to=ir.DataType.FLOAT16)
        back = editor.add("Cast", [half], node, to=ir.DataType.FLOAT)
        fits = editor.add("Less", [editor.add("Abs", [value], node), editor.constant(np.float32(FP16_MAX))], node)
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
    remove_dead(editor.model.graph)
    return editor.model


def nudged(model: ir.Model, sign: int, seed: int | None) -> ir.Model | None:
    """Every op that can jump sees its computed input a little off: all one way, or with a seed, this way and that."""
    if not _jumping_inputs(model):
        return None
    editor, rng = Editor(model.clone()), np.random.default_rng(seed)
    for node, slot in _jumping_inputs(editor.model):
        value = operand(node, slot)
        shape, carried = static_shape(value), carried_encoding(value)
        pattern = np.float32(sign) * (rng.choice([-1, 1], shape) if seed is not None and shape else 1)
        if carried:
            offset = editor.constant(np.float32(pattern * _NUDGE * (carried.interval.high - carried.interval.low)))
        else:
            offset = editor.add("Mul", [value, editor.constant(np.float32(pattern * _FLOAT_NUDGE))], node)
        node.replace_input_with(slot, editor.add("Add", [value, offset], node))
    return editor.model


def _jumping_inputs(model: ir.Model) -> list[tuple[ir.Node, int]]:
    """Each op whose result can jump, and the slot of its computed float input."""
    found = []
    for node in walk(model.graph):
        if op_of(node) not in _JUMPING or (node.op_type == "Cast" and is_float(node.outputs[0])):
            continue
        if any(scalar(value) in (np.inf, -np.inf) for value in node.inputs):  # nothing is near an infinity
            continue
        slots = (0, 1) if node.op_type in ORDERINGS else (0,)
        slot = next((n for n in slots if is_float(node.inputs[n]) and is_computed(operand(node, n))), None)
        if slot is not None and operand(node, slot).dtype == ir.DataType.FLOAT and not is_count(operand(node, slot)):
            found.append((node, slot))
    return found


def dithered(model: ir.Model) -> ir.Model | None:
    """Every op that quantizes at run time sees its input a part of a step off. None if there is no such op."""
    if not any(node.op_type.startswith("DynamicQuantize") for node in walk(model.graph)):
        return None
    editor = Editor(model.clone())
    for node in [node for node in walk(editor.model.graph) if node.op_type.startswith("DynamicQuantize")]:
        x = operand(node)
        peak = editor.add("ReduceMax", [editor.add("Abs", [x], node)], node, keepdims=0)
        size = editor.add("Mul", [peak, editor.constant(np.float32(_DITHER))], node)
        pattern = editor.add("Sin", [editor.add("Mul", [x, editor.constant(np.float32(1e4))], node)], node)
        node.replace_input_with(0, editor.add("Add", [x, editor.add("Mul", [pattern, size], node)], node))
    return editor.model

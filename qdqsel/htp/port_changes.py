"""Giving a model integer, channels-last or transposed ports, and noting them in its metadata."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir
from msgspec.structs import replace

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import Encoding, carried_encoding, encoding_of
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import attribute, made_by, only_consumer, op_of, operand, shape_of
from qdqsel.htp.ports import (
    MODE,
    NHWC,
    SWAP,
    TRANSPOSED,
    Port,
    Usage,
    convertible,
    encoding_of_port,
    integer_port,
    port_for,
    set_usage,
    swapped,
    usage_of,
)


class PortChanges(NamedTuple):
    integer: bool = False
    nhwc: tuple[str, ...] = ()
    alike: tuple[tuple[str, str], ...] = ()  # an input and an output that take integers only under one encoding
    unchanging: tuple[str, ...] = ()  # inputs that are converted once for many calls


def as_shipped(model: ir.Model, changes: PortChanges, options: Mapping[str, str], state: Mapping[str, str]) -> ir.Model:
    """A copy with the changes made and noted. State stays in float, since its two ends need not share an encoding."""
    known = usage_of(model.metadata_props)
    kept = {key: text for key, text in options.items() if key == MODE}
    if not any(changes) and kept == known.provider_options:
        return model
    editor, ports = Editor(model.clone()), defaultdict[str, Port](Port)
    ports.update({name: port.copy() for name, port in known.io.items()})
    graph, floats = editor.model.graph, {*state, *state.values()}
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for pair in (pair for pair in changes.alike if _input_encoding(ends[pair[0]]) != carried_encoding(ends[pair[1]])):
        floats.update(pair)
    for value in (value for value in graph.inputs if value.name in changes.nhwc):
        _put_channels_last(editor, value)
        ports[value.name or ""]["layout"] = NHWC
    for value in (each for each in ends.values() if changes.integer or each.name in changes.unchanging):
        name, convert = value.name or "", _take_integers if value.is_graph_input() else _give_integers
        if name not in floats and (encoding := convert(editor, value)):
            ports[name] |= port_for(encoding)
    remove_dead(graph)
    for name in convertible(ports, changes.unchanging):
        if _take_transposed(editor, ends[name]):
            ports[name]["layout"] = TRANSPOSED
    remove_dead(graph)
    set_usage(editor.model, Usage(ports, kept))
    return editor.model


def _input_encoding(value: ir.Value) -> Encoding | None:
    """An input's encoding, if only Qs read it, and they agree."""
    encodings = {encoding_of(node) if (op_of(node), slot) == (QUANTIZE, 0) else None for node, slot in value.uses()}
    encoding = encodings.pop() if len(encodings) == 1 and not value.is_graph_output() else None
    return encoding if encoding and encoding.per_tensor else None


def _put_channels_last(editor: Editor, value: ir.Value) -> None:
    """Make an input NHWC. The provider works channels-last, so this Transpose cancels its own."""
    first, encoding, readers = editor.model.graph[0], _input_encoding(value), list(value.uses())
    batch, channels, *sizes = shape = shape_of(value)
    value.shape = ir.Shape([batch, *sizes, channels])
    source = insert_qdq(editor, first, value, encoding) if encoding else value
    moved = editor.add("Transpose", [source], first, perm=[0, 3, 1, 2])
    moved.shape = ir.Shape(shape)
    for reader, slot in readers:
        reader.replace_input_with(slot, moved)


def _take_integers(editor: Editor, value: ir.Value) -> Encoding | None:
    encoding = _input_encoding(value)
    for quantize in value.consumers() if encoding else ():
        value.type = quantize.outputs[0].type
        editor.replace(quantize.outputs[0], value)
    return encoding


def _take_transposed(editor: Editor, value: ir.Value) -> bool:
    """Have an integer input come with its last two axes swapped, if that is all that the model first does to it."""
    dequantize = only_consumer(value)
    move = dequantize and only_consumer(dequantize.outputs[0])
    if not (dequantize and move and op_of(move) == "Transpose"):
        return False
    is_swap = list(attribute(move, "perm", ())) == SWAP
    if not is_swap or _input_encoding(move.outputs[0]) != encoding_of(dequantize):
        return False
    value.shape = ir.Shape(swapped(shape_of(value)))
    for quantize in move.outputs[0].consumers():
        editor.replace(quantize.outputs[0], value)
    return True


def with_float_inputs(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy that converts these inputs itself again. A compiled model cannot."""
    usage, inputs = usage_of(model.metadata_props), {value.name: value for value in model.graph.inputs}
    ports = {name: usage.io[name] for name in convertible(usage.io, names) if integer_port(inputs[name])}
    if not ports:
        return model
    editor = Editor(model.clone())
    for value in (value for value in editor.model.graph.inputs if value.name in ports):
        port, first, readers = ports[value.name or ""], editor.model.graph[0], list(value.uses())
        source, encoding, value.type = value, encoding_of_port(port), ir.TensorType(ir.DataType.FLOAT)
        if "layout" in port:
            value.shape = ir.Shape(swapped(shape_of(value)))
            source = editor.add("Transpose", [insert_qdq(editor, first, value, encoding)], first, perm=SWAP)
        integers = operand(insert_qdq(editor, first, source, encoding).producer() or first)
        for reader, slot in readers:
            reader.replace_input_with(slot, integers)
    remove_dead(editor.model.graph)
    set_usage(editor.model, replace(usage, io={name: port for name, port in usage.io.items() if name not in ports}))
    return editor.model


def _give_integers(editor: Editor, value: ir.Value) -> Encoding | None:
    dequantize = made_by(value, DEQUANTIZE)
    encoding = dequantize and encoding_of(dequantize)
    if not (dequantize and encoding and encoding.per_tensor and (integers := operand(dequantize)).producer()):
        return None
    if integers.is_graph_output():
        return None
    editor.take_name(value, integers)
    outputs = editor.model.graph.outputs
    outputs[outputs.index(value)] = integers
    return encoding

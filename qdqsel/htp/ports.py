"""Integer inputs and outputs, and channels-last images. What a caller needs to know of them is in the metadata."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypedDict, TypeVar, cast

import msgspec
import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from qdqsel.errors import QdqselError
from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.encodings import Encoding, carried_encoding, encoding_of
from qdqsel.graph.ops import DEQUANTIZE, QDQ, QUANTIZE
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import attribute, is_float, made_by, only_consumer, op_of, operand, rank_of, shape_of
from qdqsel.metadata import read_entry

_T = TypeVar("_T")
METADATA_KEY, FORMAT_VERSION = "qdqsel", 1
MODE = "htp_graph_finalization_optimization_mode"
MODES = ("0", "3")  # either can be faster by a fifth
NHWC, TRANSPOSED = "NHWC", "transposed"
SWAP = [0, 1, 3, 2]  # to or from the transposed layout, in which attention reads its keys


class PortChanges(NamedTuple):
    integer: bool = False
    nhwc: tuple[str, ...] = ()
    alike: tuple[tuple[str, str], ...] = ()  # an input and an output that take integers only under one encoding
    unchanging: tuple[
        str, ...
    ] = ()  # inputs that are converted once for many calls, and so come as the model reads them


class Port(TypedDict, total=False):
    """How an input or output differs from the float, channels-first one that it stands for."""

    type: str
    scale: float
    zero_point: int
    layout: str


Ports = Mapping[str, Port]


class Usage(msgspec.Struct, frozen=True):
    """How to run a model. It is stored in the model's metadata."""

    io: Ports = {}
    provider_options: Mapping[str, str] = {}
    format_version: int = FORMAT_VERSION


def usage_of(metadata: Mapping[str, str]) -> Usage:
    usage = read_entry(metadata, METADATA_KEY, Usage())
    options = {key: text for key, text in usage.provider_options.items() if key == MODE}  # never a path
    return replace(usage, provider_options=options, format_version=FORMAT_VERSION)


def set_usage(model: ir.Model, usage: Usage) -> None:
    model.metadata_props[METADATA_KEY] = msgspec.json.encode(usage).decode()


def checked_ports(model: ir.Model) -> Ports:
    """What the metadata says of the model's ports. It is refused if the graph no longer agrees."""
    ports, values = usage_of(model.metadata_props).io, {v.name: v for v in (*model.graph.inputs, *model.graph.outputs)}
    for name in (name for name, port in ports.items() if name not in values or not _is_as_noted(values[name], port)):
        raise QdqselError(
            f"The model's metadata {METADATA_KEY!r} no longer describes its input or output {name!r}, so the graph was "
            "changed since. Quantize the model again, or remove that key."
        )
    return ports


def _is_as_noted(value: ir.Value, port: Port) -> bool:
    if any(node and node.op_type == "EPContext" for node in (value.producer(), *value.consumers())):
        return True  # its manifest vouches for it
    if port.get("layout") == NHWC and not (rank_of(value) == 4 and _is_moved_first(value)):
        return False
    if "scale" not in port:
        return True
    seen = _integer_port(value)
    return (
        value.dtype is not None
        and value.dtype.numpy().name == port.get("type")
        and (not seen or (math.isclose(seen["scale"], port["scale"], rel_tol=1e-6)))
        and (not seen or seen["zero_point"] == port.get("zero_point"))
    )


def _is_moved_first(value: ir.Value) -> bool:
    def moves(node: ir.Node) -> bool:
        return _is_moved_first(node.outputs[0]) if node.op_type in QDQ else node.op_type in ("Transpose", "Reshape")

    return bool(value.uses()) and all(map(moves, value.consumers()))


def _integer_port(value: ir.Value) -> Port:
    """The encoding that the graph gives an integer input or output, if it shows one."""
    nodes = (
        [node for node in value.consumers() if op_of(node) == DEQUANTIZE]
        if value.is_graph_input()
        else [made_by(value, QUANTIZE)]
    )
    encoding = next(map(encoding_of, filter(None, nodes)), None)
    return _noted(encoding) if encoding and encoding.per_tensor else {}


def _noted(encoding: Encoding) -> Port:
    return {"type": encoding.dtype.name, "scale": encoding.step, "zero_point": encoding.zero_point.item()}


def encoding_of_port(port: Port) -> Encoding:
    return Encoding.of(port["scale"], port["zero_point"], np.dtype(port["type"]))


def added_ports(result: ir.Model, source: ir.Model) -> Ports:
    """The ports of a result that are in integers or channels-last, where those of its source are not."""
    floats = {value.name for value in (*source.graph.inputs, *source.graph.outputs) if is_float(value)}
    values = (value for value in (*result.graph.inputs, *result.graph.outputs) if value.name in floats)
    shown = {value.name or "": _integer_port(value) for value in values if not is_float(value)}
    had, ports = usage_of(source.metadata_props).io, {**shown, **checked_ports(result)}
    added = {name: {key: port.get(key) for key in port if key not in had.get(name, ())} for name, port in ports.items()}
    return {name: cast(Port, port) for name, port in added.items() if port}


def forget_lost_ports(model: ir.Model) -> None:
    """Drop the notes on ports that we have just cut off."""
    usage, names = usage_of(model.metadata_props), {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
    if not names.issuperset(usage.io):
        set_usage(model, replace(usage, io={name: port for name, port in usage.io.items() if name in names}))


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
    for value in (
        each for each in (*graph.inputs, *graph.outputs) if changes.integer or each.name in changes.unchanging
    ):
        name, convert = value.name or "", _take_integers if value.is_graph_input() else _give_integers
        if name not in floats and (encoding := convert(editor, value)):
            ports[name] |= _noted(encoding)
    remove_dead(graph)
    for name in (name for name in changes.unchanging if name in ports and "layout" not in ports[name]):
        ports[name] |= {"layout": TRANSPOSED} if _take_transposed(editor, ends[name]) else {}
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


def swapped(shape: Sequence[_T]) -> list[_T]:
    return [shape[axis] for axis in SWAP]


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


def convertible(ports: Ports, names: Collection[str]) -> list[str]:
    """Those of some inputs that can be converted ahead of a call, since their integers pass a port as they are."""
    return [name for name in names if "scale" in ports.get(name, {}) and ports[name].get("layout") != NHWC]


def with_float_inputs(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy that converts these inputs itself again. A compiled model cannot."""
    usage, inputs = usage_of(model.metadata_props), {value.name: value for value in model.graph.inputs}
    ports = {name: usage.io[name] for name in convertible(usage.io, names) if _integer_port(inputs[name])}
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

"""Integer inputs and outputs, and channels-last images. What a caller needs to know of them is in the metadata."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypedDict, TypeVar, cast

import msgspec
import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from qdqsel.errors import QdqselError
from qdqsel.graph.encodings import Encoding, encoding_of
from qdqsel.graph.ops import DEQUANTIZE, QDQ, QUANTIZE
from qdqsel.graph.values import is_float, made_by, op_of, rank_of
from qdqsel.metadata import read_entry

_T = TypeVar("_T")
METADATA_KEY, FORMAT_VERSION = "qdqsel", 1
MODE = "htp_graph_finalization_optimization_mode"
MODES = ("0", "3")  # either can be faster by a fifth
NHWC, TRANSPOSED = "NHWC", "transposed"
SWAP = [0, 1, 3, 2]  # to or from the transposed layout, in which attention reads its keys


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
    seen = integer_port(value)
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


def integer_port(value: ir.Value) -> Port:
    """The encoding that the graph gives an integer input or output, if it shows one."""
    nodes = (
        [node for node in value.consumers() if op_of(node) == DEQUANTIZE]
        if value.is_graph_input()
        else [made_by(value, QUANTIZE)]
    )
    encoding = next(map(encoding_of, filter(None, nodes)), None)
    return port_for(encoding) if encoding and encoding.per_tensor else {}


def port_for(encoding: Encoding) -> Port:
    return {"type": encoding.dtype.name, "scale": encoding.step, "zero_point": encoding.zero_point.item()}


def encoding_of_port(port: Port) -> Encoding:
    return Encoding.of(port["scale"], port["zero_point"], np.dtype(port["type"]))


def added_ports(result: ir.Model, source: ir.Model) -> Ports:
    """The ports of a result that are in integers or channels-last, where those of its source are not."""
    floats = {value.name for value in (*source.graph.inputs, *source.graph.outputs) if is_float(value)}
    values = (value for value in (*result.graph.inputs, *result.graph.outputs) if value.name in floats)
    shown = {value.name or "": integer_port(value) for value in values if not is_float(value)}
    had, ports = usage_of(source.metadata_props).io, {**shown, **checked_ports(result)}
    added = {name: {key: port.get(key) for key in port if key not in had.get(name, ())} for name, port in ports.items()}
    return {name: cast(Port, port) for name, port in added.items() if port}


def forget_lost_ports(model: ir.Model) -> None:
    """Drop the notes on ports that we have just cut off."""
    usage, names = usage_of(model.metadata_props), {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
    if not names.issuperset(usage.io):
        set_usage(model, replace(usage, io={name: port for name, port in usage.io.items() if name in names}))


def swapped(shape: Sequence[_T]) -> list[_T]:
    return [shape[axis] for axis in SWAP]


def convertible(ports: Ports, names: Collection[str]) -> list[str]:
    """Those of some inputs that can be converted ahead of a call, since their integers pass a port as they are."""
    return [name for name in names if "scale" in ports.get(name, {}) and ports[name].get("layout") != NHWC]

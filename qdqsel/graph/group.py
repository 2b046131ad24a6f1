"""A DQ -> op -> Q group: what selectors find, policy judges and builders rebuild."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import Encoding, constant, encoding_of
from qdqsel.graph.ops import data_inputs
from qdqsel.graph.values import attribute, is_constant, shape_of

REQUANTIZE = "Requantize"  # the op of a group that is a DQ followed directly by a Q


class Port:
    """One slot of a group: the value that the op sees, and the DQ before it or the Qs after it."""

    __slots__ = ("_encoding", "boundary", "is_constant", "value")

    def __init__(self, value: ir.Value, boundary: tuple[ir.Node, ...] = ()) -> None:
        self.value = value
        self.boundary = boundary
        self.is_constant = is_constant(value)
        self._encoding: Encoding | None = None

    @property
    def encoding(self) -> Encoding | None:
        if self._encoding is None and self.boundary:
            self._encoding = encoding_of(self.boundary[0])
        return self._encoding


class Decline(NamedTuple):
    """Why Q/DQ nodes around an op do not form a group with it."""

    code: str
    value: str


class Body(NamedTuple):
    """A subgraph with its boundary. Entries hold the Qs that read a value first, exits the DQ that writes it last."""

    graph: ir.Graph
    entries: list[Port]
    captures: list[Port]
    exits: list[Port]


@dataclass(slots=True)
class Group:
    """Inputs and outputs are kept by slot; an absent one is None. A float op is a group with no boundary."""

    node: ir.Node
    op: str
    inputs: list[Port | None]
    outputs: list[Port | None]
    quantized: bool = False
    activation: ir.Node | None = None  # a Relu or Clip between the op and its Q
    declined: tuple[Decline, ...] = ()
    bodies: tuple[Body, ...] = ()

    def port(self, slot: int) -> Port | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def value(self, slot: int = 0) -> ir.Value:
        port = self.inputs[slot]
        assert port is not None
        return port.value

    def shape(self, slot: int = 0) -> tuple[int, ...]:
        return shape_of(self.value(slot))

    def dtype(self, slot: int = 0) -> ir.DataType | None:
        return self.value(slot).dtype

    def encoding(self, slot: int = 0) -> Encoding | None:
        port = self.port(slot)
        return port.encoding if port else None

    def is_constant(self, slot: int) -> bool:
        port = self.port(slot)
        return port is not None and port.is_constant

    def constant(self, slot: int) -> np.ndarray | None:
        port = self.port(slot)
        return constant(port.value) if port else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def has_output(self, slot: int) -> bool:
        return slot < len(self.outputs) and self.outputs[slot] is not None

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def result_encoding(self) -> Encoding | None:
        return self.outputs[0].encoding if self.outputs[0] else None

    @property
    def ports(self) -> list[Port]:
        return [port for port in (*self.inputs, *self.outputs) if port]

    def data(self) -> Iterator[tuple[int, Port]]:
        """The data inputs that are present, with their slots."""
        slots = data_inputs(self.op)
        return ((slot, port) for slot, port in enumerate(self.inputs) if port and slot in slots)

    def activations(self) -> list[Encoding]:
        """The encodings of the inputs and outputs that vary at run time."""
        return [encoding for port in self.ports if not port.is_constant and (encoding := port.encoding)]

    @property
    def precision(self) -> str:
        """u8, u16 or float: the column of the tolerance table."""
        if not self.quantized:
            return "float"
        return "u16" if any(encoding.dtype.itemsize > 1 for encoding in self.activations()) else "u8"

    def members(self) -> list[ir.Node]:
        """The op, and every node folded with it."""
        edges = (port for body in self.bodies for port in (*body.entries, *body.captures, *body.exits))
        folded = (node for port in (*self.ports, *edges) for node in port.boundary)
        return list(dict.fromkeys((self.node, *filter(None, [self.activation]), *folded)))

"""A table of encodings by tensor, and `apply`, which writes it into a graph as Q/DQ nodes."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor, detach
from qdqsel.graph.encodings import Encoding
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import operand, walk

Reader = tuple[str, int]  # a node's name, and one of its input slots


@dataclass(slots=True)
class Entry:
    """How one tensor is quantized."""

    result: Encoding | None = None  # what its producer's result is rounded to
    # The encodings through which each reader takes it. A weight has only these.
    readers: dict[Reader, tuple[Encoding, ...]] = field(default_factory=dict)
    # What a reader takes in place of a constant: weights that were rounded with more care, or a corrected bias.
    contents: dict[Reader, np.ndarray] = field(default_factory=dict)
    saturated: bool = False  # it is a Relu's or Clip's result, and the encoding before that op already does its work


EncodingTable = dict[str, Entry]


def apply(editor: Editor, table: EncodingTable) -> None:
    """Write a table into the model that it was chosen for, or into a copy of it."""
    conversions = {reader: steps for entry in table.values() for reader, steps in entry.readers.items()}
    arrays = {id(array): editor.constant(array) for entry in table.values() for array in entry.contents.values()}
    edited = {reader: arrays[id(array)] for entry in table.values() for reader, array in entry.contents.items()}
    nodes = list(walk(editor.model.graph))
    # Looked up first, since writing a Q/DQ pair before a graph output moves the output's name.
    results = {value: table[value.name] for node in nodes for value in node.outputs if value.name in table}
    converted: dict[tuple[ir.Value, ir.Graph | None, Encoding], ir.Value] = {}  # made once for all readers in a graph

    def convert(reader: ir.Node, value: ir.Value, encoding: Encoding) -> ir.Value:
        key = (value, reader.graph, encoding)
        if key not in converted:
            converted[key] = insert_qdq(editor, reader, value, encoding)
        return converted[key]

    for node in nodes:
        for slot in range(len(node.inputs)):
            if constant := edited.get((node.name or "", slot)):
                node.replace_input_with(slot, constant)
            for encoding in conversions.get((node.name or "", slot), ()):
                node.replace_input_with(slot, convert(node, operand(node, slot), encoding))
        for value in node.outputs:
            if (entry := results.get(value)) and entry.saturated:
                editor.replace(value, operand(node))
                detach(node)
            elif entry and entry.result:
                insert_qdq(editor, node, value, entry.result, after=True)

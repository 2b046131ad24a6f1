"""From a decoder whose cache grows to the model of one step.

Every tensor along the cache gets its full length, with its real entries first. What the model derived from the cache's
length becomes a table, with a row for each length. The empty slots are hidden from every Softmax.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.caches import Cache
from qdqsel.adapters.probing import probe
from qdqsel.files import fingerprint
from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.ops import NORMS, REDUCTIONS, names
from qdqsel.graph.values import behind, made_by, operand
from qdqsel.patterns.caches import Growing, growing_caches
from qdqsel.patterns.masks import MASK_LEVEL
from qdqsel.runtime.feeds import Feed

_SUMMING = REDUCTIONS | NORMS | names("Attention CumSum Conv AveragePool MaxPool GlobalAveragePool LogSoftmax TopK")


class Step(NamedTuple):
    model: ir.Model
    shortest: int  # past that the user's model takes
    suspect: ir.Node | None  # the first op that may see the empty slots


def step_of(decoder: ir.Model, cache: Cache, feed: Feed) -> Step:
    """The step's model, whose shapes are still open. `feed` is any that the decoder takes."""
    editor = Editor(decoder.clone())
    graph, found = editor.model.graph, probe(editor.model, cache, feed, _SUMMING | {"Softmax"})
    writer = _Writer(editor, cache)
    for value, table in found.operands.items():
        editor.replace(
            value, writer.looked_up(table), keep=[node for node in value.consumers() if node not in found.on_data]
        )
    for node, (axis, table) in found.picks.items():
        writer.beside = node
        editor.replace(node.outputs[0], writer.op("Gather", operand(node), writer.looked_up(table), axis=axis))
    for node, (axis, dtype) in found.growing.items():
        if node.op_type == "Softmax":
            writer.beside, lowest = node, np.array(np.finfo(dtype).min, dtype)
            node.replace_input_with(0, writer.op("Where", writer.is_used(axis), operand(node), lowest))
    for each in growing_caches(graph):
        _write_entry(writer, each)
    remove_dead(graph)
    return Step(editor.model, found.shortest, next((node for node in found.growing if node.op_type != "Softmax"), None))


class _Writer:
    """Adds ops on the position to the user's graph, in forms that any opset has. They go before `beside`."""

    def __init__(self, editor: Editor, cache: Cache) -> None:
        self.editor, self.beside, self.length = editor, editor.model.graph[0], cache.slots
        self._first = self.beside
        self._position = ir.Value(name=cache.position, type=ir.TensorType(ir.DataType.INT32), shape=ir.Shape([1]))
        self._made: dict[object, ir.Value] = {}  # the layers share their tables and masks
        editor.model.graph.inputs.append(self._position)

    def op(self, op: str, *inputs: ir.Value | np.ndarray, **form: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.editor.constant(each) for each in inputs]
        node = self.editor.node(op, values, f"{self.beside.name}/cache", **form)
        self.editor.insert([node], self.beside)
        return node.outputs[0]

    def _once(self, key: object, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self._made:
            beside, self.beside = self.beside, self._first
            self._made[key], self.beside = make(), beside
        return self._made[key]

    def is_used(self, axis: int) -> ir.Value:
        """Flags along this axis, counted from the end, for the slots of the past and of the new entry."""
        numbers = np.arange(-1, self.length, dtype=np.int32).reshape(-1, *[1] * (-axis - 1))
        return self._once(axis, lambda: self.op("Less", numbers, self._position))

    def sources(self) -> ir.Value:
        """For each slot, the one that fills it: itself, or the last for the slot at the position."""
        numbers = np.arange(self.length + 1, dtype=np.int32)
        return self._once(
            "sources", lambda: self.op("Where", self.op("Equal", numbers, self._position), numbers[-1:], numbers)
        )

    def looked_up(self, table: np.ndarray) -> ir.Value:
        """The table's row for the position."""
        return self._once(fingerprint([table.shape, table.dtype, table.tobytes()]), lambda: self._row(table))

    def _row(self, table: np.ndarray) -> ir.Value:
        if table.dtype == np.bool_:
            return self.op("Greater", self._row(table.astype(np.int32)), np.array(0, np.int32))
        if table.dtype.kind == "f" and (hidden := table <= MASK_LEVEL).any():  # as a constant, its level can be tamed
            shown = self._row(np.where(hidden, 0, table)) if table[~hidden].any() else np.zeros((), table.dtype)
            return self.op("Where", self._row(hidden), np.array(table[hidden].max()), shown)
        row = self.op("Gather", table.reshape(len(table), -1), self._position)
        return self.op("Reshape", row, np.array(table.shape[1:], np.int64))


def _write_entry(writer: _Writer, cache: Growing) -> None:
    """Put the new entry into the first empty slot, and hand back that entry alone."""
    joint, editor, axis = cache.joint, writer.editor, cache.axis
    writer.beside, outputs = joint, editor.model.graph.outputs
    extended = writer.op("Concat", operand(joint), operand(joint, 1), axis=axis)
    # The entry is taken from the joined tensor, so that it gets the cache's own encoding.
    new = writer.op("Gather", extended, np.array([writer.length], np.int32), axis=axis)
    written = writer.op("Gather", extended, writer.sources(), axis=axis)  # a Where takes the HTP far longer
    if made_by(behind(cache.present, {"Identity"}), "Cast"):
        new = writer.op("Cast", new, to=cache.present.dtype)
    new.type = cache.present.type
    editor.take_name(cache.present, new)
    outputs[outputs.index(cache.present)] = new
    editor.replace(joint.outputs[0], written)

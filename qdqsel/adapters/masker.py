"""The means of masking: the inputs that give a tensor's real length, and the nodes that apply them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Buckets, LengthInput
from qdqsel.adapters.lengths import Lengths
from qdqsel.adapters.reading import Probed
from qdqsel.graph.editing import Editor

_HIDDEN = -1e4  # added to a score
Axes = Collection[int]


class Need(NamedTuple):
    """What the padding of a tensor has to hold, along one axis."""

    tensor: str
    axis: int
    holds: Literal["zeros", "hidden scores"]


class Unmaskable(Exception):
    """The real part of a tensor is not the beginning of an axis."""


class Masker:
    """Adds nodes to a copy of a model, in forms that every opset has. Needs that are `met` get no mask."""

    def __init__(self, model: ir.Model, buckets: Buckets, lengths: Lengths, met: Collection[Need]) -> None:
        self.editor, self.probed, self.needs = Editor(model.clone()), Probed(lengths), set[Need]()
        self.inputs, self._buckets, self._met = dict[LengthInput, ir.Value](), buckets, met
        self._made, self.node = dict[object, ir.Value](), self.editor.model.graph[0]  # the node that is being masked

    def op(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node before the one that is being masked, unless an equal one is there already."""
        values = [each if isinstance(each, ir.Value) else self.editor.constant(each) for each in inputs]
        if (key := (op, *values, repr(attributes))) not in self._made:
            self.editor.insert([node := self.editor.node(op, values, self.node.name or "", **attributes)], self.node)
            self._made[key] = node.outputs[0]
        return self._made[key]

    def feed(self, value: ir.Value, slot: int = 0) -> None:
        self.node.replace_input_with(slot, value)

    def replace_result(self, value: ir.Value) -> None:
        old = self.node.outputs[0]
        self.editor.replace(old, value)
        if not value.is_graph_output():
            self.editor.take_name(old, value)

    def number(self, like: ir.Value, number: float) -> np.ndarray:
        return np.array(number, self.probed.lengths.largest[like.name or ""].dtype)

    def length_input(self, x: ir.Value, axis: int, kind: Any, margin: int = 0) -> ir.Value:
        if (crop := self.probed.lengths.along(x.name or "", axis)) is None:
            raise Unmaskable
        unnamed = LengthInput("", kind, crop.dimension, crop.length, margin)
        if unnamed not in self.inputs:
            shape = ir.Shape(unnamed.shape(self._buckets.sizes[-1][crop.dimension]))
            dtype = ir.DataType.FLOAT if kind == "mask" else ir.DataType.INT32
            self.inputs[unnamed] = ir.val(self.editor.name(f"qdqsel_{kind}"), dtype, shape)
        return self.inputs[unnamed]

    def named(self, added: LengthInput) -> LengthInput:
        return msgspec.structs.replace(added, name=self.inputs[added].name)

    def _ones(self, x: ir.Value, axis: int) -> ir.Value:
        ones, dtype = self.length_input(x, axis, "mask"), self.number(x, 0).dtype
        return ones if dtype == np.float32 else self.op("Cast", ones, to=ir.DataType.from_numpy(dtype))

    def mask(self, x: ir.Value, axes: Axes) -> ir.Value:
        """Ones where `x` is real along these axes, and zeros in its padding."""
        rank = len(self.probed.shape(x))
        first, *others = (
            self.op("Reshape", self._ones(x, axis), np.where(np.arange(rank) == axis, -1, 1)) for axis in axes
        )
        for other in others:
            first = self.op("Mul", first, other)
        return first

    def share(self, x: ir.Value, axes: Axes) -> ir.Value:
        """The share of `x` that is real along these axes."""
        return self.op("ReduceMean", self.mask(x, axes), keepdims=0)

    def unmet(self, x: ir.Value, axes: Axes, holds: Any = "zeros") -> list[int]:
        """The axes along which the padding does not yet hold what it must."""
        if not all(self.probed.lengths.along(x.name or "", axis) for axis in axes):
            raise Unmaskable
        self.needs.update(needs := [Need(x.name or "", axis, holds) for axis in axes])
        return [need.axis for need in needs if need not in self._met]

    def zeroed(self, x: ir.Value, axes: Axes) -> ir.Value:
        return self.op("Mul", x, self.mask(x, unmet)) if (unmet := self.unmet(x, axes)) else x

    def filled(self, x: ir.Value, axes: Axes, fill: Any) -> ir.Value:
        return self.op("Where", self.op("Greater", self.mask(x, axes), self.number(x, 0.5)), x, fill) if axes else x

    def hidden(self, x: ir.Value, axes: Axes) -> ir.Value:
        """Scores of which a Softmax gives the padding no share."""
        if not (unmet := self.unmet(x, axes, "hidden scores")):
            return x
        padding = self.op("Sub", self.number(x, 1), self.mask(x, unmet))
        return self.op("Add", x, self.op("Mul", padding, self.number(x, _HIDDEN)))

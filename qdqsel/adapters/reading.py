"""Which axes an op reads across. Along any other axis, each place of its result depends on that place alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.lengths import Lengths
from qdqsel.graph.encodings import constant
from qdqsel.graph.ops import RECURRENT, REDUCTIONS, is_parameter, names
from qdqsel.graph.values import attribute, input_at, is_constant, made_by, op_of, operand, reads, static_shape

WINDOWS = names("Conv ConvTranspose MaxPool AveragePool LpPool")
LOCAL = WINDOWS | names("Pad Resize Upsample")  # each place of the result depends on a bounded neighbourhood
_OVER_SPACE = names("GlobalAveragePool GlobalMaxPool GlobalLpPool InstanceNormalization")
_OVER_AXIS = {"Softmax": -1, "LogSoftmax": -1, "ArgMax": 0, "ArgMin": 0, "Gather": 0, "TopK": -1, "LpNormalization": -1}
READING = LOCAL | _OVER_SPACE | REDUCTIONS | RECURRENT | {*_OVER_AXIS, "MatMul", "Gemm"}


def watched(graph: ir.Graph) -> list[str]:
    """The tensors whose lengths tell what each op reads."""
    values = list[ir.Value | None]()
    for node in (node for node in graph if op_of(node) in READING):
        values += [*node.inputs[:2], *node.outputs[: node.op_type in LOCAL]]
        if node.op_type == "InstanceNormalization" and (merging := made_by(operand(node), "Reshape")):
            values.append(operand(merging))
    values += map(operand, counts_as_reals(graph))
    return list(
        dict.fromkeys(value.name or "" for value in values if value and value.producer() and not is_constant(value))
    )


def counts_as_reals(graph: ir.Graph) -> list[ir.Node]:
    """The Casts that turn a length into a real for arithmetic on data, as an unbiased variance does."""
    from_shapes, from_data = set[ir.Value](), {value for value in graph.inputs if not value.is_initializer()}
    for node in graph:
        if op_of(node) in ("Shape", "Size") or (from_data.isdisjoint(reads(node)) and from_shapes & {*reads(node)}):
            from_shapes.update(node.outputs)
        elif not from_data.isdisjoint(reads(node)):
            from_data.update(node.outputs)

    def stays_real(value: ir.Value) -> bool:
        return all(
            op_of(node) not in ("Cast", "Range")
            and not is_parameter(node.op_type, slot)
            and all(stays_real(result) for result in node.outputs if result in from_shapes)
            for node, slot in value.uses()
        )

    casts = (node for node in graph if op_of(node) == "Cast" and attribute(node, "to") == ir.DataType.FLOAT)
    return [node for node in casts if operand(node) in from_shapes and stays_real(node.outputs[0])]


class Window(NamedTuple):
    """How a convolution or a pool moves along one axis."""

    kernel: int  # with its dilation
    stride: int
    before: int  # its own padding
    after: int


class Probed(NamedTuple):
    """A model's ops, with what running it showed of their tensors."""

    lengths: Lengths

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        seen = self.lengths.largest.get(value.name or "")
        return seen.shape if seen else static_shape(value) or getattr(constant(value), "shape", ())

    def parameter(self, node: ir.Node, name: str, slot: int) -> np.ndarray | None:
        """A list that older opsets give as an attribute, and newer ones as an input."""
        if (value := input_at(node, slot)) is None:
            return None if (listed := attribute(node, name)) is None else np.array(listed)
        seen = self.lengths.largest.get(value.name or "")
        return seen.array if seen else constant(value)

    def window(self, node: ir.Node, axis: int) -> Window:
        kernels = attribute(node, "kernel_shape") or self.shape(operand(node, 1))[2:]
        n, count = axis - 2, len(kernels)
        kernel = (kernels[n] - 1) * attribute(node, "dilations", [1] * count)[n] + 1
        stride, pads = attribute(node, "strides", [1] * count)[n], attribute(node, "pads", [0] * 2 * count)
        if attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
            return Window(kernel, stride, kernel // 2, kernel // 2)
        return Window(kernel, stride, pads[n], pads[count + n] + (stride - 1) * attribute(node, "ceil_mode", 0))

    def read_across(self, node: ir.Node, slot: int = 0) -> Mapping[int, Sequence[int]]:
        """The varying axes of an input that the op reads across, each with the dimensions that it follows."""
        varying = self.lengths.varying(operand(node, slot).name) if op_of(node) in READING else {}
        rank = len(self.shape(operand(node, slot))) if varying else 0
        return {
            axis % rank: varying[axis % rank]
            for axis in self._axes(node, slot, rank)
            if varying and axis % rank in varying
        }

    def _axes(self, node: ir.Node, slot: int, rank: int) -> Iterator[int]:
        op = node.op_type
        if op in WINDOWS or op in _OVER_SPACE:
            yield from range(2, rank)
        elif op in LOCAL:
            yield from range(rank)
        elif op in REDUCTIONS:
            axes = self.parameter(node, "axes", 1) if rank else None
            is_all = not attribute(node, "noop_with_empty_axes", 0)
            yield from axes.ravel().tolist() if axes is not None and axes.size else range(rank * is_all)
        elif op in RECURRENT:
            yield attribute(node, "layout", 0)
        elif op == "MatMul":
            yield -1 - slot * (rank > 1)
        elif op == "Gemm":
            yield int(attribute(node, "transB" if slot else "transA", 0) == slot)
        elif op in _OVER_AXIS:
            yield attribute(node, "axis", _OVER_AXIS[op])

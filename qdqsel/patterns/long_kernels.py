"""1-D convolutions with so many taps that the compiler has no cost for them. On a chip, one is published at 20 s."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.values import is_constant, op_of, static_shape
from qdqsel.graph.windows import Windows, windows

TAPS = 16  # that the rewritten kernel has. It is fast in fp16 too
_FEWEST_UNCOSTED = 64


def long_kernel(node: ir.Node) -> Windows | None:
    """The windows of a Conv that slides a long constant kernel along a signal, one position at a time."""
    if op_of(node) != "Conv" or not is_constant(node.inputs[1]):
        return None
    if not all(value and static_shape(value) for value in (node.inputs[0], node.outputs[0])):
        return None
    *across, along = sorted(windows(node), key=lambda each: each.kernel)
    is_signal = all((each.size, each.kernel, each.number) == (1, 1, 1) for each in across)
    return along if is_signal and along.kernel >= _FEWEST_UNCOSTED and along.stride == along.dilation == 1 else None

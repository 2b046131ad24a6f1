"""Where the windows of a pooling op or a Conv lie."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.values import attribute, operand, shape_of


class Windows(NamedTuple):
    """Along one spatial axis."""

    axis: int
    size: int
    number: int
    kernel: int
    stride: int
    dilation: int
    before: int  # padding
    after: int

    @property
    def room(self) -> float:
        """How many fit in the padded input. ceil_mode counts the fraction as one more."""
        return (self.before + self.size + self.after - (self.kernel - 1) * self.dilation - 1) / self.stride + 1

    @property
    def taps(self) -> np.ndarray:
        """[window, tap] positions in the input. Those in the padding lie outside it."""
        return np.arange(self.number)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before


def windows(node: ir.Node) -> list[Windows]:
    """The windows of a pooling or convolution with static shapes, by axis."""
    kernels, auto_pad = (
        attribute(node, "kernel_shape") or shape_of(operand(node, 1))[2:],
        attribute(node, "auto_pad", "NOTSET"),
    )
    spatial = len(kernels)
    strides, dilations = (attribute(node, name) or [1] * spatial for name in ("strides", "dilations"))
    pads, found = attribute(node, "pads") or [0] * 2 * spatial, []
    for n, (size, count) in enumerate(zip(shape_of(operand(node))[2:], shape_of(node.outputs[0])[2:])):
        before, after = pads[n::spatial]
        if auto_pad.startswith("SAME"):
            total = max((count - 1) * strides[n] + (kernels[n] - 1) * dilations[n] + 1 - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        found.append(Windows(2 + n, size, count, kernels[n], strides[n], dilations[n], before, after))
    return found

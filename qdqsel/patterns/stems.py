"""A network's first convolution, which strides over an image of few channels."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.encodings import carried_encoding
from qdqsel.graph.values import attribute, is_constant, operand, shape_of
from qdqsel.graph.windows import Windows, windows

BLOCK = 2  # pixels along each axis that become channels
_MOST_CHANNELS = 4
_LEAST_PIXELS = 64 * 64


def strided_stem(node: ir.Node) -> list[Windows] | None:
    """The windows of a 2-D Conv with a stride of 2, over a large image with even sides and few channels."""
    image, weight = shape_of(operand(node)), operand(node, 1)
    if len(image) != 4 or image[1] > _MOST_CHANNELS or image[2] * image[3] < _LEAST_PIXELS:
        return None
    if attribute(node, "group", 1) != 1 or not is_constant(weight) or carried_encoding(weight):
        return None
    found = windows(node)
    return found if all((each.stride, each.dilation, each.size % BLOCK) == (BLOCK, 1, 0) for each in found) else None

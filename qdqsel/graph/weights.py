"""Choosing the encodings of constants, by the provider's rules for each slot."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import I8, I16, I32, U8, U16, Encoding, interval_of
from qdqsel.graph.ops import MAX_RANK, PRODUCTS
from qdqsel.graph.values import attribute, operand, rank_of, shape_of

_BIAS_STEPS = 2.0**30  # half of what int32 holds, which leaves the accumulator room


def operand_encoding(array: np.ndarray, grid: Encoding | None, dtype: np.dtype) -> Encoding:
    """For a constant that must have the type of the activations beside it. Exact where that is possible."""
    span = interval_of(array)
    candidates = [Encoding.dyadic(span, dtype)] if dtype.kind == "u" else []
    if grid and grid.per_tensor and grid.dtype in (U8, I8, U16, I16):
        candidates[:0] = [each for each in (grid, grid.widened()) if each.dtype == dtype]
    return next((each for each in candidates if each.holds(array)), None) or Encoding.covering(span, dtype)


def channel_axis(node: ir.Node) -> int | None:
    """The axis of the weight along which the HTP takes one scale per output channel."""
    rank = len(shape_of(operand(node, 1)))
    if math.prod(shape_of(operand(node))) == 1:  # the compiler never returns from a single number times channels
        return None
    if node.op_type == "ConvTranspose":
        return 1 if attribute(node, "group", 1) == 1 else None
    if node.op_type == "Gemm":
        return 0 if attribute(node, "transB") else 1
    return {"Conv": 0, "MatMul": rank - 1 if rank > 1 else None}.get(node.op_type)


def takes_weight(node: ir.Node, encoding: Encoding, activations: np.dtype) -> bool:
    """Whether the op's integer kernel takes a weight in this encoding."""
    if encoding.block_size:
        return False
    if not encoding.per_tensor:
        axis = encoding.axis % len(shape_of(operand(node, 1)))
        if axis != channel_axis(node) or not is_symmetric(encoding):
            return False
        if encoding.dtype.name == "int4":
            return True
    if encoding.dtype.itemsize == 1:
        return encoding.dtype in (U8, I8) and (node.op_type in PRODUCTS or encoding.dtype == U8)
    if node.op_type == "InstanceNormalization":
        return encoding.dtype == activations == U16
    return activations.itemsize == 2 and encoding.dtype in (I16, U16) and is_symmetric(encoding) and takes_wide(node)


def takes_wide(node: ir.Node) -> bool:
    """A convolution in 3-D has no kernel for 16-bit weights."""
    return not node.op_type.startswith("Conv") or rank_of(operand(node, 1)) < MAX_RANK


def is_symmetric(encoding: Encoding) -> bool:
    middle = {U8: 128, U16: 32768}.get(encoding.dtype, 0)
    return bool((encoding.zero_point.astype(np.float32) == middle).all())


def is_rounded_again(grid: Encoding, activations: np.dtype) -> bool:
    """Beside 16-bit activations, the HTP keeps 8-bit weights as they are only if they are centred."""
    return activations == U16 and grid.per_tensor and grid.dtype in (U8, I8) and not is_symmetric(grid)


def kept_exact(grid: Encoding, activations: np.dtype) -> Encoding:
    return Encoding.of(grid.step / 127, 0, I16) if is_rounded_again(grid, activations) else grid


def weight_encoding(node: ir.Node, array: np.ndarray, bits: int, least_scale: np.ndarray | float = 0.0) -> Encoding:
    """8-bit weights get a scale per channel. 16-bit ones do not: the HTP is less accurate with it."""
    axis = channel_axis(node)
    if node.op_type not in PRODUCTS and (bits == 8 or node.op_type == "InstanceNormalization"):
        return Encoding.covering(interval_of(array), U8 if bits == 8 else U16)
    if bits == 16 or axis is None:
        dtype = I16 if bits == 16 else I8
        return Encoding.of(max(Encoding.covering(interval_of(array), dtype).step, np.max(least_scale)), 0, dtype)
    others = tuple(n for n in range(array.ndim) if n != axis)
    peaks = np.maximum(array.max(others), -array.min(others))
    floor = max(float(peaks.max()), 1e-12) * 2.0**-12  # the HTP rescales every channel by one shared exponent
    return Encoding.of(np.maximum(np.maximum(peaks, floor) / 127, least_scale), 0, I8, axis)


def least_weight_scale(bias: np.ndarray, activations: Encoding) -> np.ndarray:
    """Below this, the bias would overflow int32."""
    return np.abs(bias).ravel() / (activations.step * _BIAS_STEPS)


def bias_encoding(activations: Encoding, weight: Encoding) -> Encoding:
    scale = activations.scale.reshape(()) * weight.scale
    return Encoding.of(scale.reshape(()) if weight.per_tensor else scale, 0, I32, axis=0)

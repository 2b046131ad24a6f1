"""Choosing the encodings of constants, by the provider's rules for each slot."""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import I4, I8, I16, I32, U8, U16, Encoding, interval_of
from qdqsel.graph.ops import PRODUCTS
from qdqsel.graph.values import attribute, operand, rank_of, shape_of, static_shape
from qdqsel.htp.activations import I16_TOP, covering, is_symmetric
from qdqsel.htp.kernels import MAX_RANK

_BIAS_STEPS = 2.0**30  # half of what int32 holds, which leaves the accumulator room
_FINEST_CHANNEL = 2.0**-12  # of the coarsest channel's scale: the HTP rescales every channel by one shared exponent
_DROPPED_STEPS = 0.8  # of the input, times the largest weight, whatever the length of the sum
SUM_STEP = 256  # beside u16, the HTP drops the low byte of a sum, of its bias, and of its zero point's share
_WIDE_DILATION, _WIDE_REACH = 2, 8  # the most for which the kernel for 16-bit weights is right
_KEPT_OF_PEAK = (1, 0.85, 0.7, 0.55)
_CHANNELS_AT_ONCE = 16  # which then stay in the CPU's cache
FREE_TO_WIDEN = 200_000  # weights. Up to here, the compiler estimates 16 bits to be as fast as 8


class Granularity(Enum):
    """What shares one scale."""

    TENSOR = auto()
    CHANNEL = auto()


class WeightFormat(NamedTuple):
    bits: int
    granularity: Granularity


INT4_WEIGHTS = WeightFormat(4, Granularity.CHANNEL)
INT8_WEIGHTS = WeightFormat(8, Granularity.CHANNEL)
INT16_WEIGHTS = WeightFormat(16, Granularity.TENSOR)  # the HTP is less accurate with a scale for each channel


def operand_encoding(array: np.ndarray, carried: Encoding | None, dtype: np.dtype) -> Encoding:
    """The encoding of a constant that must have the type of the activations beside it. Exact where possible."""
    span = interval_of(array)
    candidates = [Encoding.dyadic(span, dtype)] if dtype.kind == "u" else []
    if carried and carried.per_tensor and carried.dtype in (U8, I8, U16, I16):
        candidates[:0] = [each for each in (carried, carried.widened()) if each.dtype == dtype]
    return next((each for each in candidates if each.holds(array)), None) or covering(span, dtype)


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
        if encoding.dtype == I4:
            return True
    if encoding.dtype.itemsize == 1:
        return encoding.dtype in (U8, I8) and (node.op_type in PRODUCTS or encoding.dtype == U8)
    if node.op_type == "InstanceNormalization":
        return encoding.dtype == activations == U16
    return activations.itemsize == 2 and encoding.dtype in (I16, U16) and is_symmetric(encoding) and takes_wide(node)


def takes_wide(node: ir.Node) -> bool:
    """Whether the op's kernel takes 16-bit weights. That of a 3-D convolution does not."""
    return not node.op_type.startswith("Conv") or rank_of(operand(node, 1)) < MAX_RANK


def is_rounded_again(carried: Encoding, activations: np.dtype) -> bool:
    """Beside 16-bit activations, the HTP keeps 8-bit weights as they are only if they are centred."""
    return activations == U16 and carried.per_tensor and carried.dtype in (U8, I8) and not is_symmetric(carried)


def kept_exact(carried: Encoding, activations: np.dtype) -> Encoding:
    """Widen an encoding without rounding again.

    Each 8-bit step becomes 127 steps of 16 bits, the most with which 255 of them still fit.
    """
    return Encoding.of(carried.step / 127, 0, I16) if is_rounded_again(carried, activations) else carried


def weight_encoding(node: ir.Node, array: np.ndarray, form: WeightFormat, least_scale: np.ndarray) -> Encoding:
    """A scale for each channel only where the op's kernel takes that."""
    axis = channel_axis(node) if form.granularity is Granularity.CHANNEL else None
    if node.op_type not in PRODUCTS and (form.bits == 8 or node.op_type == "InstanceNormalization"):
        return covering(interval_of(array), U8 if form.bits == 8 else U16)
    dtype = I16 if form.bits == 16 else I8
    if axis is None:
        return Encoding.of(max(covering(interval_of(array), dtype).step, np.max(least_scale)), 0, dtype)
    others = tuple(n for n in range(array.ndim) if n != axis)
    peaks = np.maximum(array.max(others), -array.min(others))
    floor = max(float(peaks.max()), 1e-12) * _FINEST_CHANNEL  # a weight of zeros still needs a scale
    if form.bits == 4:
        scale = _least_squares_scale(np.moveaxis(array, axis, 0).reshape(len(peaks), -1), np.maximum(peaks, floor))
        return Encoding.of(np.maximum(scale, least_scale), 0, I4, axis)
    top = min(np.iinfo(dtype).max, I16_TOP)
    return Encoding.of(np.maximum(np.maximum(peaks, floor) / top, least_scale), 0, dtype, axis)


def _least_squares_scale(channels: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """The scale with the least error. With only 16 steps, it pays to cut off a channel's largest weights."""
    scales, errors = np.array(_KEPT_OF_PEAK, np.float32)[:, None] * peaks / 7, []
    for start in range(0, len(peaks), _CHANNELS_AT_ONCE):
        some = slice(start, start + _CHANNELS_AT_ONCE)
        weights, steps = np.ascontiguousarray(channels[some]), scales[:, some, None]
        errors.append(np.square(np.rint(weights / steps).clip(-8, 7) * steps - weights).sum(2))
    return scales[np.hstack(errors).argmin(0), np.arange(len(peaks))]


def least_weight_scale(bias: np.ndarray, activations: Encoding) -> np.ndarray:
    """Below this, the bias would overflow int32."""
    return np.abs(bias).ravel() / (activations.step * _BIAS_STEPS)


def bias_encoding(activations: Encoding, weight: Encoding) -> Encoding:
    scale = activations.scale.reshape(()) * weight.scale
    return Encoding.of(scale.reshape(()) if weight.per_tensor else scale, 0, I32, axis=0)


def norm_bias_encoding(activations: Encoding, weight: Encoding, bias: np.ndarray) -> Encoding:
    """A norm's kernel reads its bias's own scale, so that may be coarser where int32 would overflow."""
    usual, least = bias_encoding(activations, weight), interval_of(bias).reach / _BIAS_STEPS
    return Encoding.of(least, 0, I32) if least > usual.step else usual


def takes_bias(encoding: Encoding) -> bool:
    return encoding.dtype == I32


def is_depthwise(node: ir.Node) -> bool:
    """Whether each sum is over one channel. It is then so short that its low byte matters."""
    return (
        node.op_type == "Conv"
        and attribute(node, "group", 1) > 1
        and static_shape(operand(node, 1)) is not None
        and shape_of(operand(node, 1))[1] == 1
    )


def without_low_byte(bias: np.ndarray, encoding: Encoding) -> np.ndarray:
    """A bias that the HTP keeps. It leans up, since the sum is rounded down, and is a little off any tie."""
    step = encoding.scale.astype(float) * SUM_STEP
    whole = np.rint(bias / step + 0.25)
    return ((whole + np.sign(whole) / 32) * step).astype(bias.dtype)


def with_round_zero_point(encoding: Encoding) -> Encoding:
    """A u16 encoding that is a little wider, so that its zero point has no low byte."""
    (low, high), top = encoding.interval, np.iinfo(U16).max
    zero_point = min(-(-encoding.zero_point.item() // SUM_STEP), top // SUM_STEP) * SUM_STEP
    return Encoding.of(max(-low / zero_point, high / (top - zero_point)), zero_point, U16) if zero_point else encoding


def accumulator_noise(activations: Encoding, weight: np.ndarray) -> float:
    """The RMS error that a product adds with 16-bit weights: the HTP drops the low bits of each sum.

    It follows the largest weight of all, and so swamps the channels whose weights are small.
    """
    return _DROPPED_STEPS * activations.step * interval_of(weight).reach


def spoils_wide(node: ir.Node) -> bool:
    """Whether 16-bit weights are worse than 8. A convolution that reaches far then gives about 32 dB."""
    if not node.op_type.startswith("Conv"):
        return False
    kernel = shape_of(operand(node, 1))[2:]
    dilations, strides = (np.array(attribute(node, name, [1] * len(kernel))) for name in ("dilations", "strides"))
    reach = (np.array(kernel) - 1) * dilations + 1
    reach = reach / strides if node.op_type == "ConvTranspose" else np.where(reach == strides, 1, reach)
    return bool(dilations.max() > _WIDE_DILATION or reach.max() > _WIDE_REACH)


def gains_by_wide(node: ir.Node) -> bool:
    return takes_wide(node) and not spoils_wide(node)

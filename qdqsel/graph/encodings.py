"""How integers stand for real numbers: real = scale * (stored - zero_point)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.annotations import CARRIED_ENCODING, READ_ENCODING
from qdqsel.graph.ops import DEQUANTIZE
from qdqsel.graph.values import attribute, input_at, is_constant, made_by, stored

U8, I8, U16, I16, I32 = map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32"))
I4 = ir.DataType.INT4.numpy()
_SUB_BYTE = {"uint4": (0, 15), "int4": (-8, 7), "uint2": (0, 3), "int2": (-2, 1)}
_LEAST_SPAN = 1e-12  # so that the product of two scales, which a bias has, stays a normal float32
_GLANCE = 4096  # values, which mostly show at once that a large array is not on an encoding's steps


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def reach(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def finite(self) -> bool:
        return self.reach < 1e37  # what float32 holds, with room for arithmetic on a scale

    def join(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def clamp(self, limits: Interval) -> Interval:
        return Interval(min(max(self.low, limits.low), limits.high), max(min(self.high, limits.high), limits.low))

    def widen(self, factor: float) -> Interval:
        """Scaled about zero, which every encoding holds anyway."""
        return Interval(min(self.low, 0) * factor, max(self.high, 0) * factor)


ANYTHING = Interval(-math.inf, math.inf)


def interval_of(array: np.ndarray) -> Interval:
    return Interval(float(array.min()), float(array.max())) if array.size else Interval(0, 0)


def _usable(span: float) -> float:
    """Any scale encodes a tensor of zeros, and an ordinary one keeps its ratio to other scales moderate."""
    return max(span, _LEAST_SPAN) if span else 1.0


def integer_limits(dtype: np.dtype) -> tuple[int, int] | None:
    if dtype.kind in "iu":
        half = 1 << (8 * dtype.itemsize - 1)
        return (0, 2 * half - 1) if dtype.kind == "u" else (-half, half - 1)
    return _SUB_BYTE.get(dtype.name)


@dataclass(frozen=True, eq=False)
class Encoding:
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int = 1
    block_size: int = 0

    @staticmethod
    def of(scale: Any, zero_point: Any, dtype: np.dtype, axis: int = 1) -> Encoding:
        scales = np.asarray(scale, np.float32)
        return Encoding(scales, np.broadcast_to(zero_point, scales.shape).astype(dtype), axis)

    @staticmethod
    def covering(span: Interval, dtype: np.dtype, top: int | None = None) -> Encoding:
        """The finest encoding that holds the interval and zero in integers up to `top`. Signed, it is symmetric."""
        top = top or np.iinfo(dtype).max
        if dtype.kind == "i":
            return Encoding.of(_usable(span.reach) / top, 0, dtype)
        low, high = span.widen(1)
        scale = _usable(high - low) / top
        zero_point = round(-low / scale)
        if low < 0 < high:  # rounding the zero point must not cut off either end
            zero_point = min(max(zero_point, 1), top - 1)
            scale = max(-low / zero_point, high / (top - zero_point))
        return Encoding.of(scale, zero_point, dtype)

    @staticmethod
    def dyadic(span: Interval, dtype: np.dtype) -> Encoding:
        """Like `covering`, with a power of two for a scale, so that whole numbers and halves stay exact."""
        low, high = span.widen(1)
        top = np.iinfo(dtype).max
        scale = 2.0 ** math.ceil(math.log2(_usable(high - low) / top))
        return Encoding.of(scale, min(math.ceil(-low / scale), top), dtype)

    @property
    def dtype(self) -> np.dtype:
        return self.zero_point.dtype

    @property
    def per_tensor(self) -> bool:
        return self.scale.size == 1

    @property
    def step(self) -> float:
        return abs(self.scale.item()) if self.per_tensor else float(np.abs(self.scale).max())

    @property
    def key(self) -> tuple[object, ...]:
        layout = () if self.per_tensor else (self.axis, self.block_size)
        return (self.scale.tobytes(), self.zero_point.tobytes(), self.dtype, *layout)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoding) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def interval(self) -> Interval:
        limits = integer_limits(self.dtype)
        if limits is None:
            return ANYTHING
        if self.per_tensor:
            return Interval(*sorted((limit - int(self.zero_point.item())) * self.scale.item() for limit in limits))
        return interval_of(np.stack([(limit - self.zero_point.astype(float)) * self.scale for limit in limits]))

    def unsigned(self) -> Encoding:
        """The same steps of this per-tensor encoding, counted from zero."""
        lowest = np.iinfo(self.dtype).min
        return Encoding.of(self.scale.item(), self.zero_point.item() - lowest, np.dtype(f"u{self.dtype.itemsize}"))

    def widened(self) -> Encoding:
        """The u16 encoding that holds each value of this per-tensor 8- or 16-bit one exactly."""
        limits = np.iinfo(self.dtype)
        factor = 65535 // (limits.max - limits.min)
        return Encoding.of(self.scale.item() / factor, (self.zero_point.item() - limits.min) * factor, U16)

    def quantize(self, real: np.ndarray) -> np.ndarray:
        scale, zero_point = self._spread(real.shape)
        limits = integer_limits(self.dtype)
        assert limits is not None
        working = np.float64 if self.dtype == I32 else np.float32
        with np.errstate(all="ignore"):
            steps = np.rint(np.asarray(real, working) / scale.astype(working)) + zero_point.astype(working)
            return np.asarray(np.clip(steps, *limits)).astype(self.dtype)

    def dequantize(self, integers: np.ndarray) -> np.ndarray:
        scale, zero_point = self._spread(integers.shape)
        with np.errstate(all="ignore"):
            return np.asarray((integers.astype(np.float32) - zero_point.astype(np.float32)) * scale, scale.dtype)

    def holds(self, real: np.ndarray) -> bool:
        """Whether the encoding represents the array to within float32's own rounding."""
        if self.per_tensor and real.size > _GLANCE and not self.holds(real.flat[:_GLANCE]):
            return False
        return bool(np.allclose(self.dequantize(self.quantize(real)), real, rtol=3e-7, atol=0))

    def spans(self, shape: tuple[int, ...]) -> bool:
        """Whether it has a scale for each channel or block of a tensor of this shape."""
        if not -len(shape) <= self.axis < len(shape):
            return False
        expected = [shape[self.axis]]
        if self.block_size > 0:
            expected = list(shape)
            expected[self.axis] = -(-shape[self.axis] // self.block_size)
        return list(self.scale.shape) == expected

    def _spread(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        parts = (self.scale, self.zero_point)
        if self.per_tensor:
            return [part.reshape(()) for part in parts]
        if self.block_size:
            blocks = np.arange(shape[self.axis]) // self.block_size
            return [part.take(blocks, self.axis) for part in parts]
        along = [-1 if axis == self.axis % len(shape) else 1 for axis in range(len(shape))]
        return [part.reshape(along) for part in parts]


def encoding_of(node: ir.Node) -> Encoding | None:
    """A Q or DQ node's encoding, or None if it is computed at run time."""
    inputs = node.inputs
    if len(inputs) < 3 or inputs[1] is None or inputs[2] is None or node.attributes.data:
        return _read_encoding(node)
    # It is asked for again and again, so it is kept with its scale.
    known = READ_ENCODING.get(inputs[1])
    if known is None or known[0] is not inputs[2] or known[1] is None:
        READ_ENCODING.set(inputs[1], known := (inputs[2], _read_encoding(node)))
    return known[1]


def _read_encoding(node: ir.Node) -> Encoding | None:
    scale, zero_point = stored(input_at(node, 1)), stored(input_at(node, 2))
    if scale is not None and input_at(node, 2) is None:
        integers = node.inputs[0] if node.op_type == DEQUANTIZE else node.outputs[0]
        zero_point = np.zeros(scale.shape, U8 if integers is None or integers.dtype is None else integers.dtype.numpy())
    if scale is None or zero_point is None:
        return None
    if scale.size == 1:
        return Encoding(scale, zero_point)
    return Encoding(scale, zero_point, attribute(node, "axis", 1), attribute(node, "block_size", 0))


def carried_encoding(value: ir.Value) -> Encoding | None:
    """The encoding on whose steps a real value lies: its DQ's, or for a folded constant that of its source."""
    dequantize = made_by(value, DEQUANTIZE)
    return encoding_of(dequantize) if dequantize else CARRIED_ENCODING.get(value)


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value's contents, if they are stored in the model as they are or behind a DQ."""
    dequantize = made_by(value, DEQUANTIZE)
    if dequantize is None or not is_constant(value):
        return stored(value)
    encoding, integers = encoding_of(dequantize), stored(dequantize.inputs[0])
    return None if encoding is None or integers is None else encoding.dequantize(integers)


def scalar(value: ir.Value | None) -> float | None:
    """The value, if it is one constant number."""
    if value is None or value.shape is None or any(dim != 1 for dim in value.shape.dims):
        return None
    array = constant(value)
    return None if array is None else array.item()


def clamp_bounds(node: ir.Node) -> Interval | None:
    """What a Relu or Clip confines its input to, or None if that is decided at run time."""
    if node.op_type == "Relu":
        return Interval(0, math.inf)
    low, high = (ANYTHING[n] if input_at(node, n + 1) is None else scalar(node.inputs[n + 1]) for n in range(2))
    return None if low is None or high is None else Interval(min(low, high), high)


def saturates_within(encoding: Encoding, bounds: Interval) -> bool:
    """Whether the encoding's own saturation already does a clamp's work."""
    (low, high), slack = encoding.interval, 0.51 * encoding.step  # within half a step, a bound rounds to the end
    return bounds.low < low + slack and bounds.high > high - slack

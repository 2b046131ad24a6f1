"""Ops on 1-D signals: [batch, channels, length], or the same at rank 4 with a height or a width of 1."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import scalar
from qdqsel.graph.group import Group
from qdqsel.graph.ops import BROADCASTING, RESHAPES, UNARY, names
from qdqsel.graph.values import is_float, rank_of, static_shape
from qdqsel.graph.windows import Windows, windows

WINDOWED = names("Conv ConvTranspose MaxPool AveragePool")
BY_CHANNEL = names("Concat Softmax LogSoftmax")  # where their axis is the channels'
POINTWISE = UNARY | BROADCASTING | {"BatchNormalization"}


class Signal(NamedTuple):
    batch: int
    channels: int
    length: int
    axis: int  # of the length


def signal_of(value: ir.Value) -> Signal | None:
    shape = static_shape(value) or ()
    if not (is_float(value) and all(shape) and (len(shape) == 3 or (len(shape) == 4 and 1 in shape[2:]))):
        return None
    return Signal(shape[0], shape[1], max(shape[2:]), 2 + int(np.argmax(shape[2:])))


def window_of(group: Group) -> Windows | None:
    """Where a convolution's or pooling's windows lie, if they only move along the length."""
    signal, found = signal_of(group.value()), windows(group.node)
    if group.op == "ConvTranspose" and (
        group.attribute("auto_pad", "NOTSET") != "NOTSET" or group.attribute("output_shape")
    ):
        return None
    across = (each for each in found if not signal or each.axis != signal.axis)
    plain = signal and all((each.kernel, each.number, each.before, each.after) == (1, 1, 0, 0) for each in across)
    return found[signal.axis - 2] if signal and plain else None


def shift_of(group: Group) -> int | None:
    """The position in the input at which a Slice or a Pad of zeros begins, if it only works along the length."""
    signal, result = signal_of(group.value()), signal_of(group.result)
    given = [group.constant(slot) for slot in range(1, 5)]
    if not (signal and result) or signal._replace(length=0) != result._replace(length=0) or given[0] is None:
        return None
    rank = len(group.shape())
    if group.op == "Pad":
        zeros = group.attribute("mode", "constant") == "constant" and (not group.port(2) or scalar(group.value(2)) == 0)
        plain = zeros and not group.port(3) and not np.delete(given[0].reshape(2, rank), signal.axis, 1).any()
        return -int(given[0][signal.axis]) if plain else None
    axes = [axis % rank for axis in (range(len(given[0])) if given[2] is None else given[2].tolist())]
    if signal.axis not in axes or (given[3] is not None and (given[3] != 1).any()):
        return None
    return slice(int(given[0][axes.index(signal.axis)]), None).indices(signal.length)[0]


def channel_slice(group: Group) -> bool:
    """Whether a Slice or a Split only takes channels."""
    if group.op == "Split":
        return group.attribute("axis", 0) % len(group.shape()) == 1
    axes = group.constant(3)
    return axes is not None and (axes % len(group.shape())).tolist() == [1] and group.is_constant(1)


def stride_of(group: Group) -> Fraction | None:
    """How many positions of its input an op takes for one of its result. None if it does not work on signals."""
    result, op = signal_of(group.result), group.op
    if result is None or not group.inputs or (op != "Split" and any(group.outputs[1:])):
        return None
    if op in POINTWISE or op == "InstanceNormalization":
        constants = op not in ("BatchNormalization", "InstanceNormalization") or all(map(group.is_constant, (1, 2)))
        return Fraction(1) if constants and all(is_float(port.value) for _, port in group.data()) else None
    if (signal := signal_of(group.value())) is None:
        return None
    if op in WINDOWED:
        window = window_of(group)
        if window is None or ("Conv" in op and not group.is_constant(1)) or group.attribute("ceil_mode"):
            return None
        return Fraction(1, window.stride) if op == "ConvTranspose" else Fraction(window.stride)
    holds = (
        (op in BY_CHANNEL and group.attribute("axis", -1) % len(group.shape()) == 1)
        or (op in ("Slice", "Split") and channel_slice(group))
        or (op in ("Slice", "Pad") and shift_of(group) is not None)
        or (op in RESHAPES and signal[:3] == result[:3])
    )
    return Fraction(1) if holds else None


def signal_inputs(group: Group) -> list[int]:
    """The slots of the inputs that run along the length."""
    result = signal_of(group.result)
    if group.op not in BROADCASTING | BY_CHANNEL or result is None:
        return [0]
    from_end = result.axis - rank_of(group.result)
    return [slot for slot, _ in group.data() if len(group.shape(slot)) >= -from_end and group.shape(slot)[from_end] > 1]

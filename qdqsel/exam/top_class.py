"""Whether two classifiers choose the same class, and along which axis their classes lie."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.ops import BROADCASTING, QDQ, UNARY, names
from qdqsel.graph.values import attribute, is_constant

_DEEPEST = 16  # nodes between an output and the op that shows its layout
_AXES = dict.fromkeys(names("Conv ConvTranspose QLinearConv DepthToSpace BatchNormalization"), 1) | {"MatMul": -1}
_KEEPING_AXES = UNARY | BROADCASTING | QDQ | names("Cast Identity Resize Upsample Slice Pad Concat")


def class_axis(value: ir.Value, depth: int = _DEEPEST) -> int | None:
    """The axis that holds the classes, if the ops that make the value show it."""
    if (node := value.producer()) is None or not depth:
        return None
    if node.op_type in ("Softmax", "LogSoftmax"):
        return attribute(node, "axis", -1)
    if node.op_type not in _KEEPING_AXES and node.op_type != "Transpose":
        return _AXES.get(node.op_type)
    axis = next((class_axis(each, depth - 1) for each in node.inputs if each and not is_constant(each)), None)
    if node.op_type == "Transpose" and axis is not None:
        return list(order).index(axis % len(order)) if (order := attribute(node, "perm")) else -1 - axis
    return axis


def _axis_by_shape(shape: tuple[int, ...]) -> int | None:
    """Sequences have their classes last. Of an image's axes, the sides are told by being equal."""
    long = [axis for axis, size in enumerate(shape) if size > 1 and axis]
    if len(shape) < 4 or len(long) == 1:
        return -1 if len(shape) < 4 else long[0]
    first, last = len(set(shape[2:])) == 1, len(set(shape[1:-1])) == 1
    return None if first == last else 1 if first else -1


def same_top(axis: int | None, truth: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> np.ndarray:
    """For each place in the first output, whether it has the same top class."""
    right, mine = truth[0], got[0]
    if np.shape(right) != np.shape(mine):
        return np.zeros(1, bool)
    if right.dtype.kind != "f":
        return np.ravel(right == mine)
    if (axis := _axis_by_shape(right.shape) if axis is None else axis) is None:
        raise QdqselError(
            f"The metric top1 cannot tell which axis of {list(right.shape)} holds the classes. Give FILE.py:FUNCTION."
        )
    if not right.ndim or right.shape[axis] < 2:
        raise QdqselError(
            "The metric top1 needs scores for several classes in the first output. Give FILE.py:FUNCTION."
        )
    return np.ravel(right.argmax(axis) == mine.argmax(axis))

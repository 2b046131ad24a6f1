"""What ONNX's own checks let through: attributes and constants with which no runtime could run the node.

Past this point a node is valid, so anything that fails on it is a bug of ours.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import encoding_of
from qdqsel.graph.inference import InvalidNode
from qdqsel.graph.ops import NORMS, POOLS, QDQ, RECURRENT, names
from qdqsel.graph.values import attribute, attributes, input_at, operand, static_shape, stored

Check = Callable[[ir.Node], str | None]  # says what is wrong, if anything

_CONVOLUTIONS = names("Conv ConvTranspose")
_AXIS_OF_RESULT = names("OneHot Flatten")  # their axis may be one past the input's last
_COORDINATE_MODES = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn "
    "tf_crop_and_resize"
)
_CHOICES: dict[str, dict[str, str]] = {
    **{op: {"auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID"} for op in POOLS | _CONVOLUTIONS},
    **{op: {"direction": "forward reverse bidirectional"} for op in RECURRENT},
    **{op: {"reduction": "none add mul max min mean"} for op in ("ScatterND", "ScatterElements")},
    "GridSample": {"mode": "linear nearest cubic", "padding_mode": "zeros border reflection"},
    "Pad": {"mode": "constant reflect edge wrap"},
    "Resize": {
        "mode": "nearest linear cubic",
        "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
        "coordinate_transformation_mode": _COORDINATE_MODES,
        "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
    },
}
_POSITIVE = ("strides", "dilations", "kernel_shape", "group", "num_groups", "hidden_size", "size", "p", "blocksize")


def _attributes(node: ir.Node) -> str | None:
    op, given = node.op_type, attributes(node)
    for name, choices in _CHOICES.get(op, {}).items():
        if given.get(name, "") not in ("", *choices.split()) or (given.get(name) == "" and name != "auto_pad"):
            return f"its {name} is {given[name]!r}, which is none of {', '.join(choices.split())}"
    for name in _POSITIVE:
        if name in given and np.any(np.asarray(given[name]) <= 0):
            return f"its {name} must be above zero"
    if "axis" in given and op not in QDQ and node.inputs and (x := node.inputs[0]) and x.shape is not None:
        rank = len(x.shape) + (op in _AXIS_OF_RESULT)
        if not -rank <= given["axis"] < rank:
            return f"its axis {given['axis']} is outside a tensor of rank {len(x.shape)}"
    return None


def _scale(node: ir.Node) -> str | None:
    encoding = encoding_of(node)
    if encoding is None:
        return None
    shape = None if encoding.per_tensor else static_shape(operand(node))
    usable = 0 < abs(encoding.scale.item()) < math.inf if encoding.per_tensor else np.isfinite(encoding.scale).all()
    if usable and encoding.scale.size == encoding.zero_point.size and (shape is None or encoding.spans(shape)):
        return None
    return "it has a scale that is zero, not finite or of the wrong size"


def _shapes(node: ir.Node, count: int) -> list[tuple[int, ...] | None]:
    return [static_shape(value) if (value := input_at(node, slot)) else None for slot in range(count)]


def _filters(node: ir.Node) -> str | None:
    (x, w, bias), groups = _shapes(node, 3), attribute(node, "group", 1)
    if x is None or w is None:
        return None
    if len(x) == len(w) > 2 and tuple(attribute(node, "kernel_shape", w[2:])) == w[2:] and not w[0] % groups:
        inputs, outputs = (w[1] * groups, w[0]) if node.op_type == "Conv" else (w[0], w[1] * groups)
        if x[1] == inputs and bias in (None, (outputs,)):
            return None
    return f"its weight {list(w)} does not fit its input {list(x)}, bias or attributes"


def _gemm(node: ir.Node) -> str | None:
    (a, b, bias), result = _shapes(node, 3), static_shape(node.outputs[0])
    if a is None or b is None or result is None:
        return None
    if not a or len(b) != 2:
        return f"it multiplies {list(a)} by {list(b)}, which is no matrix"
    return (
        None
        if bias is None or not attribute(node, "beta", 1) or _broadcasts(bias, result)
        else f"its bias {list(bias)} does not fit {list(result)}"
    )


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(size in (1, full) for size, full in zip(shape[::-1], to[::-1]))


def _scales_its_input(node: ir.Node) -> str | None:
    x, *parameters = _shapes(node, 5)
    if x is None:
        return None
    per_channel = node.op_type in ("BatchNormalization", "InstanceNormalization", "GroupNormalization")
    for shape in (each for each in parameters if each is not None):
        if shape != (x[1:2] or (1,)) if per_channel else not _broadcasts(shape, x):
            return f"its parameter {list(shape)} does not fit its input {list(x)}"
    groups = attribute(node, "num_groups", 1)
    return f"{groups} groups do not divide its channels" if groups > 1 and (len(x) < 2 or x[1] % groups) else None


def _recurrent(node: ir.Node) -> str | None:
    x, w, r, *rest = _shapes(node, 8)
    if x is None or w is None or r is None:
        return None
    if len(x) == len(r) == 3:
        sides, hidden, layout = 1 + (attribute(node, "direction") == "bidirectional"), r[2], attribute(node, "layout")
        rows, batch = hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[node.op_type], x[0 if layout else 1]
        state = (batch, sides, hidden) if layout else (sides, batch, hidden)
        weights = [(sides, rows, x[2]), (sides, rows, attribute(node, "hidden_size", hidden)), (sides, 2 * rows)]
        wanted = [*weights, (batch,), state, state, (sides, 3 * hidden)]
        if all(shape in (None, right) for shape, right in zip((w, r, *rest), wanted)):
            return None
    return f"its weights or states do not fit its input {list(x)} and its attributes"


def _einsum(node: ir.Node) -> str | None:
    shapes, equation = _shapes(node, len(node.inputs)), attribute(node, "equation")
    if any(shape is None for shape in shapes):
        return None
    try:  # planning the contraction checks every label and size, and computes nothing
        np.einsum_path(equation, *(np.broadcast_to(0, shape or ()) for shape in shapes), optimize=False)
    except (ValueError, TypeError, IndexError, KeyError) as error:
        return f"its equation {equation!r} does not fit its inputs ({error})"
    return None


def _indices(node: ir.Node) -> str | None:
    op, (x, shape, updates) = node.op_type, _shapes(node, 3)
    if x is None or shape is None:
        return None
    sizes: Any
    if op.endswith("ND"):
        sizes = x[attribute(node, "batch_dims", 0) :][: shape[-1]] if shape else ()
        fit = bool(shape) and len(sizes) == shape[-1] and updates in (None, shape[:-1] + x[shape[-1] :])
    else:
        sizes = x[attribute(node, "axis", 0)] if x else 0
        fit = op == "Gather" or (len(shape) == len(x) and updates in (None, shape))
    if not fit:
        return f"its indices {list(shape)} do not fit its other inputs"
    indices, ends = stored(node.inputs[1]), np.array(sizes)
    outside = indices is not None and ((indices < -ends) | (indices >= ends)).any()
    return f"an index lies outside its input {list(x)}" if outside else None


def _single(*slots: int) -> Check:
    def check(node: ir.Node) -> str | None:
        shapes = _shapes(node, max(slots) + 1)
        many = [slot for slot in slots if math.prod(shapes[slot] or ()) > 1]
        return f"its input {many[0]} must be one number" if many else None

    return check


def _running_sum(node: ir.Node) -> str | None:
    (x,), axis = _shapes(node, 1), stored(node.inputs[1])
    if x is None or axis is None or (axis.size == 1 and -len(x) <= axis.item() < len(x)):
        return None
    return f"its axis {axis} is outside a tensor of rank {len(x)}"


def _resizing(node: ir.Node) -> str | None:
    scales, sizes = stored(input_at(node, 2)), stored(input_at(node, 3))
    if any(each is not None and not (np.isfinite(each) & (each > 0)).all() for each in (scales, sizes)):
        return "its scales or sizes must be above zero"
    return None


_CHECKS: dict[str, Check] = {
    **dict.fromkeys(QDQ, _scale),
    **dict.fromkeys(_CONVOLUTIONS, _filters),
    **dict.fromkeys(NORMS | {"PRelu"}, _scales_its_input),
    **dict.fromkeys(RECURRENT, _recurrent),
    **dict.fromkeys(names("Gather GatherElements GatherND ScatterElements ScatterND"), _indices),
    **dict.fromkeys(("Clip", "Dropout"), _single(1, 2)),
    "CumSum": _running_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "If": _single(0),
    "Loop": _single(0, 1),
    "Pad": _single(2),
    "Resize": _resizing,
    "Trilu": _single(1),
}


def check_node(node: ir.Node) -> None:
    """Refuse a node that ONNX's checker lets through, but that means nothing. Its shapes must be inferred."""
    if node.domain:
        return
    check = _CHECKS.get(node.op_type)
    fault = (_attributes(node) if node.attributes.data else None) or (check and check(node))
    shapes = (value.shape for value in node.outputs if value.shape is not None)
    if not fault and any(type(size) is int and size < -1 for shape in shapes for size in shape.dims):  # -1 is unknown
        fault = "its result would have a negative size"
    if fault:
        raise InvalidNode(fault)

"""Bounds on an op's result from bounds on its inputs, so that a rewritten group needs no calibration data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.annotations import CHANNEL_SUMS, CONSTANT_RANGE
from qdqsel.graph.encodings import ANYTHING, Interval, carried_encoding, clamp_bounds, constant, interval_of, scalar
from qdqsel.graph.ops import MOVERS, UNARY, names
from qdqsel.graph.values import attribute, input_at, is_constant, operand, shape_of

BoundRule = Callable[[ir.Node, Sequence[Interval]], Interval]


def known_range(value: ir.Value) -> Interval:
    """What a value's contents, encoding or type confine it to."""
    if is_constant(value):
        return CONSTANT_RANGE.remember(value, lambda: ANYTHING if (x := constant(value)) is None else interval_of(x))
    if carried := carried_encoding(value):
        return carried.interval
    return {ir.DataType.BOOL: Interval(0, 1), ir.DataType.UINT8: Interval(0, 255)}.get(value.dtype, ANYTHING)  # type: ignore[arg-type]


def _hull(numbers: Any) -> Interval:
    array = np.asarray(numbers, float)
    return ANYTHING if np.isnan(array).any() else interval_of(array)


def _piecewise(function: Callable[..., Any], *turning_points: float, **defaults: float) -> BoundRule:
    """The bound of a function that is monotonic between its turning points."""

    def rule(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
        low, high = inputs[0]
        points = np.array([low, high, *(x for x in turning_points if low < x < high)], float)
        return _hull(function(points, *(attribute(node, name, default) for name, default in defaults.items())))

    return rule


def _product(a: Interval, b: Interval) -> Interval:
    return _hull([x * y if x and y else 0 for x in a for y in b])


def _multiply(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    result = _product(*inputs)
    return Interval(max(result.low, 0), result.high) if node.inputs[0] is node.inputs[1] else result


def _divide(_: ir.Node, inputs: Sequence[Interval]) -> Interval:
    a, b = inputs
    return ANYTHING if b.low <= 0 <= b.high else _product(a, Interval(1 / b.high, 1 / b.low))


def _power(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    exponent = scalar(node.inputs[1])
    if exponent is not None and exponent > 0:
        return _piecewise(lambda x: x**exponent, 0)(node, inputs)
    return _hull([np.float64(x) ** y for x in inputs[0] for y in inputs[1]]) if inputs[0].low > 0 else ANYTHING


def _column_sums(node: ir.Node, weight: ir.Value) -> tuple[np.ndarray, np.ndarray]:
    """For each output channel, the sums of its positive and of its negative weights."""
    sums, key = CHANNEL_SUMS.remember(weight, dict), (node.op_type, attribute(node, "transB", 0))
    if key not in sums:
        w = np.asarray(constant(weight))
        inner = {"Conv": tuple(range(1, w.ndim)), "ConvTranspose": (0, *range(2, w.ndim))}
        axes = inner.get(node.op_type, -1 if attribute(node, "transB") or w.ndim == 1 else -2)
        positive = np.maximum(w, 0).sum(axes, np.float64)
        sums[key] = positive, w.sum(axes, np.float64) - positive
    return sums[key]


def _linear(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    weight = operand(node, 1)
    if not inputs[0].finite or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return ANYTHING
    low, high = inputs[0].widen(1)  # padding is zero
    if is_constant(weight):
        positive, negative = _column_sums(node, weight)
        result = _hull([positive * low + negative * high, positive * high + negative * low])
    else:
        count = shape_of(operand(node))[-1] if node.op_type == "MatMul" else math.prod(shape_of(weight))
        result = _product(_product(Interval(low, high), inputs[1]), Interval(count, count))
    bias = inputs[2] if input_at(node, 2) else Interval(0, 0)
    return Interval(result.low + bias.low, result.high + bias.high)


def _sum(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    count = math.prod(shape_of(operand(node))) / max(math.prod(shape_of(node.outputs[0])), 1)
    return _product(inputs[0], Interval(count, count))


def _normalized(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    """Bound a norm's result. No element of n lies further than sqrt(n) deviations from their mean."""
    first = 2 if node.op_type == "InstanceNormalization" else attribute(node, "axis", -1)
    reach = math.sqrt(math.prod(shape_of(operand(node))[first:])) * inputs[1].reach
    reach += inputs[2].reach if input_at(node, 2) else 0
    return Interval(-reach, reach)


def _log_softmax(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    classes = shape_of(operand(node))[attribute(node, "axis", -1)]
    return Interval(inputs[0].low - inputs[0].high - math.log(classes), 0)


def _any_of(*slots: int) -> BoundRule:
    return lambda _, inputs: functools.reduce(Interval.join, [inputs[slot] for slot in slots] or inputs)


def _fixed(low: float, high: float) -> BoundRule:
    return lambda *_: Interval(low, high)


_RULES: dict[str, BoundRule] = {
    **dict.fromkeys(MOVERS | names("ReduceMax ReduceMin ReduceMean GlobalAveragePool TopK"), _any_of(0)),
    **dict.fromkeys(names("Pad AveragePool"), lambda _, x: x[0].widen(1)),
    **dict.fromkeys(names("Conv ConvTranspose Gemm MatMul"), _linear),
    **dict.fromkeys(names("LayerNormalization InstanceNormalization RMSNormalization"), _normalized),
    **dict.fromkeys(names("Relu Clip"), lambda node, x: x[0].clamp(clamp_bounds(node) or ANYTHING)),
    **dict.fromkeys(names("Sin Cos Sign LpNormalization"), _fixed(-1, 1)),
    **dict.fromkeys(names("Softmax HardSigmoid"), _fixed(0, 1)),
    **dict.fromkeys(names("Gelu HardSwish"), lambda _, x: Interval(-0.4, max(x[0].high, 0))),  # least: -0.375
    "Add": lambda _, x: _hull([x[0].low + x[1].low, x[0].high + x[1].high]),
    "Sub": lambda _, x: _hull([x[0].low - x[1].high, x[0].high - x[1].low]),
    "Mul": _multiply,
    "Div": _divide,
    "Pow": _power,
    "Max": lambda _, x: Interval(max(each.low for each in x), max(each.high for each in x)),
    "Min": lambda _, x: Interval(min(each.low for each in x), min(each.high for each in x)),
    "Concat": _any_of(),
    "Where": _any_of(1, 2),
    "ReduceSum": _sum,
    "Cast": _any_of(0),
    "Abs": _piecewise(np.abs, 0),
    "Atan": _piecewise(np.arctan),
    "Ceil": _piecewise(np.ceil),
    "Elu": _piecewise(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), 0, alpha=1.0),
    "Exp": _piecewise(np.exp),
    "Floor": _piecewise(np.floor),
    "LeakyRelu": _piecewise(lambda x, alpha: np.where(x > 0, x, alpha * x), 0, alpha=0.01),
    "Log": _piecewise(lambda x: np.log(np.maximum(x, 0))),
    "LogSoftmax": _log_softmax,
    "Neg": _piecewise(np.negative),
    "Round": _piecewise(np.rint),
    "Sigmoid": _piecewise(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _piecewise(lambda x: np.logaddexp(x, 0)),
    "Sqrt": _piecewise(lambda x: np.sqrt(np.maximum(x, 0))),
    "Tanh": _piecewise(np.tanh),
}


def bound(node: ir.Node, inputs: Sequence[Interval]) -> Interval:
    rule = _RULES.get(node.op_type)
    with np.errstate(all="ignore"):
        return rule(node, inputs) if rule else ANYTHING


def bound_from_graph(value: ir.Value, depth: int = 3) -> Interval:
    """What the last few ops before a value confine it to."""
    node, known = value.producer(), known_range(value)
    if known.finite or node is None or not depth or node.op_type not in UNARY | MOVERS | names("Max Min Add Sub Mul"):
        return known
    return bound(node, [ANYTHING if each is None else bound_from_graph(each, depth - 1) for each in node.inputs])

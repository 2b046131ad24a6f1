"""Formulas that exporters spell out op by op. Policy finds them, and hands what it found to a builder."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.encodings import constant, scalar
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, QDQ, QUANTIZE
from qdqsel.graph.values import (
    attribute,
    input_at,
    is_constant,
    made_by,
    only_consumer,
    op_of,
    operand,
    static_shape,
)


def with_number(value: ir.Value | None, op: str) -> tuple[ir.Value, float] | None:
    """(x, c) if the value is `x op c`, or `c op x` where the order does not matter."""
    node = made_by(value, op)
    for slot in () if node is None else (1, 0) if op in ("Add", "Mul") else (1,):
        if node and (number := scalar(node.inputs[slot])) is not None:
            return operand(node, 1 - slot), number
    return None


def _scaled(value: ir.Value | None) -> tuple[ir.Value, float] | None:
    quotient = with_number(value, "Div")
    return (quotient[0], 1 / quotient[1]) if quotient and quotient[1] else with_number(value, "Mul")


def _factors(value: ir.Value, depth: int = 2) -> list[ir.Value]:
    node = made_by(value, "Mul") if depth else None
    return [each for slot in (0, 1) for each in _factors(operand(node, slot), depth - 1)] if node else [value]


def gelu_input(result: ir.Value) -> ir.Value | None:
    """x, if the result is 0.5 * x * (1 + erf(x / sqrt(2))) with exactly these constants."""
    product = made_by(result, "Mul")
    for slot in (0, 1) if product else ():
        assert product is not None
        factors = [*_factors(operand(product, slot), 1), operand(product, 1 - slot)]
        for shifted in filter(None, (with_number(factor, "Add") for factor in factors)):
            erf = made_by(shifted[0], "Erf")
            inner = _scaled(operand(erf)) if erf and shifted[1] == 1 else None
            if not inner or not math.isclose(inner[1], math.sqrt(0.5), rel_tol=1e-4) or len(factors) != 3:  # 5 digits
                continue
            if inner[0] in factors and 0.5 in map(scalar, factors) and inner[0].shape == result.shape:
                return inner[0]
    return None


def _before_rounding(value: ir.Value) -> ir.Value:
    while node := made_by(value, *QDQ):
        value = operand(node)
    return value


def silu_input(product: ir.Node) -> ir.Value | None:
    """x, if this Mul is x · sigmoid(x), with or without Q/DQ nodes between them."""
    for x, gate in ((operand(product), operand(product, 1)), (operand(product, 1), operand(product))):
        sigmoid = made_by(_before_rounding(gate), "Sigmoid")
        if sigmoid and _before_rounding(operand(sigmoid)) is _before_rounding(x):
            return x
    return None


def ends_in_gelu(erf: ir.Node) -> bool:
    node: ir.Node | None = erf
    for _ in range(3):  # the Add and two Muls
        node = node and only_consumer(node.outputs[0])
        if node and gelu_input(node.outputs[0]) is not None:
            return True
    return False


class Norm(NamedTuple):
    x: ir.Value
    axis: int  # the first of the trailing axes that it spans
    epsilon: float
    centred: bool


def _mean(value: ir.Value | None) -> tuple[ir.Value, int] | None:
    node = made_by(value, "ReduceMean")
    axes, shape = (constant(input_at(node, 1)), static_shape(operand(node))) if node else (None, None)
    if node is None or axes is None or not axes.size or not shape or not attribute(node, "keepdims", 1):
        return None
    spanned = sorted(axes.ravel() % len(shape))
    return (operand(node), int(spanned[0])) if spanned == list(range(spanned[0], len(shape))) else None


def _squared(value: ir.Value) -> ir.Value | None:
    power, product = with_number(value, "Pow"), made_by(value, "Mul")
    if product and product.inputs[0] is product.inputs[1]:
        return product.inputs[0]
    return power[0] if power and power[1] == 2 else None


def _quotient(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    if node.op_type == "Div":
        return operand(node), operand(node, 1)
    for slot in (0, 1):
        if inverse := made_by(node.inputs[slot], "Reciprocal"):
            return operand(node, 1 - slot), operand(inverse)
        if (inverse := made_by(node.inputs[slot], "Div")) and scalar(inverse.inputs[0]) == 1:
            return operand(node, 1 - slot), operand(inverse, 1)
    return None


def spelled_out_norm(node: ir.Node) -> Norm | None:
    """The norm that this Div or Mul completes: d / sqrt(mean(d²) + ε), where d is x or x - mean(x)."""
    quotient = _quotient(node)
    root = made_by(quotient[1], "Sqrt") if quotient else None
    if quotient is None or root is None:
        return None
    variance, epsilon = with_number(operand(root), "Add") or (operand(root), 0.0)
    mean = _mean(variance)
    if mean is None or _squared(mean[0]) is not quotient[0]:
        return None
    difference = made_by(quotient[0], "Sub")
    if difference and _mean(difference.inputs[1]) == (difference.inputs[0], mean[1]):
        return Norm(operand(difference), mean[1], epsilon, centred=True)
    return Norm(quotient[0], mean[1], epsilon, centred=False)


def _wraps_around(where: ir.Node) -> bool:
    """Whether it is `x + size if x < 0 else x`, which leaves no valid index negative."""
    test, raised, x = made_by(where.inputs[0], "Less"), made_by(where.inputs[1], "Add"), where.inputs[2]
    if not (test and raised and test.inputs[0] is raised.inputs[0] is x and scalar(test.inputs[1]) == 0):
        return False
    return (sizes := constant(raised.inputs[1])) is not None and bool((sizes > 0).all())


def is_non_negative(value: ir.Value | None) -> bool:
    """Whether the graph alone shows that these indices are never negative."""
    while value is not None and not is_constant(value) and (node := value.producer()) is not None:
        op = op_of(node)
        if op in ("ArgMax", "ArgMin", "Abs", "NonZero") or (op == "TopK" and value.index() == 1):
            return True
        if op in ("Clip", "Max"):
            low = scalar(input_at(node, 1))
            return low is not None and low >= 0
        if op == "Where":
            return _wraps_around(node) or all(map(is_non_negative, node.inputs[1:]))
        if op in ("Add", "Mul", "Concat"):
            return all(map(is_non_negative, node.inputs))
        if op not in MOVERS and op not in ("Cast", QUANTIZE, DEQUANTIZE):
            return False
        value = node.inputs[0]
    array = constant(value)
    return array is not None and bool((array >= 0).all())

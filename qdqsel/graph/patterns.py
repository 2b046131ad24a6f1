"""Formulas that exporters spell out op by op. Policy finds them, and hands what it found to a builder."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.encodings import Encoding, carried_encoding, constant, encoding_of, scalar
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, QDQ, QUANTIZE, RESHAPES, names
from qdqsel.graph.values import (
    attribute,
    input_at,
    is_constant,
    is_float,
    made_by,
    only_consumer,
    op_of,
    operand,
    rank_of,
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


def is_non_negative(value: ir.Value | None) -> bool:
    """Whether the graph alone shows that these indices are never negative."""
    while value is not None and not is_constant(value) and (node := value.producer()) is not None:
        op = op_of(node)
        if op in ("ArgMax", "ArgMin", "Abs", "NonZero") or (op == "TopK" and value.index() == 1):
            return True
        if op in ("Clip", "Max"):
            low = scalar(input_at(node, 1))
            return low is not None and low >= 0
        if op in ("Add", "Mul", "Concat"):
            return all(map(is_non_negative, node.inputs))
        if op not in MOVERS and op not in ("Cast", QUANTIZE, DEQUANTIZE):
            return False
        value = node.inputs[0]
    array = constant(value)
    return array is not None and bool((array >= 0).all())


PLAIN_MOVERS = RESHAPES | {"Transpose", "Slice", "Split", "Gather", "Expand", "Tile"}
MASK_LEVEL = -1e3  # a constant at or below this, on its way to a Softmax, is a mask
_LARGEST_MASK = 4096 * 4096  # a larger constant is a weight, and not worth reading
_CARRY_FLAGS = MOVERS | QDQ | names("Cast Sub Mul Concat Trilu Where Min Max")
_CARRY_MASKS = (MOVERS - {"Pad"}) | {"Add", "Where", "Cast", "Concat", "Min"}


def softmaxes_masked_by(mask: ir.Value) -> list[ir.Node]:
    """The Softmax nodes that this value reaches, unscaled. Empty if it also goes anywhere else."""
    found, queue, seen = [], [[mask]], set[ir.Node]()
    while queue:
        for value in queue.pop():
            readers = [reader for reader in value.consumers() if reader not in seen and op_of(reader) != "Shape"]
            if value.is_graph_output() or any(op_of(each) not in {"Softmax", *_CARRY_MASKS} for each in readers):
                return []
            seen.update(readers)
            found += [reader for reader in readers if reader.op_type == "Softmax"]
            queue += [list(reader.outputs) for reader in readers if reader.op_type != "Softmax"]
    return found


def mask_slots(node: ir.Node, level: float = MASK_LEVEL) -> list[int]:
    """The slots of an Add, Mul or Where that hold a mask constant at or below `level`."""
    slots = [
        slot
        for slot, value in enumerate(node.inputs)
        if value is not None and value.const_value is not None and value.dtype == ir.DataType.FLOAT
        if 0 < value.const_value.size <= _LARGEST_MASK
        and (array := constant(value)) is not None
        and array.min() <= level
    ]
    if not slots or (node.op_type == "Mul" and not _is_added_flag(node, 1 - slots[0])):
        return []
    return slots if softmaxes_masked_by(node.outputs[0]) else []


def _is_added_flag(product: ir.Node, slot: int) -> bool:
    """A mask multiplies flags, and is then added to the scores. A temperature multiplies the scores themselves."""
    factor = operand(product, slot)
    while (node := factor.producer()) is not None and is_float(factor) and not is_constant(factor):
        varying = [value for value in node.inputs if value is not None and not is_constant(value)]
        if op_of(node) not in _CARRY_FLAGS or not varying:
            return False
        factor = varying[0]
    ends = [product.outputs[0], *(value for node in moved_on(product.outputs[0]) for value in node.outputs)]
    return not any(op_of(reader) == "Softmax" for value in ends for reader in value.consumers())


def moved_on(value: ir.Value) -> Iterator[ir.Node]:
    """The Q, DQ and moving nodes that the value passes through before anything computes with it."""
    queue = [value]
    while queue:
        for node, slot in queue.pop().uses():
            if slot == 0 and (op_of(node) in QDQ or op_of(node) in MOVERS):
                queue += node.outputs
                yield node


def before_reshapes(value: ir.Value, max_rank: float) -> tuple[ir.Value, list[Encoding]]:
    """The value that this one is a reshape of, and the encodings that it passes through above `max_rank`."""
    encodings: list[Encoding] = []
    while True:
        reshape, dequantize = made_by(value, *RESHAPES), made_by(value, DEQUANTIZE)
        quantize = dequantize and rank_of(value) > max_rank and made_by(dequantize.inputs[0], QUANTIZE)
        if reshape and static_shape(operand(reshape)) is not None:
            value = operand(reshape)
        elif (
            quantize
            and (carried := carried_encoding(value))
            and carried.per_tensor
            and carried == encoding_of(quantize)
        ):
            value, encodings = operand(quantize), [carried, *encodings]
        else:
            return value, encodings

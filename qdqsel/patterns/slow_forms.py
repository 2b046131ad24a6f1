"""Forms that exporters write and that have a faster equal. Policy finds them, and hands what it found to a builder."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import Polynomial

from qdqsel.graph.encodings import Encoding, carried_encoding, clamp_bounds, constant, scalar
from qdqsel.graph.ops import RESHAPES
from qdqsel.graph.values import (
    attribute,
    input_at,
    is_constant,
    is_float,
    is_used,
    made_by,
    only_consumer,
    operand,
    rank_of,
    shape_of,
    static_shape,
)
from qdqsel.patterns.chains import Link, is_rounded, maker, rearrangements
from qdqsel.patterns.formulas import with_number

_LARGEST_SHIFT = 1e3  # beyond it, a constant is a mask, which no bias can hold
_DIGITS = 1e-4  # to which an exporter writes a constant such as 1/6
_AFFINE = ("Conv", "Gemm", "MatMul", "LayerNormalization", "InstanceNormalization")
CHANNELS_FIRST = ("Conv", "InstanceNormalization")


class Affine(NamedTuple):
    """y = factor · z + shift, where z is what `links` make of the result of `weighted`."""

    weighted: ir.Node
    links: list[Link]
    factor: np.ndarray  # one number, or one for each channel
    shift: np.ndarray


def _with_constant(node: ir.Node) -> tuple[ir.Value, np.ndarray] | None:
    """(x, c) in `x op c`, or in `c op x` where the order does not matter."""
    for slot in (1, 0) if node.op_type in ("Add", "Mul") else (1,):
        x, c = operand(node, 1 - slot), operand(node, slot)
        if is_constant(c) and not is_constant(x) and is_float(x) and x.shape == node.outputs[0].shape:
            return None if (array := constant(c)) is None else (x, array)
    return None


def unchanged_operand(node: ir.Node) -> ir.Value | None:
    """x, in x + 0 or x · 1."""
    found = _with_constant(node)
    return found[0] if found and (found[1] == (node.op_type in ("Mul", "Div"))).all() else None


def _has_own_weight(node: ir.Node) -> bool:
    weight, bias = operand(node, 1), input_at(node, 2)
    ranks = {"Conv": range(3, 6), "LayerNormalization": (1,), "InstanceNormalization": (1,)}.get(node.op_type, (2,))
    plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1 and not any(map(is_used, node.outputs[1:]))
    row = bias is None or (is_constant(bias) and rank_of(bias) <= 1)
    return plain and row and is_constant(weight) and rank_of(weight) in ranks and rank_of(node.outputs[0]) > 1


def _weighted_behind(value: ir.Value, any_scale: bool) -> tuple[ir.Node, list[Link]] | None:
    """One scale for all may also pass through a product of two run-time values, such as queries by keys."""
    links = list(rearrangements(value))
    source = operand(links[-1].node) if links else value
    node = maker(source, *_AFFINE)
    if node is None or static_shape(operand(node)) is None:
        return None
    if _has_own_weight(node):
        return node, links[::-1]
    for slot in (0, 1) if any_scale and node.op_type == "MatMul" and not is_rounded(value) else ():
        if found := _weighted_behind(operand(node, slot), False):
            return found[0], [*found[1], Link(node, slot, source), *links[::-1]]
    return None


def _by_channel(c: np.ndarray, x: ir.Value, weighted: ir.Node, links: list[Link]) -> np.ndarray | None:
    """The constant as one number for each channel, if that is how it lines up with x."""
    if c.size == 1:
        return c.reshape(())
    axis = 1 if weighted.op_type in CHANNELS_FIRST else -1
    channels, moved = shape_of(weighted.outputs[0])[axis], any(link.node.op_type not in RESHAPES for link in links)
    lined_up = c.size == channels == shape_of(x)[axis] == ((1,) * (rank_of(x) - c.ndim) + c.shape)[axis]
    return c.ravel() if lined_up and not moved and not (links and axis == 1) else None


def affine_after_weights(node: ir.Node) -> Affine | None:
    """Match an Add, Sub, Mul or Div by a constant, which the weights and bias before it can take over."""
    scales = node.op_type in ("Mul", "Div")
    if (pair := _with_constant(node)) is None or not (found := _weighted_behind(pair[0], scales and pair[1].size == 1)):
        return None
    (x, array), (weighted, links) = pair, found
    c = _by_channel(array, x, weighted, links)
    if c is None or not (abs(c) < _LARGEST_SHIFT).all() or _hides_a_relu(x):
        return None
    if not scales:
        return Affine(weighted, links, np.ones((), c.dtype), -c if node.op_type == "Sub" else c)
    # A Mul by 1 is there to rescale, and a weight that other ops read would have to be stored twice.
    if not c.all() or (c == 1).all() or only_consumer(operand(weighted, 1)) is None:
        return None
    affine = Affine(weighted, links, 1 / c if node.op_type == "Div" else c, np.zeros((), c.dtype))
    return affine if not is_rounded(x) or scaled_weight(affine)[1] else None


def _hides_a_relu(value: ir.Value) -> bool:
    encoding = carried_encoding(value)
    return encoding is not None and 0 in encoding.interval


def scaled_weight(affine: Affine) -> tuple[np.ndarray, Encoding | None]:
    """The weight times the factor, and an encoding that holds it in the same number of bits, if there is one."""
    node, weight = affine.weighted, operand(affine.weighted, 1)
    axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else rank_of(weight) - 1
    scaled = np.asarray(constant(weight)) * affine.factor.reshape(-1, *[1] * (rank_of(weight) - axis - 1))
    old = carried_encoding(weight)
    if old is None or old.block_size or not (old.per_tensor or old.axis % rank_of(weight) == axis):
        return scaled, None
    scale = old.scale * abs(affine.factor)
    new = Encoding.of(scale, old.zero_point.reshape(old.scale.shape), old.dtype, axis)
    centred = new.per_tensor or (old.dtype.kind == "i" and not old.zero_point.any())
    return scaled, new if centred and new.holds(scaled) else None


class Shuffle(NamedTuple):
    source: ir.Value
    order: list[int]


def cancelling_transposes(node: ir.Node) -> Shuffle | None:
    """One transpose that does the work of this one and of those before it, with only reshapes between them."""
    earlier = [link.node for link in rearrangements(operand(node)) if link.node.op_type == "Transpose"]
    if not earlier:
        return None
    source = operand(earlier[-1])
    sizes = shape_of(source)
    order = [axis for axis, size in enumerate(sizes) if size > 1]
    for transpose in (*earlier[::-1], node):
        merged: list[list[int]] = []  # for each axis that it reads: the source's axes that lie in it
        for size in shape_of(operand(transpose)):
            merged.append([])
            while (held := math.prod(sizes[axis] for axis in merged[-1])) < size:
                merged[-1].append(order.pop(0))
            if held > size:  # a reshape has cut an axis in two
                return None
        order = [axis for n in attribute(transpose, "perm", range(len(merged))[::-1]) for axis in merged[n]]
    return Shuffle(source, [*(axis for axis, size in enumerate(sizes) if size == 1), *order])


def part_of_a_transpose(node: ir.Node) -> ir.Node | None:
    """The Transpose of rank 5 from whose first axis a Gather takes one part, such as the queries of packed heads."""
    transpose = made_by(node.inputs[0], "Transpose")
    if transpose is None or rank_of(operand(node)) != 5 or attribute(transpose, "perm") is None:
        return None
    readers = operand(node).consumers()
    only_parts = all(each.op_type == "Gather" and not attribute(each, "axis", 0) for each in readers)
    return transpose if only_parts and rank_of(operand(node, 1)) == 0 and scalar(node.inputs[1]) is not None else None


def hard_swish_input(node: ir.Node) -> ir.Value | None:
    """x, in x · clip(x + 3, 0, 6) / 6 or x · HardSigmoid(x), with the factors in any order."""
    factors, scale = _factors(node)
    for x, gate in itertools.permutations(factors) if len(factors) == 2 else ():
        if (hard := maker(gate, "HardSigmoid")) and operand(hard) is x:
            form = attribute(hard, "alpha", 0.2) * 6, attribute(hard, "beta", 0.5) * 2, scale
            return x if np.allclose(form, 1, rtol=_DIGITS) else None
        if (clip := maker(gate, "Clip")) and clamp_bounds(clip) == (0, 6) and (add := maker(operand(clip), "Add")):
            shifted = _with_constant(add)
            exact = (
                shifted and shifted[0] is x and (shifted[1] == 3).all() and math.isclose(scale * 6, 1, rel_tol=_DIGITS)
            )
            return x if exact else None
    return None


def tanh_gelu_input(node: ir.Node) -> ir.Value | None:
    """x, in x/2 · (1 + tanh(√(2/π) · (x + 0.044715 x³)))."""
    factors, scale = _factors(node)
    for x, gate in itertools.permutations(factors) if len(factors) == 2 and scale == 0.5 else ():
        shifted = with_number(gate, "Add")
        if shifted and shifted[1] == 1 and (tanh := made_by(shifted[0], "Tanh")):
            inner = _polynomial(operand(tanh), x, depth=6)
            wanted = np.sqrt(2 / np.pi) * np.array([0, 1, 0, 0.044715])
            return x if inner and inner.degree() == 3 and np.allclose(inner.coef, wanted, rtol=_DIGITS) else None
    return None


def _factors(node: ir.Node) -> tuple[list[ir.Value], float]:
    """The factors of a tree of Muls, and Divs by a number: those that vary, and the product of the numbers."""
    factors, scale = list[ir.Value](), 1.0
    for slot, value in enumerate(map(operand, (node, node), (0, 1))):
        divides = node.op_type == "Div" and slot == 1
        if number := scalar(value):
            scale *= 1 / number if divides else number
        elif divides:
            return [], 0
        else:
            more, inner_scale = _factors(inner) if (inner := maker(value, "Mul", "Div")) else ([value], 1)
            factors, scale = factors + more, scale * inner_scale
    return factors, scale


def _polynomial(value: ir.Value, x: ir.Value, depth: int) -> Polynomial | None:
    """The value as a polynomial in x, however that is spelled."""
    if value is x:
        return Polynomial([0, 1])
    if (number := scalar(value)) is not None:
        return Polynomial([number])
    if not depth or (node := made_by(value, "Add", "Mul", "Pow")) is None:
        return None
    a, b = (_polynomial(operand(node, slot), x, depth - 1) for slot in (0, 1))
    if a is None or b is None or node.op_type == "Pow":
        return a ** int(b.coef[0]) if a and b and b.coef.tolist() in ([2], [3]) else None
    return a + b if node.op_type == "Add" else a * b

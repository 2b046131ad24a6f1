"""Values that fp16 lacks, held at a power of two times their size. Every step is exact, but for underflow."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import interval_of, scalar
from qdqsel.graph.ops import CHOOSERS, CLAMPS, MOVERS, NORMS, ORDERINGS, PRODUCTS, names
from qdqsel.graph.ranges import bound_from_graph
from qdqsel.graph.values import attribute, operand
from qdqsel.htp.kernels import FP16_MAX

# A factor passes through these, if all their operands share it.
_EVEN = MOVERS | CHOOSERS | CLAMPS | names(
    "Add Sub Sum Mean Neg Abs LeakyRelu Resize AveragePool GlobalAveragePool ReduceSum ReduceMean CumSum"
)  # fmt: skip
_STANDARDIZING = NORMS - {"BatchNormalization"}
_LEAST_FP16 = 2.0**-24
_EPSILON = 1e-5  # the default of each of them


class Scaled(NamedTuple):
    """The real value is `term` times two to the `exponent`."""

    term: Term
    exponent: int = 0

    def at(self, exponent: int) -> Term:
        """The value, over two to this exponent. Each factor must fit fp16 too."""
        term, shift = self.term, self.exponent - exponent
        if term.is_constant and shift:
            return term.e.const(np.ldexp(term.array, shift))
        while shift:
            step = min(max(shift, -14), 14)
            term, shift = term * 2.0**step, shift - step
        return term


def rescaled(e: Emitter, operands: Mapping[int, Scaled], least: int) -> list[Scaled]:
    """The emitter's op on scaled operands, by slot. Its results have an exponent of `least` or more."""
    op, x = e.node.op_type, operands[min(operands)]

    def again(exponents: Mapping[int, int], result: int, **changes: Any) -> list[Scaled]:
        inputs = e.terms(e.node.inputs)
        for slot, exponent in exponents.items():
            inputs[slot] = operands[slot].at(exponent)
        return [Scaled(each, result) for each in e.again(*inputs, **changes)]

    own = {slot: each.exponent for slot, each in operands.items()}
    if op in _EVEN:
        shared = least if least < 0 else max(least, *own.values())
        return again(dict.fromkeys(own, shared), shared)
    if op in PRODUCTS | {"Mul"}:
        factors = _factors(operands[0], operands[1], least)
        return again(dict(enumerate([*factors, sum(factors)][: len(own)])), sum(factors))
    if op == "Div":
        above = max(own[0], least + own[1])
        return again({0: above, 1: own[1]}, above - own[1])
    if op == "Sqrt" or (op == "Pow" and scalar(e.node.inputs[1]) == 2):
        half = -(-least // 2)
        base = own[0] + own[0] % 2 if op == "Sqrt" else half if least < 0 else max(own[0], half)
        return again({0: base}, base // 2 if op == "Sqrt" else 2 * base)
    if op == "Log":
        y, floor = x.term.apply("Log") + x.exponent * math.log(2), bound_from_graph(operand(e.node)).low
        if 0 < floor < math.ldexp(_LEAST_FP16, x.exponent):  # it underflows, and the HTP's log of 0 is -7.6
            y = e.where(x.term > _LEAST_FP16, y, math.log(floor))
        return [Scaled(y.apply("Max", math.log(floor)) if floor > 0 else y)]
    if op in _STANDARDIZING and not least and not any(map(e.wants, (1, 2))):
        return again({0: x.exponent}, 0, epsilon=attribute(e.node, "epsilon", _EPSILON) / 4**x.exponent)
    if op in ORDERINGS | {"ArgMax", "ArgMin", "Equal"}:
        return again(dict.fromkeys(own, max(own.values())), 0)
    raise Unbuildable(f"no factor passes through a {op}")


def _factors(a: Scaled, b: Scaled, least: int) -> tuple[int, int]:
    """Exponents for a product's operands. A weight takes all the change, and other operands share it."""
    missing = least - a.exponent - b.exponent
    if b.term.is_constant or a.term.is_constant:
        weight = b if b.term.is_constant else a
        room = math.floor(math.log2(FP16_MAX / max(interval_of(weight.term.array).reach, 1e-30)))
        exponent = max(weight.exponent + missing, -room)
        return (a.exponent, exponent) if weight is b else (exponent, b.exponent)
    half = -(-missing // 2) if least < 0 else max(-(-missing // 2), 0)
    return a.exponent + half, b.exponent + half

"""Activations and other functions of each element, by identities that neither overflow fp16 nor cancel."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.ranges import known_range
from qdqsel.htp.kernels import EXP_FLOOR
from qdqsel.patterns.masks import MASK_LEVEL

_LOG_OF_LEAST = -12.0  # log(2^-17): no 16-bit argument is smaller without being zero


def exp(x: Term) -> Term:
    return x.apply("Exp")


def log(x: Term) -> Term:
    return x.apply("Log").within(_LOG_OF_LEAST, math.inf)


def sqrt(x: Term) -> Term:
    return x.apply("Sqrt")


def positive(x: Term) -> Term:
    return x.apply("Relu")


def negative(x: Term) -> Term:
    return x.apply("Min", 0)


@builds("Erf")
def erf(_: Emitter, x: Term) -> Term:
    """tanh of an odd polynomial, fitted by least squares: within 6e-5, absolute and relative."""
    x = x.clip(-4, 4)  # beyond which erf is ±1 in float32
    square = x * x
    return (x * ((square * -0.00164014 + 0.10368145) * square + 1.12830842)).apply("Tanh")


@builds("fuse_gelu")
def fuse_gelu(e: Emitter, *_: Term, matched: ir.Value) -> Term:
    return e.op("Gelu", e.term(matched))


@builds("Exp")
def floored_exp(_: Emitter, x: Term) -> Term:
    return exp(x.apply("Max", EXP_FLOOR))


@builds("silu_by_tanh")
def silu_by_tanh(e: Emitter, *_: Term, matched: ir.Value) -> Term:
    """x · sigmoid(x) = h + h · tanh(h), where h = x / 2. Reshaping cures it too, at twice the estimated time."""
    half = e.term(matched) * 0.5
    return half + half * half.apply("Tanh")


@builds("Tanh")
def tanh(_: Emitter, x: Term) -> Term:
    return x.reshape(1, -1).apply("Tanh").reshape(*x.shape)


@builds("Softplus")
def softplus(_: Emitter, x: Term) -> Term:
    return positive(x) + log(exp(-abs(x)) + 1)


@builds("Mish")
def mish(_: Emitter, x: Term) -> Term:
    """tanh(softplus(x)) = (1 - s²) / (1 + s²), where s = sigmoid(-x)."""
    rising = x.apply("Sigmoid")
    gap = (rising * (2 - rising)).within(0, 1)
    return x * (gap / (2 - gap))


@builds("log_above_floor")
def log_above_floor(e: Emitter, x: Term, *, matched: float) -> Term:
    """Give the floor's own log wherever fp16 has lost the floor."""
    return e.where(is_held := x > 0, e.where(is_held, x, 1).apply("Log"), math.log(matched))


@builds("Softsign")
def softsign(_: Emitter, x: Term) -> Term:
    return (x / (abs(x) + 1)).within(-1, 1)


@builds("Celu")
def celu(_: Emitter, x: Term, *, alpha: float = 1.0) -> Term:
    return positive(x) + negative((exp(negative(x) / alpha) - 1) * alpha)


@builds("Selu")
def selu(_: Emitter, x: Term, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Term:
    return x.apply("Elu", alpha=alpha) * gamma


@builds("PRelu")
def prelu(_: Emitter, x: Term, slope: Term) -> Term:
    return positive(x) + negative(x) * slope


@builds("ThresholdedRelu")
def thresholded_relu(e: Emitter, x: Term, *, alpha: float = 1.0) -> Term:
    return e.where(x > alpha, x, 0)


@builds("Shrink")
def shrink(e: Emitter, x: Term, *, bias: float = 0.0, lambd: float = 0.5) -> Term:
    return e.where(x < -lambd, x + bias, e.where(x > lambd, x - bias, 0))


@builds("Clip")
def clip(_: Emitter, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else x.apply("Max", low)
    return x if high is None else x.apply("Min", high)


@builds("Asin")
def asin(_: Emitter, x: Term) -> Term:
    """The half-angle form has no pole at ±1."""
    return (x / (sqrt(((1 - x) * (1 + x)).within(0, 1)) + 1)).apply("Atan") * 2


@builds("Acos")
def acos(e: Emitter, x: Term) -> Term:
    return math.pi / 2 - asin(e, x)


@builds("Sinh")
def sinh(e: Emitter, x: Term) -> Term:
    return x.apply("Tanh") * cosh(e, x)


@builds("Cosh")
def cosh(_: Emitter, x: Term) -> Term:
    return (exp(x) + exp(-x)) * 0.5


@builds("Asinh")
def asinh(e: Emitter, x: Term) -> Term:
    """log(a + sqrt(a² + 1)), with max(a, 1) taken out so that the square cannot overflow."""
    size = abs(x)
    outer = size.apply("Max", 1)
    ratio, inverse = size.apply("Min", 1), 1 / outer
    result = log(outer) + log(ratio + sqrt(ratio * ratio + inverse * inverse))
    return e.where(x < 0, -result, result)


@builds("Acosh")
def acosh(_: Emitter, x: Term) -> Term:
    return log(x + sqrt(x - 1) * sqrt(x + 1))


@builds("Atanh")
def atanh(_: Emitter, x: Term) -> Term:
    return (log(1 + x) - log(1 - x)) * 0.5


@builds("IsInf")
def is_inf(e: Emitter, x: Term, *, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    """Find infinities by comparing.

    The HTP turns infinity into the end of its range, and does the same to the constants that it is compared with.
    """
    if known_range(x.value).finite:  # as a quantized value is
        return x > x
    sides = [x >= math.inf] * detect_positive + [x.apply("LessOrEqual", -math.inf)] * detect_negative
    return functools.reduce(operator.or_, sides) if sides else e.const(np.zeros(x.shape, bool))


@builds("Reciprocal")
def reciprocal(_: Emitter, x: Term) -> Term:
    return 1 / x


@builds("Sum")
def add_all(_: Emitter, *inputs: Term) -> Term:
    return functools.reduce(operator.add, inputs)


@builds("Mean")
def mean(e: Emitter, *inputs: Term) -> Term:
    return add_all(e, *inputs) / len(inputs)


@builds("Max", "Min")
def pairwise(e: Emitter, *inputs: Term) -> Term:
    return functools.reduce(lambda a, b: a.apply(e.node.op_type, b), inputs)


@builds("Dropout")
def dropout(e: Emitter, x: Term, *_: Term | None, **__: Any) -> list[Term | None]:
    return [x, e.const(np.ones(x.shape, bool)) if e.wants(1) else None]


@builds("tame_mask")
def tame_mask(e: Emitter, *inputs: Term, level: float, matched: Sequence[int]) -> list[Term]:
    tamed = [np.where(x.array <= MASK_LEVEL, level, x.array) if n in matched else x for n, x in enumerate(inputs)]
    return e.again(*(x if isinstance(x, Term) else e.const(x, np.float32) for x in tamed))


@builds("spread_factor")
def spread_factor(e: Emitter, *_: Term, matched: tuple[ir.Value, float]) -> Term:
    """Repeat a factor along an axis, since the provider fuses only a scalar one into Softmax."""
    x, factor, shape = e.term(matched[0]), matched[1], e.result.shape
    axis = max(axis for axis, size in enumerate(shape) if size > 1)
    return x.reshape(*shape) * np.full((shape[axis], *shape[axis + 1 :]), factor)

"""Rounding, casts and integer arithmetic, exact by ONNX's definitions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.values import attributes, operand

_ALL_WHOLE = 2.0**23  # every float32 from here up is a whole number


def truncated(x: Term) -> Term:
    """The value as int32. The Max changes nothing, and keeps the compiler from merging this cast with the next."""
    return x.cast(np.int32).apply("Max", np.iinfo(np.int32).min)


def remainder(a: Term, b: Any) -> Term:
    """The remainder of integers, with the sign of the dividend."""
    return a - a / b * b


def modulo(a: Term, size: int) -> Term:
    r = remainder(a, size)
    return a.e.where(r < 0, r + size, r)


def _floor(x: Term) -> Term:
    whole = truncated(x).cast(x.dtype)
    return x.e.where(whole > x, whole - 1, whole)


def _unless_whole(x: Term, rounded: Term) -> Term:
    return x.e.where(abs(x) < min(_ALL_WHOLE, float(np.finfo(x.dtype).max)), rounded, x)


@builds("Floor")
def floor(_: Emitter, x: Term) -> Term:
    return _unless_whole(x, _floor(x))


@builds("Ceil")
def ceil(_: Emitter, x: Term) -> Term:
    return _unless_whole(x, -_floor(-x))


@builds("Round")
def round_to_even(e: Emitter, x: Term) -> Term:
    size = abs(x)
    whole = truncated(size)
    below = whole.cast(x.dtype)
    up = ((size - below) > 0.5) | ((size - below).equals(0.5) & remainder(whole, 2).equals(1))
    rounded = e.where(up, below + 1, below)
    return _unless_whole(x, e.where(x < 0, -rounded, rounded))


@builds("Mod")
def mod(e: Emitter, a: Term, b: Term, *, fmod: int = 0) -> Term:
    """fmod=1 takes the dividend's sign, and fmod=0 the divisor's."""
    if a.dtype.kind != "f":
        r = remainder(a, b)
    else:
        size, period = abs(a), abs(b)
        r = size - (size / period).apply("Floor") * period
        r = e.where(r < 0, r + period, e.where(r >= period, r - period, r))  # the quotient may have rounded across
        r = e.where(size < period, a, e.where(a < 0, -r, r))
    return r if fmod else e.where(((r < 0) & (b > 0)) | ((r > 0) & (b < 0)), r + b, r)


@builds("cast_before_moving")
def cast_before_moving(e: Emitter, x: Term, *, matched: Sequence[ir.Node], **_: Any) -> Term:
    """Cast first, so that the `matched` movers, last first, move integers instead."""
    results = [x.value, *map(operand, matched)]
    whole = truncated(e.term(results.pop()))
    for mover, result in zip(matched[::-1], results[::-1]):
        parameters = e.terms(mover.inputs[1:])
        whole = e.ops(mover.op_type, [whole, *parameters], len(mover.outputs), **attributes(mover))[result.index() or 0]
    return whole.cast(e.result.dtype)


@builds("Cast")
def cast(e: Emitter, x: Term, *, to: int, **_: Any) -> Term:
    """Everything passes through int32, the one integer type that the HTP casts rightly."""
    dtype = ir.DataType(to).numpy()
    if dtype.kind == "b":
        return ~(x.cast(np.int32) if x.dtype == np.uint8 else x).equals(0)
    if dtype == np.float64:  # only other casts read it
        return x
    if dtype.kind == "f":
        return (x if x.dtype.kind == "f" else x.cast(np.int32)).cast(dtype)
    whole = truncated(x) if x.dtype.kind == "f" else x.cast(np.int32)
    if dtype.itemsize >= 4:
        return whole.cast(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    # Flat, or ONNX Runtime would push a convolution's Transpose through to the bytes, which the HTP cannot transpose.
    wrapped = (modulo(whole.reshape(-1) - low, high - low + 1) + low).reshape(*x.shape)
    return wrapped.clip(low, high).cast(dtype) if dtype == np.uint8 else wrapped  # only other casts read the rest


@builds("zero_or_one")
def zero_or_one(e: Emitter, x: Term, **_: Any) -> Term:
    return e.where(x, e.const(1, e.result.dtype), 0)


@builds("CastLike")
def cast_like(_: Emitter, x: Term, like: Term, **__: Any) -> Term:
    return x.cast(like.dtype)


@builds("Neg")
def neg(_: Emitter, x: Term) -> Term:
    return 0 - x


@builds("Relu")
def relu(_: Emitter, x: Term) -> Term:
    return x.apply("Max", 0)


@builds("Sign")
def sign(e: Emitter, x: Term) -> Term:
    return e.where(x > 0, e.const(1, x.dtype), e.where(x < 0, e.const(-1, x.dtype), 0))


@builds("Equal")
def equal(_: Emitter, a: Term, b: Term) -> Term:
    return ~a.apply("Xor", b) if a.dtype.kind == "b" else (a >= b) & (b >= a)


@builds("Pow")
def power(_: Emitter, base: Term, exponent: Term) -> Term:
    return base.apply("Pow", exponent.cast(base.dtype))


@builds("repeated_product")
def repeated_product(_: Emitter, base: Term, __: Term, *, matched: int) -> Term:
    return functools.reduce(operator.mul, [base] * matched)


@builds("power_of_magnitude")
def power_of_magnitude(_: Emitter, base: Term, exponent: Term) -> Term:
    """|x|^p, which has no -0 in it."""
    return base.apply("Abs").apply("Pow", exponent)


@builds("exp_of_log")
def exp_of_log(_: Emitter, base: Term, exponent: Term) -> Term:
    """b^x = exp(x log b)."""
    return (exponent.cast(base.dtype) * np.log(base.array)).apply("Exp")

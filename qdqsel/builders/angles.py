"""Sines and cosines of angles that fp16 cannot hold. Whole turns are taken out beforehand, in tables."""

from __future__ import annotations

import functools
import math

import numpy as np

from qdqsel.builders.integers import truncated
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import U16, Encoding, Interval
from qdqsel.patterns.angles import Angles

_BASE, _DIGITS = 256, 3
_MIDDLE = _BASE**_DIGITS // 2  # positions reach this far to either side. Beyond, float32 has lost the angle too


@builds("reduced_angle")
def reduced_angle(e: Emitter, _: Term, *, matched: Angles) -> Term:
    """Each digit of a position looks up its share of the angle, less whole turns, so that their sum is small."""
    source, index = e.term(matched.source).reshape(-1), matched.element.astype(int).ravel()
    columns, order = np.stack([matched.rate.ravel(), matched.offset.ravel()], 1), np.arange(index.size)
    width = index.size // source.size
    if np.array_equal(index, order // max(width, 1)) and width and (columns == columns[order % width]).all():
        columns = columns[:width]
    else:
        columns, column_of = np.unique(columns, axis=0, return_inverse=True)
        order = index * len(columns) + column_of.ravel()
    y = _within(_small_angles(source, *columns.T).apply(e.node.op_type), 1)
    return y.reshape(-1).take(order).reshape(*e.result.shape)


def _within(x: Term, reach: float) -> Term:
    """In u16, which is finer than fp16 here. The range is fixed, so that it holds for positions that no sample has."""
    return x.pinned(Encoding.covering(Interval(-reach, reach), U16))


def _small_angles(source: Term, rates: np.ndarray, offsets: np.ndarray) -> Term:
    """A row of angles for each number of the source."""
    e, is_real, fastest = source.e, source.dtype.kind == "f", float(abs(rates).max())
    whole = truncated(source) if is_real else source.cast(np.int32)
    rest, shares = whole.clip(-_MIDDLE, _MIDDLE - 1) + _MIDDLE, []
    for place in range(_DIGITS):
        is_last = place == _DIGITS - 1
        higher = rest if is_last else rest / _BASE
        digit = rest if is_last else rest - higher * _BASE
        exact = np.outer(np.arange(_BASE) * _BASE**place - _MIDDLE * is_last, rates) + offsets * is_last
        table = _within(e.const((exact + math.pi) % math.tau - math.pi, np.float32), math.pi)
        shares.append(_within(table.take(digit.apply("Max", 0)), math.pi))
        rest = higher
    if is_real:
        fraction = _within((source - whole.cast(source.dtype)).unsqueeze(1), 1)
        shares.append(_within(fraction * _within(e.const(rates, np.float32), fastest), fastest))
    return functools.reduce(lambda a, b: _within(a + b, _DIGITS * math.pi + fastest * is_real), shares)

"""Sines and cosines of angles that fp16 cannot hold. Whole turns are taken out beforehand, in tables."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np

from qdqsel.builders.integers import truncated
from qdqsel.builders.registry import builds
from qdqsel.graph.annotations import CARRIED_ENCODING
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
    angles = _small_angles(source, *columns.T)
    return angles.apply(e.node.op_type).reshape(-1).take(order).reshape(*e.result.shape)


def _small_angles(source: Term, rates: np.ndarray, offsets: np.ndarray) -> Term:
    """A row of angles for each number of the source."""
    e, is_real = source.e, source.dtype.kind == "f"
    whole = truncated(source) if is_real else source.cast(np.int32)
    rest, shares = whole.clip(-_MIDDLE, _MIDDLE - 1) + _MIDDLE, []
    for place in range(_DIGITS):
        is_last = place == _DIGITS - 1
        higher = rest if is_last else rest / _BASE
        digit = rest if is_last else rest - higher * _BASE
        exact = np.outer(np.arange(_BASE) * _BASE**place - _MIDDLE * is_last, rates) + offsets * is_last
        table = e.const((exact + math.pi) % math.tau - math.pi, np.float32)
        CARRIED_ENCODING.set(table.value, Encoding.covering(Interval(-math.pi, math.pi), U16))  # 8 bits would not do
        shares.append(table.take(digit.apply("Max", 0)))
        rest = higher
    if is_real:
        shares.append((source - whole.cast(source.dtype)).unsqueeze(1) * rates)
    return functools.reduce(operator.add, shares)

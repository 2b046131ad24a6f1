"""Padding, joining, splitting and transposing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term


@builds("Pad")
def pad(
    e: Emitter, x: Term, pads: Term, value: Term | None = None, axes: Term | None = None, *, mode: Any = "constant"
) -> Term:
    """Pad by moving data. A constant is concatenated, so that it has its own range. Every other mode is a Gather."""
    padded = range(x.rank) if axes is None else axes.array.tolist()
    for axis, before, after in zip(padded, *pads.array.reshape(2, -1).tolist()):
        size, widths = x.shape[axis], (max(before, 0), max(after, 0))
        if mode != "constant":
            x = x.take(np.pad(np.arange(max(-before, 0), size + min(after, 0)), widths, mode), axis)
            continue
        fill = value.array.item() if value is not None and value.size else 0
        shapes = ([width if n == axis % x.rank else each for n, each in enumerate(x.shape)] for width in widths)
        head, tail = (e.const(np.full(shape, fill, x.dtype)) for shape in shapes)
        x = e.concat([head, x, tail], axis).slice(axis, max(-before, 0), widths[0] + size + after)
    return x


@builds("Concat")
def concat(e: Emitter, *parts: Term, axis: int) -> Term:
    return e.concat(parts, axis)


@builds("Split")
def split(e: Emitter, x: Term, *_: Term | None, axis: int = 0, **__: Any) -> list[Term | None]:
    edges = [0, *itertools.accumulate(e.term(part).shape[axis] for part in e.node.outputs)]
    return [x.slice(axis, *ends) if e.wants(slot) else None for slot, ends in enumerate(itertools.pairwise(edges))]


@builds("Transpose")
def transpose(_: Emitter, x: Term, *, perm: Sequence[int] | None = None) -> Term:
    carried = x.cast(np.int32) if x.dtype == np.int64 else x
    return carried.transpose(*(perm or range(x.rank)[::-1])).cast(x.dtype)

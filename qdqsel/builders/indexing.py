"""Gathers and scatters, in the one form that the HTP gets right: rows, by int32 indices that are not negative."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np

from qdqsel.builders.integers import modulo
from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.values import behind, made_by, operand
from qdqsel.htp.kernels import MOST_COMPARISONS, MOST_IN_MASK

_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_MOST_SLICES = 4  # past this, the ops of slicing and joining outnumber what a Gather costs


def wrapped(indices: Term, sizes: Any) -> Term:
    """Indices that count from the end, as ones that count from the start."""
    indices = indices.cast(np.int32)
    return indices.e.where(indices < 0, indices + np.asarray(sizes), indices)


def _row_numbers(indices: Term, sizes: tuple[int, ...]) -> Term:
    """Turn [..., k] coordinates into k axes into positions along those axes flattened."""
    coordinates = wrapped(indices.reshape(-1, len(sizes)), sizes)
    rows = coordinates.at(0, 1)
    for axis in range(1, len(sizes)):
        rows = rows * sizes[axis] + coordinates.at(axis, 1)
    return rows


def _element_numbers(shape: tuple[int, ...], indices: Term, axis: int) -> Term:
    """Flat positions of the elements that GatherElements and ScatterElements address."""
    axis %= len(shape)
    coordinates = np.indices(indices.shape)
    coordinates[axis] = 0
    base = np.ravel_multi_index(tuple(coordinates), shape).ravel()
    return wrapped(indices.reshape(-1), shape[axis]) * math.prod(shape[axis + 1 :]) + base


@builds("Gather")
def gather(_: Emitter, x: Term, indices: Term, *, axis: int = 0) -> Term:
    return x.take(wrapped(indices, x.shape[axis]), axis)


@builds("GatherElements")
def gather_elements(_: Emitter, x: Term, indices: Term, *, axis: int = 0) -> Term:
    return x.reshape(-1).take(_element_numbers(x.shape, indices, axis)).reshape(*indices.shape)


@builds("GatherND")
def gather_nd(e: Emitter, x: Term, indices: Term, *, batch_dims: int = 0) -> Term:
    sizes, batches = x.shape[batch_dims:][: indices.shape[-1]], math.prod(x.shape[:batch_dims])
    rows = _row_numbers(indices, sizes)
    if batches > 1:
        rows += np.repeat(np.arange(batches) * math.prod(sizes), rows.size // batches)
    return x.reshape(batches * math.prod(sizes), -1).take(rows).reshape(*e.result.shape)


@builds("ScatterND")
def scatter_nd(_: Emitter, x: Term, indices: Term, updates: Term, *, reduction: str = "none") -> Term:
    sizes = x.shape[: indices.shape[-1]]
    rows = _row_numbers(indices, sizes)
    return _scatter(x.reshape(math.prod(sizes), -1), rows, updates.reshape(rows.size, -1), reduction).reshape(*x.shape)


@builds("ScatterElements")
def scatter_elements(
    _: Emitter, x: Term, indices: Term, updates: Term, *, axis: int = 0, reduction: str = "none"
) -> Term:
    if (shared := _one_index_for_each_slice(x, indices, axis % x.rank)) is not None:
        moved, slices = x.move_axis(axis, 0), updates.move_axis(axis, 0).reshape(shared.size, -1)
        scattered = _scatter(moved.reshape(x.shape[axis], -1), wrapped(shared, x.shape[axis]), slices, reduction)
        return scattered.reshape(*moved.shape).move_axis(0, axis)
    rows = _element_numbers(x.shape, indices, axis)
    return _scatter(x.reshape(-1, 1), rows, updates.reshape(-1, 1), reduction).reshape(*x.shape)


def _one_index_for_each_slice(x: Term, indices: Term, axis: int) -> Term | None:
    """The list of indices that was expanded over all other axes, as graph networks do."""
    expand = made_by(behind(indices.value, {"Cast"}), "Expand")
    source = x.e.term(operand(expand)) if expand else None
    covers = all(size == x.shape[n] for n, size in enumerate(indices.shape) if n != axis)
    if not (source and covers and source.size == indices.shape[axis]):
        return None
    return source.reshape(-1) if ((1,) * (x.rank - source.rank) + source.shape)[axis] == source.size else None


def _scatter(x: Term, rows: Term, updates: Term, reduction: str) -> Term:
    if reduction != "none" and reduction not in _COMBINE:
        raise Unbuildable(f"it has no exact form with the reduction {reduction!r}")
    if rows.is_constant:
        return _scatter_known(x, rows.array, updates, reduction)
    if reduction == "none" and x.shape[0] * rows.size <= MOST_COMPARISONS:
        return _scatter_by_lookup(x, rows, updates)
    if reduction == "add" and x.dtype.kind == "f" and x.shape[0] * rows.size <= MOST_IN_MASK:
        named = rows.reshape(1, -1).equals(np.arange(x.shape[0])[:, None])
        sums = x.e.where(named, x.e.const(1, x.dtype), 0) @ updates
        return sums if x.is_constant and not x.array.any() else x + sums
    if reduction not in ("min", "max"):
        return x.apply("ScatterND", rows.unsqueeze(1).cast(np.int64), updates, reduction=reduction)
    if x.size * rows.size > MOST_IN_MASK:
        raise Unbuildable("comparing every row with every run-time index takes too much memory")
    hit = rows.reshape(1, -1, 1).equals(np.arange(x.shape[0]).reshape(-1, 1, 1))
    candidates = x.e.where(hit, updates.unsqueeze(0), x.unsqueeze(1))
    return x.apply(_COMBINE[reduction], candidates.reduce(f"Reduce{_COMBINE[reduction]}", [1], keepdims=0))


def _scatter_by_lookup(x: Term, rows: Term, updates: Term) -> Term:
    """Scatter by a Gather.

    Each row finds the last update that names it, or keeps itself. The data is only moved, so it stays integer.
    """
    e, count = x.e, rows.size
    named = rows.reshape(1, count).equals(np.arange(x.shape[0])[:, None])
    if count == 1:
        return e.where(named, updates, x)
    last = e.where(named, e.const(np.arange(1, count + 1), np.int32), 0).reduce("ReduceMax", [1])
    return e.where(last > 0, updates.take((last.reshape(-1) - 1).apply("Max", 0)), x)


def _scatter_known(x: Term, rows: np.ndarray, updates: Term, reduction: str) -> Term:
    """Scatter at constant indices. Each row gathers its update. A row that is named n times takes n rounds."""
    count, seen = len(rows), Counter[int]()
    rounds: dict[int, dict[int, int]] = {}
    for update, row in enumerate(rows.tolist()):
        rounds.setdefault(seen[row] if reduction != "none" else 0, {})[row] = update
        seen[row] += 1
    for chosen in rounds.values():
        if reduction in ("add", "mul"):
            others, sources = (
                x.e.const(np.full((1, x.shape[1]), reduction == "mul", x.dtype)),
                np.full(x.shape[0], count),
            )
        else:
            others, sources = x, count + np.arange(x.shape[0])
        sources[list(chosen)] = list(chosen.values())
        picked = _rows_of(updates, others, sources)
        x = picked if reduction == "none" else x.apply(_COMBINE[reduction], picked)
    return x


def _rows_of(first: Term, second: Term, sources: np.ndarray) -> Term:
    """Rows of the two tensors laid end to end. A few long runs are sliced, which is cheaper than a Gather."""
    count = first.shape[0]
    runs = np.split(sources, np.flatnonzero((np.diff(sources) != 1) | (sources[1:] == count)) + 1)
    if len(runs) > _MOST_SLICES:
        return first.e.concat([first, second], 0).take(sources)
    located = [(first, run) if run[0] < count else (second, run - count) for run in runs]
    return first.e.concat([source.slice(0, int(run[0]), int(run[-1]) + 1) for source, run in located], 0)


@builds("TensorScatter")
def tensor_scatter(
    e: Emitter, cache: Term, update: Term, starts: Term | None = None, *, axis: int = -2, mode: str = "linear"
) -> Term:
    """Write tokens into a cache. Each place of the cache takes the token that falls on it, if any."""
    axis %= cache.rank
    batch, room, tokens = cache.shape[0], cache.shape[axis], update.shape[axis]
    heads = math.prod(cache.shape[1:axis])
    slots = np.arange(room) - (
        starts.cast(np.int32).reshape(batch, 1) if starts else e.const(np.zeros((batch, 1)), np.int32)
    )
    slots = modulo(slots, room) if mode == "circular" else slots
    rows = slots.clip(0, tokens - 1).unsqueeze(1) + np.arange(batch * heads).reshape(batch, heads, 1) * tokens
    placed = (
        update.reshape(batch, heads, 1, -1) if tokens == 1 else update.reshape(batch * heads * tokens, -1).take(rows)
    )
    written = ((slots >= 0) & (slots < tokens)).reshape(batch, 1, room, 1)
    return e.where(written, placed, cache.reshape(batch, heads, room, -1)).reshape(*cache.shape)


@builds("EyeLike")
def eye_like(e: Emitter, x: Term, *, k: int = 0, **_: Any) -> Term:
    return e.const(np.eye(x.shape[0], x.shape[1], k), e.result.dtype)


def _positions(shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


@builds("OneHot")
def one_hot(e: Emitter, indices: Term, _: Term, values: Term, *, axis: int = -1) -> Term:
    shape, indices = e.result.shape, indices.cast(np.int32).unsqueeze(axis)
    positions = _positions(shape, axis)
    return e.where(indices.equals(positions) | indices.equals(positions - shape[axis]), values.at(1), values.at(0))


@builds("Hardmax")
def hardmax(e: Emitter, x: Term, *, axis: int = -1) -> Term:
    return e.where(x.apply("ArgMax", axis=axis).equals(_positions(x.shape, axis)), e.const(1, x.dtype), 0)


@builds("ArgMax", "ArgMin")
def arg_extreme(e: Emitter, x: Term, *, axis: int = 0, select_last_index: int = 0, **_: Any) -> Term:
    if not select_last_index:
        return e.again(x)[0]
    last = x.shape[axis] - 1
    return last - e.again(x.take(np.arange(last, -1, -1), axis), select_last_index=None)[0]


@builds("Trilu")
def trilu(e: Emitter, x: Term, k: Term | None = None, *, upper: int = 1) -> Term:
    offsets = e.const(np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], np.int64)
    diagonal = e.const(0, np.int64) if k is None else k.reshape()
    return e.where(offsets >= diagonal if upper else diagonal >= offsets, x, 0)


@builds("ReverseSequence")
def reverse_sequence(e: Emitter, x: Term, lengths: Term, *, batch_axis: int = 1, time_axis: int = 0) -> Term:
    x = x.move_axis(batch_axis, 0)
    (batch, steps), ends = x.shape[:2], lengths.cast(np.int32).unsqueeze(1)
    time = np.arange(steps)
    rows = e.where(ends > time, ends - (time + 1), time) + np.arange(batch)[:, None] * steps
    return x.reshape(batch * steps, -1).take(rows.reshape(-1)).reshape(*x.shape).move_axis(0, batch_axis)

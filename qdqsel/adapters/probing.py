"""What a decoder derives from the length of its cache, found by running it at every length."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.adapters.caches import Cache
from qdqsel.errors import QdqselError
from qdqsel.graph.excerpts import showing
from qdqsel.graph.ops import is_parameter, names
from qdqsel.graph.values import attribute, fed_inputs, is_constant, op_of, operand, reads, stored
from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed

_MEASURING = names("Shape Size")
_PICKING = names("Slice Gather")


class Probed(NamedTuple):
    """Each table has a row for each length, filled up to the longest."""

    on_data: Collection[ir.Node]  # the nodes that depend on more than shapes
    operands: Mapping[ir.Value, np.ndarray]  # of those nodes, that the length decides
    picks: Mapping[
        ir.Node, tuple[int, np.ndarray]
    ]  # Slices and Gathers whose places it decides: their axis and indices
    growing: Mapping[ir.Node, tuple[int, np.dtype]]  # the watched ops on a tensor that grows: its axis from the end
    shortest: int


class _Rows:
    """What one tensor is at each length. Only the rows that are not the beginning of the longest are kept."""

    def __init__(self, longest: np.ndarray) -> None:
        self._longest, self._others = longest, dict[int, np.ndarray]()

    def add(self, length: int, row: np.ndarray) -> None:
        fits = row.ndim == self._longest.ndim and np.less_equal(row.shape, self._longest.shape).all()
        if fits and not np.array_equal(row, self._longest[tuple(map(slice, row.shape))]):
            self._others[length] = row

    def table(self, slots: int) -> np.ndarray | None:
        """None if the longest does for all."""
        table = np.repeat(self._longest[None], slots + 1, 0) if self._others else None
        for length, row in self._others.items():
            cast(np.ndarray, table)[length][tuple(map(slice, row.shape))] = row
        return table


def probe(model: ir.Model, cache: Cache, feed: Feed, watched_ops: Container[str]) -> Probed:
    on_data, by_length = _kinds(model.graph)
    pickers = [
        node
        for node in on_data
        if op_of(node) in _PICKING and all(_is_known(each, on_data) for each in node.inputs[1:])
    ]
    taken = (
        (node, slot, value)
        for node in on_data
        for slot, value in enumerate(node.inputs)
        if value in by_length and value
    )
    operands = [value for node, slot, value in taken if not is_parameter(node.op_type, slot) and node not in pickers]
    watched = [
        node for node in on_data if (op_of(node) in watched_ops or node.domain) and node.inputs and node.inputs[0]
    ]
    shown = [*operands, *map(operand, watched), *(value for node in pickers for value in node.inputs if value)]
    rows, axes, growing, shortest = dict[Any, _Rows](), dict[ir.Node, int](), dict[ir.Node, Any](), 0
    for length, seen in _at_each_length(model, cache, feed, shown):
        picked = {node: found for node in pickers if (found := _picked(node, seen))}
        axes |= {node: axis for node, (axis, _) in picked.items()}
        for key, row in (
            {value: seen(value) for value in operands} | {node: each for node, (_, each) in picked.items()}
        ).items():
            rows.setdefault(key, _Rows(row)).add(length, row)
        if length == cache.slots:
            full = {node: seen(operand(node)).shape for node in watched}
        elif length == cache.slots - 1:
            changed = {node: np.flatnonzero(np.subtract(full[node], seen(operand(node)).shape)) for node in watched}
            growing = {
                node: (int(each[-1]) - len(full[node]), seen(operand(node)).dtype)
                for node, each in changed.items()
                if each.size
            }
        shortest = length
    tables = {key: table for key, each in rows.items() if (table := each.table(cache.slots)) is not None}
    picks = {node: (axis, tables.pop(node)) for node, axis in axes.items() if node in tables}
    return Probed(on_data, tables, picks, growing, shortest)


def _kinds(graph: ir.Graph) -> tuple[dict[ir.Node, None], set[ir.Value | None]]:
    """The nodes that work on data, and the values that only shapes decide."""
    data, by_length, on_data = set(fed_inputs(graph)), set[ir.Value | None](), dict[ir.Node, None]()
    for node in graph:
        if op_of(node) not in _MEASURING and not data.isdisjoint(reads(node)):
            data.update(node.outputs)
            on_data[node] = None
        elif op_of(node) in _MEASURING or not by_length.isdisjoint(reads(node)):
            by_length.update(node.outputs)
    return on_data, by_length


def _is_known(value: ir.Value | None, on_data: Container[ir.Node | None]) -> bool:
    return value is None or is_constant(value) or not (value.is_graph_input() or value.producer() in on_data)


def _at_each_length(
    model: ir.Model, cache: Cache, feed: Feed, shown: Iterable[ir.Value]
) -> Iterator[tuple[int, Callable[[ir.Value], np.ndarray]]]:
    """From the longest down to the shortest that the model takes, each with a way to read the shown values."""
    made = dict.fromkeys(value.name or "" for value in shown if value.producer())
    with open_on_cpu(showing(model, made), many_runs=True) as run:
        for length in progress.track(range(cache.slots, -1, -1), "Trying each length of the cache", cache.slots + 1):
            given = cache.with_past(feed, length)
            try:
                values = given | run(given)
            except CpuError as error:
                if length < cache.slots - 1:
                    return
                raise QdqselError(
                    f"The model does not run with a past of {length}: {error.cause}. "
                    "Lower --cache-length: the past and the new token together must be within the model's positions."
                ) from None
            yield length, lambda value, values=values: values[value.name] if value.name in values else stored(value)  # type: ignore[misc]


def _picked(node: ir.Node, seen: Callable[[ir.Value], np.ndarray]) -> tuple[int, np.ndarray] | None:
    """The axis along which a Gather or a Slice picks, and the places. None for a Slice of several axes."""
    shape, given = seen(operand(node)).shape, [None if value is None else seen(value) for value in node.inputs[1:]]
    if node.op_type == "Gather":
        axis = attribute(node, "axis", 0)
        return axis, (np.asarray(given[0]) % max(shape[axis], 1)).astype(np.int32)
    starts, ends, axes, steps = [*given, None, None, None, None][:4]
    if starts is None or ends is None or starts.size != 1:
        return None
    axis, step = 0 if axes is None else axes.item(), 1 if steps is None else steps.item()
    return axis, np.arange(shape[axis], dtype=np.int32)[starts.item() : ends.item() : step]

"""Samples made up from the model alone, for when the user gives none."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import QdqselError
from qdqsel.graph.encodings import Interval, encoding_of
from qdqsel.graph.ops import INDEX_SLOTS, MOVERS, QUANTIZE, RECURRENT
from qdqsel.graph.values import attribute, fed_inputs, feed_type, operand, static_shape
from qdqsel.runtime.feeds import Feed

_NEED_POSITIVE = ("Log", "Sqrt", "Reciprocal")


def readers(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with the value, looking through those that only move it."""
    queue, seen = [value], {value}
    while queue:
        for node, slot in queue.pop().uses():
            if slot == 0 and (node.op_type in MOVERS or node.op_type == "Cast"):
                queue += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
            else:
                yield node, slot


def real_range(value: ir.Value, within: Interval | None = None) -> Interval:
    """An input's range: its encoding's or else ±1, cut down to where the ops that read it are defined."""
    found = within or Interval(-1, 1)
    for node, slot in readers(value):
        if node.op_type == QUANTIZE and within is None and (encoding := encoding_of(node)) and encoding.interval.finite:
            ranges = (real_range(each.outputs[0], encoding.interval) for each in node.successors())
            return functools.reduce(Interval.clamp, ranges, encoding.interval)
        if node.op_type == "Acosh":
            found = Interval(1, max(found.high, 2))
        elif within is None and (node.op_type in _NEED_POSITIVE or (node.op_type in ("Div", "Mod") and slot == 1)):
            found = Interval(0.1, 1)
    return found


def integer_range(value: ir.Value) -> tuple[int, int] | None:
    """What the ops that read it allow, both ends included. None if a wide type leaves that open."""
    ranges = []
    for node, slot in readers(value):
        op, shape = node.op_type, static_shape(operand(node)) if node.inputs[0] else None
        if INDEX_SLOTS.get(op) == slot == 1 and shape:
            addressed = (static_shape(operand(node, 1)) or (1,))[-1]
            sizes = shape[attribute(node, "batch_dims", 0) :][:addressed] if op.endswith("ND") else ()
            ranges.append((0, min(sizes or [shape[attribute(node, "axis", 0)]]) - 1))
        elif op in RECURRENT and shape:
            ranges.append((1, shape[attribute(node, "layout", 0)]))
        elif op in ("Div", "Mod"):
            ranges.append((1, 7) if slot else (-100, 100))
        elif op == "Loop" and slot == 0:
            ranges.append((0, 3))
    limit = np.iinfo(feed_type(value))
    if not ranges:
        return (int(limit.min), int(limit.max)) if limit.bits <= 16 else None
    low = max(limit.min, *(low for low, _ in ranges))
    return low, max(low, min(limit.max, *(high for _, high in ranges)))


def seeded_samples(model: ir.Model, count: int, seed: int = 0) -> list[Feed]:
    """Made-up samples within each input's encoding.

    Half of them stay in a part of it, so that both sides of a condition come up.
    """
    rng, feeds = np.random.default_rng(seed), [Feed() for _ in range(count)]
    if missing := [
        f"{v.name!r} {v.shape}"
        for v in fed_inputs(model.graph)
        if isinstance(v.type, ir.TensorType) and static_shape(v) is None
    ]:
        raise QdqselError(
            f"No sample can be made up for {', '.join(missing)}. Fix each shape with --shape, or pass --data."
        )
    flags = 0
    for value in fed_inputs(model.graph):
        shape, name = static_shape(value), value.name or ""
        if shape is None or not isinstance(value.type, ir.TensorType) or feed_type(value).kind not in "biuf":
            raise QdqselError(
                f"No sample can be made up for the input {name!r} ({value.type}, {value.shape}). Pass --data."
            )
        if math.prod(shape) * 8 * count > limits.SAMPLE_BYTES:
            raise QdqselError(f"The input {name!r} is too large to make up samples for: {list(shape)}. Pass --data.")
        dtype = feed_type(value)
        low, high = (
            real_range(value) if dtype.kind == "f" else (0, 1) if dtype.kind == "b" else integer_range(value) or (0, 1)
        )
        for n, feed in enumerate(feeds):
            if dtype.kind == "f":
                start, end = [(low, high), (low, high), (low / 4, high / 4), (max(low, high / 4), high)][n % 4]
                drawn = rng.uniform(max(start, low), max(end, low), shape)
                # A plain float input arrives in fp16, so such values spare the gate a difference that is no fault.
                feed[name] = np.asarray(drawn.astype(np.float16) if 0.1 < high - low < 1e4 else drawn, dtype)
            elif dtype.kind == "b" and math.prod(shape) == 1:
                feed[name] = np.full(shape, bool(n >> flags % 3 & 1))
            else:
                feed[name] = np.asarray(rng.integers(int(low), int(high), shape, endpoint=True), dtype)
        flags += dtype.kind == "b"
    return feeds

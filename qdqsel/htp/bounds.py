"""The range that each value needs its encoding to hold, from its op, from calibration and from its readers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.annotations import STATED_BOUND
from qdqsel.graph.encodings import ANYTHING, Encoding, Interval, carried_encoding, clamp_bounds, encoding_of
from qdqsel.graph.ops import CLAMPS, NO_NEW_VALUES, QUANTIZE
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.ranges import bound, known_range
from qdqsel.graph.values import is_constant, only_consumer, op_of
from qdqsel.htp.activations import FLAT_BEYOND


class Observed(NamedTuple):
    """What calibration saw of a value, with headroom."""

    interval: Interval
    whole: bool = False  # only whole numbers
    is_roomy: bool = False  # a few samples set the range, and the others may grow severalfold within it


class Bounds:
    def __init__(self, nodes: Collection[ir.Node], observed: Mapping[str, Observed]) -> None:
        """Start on `nodes`, which are about to be quantized, and are in graph order."""
        self._nodes, self.observed = nodes, observed
        self._ranges: dict[ir.Value, Interval] = {}  # tighter than the encodings, which must hold zero
        self._needed: dict[ir.Value, Interval] = {}  # beyond this, no reader can tell values apart
        self.awaited: dict[ir.Value, Encoding] = {}  # the encoding that the value ends up in
        for node in reversed(list(nodes)):
            for value in (*node.outputs, *(value for _, value in real_inputs(node))):
                self._look_ahead(value)

    def _look_ahead(self, value: ir.Value) -> None:
        readers = value.consumers()
        if value.is_graph_output() or not readers:
            return
        if all(op_of(reader) == QUANTIZE for reader in readers):
            encoding, *others = {encoding_of(reader) for reader in readers}
            if encoding and encoding.per_tensor and not others:
                self.awaited[value], self._needed[value] = encoding, encoding.interval
            return
        reader = only_consumer(value)
        if reader is None or reader not in self._nodes or len(reader.outputs) > 1:
            return
        op, result = reader.op_type, reader.outputs[0]
        if op in FLAT_BEYOND:
            self._needed[value] = FLAT_BEYOND[op]
        elif op in NO_NEW_VALUES:
            limits = (clamp_bounds(reader) if op in CLAMPS else None) or ANYTHING
            self._needed[value] = self._needed.get(result, ANYTHING).clamp(limits)
            if result in self.awaited:  # rounding before such an op equals rounding after it
                self.awaited[value] = self.awaited[result]

    def _narrowed(self, value: ir.Value, interval: Interval) -> Interval:
        interval = interval.clamp(STATED_BOUND.get(value) or ANYTHING)
        if seen := self.observed.get(value.name or ""):
            interval = interval.clamp(seen.interval)
        return interval.clamp(self._needed.get(value, ANYTHING))

    def of(self, value: ir.Value | None) -> Interval:
        if value is None:
            return ANYTHING
        if value not in self._ranges:
            interval, given = known_range(value), is_constant(value) or carried_encoding(value)
            self._ranges[value] = interval if given else self._narrowed(value, interval)
        return self._ranges[value]

    def follow(self, node: ir.Node) -> None:
        """Bound the node's results by its inputs."""
        result = bound(node, [self.of(value) for value in node.inputs])
        self._ranges.update({value: self._narrowed(value, result) for value in node.outputs})

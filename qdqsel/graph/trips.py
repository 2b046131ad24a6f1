"""Running control flow on shapes and constants alone, to learn its trip count and results. Nothing is changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from qdqsel.graph.constant_folding import Inputs, fold
from qdqsel.graph.encodings import scalar
from qdqsel.graph.inference import InvalidNode, infer
from qdqsel.graph.ops import CONTROL_FLOW
from qdqsel.graph.values import attribute, constant_value, is_used, op_of, static_shape

ENDLESS = 1 << 30  # exporters write a trip count at least this large to mean "no limit"


@dataclass
class Outline:
    """What an If, Loop or Scan will do."""

    results: list[ir.Value] = field(default_factory=list)  # stand-ins for its outputs
    arguments: list[ir.Value] = field(default_factory=list)  # stand-ins for its body's inputs in any trip
    trips: int | None = 1  # the most that it can make; None if nothing bounds them
    data_dependent: bool = False  # data chooses the branch, or can end the loop early
    static: bool = True  # every value inside has a static shape
    stable: bool = True  # both branches, or all trips, give the same shapes
    ends: bool = True  # every loop inside it has a bound
    nodes: int = 0  # the size of its flat form


def _like(value: ir.Value, shape: Sequence[int | None] | ir.Shape | None) -> ir.Value:
    return ir.Value(type=value.type, shape=None if shape is None else ir.Shape(shape))


def _either(a: ir.Value, b: ir.Value) -> ir.Value:
    """What is known of a value that is one or the other."""
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return _like(a, None)
    return _like(a, [m if isinstance(m, int) and m == n else None for m, n in zip(a.shape, b.shape)])


def _stacked(value: ir.Value, count: int | None, axis: int = 0) -> ir.Value:
    if value.shape is None:
        return _like(value, None)
    dims = [dim if isinstance(dim, int) else None for dim in value.shape]
    dims.insert(axis % (len(dims) + 1), count)
    return _like(value, dims)


class _DryRun:
    def __init__(self, opset: int, budget: int) -> None:
        self.opset, self.budget = opset, budget
        self.scope: dict[ir.Value | None, ir.Value] = {}

    def outline(self, node: ir.Node) -> Outline:
        inputs = [self.scope.get(value, value) for value in node.inputs]
        return {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op_type](node, inputs)

    def _run(self, body: ir.Graph, arguments: Sequence[ir.Value], outline: Outline) -> list[ir.Value]:
        if len(arguments) != len(body.inputs):
            raise InvalidNode(f"its body takes {len(body.inputs)} inputs and is given {len(arguments)}")
        self.scope.update(zip(body.inputs, arguments))
        for node in body:
            results = self._step(node, outline)
            outline.static &= all(
                static_shape(new) is not None for old, new in zip(node.outputs, results) if is_used(old)
            )
            self.scope.update(zip(node.outputs, results))
        return [self.scope.get(value, value) for value in body.outputs]

    def _step(self, node: ir.Node, outline: Outline) -> list[ir.Value]:
        if op_of(node) in CONTROL_FLOW:
            inner = self.outline(node)
            outline.nodes += inner.nodes
            outline.ends &= inner.ends and inner.trips is not None
            return inner.results
        outline.nodes += 1
        self.budget -= 1
        inputs = [self.scope.get(value, value) for value in node.inputs]
        try:
            results = infer(node, inputs, self.opset)
        except InvalidNode:  # perhaps in a branch or trip that never runs
            return [_like(value, None) for value in node.outputs]
        return fold(node, inputs, results, self.opset) or [ir.Value(type=kind, shape=shape) for kind, shape in results]

    def _if(self, node: ir.Node, inputs: Inputs) -> Outline:
        outline, condition = Outline(), scalar(inputs[0])
        branches = [attribute(node, "then_branch"), attribute(node, "else_branch")]
        if not all(isinstance(branch, ir.Graph) and len(branch.outputs) == len(node.outputs) for branch in branches):
            raise InvalidNode("it needs two branches with as many outputs as it has")
        if condition is not None:
            outline.results = self._run(branches[not condition], [], outline)
            return outline
        then, otherwise = (self._run(branch, [], outline) for branch in branches)
        outline.results, outline.data_dependent = list(map(_either, then, otherwise)), True
        outline.stable = all(a.shape == b.shape for out, a, b in zip(node.outputs, then, otherwise) if is_used(out))
        return outline

    def _loop(self, node: ir.Node, inputs: Inputs) -> Outline:
        body, outline = attribute(node, "body"), Outline()
        if not isinstance(body, ir.Graph) or len(inputs) < 2 or len(body.outputs) != len(node.outputs) + 1:
            raise InvalidNode("its body must return a condition and then the loop's outputs")
        state = [value for value in inputs[2:] if value is not None]
        count = ENDLESS if inputs[0] is None else scalar(inputs[0])
        going = True if inputs[1] is None else scalar(inputs[1])
        outline.data_dependent = count is None or going is None
        limit = ENDLESS if count is None else max(int(count), 0)
        true, trip, scans = constant_value(np.array(True)), 0, list(body.outputs[1 + len(state) :])
        loosest = [_like(value, value.shape) for value in state]
        while trip < limit and going is not False and (self.budget > 0 or not trip):
            before = outline.nodes
            condition, *results = self._run(body, [constant_value(np.array(trip, np.int64)), true, *state], outline)
            going = scalar(condition)
            outline.data_dependent |= going is None
            same = all(a.shape == b.shape for a, b in zip(state, results))
            outline.stable &= same
            settled = same and all(value.const_value is None for value in (*state, *results[: len(state)]))
            state, scans, trip = results[: len(state)], results[len(state) :], trip + 1
            loosest = list(map(_either, loosest, state))
            if settled and going is not False and not is_used(body.inputs[0]):  # every later trip is like this one
                outline.nodes += (outline.nodes - before) * (limit - trip)
                trip = limit
        finished = going is False or trip == limit
        if not finished:
            outline.nodes = outline.nodes * limit // trip
        outline.trips = None if limit >= ENDLESS and going is not False else trip if finished else limit
        exact = finished and not outline.data_dependent and outline.trips is not None
        outline.results = [*(state if exact else loosest), *(_stacked(v, trip if exact else None) for v in scans)]
        outline.arguments = [*body.inputs[:2], *loosest] if finished or outline.stable else []
        outline.nodes //= max(limit if outline.trips is None else 1, 1)  # with no bound: the size of one trip
        return outline

    def _scan(self, node: ir.Node, inputs: Inputs) -> Outline:
        body, count = attribute(node, "body"), attribute(node, "num_scan_inputs", 0)
        values = [value for value in inputs if value is not None]
        if not isinstance(body, ir.Graph) or not 0 < count <= len(values) or len(body.outputs) != len(node.outputs):
            raise InvalidNode("its body, inputs and outputs do not match")
        outline, carried = Outline(trips=None), len(values) - count
        outline.arguments = [_like(value, value.shape) for value in values[:carried]]
        for value, axis in zip(values[carried:], attribute(node, "scan_input_axes", [0] * count)):
            if value.shape is not None and not -len(value.shape) <= axis < len(value.shape):
                raise InvalidNode(f"it scans axis {axis} of a tensor of rank {len(value.shape)}")
            dims = None if value.shape is None else [dim if isinstance(dim, int) else None for dim in value.shape]
            outline.trips = dims.pop(axis) if dims else None
            outline.arguments.append(_like(value, dims))
        results = self._run(body, outline.arguments, outline)
        axes = attribute(node, "scan_output_axes", [0] * len(results))
        outline.results = outline.arguments[:carried]
        outline.results += [_stacked(value, outline.trips, axis) for value, axis in zip(results[carried:], axes)]
        outline.static &= outline.trips is not None
        outline.nodes *= outline.trips or 1
        return outline


def outline(node: ir.Node, opset: int, budget: int) -> Outline:
    """Follow an If, Loop or Scan without data. A loop stops being followed after `budget` nodes."""
    return _DryRun(opset, budget).outline(node)

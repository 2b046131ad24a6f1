"""Which nodes of a float model are quantized, at what precision, and what a promotion changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import U16, Encoding
from qdqsel.graph.lineage import keep, lineage
from qdqsel.graph.ops import CLAMPS, MOVERS, QDQ, names
from qdqsel.graph.qdq import real_inputs, real_outputs
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import is_constant, is_float, only_consumer, op_of, operand
from qdqsel.graph.work import multiplications, size_of
from qdqsel.htp.bounds import Observed
from qdqsel.htp.encoder import choose
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.htp.precision import Precision
from qdqsel.htp.table import EncodingTable, Entry, apply
from qdqsel.htp.weights import INT8_WEIGHTS, INT16_WEIGHTS, gains_by_wide
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.policy.decision import FLOAT

HEADROOM = 1.5  # over the calibrated range: 16 bits can spare 0.6 of one for unseen data, and 8 bits cannot
_SUMS_PER_BYTE = 256  # the multiplications that the HTP does while memory delivers one byte, roughly
_LEAST_COST = 20_000  # bytes that take as long as any op does to start
WEIGHTS, TENSOR = "weights", "tensor"
BYTE_WEIGHTS, WIDE_WEIGHTS, WIDE, IN_FLOAT = "8-bit weights", "16-bit weights", "u16", "float"
_INDEX_ARITHMETIC = MOVERS | names("Add Sub Mul Div Neg Abs Floor Ceil Round Sign Clip Relu Min Max Where Concat")


class Unit(NamedTuple):
    """One source of error: an op's constants, or the rounding of a tensor. Its copies in all steps are one unit."""

    kind: str
    role: object


class Edit(NamedTuple):
    """Other contents for a product's constants, for as long as its weight has this encoding."""

    encoding: Encoding
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None


def tensor_unit(value: ir.Value) -> Unit:
    """A tensor keeps its encoding as it is moved about, and gives it to the op before a Relu or Clip."""
    while (node := value.producer()) is not None and not is_constant(value):
        feeds_clamp = node.op_type in CLAMPS and only_consumer(operand(node)) is node
        if node.op_type not in MOVERS and not feeds_clamp:
            return Unit(TENSOR, lineage(node).role)
        if is_constant(node.inputs[0]):
            return Unit(WEIGHTS, lineage(node).role)
        value = operand(node)
    return Unit(TENSOR, (value.name,))


def _pure_index_arithmetic(value: ir.Value) -> set[ir.Node]:
    """The nodes behind the value, if they only do arithmetic on inputs, integers and constants."""
    nodes, queue = set[ir.Node](), [value]
    while queue:
        node = queue.pop().producer()
        if node is None or node in nodes or (node.op_type == "Cast" and not is_float(node.inputs[0])):
            continue
        if op_of(node) not in _INDEX_ARITHMETIC:
            return set()
        nodes.add(node)
        queue += [each for _, each in real_inputs(node)]
    return nodes


def quantizable(flat: Rewritten, casts: set[str]) -> list[ir.Node]:
    """Every float op on the HTP, but for index arithmetic that ends in one of the user's `casts` or in an Equal."""
    exact: set[ir.Node] = set()
    for node in flat.model.graph:
        if node.op_type == "Equal" or (node.op_type == "Cast" and lineage(node).origin in casts):
            for _, value in real_inputs(node) if not is_float(node.outputs[0]) else ():
                behind = _pure_index_arithmetic(value)
                exact |= (
                    behind | {node}
                    if behind or value.producer() is None or op_of(value.producer()) == "Cast"
                    else set()
                )
    chosen = (node for node in flat.model.graph if flat.expected.get(node) == FLOAT and node not in exact)
    chosen = (node for node in chosen if not lineage(node).kept)
    return [node for node in chosen if node.op_type not in (*QDQ, "Cast") and not node.domain and real_inputs(node)]


@dataclass
class Plan:
    flat: ir.Model
    nodes: Sequence[ir.Node]
    ranges: Mapping[str, Observed]
    base: Precision
    method: str = "minmax"  # by which the ranges were calibrated
    edits: Mapping[str | None, Edit] = field(default_factory=dict)  # by node
    promoted: dict[Unit, str] = field(default_factory=dict)
    shares: dict[Unit, float] = field(default_factory=dict)  # of each promoted unit, in the noise that it was ranked by
    headroom: float = HEADROOM
    types: Mapping[str, np.dtype] = field(default_factory=dict)  # of the tensors that must not have the base's

    def __post_init__(self) -> None:
        self.touching: defaultdict[Unit, list[ir.Node]] = defaultdict(list)
        for node in self.nodes:
            for unit in dict.fromkeys(self._units(node)):
                self.touching[unit].append(node)

    @staticmethod
    def _units(node: ir.Node) -> Iterator[Unit]:
        yield from map(tensor_unit, real_outputs(node))
        for _, value in real_inputs(node):
            yield Unit(WEIGHTS, lineage(node).role) if is_constant(value) else tensor_unit(value)

    def owner(self, unit: Unit) -> ir.Node:
        return next((node for node in self.touching[unit] if lineage(node).role == unit.role), self.touching[unit][0])

    def describe(self, unit: Unit) -> str:
        node = self.owner(unit)
        if unit.kind == WEIGHTS:
            return f"the weights of {lineage(node).origin!r}"
        values = (value for each in self.touching[unit] for value in (*each.inputs, *each.outputs) if value)
        tensor = next(value for value in values if not is_constant(value) and tensor_unit(value) == unit)
        return f"the tensor {tensor.name!r}, at {lineage(node).origin!r}"

    def precisions(self) -> dict[str, Precision]:
        """By node. Those in float are absent."""
        chosen = {
            node.name or "": self.base._replace(
                activations=self.types.get(node.outputs[0].name or "", self.base.activations)
            )
            for node in self.nodes
        }
        for unit, level in self.promoted.items():
            for name in (node.name or "" for node in self.touching[unit] if node.name in chosen):
                if level == IN_FLOAT:
                    del chosen[name]
                elif level == BYTE_WEIGHTS:
                    chosen[name] = chosen[name]._replace(weights=INT8_WEIGHTS)
                elif level == WIDE_WEIGHTS:
                    chosen[name] = chosen[name]._replace(activations=U16, weights=INT16_WEIGHTS)
                else:
                    chosen[name] = chosen[name]._replace(activations=U16)
        return chosen

    def table(self) -> EncodingTable:
        chosen = self.precisions()
        plan = {node: chosen[node.name] for node in self.nodes if node.name in chosen}
        narrow = {value.name for node in plan if plan[node].activations != U16 for value in node.outputs}
        narrow |= {
            value.name
            for value in self.flat.graph.inputs
            for node in value.consumers()
            if node in plan and plan[node].activations != U16
        }
        ranges = {
            name: seen if name in narrow else seen._replace(interval=seen.interval.widen(self.headroom))
            for name, seen in self.ranges.items()
        }
        table = choose(plan, ranges)[0]
        for node in (node for node in plan if node.name in self.edits):
            (encoding, *arrays), name = self.edits[node.name], node.name or ""
            if table.get(operand(node, 1).name or "", Entry()).readers.get((name, 1)) == (encoding,):
                for slot, array in enumerate(arrays, 1):
                    if array is not None:
                        table[operand(node, slot).name or ""].contents[name, slot] = array
        return table

    def encoded(self, showing: Iterable[str] = ()) -> ir.Model:
        """`showing` names tensors that become further outputs, as their readers see them."""
        editor = Editor(self.flat.clone())
        graph, shown = editor.model.graph, set(showing)
        graph.outputs.extend(v for node in graph for v in node.outputs if v.name in shown and not v.is_graph_output())
        in_float = {node.name for node in self.nodes} - self.precisions().keys()
        for node in (node for node in graph if node.name in in_float):  # its neighbours' Q/DQ may make a group of it
            keep(node, FLOAT)
        apply(editor, self.table())
        simplify(editor)
        return editor.model

    def takes_wide(self, unit: Unit) -> bool:
        """Whether these weights can be promoted to 16 bits."""
        return self.base.wide_products and all(map(gains_by_wide, self.touching[unit]))

    def cost(self, unit: Unit) -> float:
        """What a promotion adds to each run, in bytes moved. Arithmetic counts as the bytes that take as long."""
        nodes = self.touching[unit]
        sums = sum(map(multiplications, nodes)) / _SUMS_PER_BYTE
        held = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
        moved = {value for value in held if is_constant(value) == (unit.kind == WEIGHTS)}
        looked_up = all(node.op_type == "Gather" for node in nodes)  # only some of a table's rows are read
        return sums + sum(map(size_of, [node.outputs[0] for node in nodes] if looked_up else moved)) + _LEAST_COST

    def fits_fp16(self, unit: Unit) -> bool:
        values = (value for node in self.touching[unit] for value in (*node.inputs, *node.outputs) if value)
        seen = (self.ranges.get(value.name or "") for value in values)
        return all(each is None or each.interval.reach * HEADROOM < FP16_MAX for each in seen)

"""Which nodes of a float model are quantized, at what precision, and what a promotion changes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import I8, U16, Encoding, Interval, constant
from qdqsel.graph.lineage import keep, lineage
from qdqsel.graph.ops import CLAMPS, MOVERS
from qdqsel.graph.qdq import real_inputs, real_outputs
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import behind, input_at, is_constant, made_by, only_consumer, operand, size_of
from qdqsel.htp.bounds import Observed
from qdqsel.htp.costs import multiplications
from qdqsel.htp.encoder import choose
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.htp.precision import Precision
from qdqsel.htp.table import EncodingTable, Entry, apply
from qdqsel.htp.weights import INT8_WEIGHTS, INT16_WEIGHTS, gains_by_wide, is_depthwise, without_low_byte
from qdqsel.policy.decision import FLOAT

HEADROOM = 1.5  # over the calibrated range: 16 bits can spare 0.6 of one for unseen data, and 8 bits cannot
_SMALL, _SMALL_HEADROOM = 128, 1.25  # in a tensor of so few values, one that is cut off ruins a sample
_TAIL_IN_8_BITS = 4  # only a tail longer than this is worth bits of so few
_DECISIVE_LOGITS = Interval(-12, 12)
_SUMS_PER_BYTE = 256  # the multiplications that the HTP does while memory delivers one byte, roughly
_LEAST_COST = 20_000  # bytes that take as long as any op does to start
WEIGHTS, TENSOR = "weights", "tensor"
BYTE_WEIGHTS, WIDE_WEIGHTS, WIDE, IN_FLOAT = "8-bit weights", "16-bit weights", "u16", "float"


class Unit(NamedTuple):
    """One source of error: an op's constants, or the rounding of a tensor. Its copies in all steps are one unit."""

    kind: str
    role: object


class Edit(NamedTuple):
    """Other contents for a product's constants, for a weight with this encoding."""

    encoding: Encoding
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None

    def suits(self, encoding: Encoding) -> bool:
        """Whether most channels have the steps that it was made for. A few move, to make room for their bias."""
        ours = self.encoding
        alike = (ours.dtype, ours.scale.shape) == (encoding.dtype, encoding.scale.shape)
        return alike and bool(np.mean(ours.scale == encoding.scale) > 0.5)


def tensor_unit(value: ir.Value) -> Unit:
    """The unit that owns a tensor's encoding. Data movement keeps it, and a Relu or Clip shares its op's."""
    while (node := value.producer()) is not None and not is_constant(value):
        feeds_clamp = node.op_type in CLAMPS and only_consumer(operand(node)) is node
        if node.op_type not in MOVERS and not feeds_clamp:
            return Unit(TENSOR, lineage(node).role)
        if is_constant(node.inputs[0]):
            return Unit(WEIGHTS, lineage(node).role)
        value = operand(node)
    return Unit(TENSOR, (value.name,))


@dataclass
class Plan:
    """A float model with all that its encodings are chosen from."""

    flat: ir.Model
    nodes: Sequence[ir.Node]
    ranges: Mapping[str, Observed]
    base: Precision
    method: str = "minmax"  # by which the ranges were calibrated
    edits: Mapping[str | None, Edit] = field(default_factory=dict)  # by node
    promoted: Mapping[Unit, str] = field(default_factory=dict)
    headroom: float = HEADROOM
    types: Mapping[str, np.dtype] = field(default_factory=dict)  # of the tensors that must not have the base's
    tails: Mapping[str, float] = field(default_factory=dict)  # the headroom that each tensor's samples ask for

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
        """The precision of each node, by name. Those in float are absent."""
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
        small = {
            value.name for node in plan for value in (*node.inputs, *node.outputs) if value and size_of(value) < _SMALL
        }
        room = dict.fromkeys(narrow, 1.0) | dict.fromkeys(narrow & small, _SMALL_HEADROOM)
        room = {name: max(factor, self.tails.get(name or "", 1) / _TAIL_IN_8_BITS) for name, factor in room.items()}
        ranges = {
            name: seen._replace(interval=seen.interval.widen(room.get(name) or self._headroom_of(name)))
            for name, seen in self.ranges.items()
        }
        for name, span in _around_final_sigmoids(self.flat):
            if name in ranges and name not in narrow:
                ranges[name] = ranges[name]._replace(interval=ranges[name].interval.join(span))
        table = choose(plan, ranges)[0]
        for node in (node for node in plan if node.name in self.edits):
            edit, name = self.edits[node.name], node.name or ""
            if any(map(edit.suits, table.get(operand(node, 1).name or "", Entry()).readers.get((name, 1), ()))):
                for slot, array in enumerate((edit.weight, edit.bias), 1):
                    if array is not None:
                        table[operand(node, slot).name or ""].contents[name, slot] = array
        for node in (node for node in plan if is_depthwise(node) and plan[node].activations == U16):
            _round_bias(node, table)
        return table

    def _headroom_of(self, name: str) -> float:
        return max(HEADROOM if self.ranges[name].is_roomy else self.headroom, self.tails.get(name, 1))

    def encoded(self, showing: Iterable[str] = ()) -> ir.Model:
        """The model with its Q/DQ nodes. The tensors in `showing` become further outputs, as their readers see them."""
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

    def is_depthwise(self, unit: Unit) -> bool:
        return unit.kind == WEIGHTS and any(map(is_depthwise, self.touching[unit]))

    def cost(self, unit: Unit) -> float:
        """What a promotion adds to each run, in bytes moved. Arithmetic counts as the bytes that take as long."""
        nodes = self.touching[unit]
        sums = sum(map(multiplications, nodes)) / _SUMS_PER_BYTE
        held = (value for node in nodes for value in (*node.inputs, *node.outputs) if value)
        moved = {value for value in held if is_constant(value) == (unit.kind == WEIGHTS)}
        return sums + sum(map(size_of, moved)) + _LEAST_COST  # a Gather too is charged for its whole table

    def reaches(self) -> dict[str, Interval]:
        """The range that each value must have room for. An input's tail is left to the check of its limits."""
        tails = {**self.tails, **{value.name or "": 1 for value in self.flat.graph.inputs}}
        return {name: each.interval.widen(max(HEADROOM, tails.get(name, 1))) for name, each in self.ranges.items()}

    @functools.cached_property
    def _beyond_fp16(self) -> set[str | None]:
        return {name for name, each in self.reaches().items() if each.reach >= FP16_MAX}

    def fits_fp16(self, unit: Unit) -> bool:
        values = (value for node in self.touching[unit] for value in (*node.inputs, *node.outputs) if value)
        return self._beyond_fp16.isdisjoint(value.name for value in values)


def _around_final_sigmoids(model: ir.Model) -> Iterator[tuple[str, Interval]]:
    """Widen the ranges around a final Sigmoid, so that an alarm which no sample raised can still go off."""
    for node in filter(None, (made_by(behind(value, MOVERS), "Sigmoid") for value in model.graph.outputs)):
        yield operand(node).name or "", _DECISIVE_LOGITS
        yield node.outputs[0].name or "", Interval(0, 1)


def _round_bias(node: ir.Node, table: EncodingTable) -> None:
    """Give a convolution with 8-bit weights the bias that the HTP would compute with, so that the CPU does too."""
    name, bias = node.name or "", input_at(node, 2)
    weight = table.get(operand(node, 1).name or "", Entry()).readers.get((name, 1))
    if bias and is_constant(bias) and weight and weight[-1].dtype == I8:
        entry = table[bias.name or ""]
        array = np.asarray(entry.contents.get((name, 2), constant(bias)))
        entry.contents[name, 2] = without_low_byte(array, entry.readers[name, 2][-1])

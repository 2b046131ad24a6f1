"""How much work a node or a model is. Budgets are counted in this, so that no result depends on the clock."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph import io
from qdqsel.graph.ops import PRODUCTS, QDQ, RECURRENT
from qdqsel.graph.values import op_of, operand, shape_of, size_of, walk

_VERY_LONG = 30  # seconds of emulation


def multiplications(node: ir.Node) -> int:
    """How many multiplications a product with static shapes does. Anything else has none that count."""
    if op_of(node) not in PRODUCTS | RECURRENT or not all(size_of(value) for value in node.inputs if value):
        return 0
    x, weight = shape_of(operand(node)), shape_of(operand(node, 1))
    if node.op_type in RECURRENT:
        return x[0] * x[1] * (math.prod(weight) + size_of(operand(node, 2)))
    return size_of(node.outputs[0]) * (math.prod(weight[1:]) if node.op_type.startswith("Conv") else x[-1])


class Work(NamedTuple):
    """What a model takes on a typical PC, in seconds. Each figure is within a few times of the real one."""

    compiling: float
    emulating: float  # one sample
    on_cpu: float  # one sample

    @property
    def fewest_on_htp(self) -> int:
        """The samples that run whatever they cost. One that takes minutes holds as much as many small ones."""
        return 2 if self.emulating < _VERY_LONG else 1


def work_of(model: ir.Model) -> Work:
    """Reckon a model's work from its nodes, its arithmetic and the data that it moves."""
    nodes = [node for node in walk(model.graph) if node.op_type not in QDQ]
    sums, weights = sum(map(multiplications, nodes)), io.weight_bytes(model)
    elements = sum(size_of(value) for node in nodes for value in node.outputs)
    return Work(
        compiling=0.3 + len(nodes) / 200 + weights / 2e7 + elements / 1e7,
        emulating=0.002 + len(nodes) / 5000 + sums / 8e8 + elements / 1e7,
        on_cpu=0.0002 + len(nodes) / 4e4 + sums / 5e10 + elements / 2e8 + weights / 4e9,
    )

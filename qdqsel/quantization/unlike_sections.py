"""Inputs and outputs that join sections of unlike size, such as boxes and scores, or an LSTM's state and its cell.

No one encoding suits such a tensor, so it is taken apart, or put together, in float.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from qdqsel.graph.encodings import U16
from qdqsel.graph.ops import RESHAPES, names
from qdqsel.graph.values import op_of, operand
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.pipeline.job import Job
from qdqsel.quantization.plan import HEADROOM, Plan
from qdqsel.runtime.feeds import Feed
from qdqsel.verify.outputs import UNLIKE, outputs_of
from qdqsel.verify.quality import sections_of

_TAKING_APART = RESHAPES | names("Transpose Slice Split Gather")


def keep_sections_apart(job: Job, plan: Plan, truth: Sequence[Feed]) -> Plan:
    """Give each section of an output its own encoding. They are joined in float, or in u16 where fp16 cannot."""
    mixing = [node for value in plan.flat.graph.inputs for node in _splitting(plan, value)]
    for output in outputs_of(plan.flat).values():
        mixing += output.mixing_nodes(sections_of([output], truth)) if output.joins else []
    largest = max((_reach(plan, value) for node in mixing for value in (operand(node), node.outputs[0])), default=0)
    if job.settings.target.fp16 and largest * HEADROOM < FP16_MAX:
        return replace(plan, nodes=[node for node in plan.nodes if node not in mixing])
    return replace(plan, types={node.outputs[0].name or "": U16 for node in mixing})


def _reach(plan: Plan, value: ir.Value) -> float:
    seen = plan.ranges.get(value.name or "")
    return seen.interval.reach if seen else 0


def _splitting(plan: Plan, value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that move an input about, until a section of it that is far smaller than the rest stands alone."""
    for node, slot in value.uses():
        if slot == 0 and op_of(node) in _TAKING_APART:
            later = [each for result in node.outputs for each in _splitting(plan, result)]
            if later or any(0 < _reach(plan, result) * UNLIKE < _reach(plan, value) for result in node.outputs):
                yield from (node, *later)

"""Caches that grow: inputs that are joined to new entries, and handed back."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.values import attribute, behind, input_at, made_by, op_of, rank_of, static_shape

_PASSING = {"Identity", "Cast"}  # an fp16 model may have float ports


class Growing(NamedTuple):
    past: ir.Value
    joint: ir.Node  # the Concat
    present: ir.Value  # the model's output

    @property
    def axis(self) -> int:
        return attribute(self.joint, "axis") % rank_of(self.past)


def growing_caches(graph: ir.Graph) -> list[Growing]:
    """The model's caches, in the order in which it extends them. The graph need not have been validated."""
    found = [each for each in (_growing(present, graph) for present in graph.outputs) if each and rank_of(each.past)]
    order = {node: n for n, node in enumerate(graph)} if found else {}
    return sorted(found, key=lambda each: order[each.joint])


def _growing(present: ir.Value, graph: ir.Graph) -> Growing | None:
    joint = made_by(behind(present, _PASSING), "Concat")
    if not (joint and len(joint.inputs) == 2 and (first := joint.inputs[0])):
        return None
    return Growing(past, joint, present) if (past := behind(first, _PASSING)) in graph.inputs else None


def fused_caches(graph: ir.Graph) -> list[ir.Node]:
    """The GroupQueryAttention nodes that take a past from the model's inputs, and hand back its present."""
    nodes = (node for node in graph if op_of(node) == "com.microsoft.GroupQueryAttention" and len(node.outputs) > 2)
    pairs = ((node, input_at(node, 3)) for node in nodes if node.outputs[1].uses() or node.outputs[1].is_graph_output())
    return [node for node, past in pairs if past and behind(past, _PASSING) in graph.inputs]


def cache_switch(graph: ir.Graph) -> ir.Node | None:
    """The If of a merged decoder: an input chooses between a first step, and one that has a past."""
    for node in (node for node in graph if op_of(node) == "If" and input_at(node, 0) in graph.inputs):
        branch = attribute(node, "then_branch")
        if isinstance(branch, ir.Graph) and any(_growing(value, graph) for value in branch.outputs):
            return node
    return None


def has_open_cache(graph: ir.Graph) -> bool:
    """Whether the model has a cache that grows, and whose length is still open."""
    return bool(cache_switch(graph)) or any(static_shape(each.past) is None for each in growing_caches(graph))

"""Caches that grow: inputs that are joined to new entries, and handed back."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.values import attribute, behind, made_by, op_of, operand, rank_of, static_shape


class Growing(NamedTuple):
    past: ir.Value
    joint: ir.Node  # the Concat
    present: ir.Value  # the model's output

    @property
    def axis(self) -> int:
        return attribute(self.joint, "axis") % rank_of(self.past)


def growing_caches(graph: ir.Graph) -> list[Growing]:
    """The model's caches, in the order in which it extends them."""
    found = []
    for present in graph.outputs:
        joint = made_by(behind(present, {"Identity"}), "Concat")
        past = behind(operand(joint), {"Identity"}) if joint and len(joint.inputs) == 2 else None
        if joint and past and past.is_graph_input() and rank_of(past):
            found.append(Growing(past, joint, present))
    order = {node: n for n, node in enumerate(graph)} if found else {}
    return sorted(found, key=lambda each: order[each.joint])


def cache_switch(graph: ir.Graph) -> ir.Node | None:
    """The If of a merged decoder: an input chooses between a first step, and one that has a past."""
    for node in (node for node in graph if op_of(node) == "If" and operand(node).is_graph_input()):
        joints = (made_by(behind(value, {"Identity"}), "Concat") for value in attribute(node, "then_branch").outputs)
        if any(joint and behind(operand(joint), {"Identity"}) in graph.inputs for joint in joints):
            return node
    return None


def has_open_cache(graph: ir.Graph) -> bool:
    """Whether the model has a cache that grows, and whose length is still open."""
    return bool(cache_switch(graph)) or any(static_shape(each.past) is None for each in growing_caches(graph))

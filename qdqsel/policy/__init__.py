"""How should a group run on a target, and why? Policy reads groups and tables, and changes nothing."""

from __future__ import annotations

from qdqsel.graph.group import Group
from qdqsel.graph.ops import CONTROL_FLOW, RECURRENT
from qdqsel.policy import control, ordinary, recurrent
from qdqsel.policy.decision import Decision
from qdqsel.policy.settings import Settings


def decide(group: Group, settings: Settings) -> Decision:
    family = control if group.op in CONTROL_FLOW else recurrent if group.op in RECURRENT else ordinary
    return family.decide(group, settings)

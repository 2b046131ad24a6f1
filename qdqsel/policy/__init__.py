"""How should a group run on a target, and why? Policy reads groups and tables, and changes nothing."""

from __future__ import annotations

from qdqsel.graph.group import Group
from qdqsel.graph.ops import CONTROL_FLOW, RECURRENT
from qdqsel.policy import by_rules, control, recurrent
from qdqsel.policy.decision import Decision
from qdqsel.policy.settings import Attempt, Settings


def decide(group: Group, settings: Settings, attempt: Attempt) -> Decision:
    family = control if group.op in CONTROL_FLOW else recurrent if group.op in RECURRENT else by_rules
    return family.decide(group, settings, attempt)

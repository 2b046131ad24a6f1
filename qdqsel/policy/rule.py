"""The form of one row of the operator tables."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from qdqsel.graph.group import Group
from qdqsel.htp.targets import Target
from qdqsel.policy.decision import CPU
from qdqsel.policy.settings import ANY

# What it returns is the match: None, False or an empty list if the rule does not hold.
Condition = Callable[[Group], Any]


class Answer(Enum):
    """What a rule does about its fault."""

    REBUILD = auto()  # from other ops
    REENCODE = auto()  # the same op, with encodings that the provider takes
    DEGRADE = auto()  # the same op, in float
    DISSOLVE = auto()  # the node disappears when its readers are rebuilt
    LEAVE = auto()  # the CPU runs it


REBUILD, REENCODE, DEGRADE, DISSOLVE, LEAVE = Answer


def always(_: object) -> bool:
    return True


class Rule(NamedTuple):
    """A row of policy: if `when` holds for one of `ops`, the stock provider does `stock`, and we answer `then`."""

    ops: str  # separated by spaces; empty for every op
    code: str
    when: Condition = always
    stock: str = CPU
    builder: str = ""  # if not the op's own, or for REENCODE the usual one
    scope: str = ANY
    detail: str = ""  # the condition, in words
    then: Answer = REBUILD
    on: Callable[[Target], bool] = always  # the chips, and versions of the provider, that have the fault
    on_request: bool = False  # this provider does not need it, and --patch applies it

    def match(self, group: Group, target: Target) -> Fault | None:
        matched = self.on(target) and self.when(group)
        return Fault(self, matched) if matched else None


class Fault(NamedTuple):
    """A rule that holds, and what it matched. A builder that has a keyword `matched` is given that."""

    rule: Rule
    matched: Any = None

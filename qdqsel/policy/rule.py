"""The form of one row of the operator tables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from qdqsel.graph.group import Group
from qdqsel.policy.decision import CPU

Test = Callable[[Group], Any]

# What a rule does about the fault, where it does not name a builder.
OWN = "own"  # the builder registered under the op's name
DEGRADE = "degrade"
REENCODE = "reencode"  # the same op, with encodings that the provider takes
LEAVE = "leave"  # the CPU runs it
DISSOLVE = "dissolve"  # the node disappears when its readers are rebuilt

# Which groups a rule is about.
ANY, QUANTIZED, UNQUANTIZED = "any", "quantized", "float"


def always(_: Group) -> bool:
    return True


def on_request(_: Group) -> bool:
    """For a patch that this provider does not need, and that --patch applies."""
    return False


class Rule(NamedTuple):
    """If `when` holds for a group of one of `ops`, the stock provider does `stock`, and we answer with `then`."""

    ops: str  # separated by spaces; empty for every op
    code: str
    when: Test = always
    stock: str = CPU
    then: str = OWN
    scope: str = ANY
    detail: str = ""

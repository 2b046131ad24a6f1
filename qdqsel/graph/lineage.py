"""What a node remembers about where it came from, so that reports speak in the user's names."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.annotations import LINEAGE

# The output added by --max-trips, true when a loop was cut short.
TRIP_LIMIT_HIT = "qdqsel_trip_limit_hit"


class Lineage(NamedTuple):
    origin: str  # the name of the user's node
    role: tuple[object, ...]  # equal for the copies of one operation in every step or trip
    guards: tuple[tuple[str, bool], ...] = ()  # boolean values, and what each must be for this node to matter
    generated: bool = False  # made by a builder, rather than copied from the user's graph
    kept: str = ""  # "float" or "cpu", if it must run there


def lineage(node: ir.Node) -> Lineage:
    return LINEAGE.get(node) or Lineage(node.name or "", (node.name,))


def set_lineage(node: ir.Node, value: Lineage | None) -> None:
    LINEAGE.set(node, value)


def keep(node: ir.Node, where: str) -> None:
    set_lineage(node, lineage(node)._replace(kept=where))

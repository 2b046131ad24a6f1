"""--keep-float and --keep-cpu: finding the nodes that the user means."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from qdqsel.errors import QdqselError, unknown
from qdqsel.graph.annotations import IMPORTED_FROM
from qdqsel.graph.lineage import keep
from qdqsel.graph.ops import QDQ
from qdqsel.graph.values import walk


def _matches(pattern: str, names: Iterable[str]) -> set[str]:
    """Match a node's name against a glob. A name also matches itself, even if it holds brackets."""
    names = set(names)
    return {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}


def mark_kept(prepared: ir.Model, users_names: Sequence[str], patterns: Mapping[str, Sequence[str]]) -> None:
    """Mark the nodes that the user keeps out.

    `patterns` are by place. Where two places claim a node, the later one has it.
    """
    for place, given in patterns.items():
        for pattern in given:
            if not (names := _matches(pattern, users_names)):
                raise QdqselError(f"--keep-{place} matches nothing. {unknown('node', pattern, users_names)}")
            working = (node for node in walk(prepared.graph) if node.op_type not in QDQ)
            if not (nodes := [node for node in working if (IMPORTED_FROM.get(node) or node.name) in names]):
                raise QdqselError(
                    f"--keep-{place} {pattern} matches only nodes that are constant, Q/DQ or folded into a neighbour, "
                    "and so do not run. Name the op that does the work."
                )
            for node in nodes:
                keep(node, place)

"""Select and decide, without building: one finding for every node of the user's model."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.annotations import DIALECTS, IMPORTED_FROM
from qdqsel.graph.encodings import scalar
from qdqsel.graph.group import REQUANTIZE
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import QDQ
from qdqsel.graph.values import attribute, op_of, walk
from qdqsel.htp.kernels import TAKEN_AS_IT_IS
from qdqsel.pipeline.dynamic_findings import with_causes
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.policy import decide
from qdqsel.policy.decision import CPU, FLOAT, INTEGER, NATIVE, OFF_INTEGERS, PLACEMENTS, PLANS, REWRITTEN
from qdqsel.policy.reasons import UNQUANTIZED, reason
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt, Settings
from qdqsel.report.findings import Finding
from qdqsel.selectors import select
from qdqsel.selectors.unfinished import unfinished


class NodeName(NamedTuple):
    name: str
    op: str


def node_list(model: ir.Model) -> list[NodeName]:
    return [NodeName(node.name or "", op_of(node)) for node in walk(model.graph)]


def _in_graph(graph: ir.Graph, settings: Settings, attempt: Attempt, parent: Finding | None) -> Iterator[Finding]:
    for node in graph:
        group = select(node)
        if group is None or lineage(node).generated:
            continue
        decision, name = decide(group, settings, attempt), node.name or ""
        members = tuple([member.name or "" for member in group.members() if member is not node])
        op = node.op_type if group.op == REQUANTIZE else group.op
        finding = Finding(
            name, op, decision.stock, decision.plan, decision.after, decision.reasons,
            decision.silently_wrong, members,
        )  # fmt: skip
        if parent is not None:
            _inherit(finding, parent)
        yield finding
        untaken = scalar(node.inputs[0]) if group.op == "If" else None
        for body in group.bodies:
            if untaken is None or body.graph is attribute(node, "then_branch" if untaken else "else_branch"):
                yield from _in_graph(body.graph, settings, attempt, finding)


def _inherit(finding: Finding, parent: Finding) -> None:
    finding.parent = parent.node
    if parent.stock in (CPU, FLOAT) and finding.stock in (INTEGER, FLOAT):
        finding.stock = parent.stock
        finding.silently_wrong &= parent.stock != CPU
    if parent.plan == CPU:
        finding.plan = finding.after = CPU
        finding.reasons = (reason("inside-control-flow"),)


def findings_for(
    prepared: ir.Model, nodes: Sequence[NodeName], settings: Settings, attempt: Attempt = FIRST_ATTEMPT
) -> list[Finding]:
    """A finding for each of `nodes`, which are the model's nodes from before it was prepared."""
    found = {finding.node: finding for finding in _in_graph(prepared.graph, settings, attempt, None)}
    folded_in = {member for finding in found.values() for member in finding.members}
    for node in unfinished(prepared.graph) if settings.stage.completing else ():
        if (row := found.get(node.name or "")) and row.after == FLOAT:
            kept = (each for each in row.reasons if each.code not in UNQUANTIZED)
            row.plan, row.after, row.reasons = REWRITTEN, INTEGER, (reason("half-quantized"), *kept)
    pieces = defaultdict(list)
    for node in walk(prepared.graph) if DIALECTS.get(prepared) else ():
        if node.name in found:
            pieces[IMPORTED_FROM.get(node)].append(found[node.name or ""])
    rows, users = [], {name for name, _ in nodes}
    for row in found.values() if pieces else ():
        row.members = tuple(member for member in row.members if member in users)
    for name, op in nodes:
        if name in pieces:
            rows += [replace(row, imported_from=(name, op)) for row in pieces[name]]
        elif name in found:
            rows.append(found[name])
        elif name not in folded_in and op in QDQ:
            rows.append(Finding(name, op, INTEGER, NATIVE, INTEGER))
        elif name not in folded_in:
            rows.append(Finding(name, op, INTEGER, REWRITTEN, INTEGER, (reason("constant-folded"),), folded=True))
    return rows


def _merge_imported(rows: Sequence[Finding]) -> list[Finding]:
    """One finding for each imported node, with the worst that becomes of its pieces."""
    merged = []
    for source, run in itertools.groupby(rows, lambda row: row.imported_from):
        pieces = list(run)
        if source is None:
            merged += pieces
            continue
        name, op = source
        reasons = (reason("imported", op=op), *(each for piece in pieces for each in piece.reasons))
        plan = max([REWRITTEN, *(piece.plan for piece in pieces)], key=PLANS.index)
        after = max((piece.after for piece in pieces), key=PLACEMENTS.index)
        stock = TAKEN_AS_IT_IS.get(op, CPU)
        members = tuple(dict.fromkeys(member for piece in pieces for member in piece.members))
        merged.append(
            Finding(
                name, op, stock, plan, after, tuple(dict.fromkeys(reasons)), False, members, parent=pieces[0].parent
            )
        )
    return merged


def in_users_terms(prepared: ir.Model, rows: Sequence[Finding], has_tail: bool) -> list[Finding]:
    """The findings by the user's own nodes, with the causes of dynamic shapes. This is how they are shown."""
    return _merge_imported(with_causes(prepared, rows, has_tail))


def record_built(findings: Sequence[Finding], rewritten: Rewritten) -> None:
    """Bring the findings' plans up to what was really built."""
    for row in findings:
        decision = rewritten.tried.get(row.node)
        if decision is None or row.folded or (row.parent and row.plan == CPU):
            continue
        setbacks = rewritten.setbacks.get(row.node, [])
        built = max([decision.plan, *(plan for plan, _ in setbacks)], key=PLANS.index)
        if built != row.plan:
            row.plan, row.after = built, OFF_INTEGERS.get(built, decision.after)
        # Q/DQ nodes that we put beside a float op are no news about the user's model.
        met = (*decision.reasons, *(each for _, each in setbacks))
        row.reasons = tuple(dict.fromkeys((*row.reasons, *(each for each in met if each.code not in UNQUANTIZED))))

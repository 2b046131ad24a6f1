"""The report on a quantized model, in terms of the float one that the user gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qdqsel.graph.lineage import lineage
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.results import Made
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, INTEGER, PLANS
from qdqsel.policy.reasons import FASTER, UNQUANTIZED, reason
from qdqsel.report.findings import Finding


def in_float_terms(made: Made, floats: Made, origins: Mapping[str | None, str], job: Job) -> Made:
    """Turn the findings on the encoded model into those on the job's own groups."""
    groups = _as_float_findings(floats.groups, made.groups, origins)
    kept = {node.name for node in job.prepared.graph if lineage(node).kept == FLOAT}
    for row in (row for row in groups if row.node in kept and row.after != CPU):  # it may be part of a fused op
        row.plan, row.after, row.reasons = DEGRADED, FLOAT, (reason("kept-in-float", op=row.op),)
    return replace(made, groups=groups, warnings=[*floats.warnings, *made.warnings])


def _as_float_findings(
    floats: Sequence[Finding], quantized: Sequence[Finding], origins: Mapping[str | None, str]
) -> list[Finding]:
    """The float model's findings, each with the worst that became of its parts once they were quantized."""
    rows = {row.node: replace(row) for row in floats}
    for row in rows.values():
        row.after = INTEGER if row.after == FLOAT else row.after
        row.reasons = tuple(each for each in row.reasons if each.code != "not-quantized")
    for part in quantized:
        row = rows.get(origins.get(part.node, ""), part)
        row.reasons += tuple(each for each in part.reasons if each.code == FASTER and each not in row.reasons)
        if part.after != INTEGER and part.op != "Cast" and row.after != CPU:
            row.after, row.plan = part.after, max(row.plan, part.plan, DEGRADED, key=PLANS.index)
            kept = (each for each in part.reasons if each.code not in UNQUANTIZED)
            row.reasons = tuple(dict.fromkeys((*row.reasons, *kept)))
    return list(rows.values())

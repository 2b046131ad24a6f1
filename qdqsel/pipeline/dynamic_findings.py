"""Findings about dynamic shapes, each counted under the input or node where its shape begins to vary."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from qdqsel.graph.annotations import IMPORTED_FROM
from qdqsel.graph.dynamism import Cause, causes, cut_after, depends_on_data, inputs_to_freeze
from qdqsel.graph.tail import tail_of
from qdqsel.graph.values import is_constant, reads
from qdqsel.policy.decision import CPU
from qdqsel.policy.reasons import SILENT_FAULTS, Reason, reason
from qdqsel.report.findings import Finding

_CODE = "dynamic-shape"


def with_causes(graph: ir.Graph, rows: Sequence[Finding], has_tail: bool) -> list[Finding]:
    if not any(each.code == _CODE for row in rows for each in row.reasons):
        return list(rows)
    following, tail = causes(graph), tail_of(graph) if has_tail else set()
    reasons = {cause: _reason(graph, cause, tail) for cause in dict.fromkeys(following.values())}
    by_name = {node.name: reasons[cause] for node, cause in following.items()}
    on_cpu = {node.name for node in tail}

    def explained(row: Finding) -> Finding:
        if row.node in on_cpu or row.parent in on_cpu:
            why = by_name.get(row.node) or by_name.get(row.parent) or reason("decides-a-shape")
            own = (each for each in row.reasons if each.code != _CODE and each.code in SILENT_FAULTS)
            return replace(row, plan=CPU, after=CPU, reasons=(why, *own))
        return replace(
            row, reasons=tuple(by_name.get(row.node, each) if each.code == _CODE else each for each in row.reasons)
        )

    return list(map(explained, rows))


def _flag(option: str, text: object) -> str:
    return f"--{option} {shlex.quote(str(text))}"


def _sizes(value: ir.Value) -> str:
    return ",".join(str(size) if isinstance(size, int) and size >= 0 else "N" for size in value.shape or ("...",))


def _reason(graph: ir.Graph, cause: Cause, tail: set[ir.Node]) -> Reason:
    generic = reason(_CODE)
    if isinstance(cause, ir.Value):
        return generic._replace(
            message=f"The input {cause.name!r} has the shape {cause.shape}, and the HTP needs static shapes.",
            remedy=f"Fix it with {_flag('shape', f'{cause.name}={_sizes(cause)}')} or --data, or use --bucket.",
        )
    where = f"{cause.op_type} {IMPORTED_FROM.get(cause) or cause.name!r}"
    if not depends_on_data(cause):
        return generic._replace(message=f"The shape that {where} gives is not known, and the HTP needs static shapes.")
    message = f"The shape that {where} gives depends on data, so it and what follows it run on the CPU."
    return generic._replace(message=message, remedy=_remedy(graph, cause, tail))


def _remedy(graph: ir.Graph, cause: ir.Node, tail: set[ir.Node]) -> str:
    if settings := inputs_to_freeze(cause):
        return f"Make it constant with {' '.join(_flag('freeze', f'{value.name}=VALUE') for value in settings)}."
    if start := cut_after(graph, cause):
        flags = f"{_flag('from', start.name)} {_flag('shape', f'{start.name}={_sizes(start)}')}"
        return f"To put the rest on the HTP too, take it as a model of its own, with {flags}."
    read = (value for node in graph if node in tail or node is cause for value in reads(node))
    ends = [v.name for v in dict.fromkeys(read) if v.producer() and not is_constant(v) and v.producer() not in tail]
    if not ends:
        return "Compute it before the model, and pad its result to one shape."
    return (
        f"That is fine for post-processing. For the static part alone: {' '.join(_flag('to', name) for name in ends)}."
    )

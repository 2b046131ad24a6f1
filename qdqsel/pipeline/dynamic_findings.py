"""Findings about dynamic shapes, each counted under the input or node where its shape begins to vary."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from qdqsel.graph.annotations import IMPORTED_FROM
from qdqsel.graph.ops import PRODUCTS, RECURRENT
from qdqsel.graph.values import is_constant, reads
from qdqsel.patterns.caches import cache_switch, has_open_cache
from qdqsel.patterns.dynamism import Cause, causes, depends_on_data, descendants, inputs_to_freeze
from qdqsel.pipeline.cut_advice import LENGTH, best_cut
from qdqsel.policy.decision import CPU, FAILS
from qdqsel.policy.reasons import SILENT_FAULTS, Reason, reason
from qdqsel.policy.tail import tail_of
from qdqsel.report.findings import Finding

_CODE = "dynamic-shape"


def with_causes(model: ir.Model, rows: Sequence[Finding], has_tail: bool) -> list[Finding]:
    if not any(each.code == _CODE for row in rows for each in row.reasons):
        return list(rows)
    graph = model.graph
    following, tail = causes(graph), tail_of(graph) if has_tail else set()
    by_data = [node for node, cause in following.items() if cause is node and depends_on_data(node)]
    reasons = {cause: _unknown_shape(cause) for cause in dict.fromkeys(following.values())}
    reasons |= dict.fromkeys(by_data, _shaped_by_data(model, by_data, tail)) if by_data else {}
    if has_open_cache(graph):
        cache = reason(_CODE)._replace(message="This is a cache that grows.", remedy="Pass --cache-length N.")
        reasons |= {cause: cache for cause in reasons if isinstance(cause, ir.Value) or cause is cache_switch(graph)}
    by_name = {node.name: reasons[cause] for node, cause in following.items()}
    on_cpu = {node.name for node in tail}

    def explained(row: Finding) -> Finding:
        if row.node in on_cpu or row.parent in on_cpu:
            why = by_name.get(row.node) or by_name.get(row.parent) or reason("decides-a-shape")
            own = (
                each
                for each in row.reasons
                if each.code in SILENT_FAULTS or (row.stock == FAILS and each.code != _CODE)
            )
            return replace(row, plan=CPU, after=CPU, reasons=(why, *own))
        return replace(
            row, reasons=tuple(by_name.get(row.node, each) if each.code == _CODE else each for each in row.reasons)
        )

    return list(map(explained, rows))


def _flag(option: str, text: object) -> str:
    return f"--{option} {shlex.quote(str(text))}"


def _sizes(shape: Iterable[object] | None) -> str:
    return ",".join(str(size) if isinstance(size, int) and size >= 0 else "N" for size in shape or ("...",))


def _named(node: ir.Node) -> str:
    return f"{node.op_type} {IMPORTED_FROM.get(node) or node.name!r}"


def _unknown_shape(cause: Cause) -> Reason:
    if isinstance(cause, ir.Node):
        return reason(_CODE)._replace(message=f"The shape that {_named(cause)} gives is not known, and must be static.")
    return reason(_CODE)._replace(
        message=f"The input {cause.name!r} has the shape {cause.shape}, and the HTP needs static shapes.",
        remedy=f"Fix it with {_flag('shape', f'{cause.name}={_sizes(cause.shape)}')} or --data, or use --bucket.",
    )


def _shaped_by_data(model: ir.Model, roots: Sequence[ir.Node], tail: set[ir.Node]) -> Reason:
    """All are counted under the first."""
    message = f"From {_named(roots[0])} on, shapes depend on data, and the HTP needs static shapes."
    return reason(_CODE)._replace(message=message, remedy=_remedy(model, roots, tail))


def _remedy(model: ir.Model, roots: Sequence[ir.Node], tail: set[ir.Node]) -> str:
    if settings := inputs_to_freeze(roots):
        return f"Make it constant with {' '.join(_flag('freeze', f'{value.name}=VALUE') for value in settings)}."
    if cut := best_cut(model, roots):
        flags = (
            f"{_flag('from', name)} {_flag('shape', f'{name}={_sizes(shape)}')}" for name, shape in cut.starts.items()
        )
        return (
            f"The part after it holds {cut.share:.0%} of the multiplications, at a length of {LENGTH}. "
            f"Take it as a model of its own, with {' '.join(flags)}."
        )
    graph = model.graph
    later = tail or {*roots, *descendants(graph, (value for node in roots for value in node.outputs))}
    read = (value for node in graph if node in later for value in reads(node))
    ends = [v.name for v in dict.fromkeys(read) if v.producer() and not is_constant(v) and v.producer() not in later]
    if not ends:
        return "Compute it before the model, and pad its result to one shape."
    is_light = not any(node.op_type in PRODUCTS | RECURRENT for node in later)
    verdict = "That is fine for post-processing." if is_light else "The products after it run on the CPU."
    return f"{verdict} For the static part alone: {' '.join(_flag('to', name) for name in ends)}."

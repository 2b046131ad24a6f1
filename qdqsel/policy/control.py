"""Deciding for If, Loop and Scan: flatten in integers, flatten in float, or leave the construct to the CPU."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from qdqsel.graph.annotations import IS_BODY
from qdqsel.graph.group import Group
from qdqsel.graph.ops import QDQ, RANDOM
from qdqsel.graph.trips import Outline, outline
from qdqsel.graph.values import is_float, op_of, static_shape, walk
from qdqsel.htp.pinning import PINNED
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, INTEGER, REWRITTEN, Decision, Path, first_open
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.settings import Attempt, Settings


def _inner_nodes(group: Group) -> list[ir.Node]:
    return [node for body in group.bodies for node in walk(body.graph)]


def _trips(group: Group, found: Outline, settings: Settings) -> int | None:
    """--max-trips bounds a loop that data ends. Its alarm is a graph output, so the loop must be in the main graph."""
    graph = group.node.graph
    may_cut = group.op == "Loop" and found.data_dependent and graph is not None and not IS_BODY.get(graph)
    if settings.max_trips is None or not may_cut:
        return found.trips
    return settings.max_trips if found.trips is None else min(found.trips, settings.max_trips)


def _obstacles(group: Group, found: Outline, trips: int | None, nodes: int, settings: Settings) -> Iterator[Reason]:
    inner = _inner_nodes(group)
    values = [port.value for port in group.ports] + [value for node in inner for value in node.outputs]
    if any(value.type is not None and not isinstance(value.type, ir.TensorType) for value in values):
        yield reason("sequence-type")
    elif not found.stable and found.data_dependent:
        yield reason("shapes-differ")
    elif not found.static or any(static_shape(port.value) is None for port in group.inputs if port):
        yield reason("dynamic-shape")
    for op in dict.fromkeys(map(op_of, inner)):
        if op in RANDOM or ("." in op and found.data_dependent):
            yield reason("impure-body", op=op)
    if group.op == "Loop" and found.data_dependent and any(group.outputs[len(group.inputs) - 2 :]):
        yield reason("data-dependent-length")
    if trips is None and group.op == "Loop":
        yield reason("unbounded-loop", detail="this loop")
    if found.data_dependent and not found.ends and settings.max_trips is None:
        yield reason("unbounded-loop", detail="a loop inside it")
    if nodes > settings.node_budget:
        yield reason("node-budget", nodes=nodes, budget=settings.node_budget)


def _stock(group: Group) -> str:
    if group.op != "If":
        return CPU
    if group.is_constant(0):  # ONNX Runtime inlines the branch itself
        return INTEGER if group.quantized else FLOAT
    simple = len(group.outputs) == 1 and static_shape(group.result) is not None
    inner = (op_of(node) for node in _inner_nodes(group))
    return FLOAT if simple and not {"Loop", "Scan"}.intersection(inner) else CPU


def _has_float_body(group: Group) -> bool:
    inner = _inner_nodes(group)
    computes = any(is_float(value) for node in inner if node.op_type != "Identity" for value in node.outputs)
    return computes and not any(node.op_type in QDQ for node in inner)


def decide(group: Group, settings: Settings, attempt: Attempt) -> Decision:
    if PINNED in group.node.metadata_props:
        return Decision(CPU, CPU, CPU)
    stock, reasons = _stock(group), [reason("control-flow", op=group.op)]
    if group.op == "If" and group.is_constant(0):
        return first_open(
            group, settings, attempt, [Path(REWRITTEN, "If"), Path(CPU)], stock, [reason("constant-folded")]
        )
    found = outline(group.node, settings.opset, settings.node_budget)
    trips = _trips(group, found, settings)
    nodes = found.nodes * (trips or 0) // (found.trips or 1)
    against = list(_obstacles(group, found, trips, nodes, settings))
    notes = [reason("runs-everything", detail="both branches" if group.op == "If" else f"{trips} trips", nodes=nodes)]
    options: dict[str, object] = {}
    if group.op == "Loop":
        options = {"trips": trips, "cut_short": trips != found.trips}
        notes += [reason("trip-limit", trips=trips)] * (trips != found.trips)
    ruled_out = [reason("policy", policy="float")] if group.quantized and settings.policy == "float" else []
    ruled_out += [reason("body-not-quantized")] if group.quantized and _has_float_body(group) else []
    paths = [Path(REWRITTEN, group.op, against + ruled_out, notes, options)]
    paths += [Path(DEGRADED, group.op, against, notes, options)] * group.quantized
    return first_open(group, settings, attempt, [*paths, Path(CPU)], stock, reasons)

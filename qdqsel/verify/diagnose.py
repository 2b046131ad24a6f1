"""Finding the first group at which things go wrong."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.files import make_folder, staged
from qdqsel.graph import io
from qdqsel.graph.group import Group
from qdqsel.graph.ops import DEQUANTIZE, QDQ
from qdqsel.graph.parts import part, showing
from qdqsel.graph.values import fed_inputs, is_constant, is_used, op_of
from qdqsel.runtime.backend import ask
from qdqsel.runtime.cpu import CpuError, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed
from qdqsel.selectors import select
from qdqsel.verify.accuracy import Judge, OutputError

_CLEARLY_OFF = 5  # times the tolerance, for a value inside the graph, where rounding steps can be coarse


def groups_of(model: ir.Model) -> list[Group]:
    return [group for node in model.graph if (group := select(node)) and not all(map(is_constant, node.outputs))]


def _with_conversions(groups: Sequence[Group]) -> list[ir.Node]:
    """The groups' nodes, with the Q before each DQ and the DQs after each Q, so that the part speaks in floats."""
    nodes = dict.fromkeys(node for group in groups for node in group.members() if node.graph is group.node.graph)
    for node in list(nodes):
        near = node.predecessors() if node.op_type == DEQUANTIZE else node.successors() if node.op_type in QDQ else ()
        nodes.update(dict.fromkeys(each for each in near if each.op_type in QDQ and each.graph is node.graph))
    return list(nodes)


def _inputs_for(model: ir.Model, piece: ir.Model, feeds: Sequence[Feed]) -> list[Feed]:
    names = [value.name or "" for value in fed_inputs(piece.graph)]
    at_hand = all(name in feed for feed in feeds for name in names)
    return [{name: seen[name] for name in names} for seen in (feeds if at_hand else watch(model, names, feeds, {}))]


def faulty_stretch(model: ir.Model, soc_model: int | None, feeds: Sequence[Feed], tolerance: float) -> list[ir.Node]:
    """The shortest run of ops that goes wrong on the HTP, of those that end first. With no feeds, only loading counts.

    It is longer than one op if the provider fuses them wrongly, or if the last only magnifies the first one's error.
    """
    groups = groups_of(model)

    def goes_wrong(first: int, last: int) -> bool:
        piece = part(model, _with_conversions(groups[first : last + 1]))
        inputs = _inputs_for(model, piece, feeds)
        outcome = ask(piece, soc_model, inputs)
        if outcome.failure or not feeds:
            return bool(outcome.failure)
        return not all(each.passed for each in Judge(piece, inputs).compare(outcome.outputs, tolerance))

    with progress.step("Looking for the first group that goes wrong"):
        last = first = bisect.bisect_left(range(len(groups) - 1), True, key=lambda last: goes_wrong(0, last))
        if last and not goes_wrong(last, last):
            first = bisect.bisect_left(range(1, last), True, key=lambda first: not goes_wrong(first, last))
    return [group.node for group in groups[first : last + 1]]


def results_of(group: Group) -> list[str]:
    """The names under which the group's outputs can be seen as real numbers."""
    names = []
    for port in filter(None, group.outputs):
        readers = (reader for quantize in port.boundary for reader in quantize.successors())
        dequantize = next(
            (each for each in readers if op_of(each) == DEQUANTIZE and each.graph is group.node.graph), None
        )
        value = dequantize.outputs[0] if dequantize else port.boundary[0].outputs[0] if port.boundary else port.value
        if isinstance(value.type, ir.TensorType) and is_used(value):
            names.append(value.name or "")
    return names


def first_fault_on_cpu(before: ir.Model, after: ir.Model, feeds: Sequence[Feed], tolerance: float) -> ir.Node | None:
    """The first of the user's groups whose result, found by name in the rewritten model, has changed."""
    kept = {value.name for node in after.graph for value in node.outputs}
    owners = {name: group.node for group in groups_of(before) for name in results_of(group) if name in kept}
    try:
        got = run_on_cpu(showing(after, owners, only=True), feeds)
        errors = Judge(showing(before, owners, only=True), feeds).compare(got, tolerance)
    except CpuError:
        return None
    failed = [each for each in errors if not each.passed]
    clear = [each for each in failed if each.error > _CLEARLY_OFF * tolerance]
    return owners[(clear or failed)[0].name] if failed else None


def errors_along(
    model: ir.Model, soc_model: int | None, feeds: Sequence[Feed], tolerance: float
) -> dict[str, OutputError]:
    """Each group's worst output on the HTP, with the error of all before it included. Empty if it cannot run."""
    owners = {name: group.node.name or "" for group in groups_of(model) for name in results_of(group)}
    if not owners:
        return {}
    shown = showing(model, owners, only=True)
    outcome = ask(shown, soc_model, feeds)
    errors = [] if outcome.failure else Judge(shown, feeds).compare(outcome.outputs, tolerance)
    return {owners[each.name]: each for each in sorted(errors, key=lambda each: (not each.passed, each.error))}


def save_reproducer(model: ir.Model, node: ir.Node, feeds: Sequence[Feed], folder: Path, stem: str) -> Path:
    """The one group, and the inputs that it had."""
    piece = part(model, _with_conversions([group for group in groups_of(model) if group.node is node]))
    inputs = _inputs_for(model, piece, feeds)
    path = make_folder(folder) / f"{stem}.onnx"
    with staged(path) as draft:
        io.write(piece, draft)
        np.savez(draft.with_suffix(".npz"), **{name: np.stack([feed[name] for feed in inputs]) for name in inputs[0]})  # type: ignore[arg-type]
    return path

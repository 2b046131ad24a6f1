"""Finding the groups at which things go wrong, in few runs of the backend."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.files import make_folder
from qdqsel.graph import io
from qdqsel.graph.excerpts import excerpt, sever, showing
from qdqsel.graph.group import Group
from qdqsel.graph.ops import DEQUANTIZE, QDQ
from qdqsel.graph.values import attributes, fed_inputs, is_constant, is_used, op_of, static_shape
from qdqsel.htp.costs import work_of
from qdqsel.runtime.cpu import CpuError, run_on_cpu, watch
from qdqsel.runtime.feeds import Feed
from qdqsel.selectors import select
from qdqsel.verify.accuracy import CLEARLY_OFF, NOISE_FACTOR, Judge, OutputError
from qdqsel.verify.bench import Bench
from qdqsel.writing import staged

SEGMENT = 12  # groups. A fault that needs several fused seldom straddles a cut, and a segment runs in a moment
_LONGEST_FUSION = 3  # ops. A longer stretch goes wrong only by adding up its rounding
_MOST_SEARCHED = 3  # segments, in one attempt
_SEARCH_WORK = 5  # for the samples of one run


class Fault(NamedTuple):
    stretch: list[ir.Node]  # the shortest run of ops that goes wrong
    error: float  # of that run alone; infinite if it does not load


def groups_of(model: ir.Model) -> list[Group]:
    return [group for node in model.graph if (group := select(node)) and not all(map(is_constant, node.outputs))]


def with_conversions(groups: Sequence[Group]) -> list[ir.Node]:
    """The groups' nodes, with the Q before each DQ and the DQs after each Q, so that the part speaks in floats."""
    nodes = dict.fromkeys(node for group in groups for node in group.members() if node.graph is group.node.graph)
    for node in list(nodes):
        near = node.predecessors() if node.op_type == DEQUANTIZE else node.successors() if node.op_type in QDQ else ()
        nodes.update(dict.fromkeys(each for each in near if each.op_type in QDQ and each.graph is node.graph))
    return list(nodes)


def inputs_for(model: ir.Model, piece: ir.Model, feeds: Sequence[Feed]) -> list[Feed]:
    names = [value.name or "" for value in fed_inputs(piece.graph)]
    at_hand = all(name in feed for feed in feeds for name in names)
    return [{name: seen[name] for name in names} for seen in (feeds if at_hand else watch(model, names, feeds, {}))]


def few(suspects: Sequence[Feed], model: ir.Model) -> list[Feed]:
    """The first of the suspects: as many as each run of a search can afford."""
    return list(suspects[: max(int(_SEARCH_WORK / work_of(model).emulating), 1)])


def find_faults(bench: Bench, model: ir.Model, feeds: Sequence[Feed], tolerance: float) -> list[Fault]:
    """The stretches that go wrong, the worst first. With no feeds, only loading counts.

    None is found if the error only adds up over a deep model.
    """
    groups = groups_of(model)
    with progress.step("Looking for the groups that go wrong"):
        if len(groups) <= 2 * SEGMENT or not feeds:
            return [_shortest(bench, model, groups, feeds, tolerance)]
        found: list[Fault] = []
        for segment in _faulty_segments(bench, model, groups, feeds, tolerance):
            known = {likeness(group) for fault in found for group in groups if group.node is fault.stretch[-1]}
            if len(found) < _MOST_SEARCHED and known.isdisjoint(map(likeness, segment)):
                found.append(_shortest(bench, model, segment, feeds, tolerance))
        return found


def is_rounding(fault: Fault, groups: Mapping[ir.Node, Group], tolerance: float) -> bool:
    """Whether it is only the HTP's ordinary error adding up, so that moving one op would cost more than it helps."""
    deep, many = len(groups) > 2 * SEGMENT, len(fault.stretch) > _LONGEST_FUSION
    if all(groups[node].precision == "float" for node in fault.stretch):
        return (deep or many) and fault.error <= CLEARLY_OFF * tolerance
    return many and fault.error <= (CLEARLY_OFF if deep else NOISE_FACTOR) * tolerance


def likeness(group: Group) -> tuple[object, ...]:
    """Equal for groups that get the same kernel, and so the same faults."""
    operands = (port and (static_shape(port.value), port.encoding and port.encoding.dtype) for port in group.inputs)
    return group.op, group.precision, repr(sorted(attributes(group.node).items())), *operands


def _faulty_segments(
    bench: Bench, model: ir.Model, groups: Sequence[Group], feeds: Sequence[Feed], tolerance: float
) -> list[Sequence[Group]]:
    """All segments run side by side, each on the inputs that the CPU gives it. A second run cuts at other places."""
    for offset in (0, SEGMENT // 2):
        segments = [groups[max(start, 0) : start + SEGMENT] for start in range(-offset, len(groups), SEGMENT)]
        failing = _failing_side_by_side(bench, model, segments, feeds, tolerance)
        if failing is None:
            return [groups]
        if failing:
            return [segments[n] for n in failing]
    return []


def wrong_alone(
    bench: Bench, model: ir.Model, names: Container[str], feeds: Sequence[Feed], tolerance: float
) -> set[str]:
    """Those of the named groups that go wrong by themselves, on the inputs that the CPU gives them."""
    runs = itertools.groupby(groups_of(model), lambda group: group.node.name if group.node.name in names else None)
    segments = [list(groups) for _, groups in runs]
    if not any(each[0].node.name in names for each in segments):
        return set()
    failing = (
        segments[n][0].node.name or "" for n in _failing_side_by_side(bench, model, segments, feeds, tolerance) or ()
    )
    return {name for name in failing if name in names}


def _failing_side_by_side(
    bench: Bench, model: ir.Model, segments: Sequence[Sequence[Group]], feeds: Sequence[Feed], tolerance: float
) -> list[int] | None:
    """The segments that fail, the worst first. None if the provider does not take some tensor as an input or output."""
    apart = sever(model, [[node for group in segment for node in group.members()] for segment in segments])
    seen = watch(model, apart.sources.values(), feeds, {})
    inputs = [
        feed | {name: values[source] for name, source in apart.sources.items()} for feed, values in zip(feeds, seen)
    ]
    bench.budget.check()
    outcome = bench.run(apart.model, inputs)
    if outcome.failure:
        return None
    errors = Judge(apart.model, inputs).compare(outcome.outputs, tolerance)
    failing = sorted((each for each in errors if not each.passed), key=lambda each: -each.error)
    return list(dict.fromkeys(apart.segment_of[each.name] for each in failing))


def _shortest(bench: Bench, model: ir.Model, groups: Sequence[Group], feeds: Sequence[Feed], tolerance: float) -> Fault:
    """The shortest run of ops that goes wrong, of those that end first.

    It is longer than one op if the provider fuses them wrongly, or if the last only magnifies the first one's error.
    """
    whole = excerpt(model, with_conversions(groups))
    feeds, originals, groups = inputs_for(model, whole, feeds), {g.node.name: g.node for g in groups}, groups_of(whole)

    @functools.cache
    def error(first: int, last: int) -> float:
        """Zero if it passes."""
        bench.budget.check()
        piece = excerpt(whole, with_conversions(groups[first : last + 1]))
        inputs = inputs_for(whole, piece, feeds)
        outcome = bench.run(piece, inputs)
        if outcome.failure or not feeds:
            return math.inf if outcome.failure else 0
        errors = Judge(piece, inputs).compare(outcome.outputs, tolerance)
        return max((each.error for each in errors if not each.passed), default=0)

    last = first = bisect.bisect_left(range(len(groups) - 1), True, key=lambda last: error(0, last) > 0)
    if last and not error(last, last):
        first = bisect.bisect_left(range(1, last), True, key=lambda first: not error(first, last))
    stretch = [originals[group.node.name] for group in groups[first : last + 1] if group.node.name in originals]
    return Fault(stretch or list(originals.values())[-1:], error(first, last) if groups else math.inf)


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
    clear = [each for each in failed if each.error > CLEARLY_OFF * tolerance]
    return owners[(clear or failed)[0].name] if failed else None


def errors_along(bench: Bench, model: ir.Model, feeds: Sequence[Feed], tolerance: float) -> dict[str, OutputError]:
    """Each group's worst output on the HTP, with the error of all before it included. Empty if it cannot run."""
    owners = {name: group.node.name or "" for group in groups_of(model) for name in results_of(group)}
    if not owners:
        return {}
    shown = showing(model, owners, only=True)
    outcome = bench.run(shown, feeds)
    errors = [] if outcome.failure else Judge(shown, feeds).compare(outcome.outputs, tolerance)
    return {owners[each.name]: each for each in sorted(errors, key=lambda each: (not each.passed, each.error))}


def first_fault_on_htp(bench: Bench, model: ir.Model, feeds: Sequence[Feed], tolerance: float) -> ir.Node | None:
    """The first node that is wrong on the HTP. It takes one run, so it cannot tell a fault from magnified noise."""
    errors = errors_along(bench, model, feeds, tolerance)
    ranked = [(node, errors[node.name]) for node in model.graph if node.name in errors]
    failed = next((node for node, error in ranked if not error.passed), None)
    return failed or next((node for node, error in ranked if error.error > tolerance), None)


def save_reproducer(model: ir.Model, node: ir.Node, feeds: Sequence[Feed], path: Path) -> None:
    """Save one group as a model, with the inputs that it had."""
    piece = excerpt(model, with_conversions([group for group in groups_of(model) if group.node is node]))
    inputs = inputs_for(model, piece, feeds)
    make_folder(path.parent)
    with staged(path) as draft:
        io.write(piece, draft)
        np.savez(draft.with_suffix(".npz"), **{name: np.stack([feed[name] for feed in inputs]) for name in inputs[0]})  # type: ignore[arg-type]

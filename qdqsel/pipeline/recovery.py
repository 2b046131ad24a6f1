"""What to try next, when the gates are not content with an attempt."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import lineage
from qdqsel.graph.values import bodies
from qdqsel.htp.pinning import PINNED
from qdqsel.passes import REWRITES
from qdqsel.passes.interface import Failure
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.policy.by_rules import refinements
from qdqsel.policy.decision import CPU, DEGRADED, NATIVE, REWRITTEN
from qdqsel.policy.reasons import reason
from qdqsel.policy.settings import Attempt, Settings
from qdqsel.progress import log
from qdqsel.report.wording import some
from qdqsel.runtime.backend import try_tiny_model
from qdqsel.selectors import select
from qdqsel.verify import diagnose, gates
from qdqsel.verify.accuracy import CLEARLY_OFF
from qdqsel.verify.bench import MANY_SAMPLES, Bench, Budget

_FEW_ELEMENTS = 0.05  # rounding through fp16 moves 2% of the inputs; more than this has another cause
_COSTLY = {"fused-gelu"}  # refinements that can double a model's time, and so wait until the others have been tried
_NO_PROGRESS = "No progress is being made: no single group's next path mends it."
_REPRODUCER_HINT = " --reproducer DIR saves the group for a bug report."


class Recovery(NamedTuple):
    attempt: Attempt | None  # the next one
    dead_end: str = _NO_PROGRESS  # what to say if there is none


def has_strays(rewritten: Rewritten, verdict: gates.GateResults) -> bool:
    """Whether a few elements lie well off the original's, as they do from the way that the HTP rounds u8 inputs."""
    return any(decision.builder for decision in rewritten.tried.values()) and any(
        each.error_vs_qdq > 2 * verdict.tolerance and each.differing < _FEW_ELEMENTS for each in verdict.errors
    )


def recover(
    job: Job,
    bench: Bench,
    rewritten: Rewritten,
    attempt: Attempt,
    verdict: gates.GateResults,
    reproducer: Path | None = None,
) -> Recovery:
    """Apply the refinements that may help, the cheap ones first.

    Failing that, close the path of each group at fault, and of its like.
    """
    gate = verdict.failed
    assert gate is not None
    if gate.name == gates.PLACEMENT and verdict.outcome.types_unknown and not verdict.misplaced:
        return Recovery(None, "Check the space and rights of the temporary folder, or set TMPDIR to another.")
    if gate.name == gates.PLACEMENT and not verdict.outcome.partitions:
        _check_backend(job.settings.target.soc_model)
    feeds = verdict.feeds if job.state else [*verdict.feeds, *verdict.suspects[:1]]
    failure = Failure(rewritten.model, rewritten.expected, gate.name == gates.ON_HTP, feeds, job.state)
    for each in (each for each in REWRITES if failure.is_wrong_on_htp and each.name not in attempt.passes):
        attempt = attempt.with_setting(each.name, setting := each.mend(failure))
        if setting is not None:
            return Recovery(attempt)
    if fresh := _refinements(rewritten, job.settings, gate.name) - attempt.refinements:
        return Recovery(replace(attempt, refinements=attempt.refinements | (fresh - _COSTLY or fresh)))
    culprits = _culprits(job, bench, rewritten, verdict)
    origins = dict.fromkeys(lineage(node).origin for node in culprits)
    for each in (each for each in reversed(REWRITES) if each.name in rewritten.changed_by):
        blamed = not origins.keys().isdisjoint(rewritten.changed_by[each.name])
        if (setting := each.remedy(failure._replace(blamed=blamed), attempt.passes.get(each.name))) is not None:
            return Recovery(attempt.with_setting(each.name, setting))
    if not culprits and verdict.could_be_spread():
        return Recovery(replace(attempt, error_is_spread=True))
    if reproducer is not None and culprits and culprits[0].graph is rewritten.model.graph:
        diagnose.save_reproducer(rewritten.model, culprits[0], verdict.feeds, reproducer)
    paths = [(origin, rewritten.tried[origin].plan) for origin in origins if origin in rewritten.tried]
    if not paths:
        at_fault = list(origins or dict.fromkeys(origin for origin, _ in attempt.failed))
        return Recovery(None, f"{_NO_PROGRESS}{f' The fault was traced to {some(at_fault)}.' if at_fault else ''}")
    hint = _REPRODUCER_HINT if reproducer is None else ""
    # What was meant for the CPU can still be pinned there, if it is a construct or the provider took it after all.
    taken = verdict.outcome.partition_of
    pinnable = {lineage(node).origin for node in culprits if bodies(node) or node.name in taken}
    closed = {
        (origin, plan): reason("diverged", path=plan, detail=f"{gate.name}, {gate.detail}{verdict.outcome.seen}")
        for origin, plan in paths
        if (plan != CPU or origin in pinnable) and (origin, plan) not in attempt.failed
    }
    if closed:
        log.debug("Closing the paths %s", list(closed))
        stuck = f"The fault is at {some([repr(origin) for origin, _ in closed])}, and no path tried has mended it."
        return Recovery(replace(attempt, failed={**attempt.failed, **closed}), stuck + hint)
    if gate.name == gates.ON_CPU:
        return Recovery(None, f"Every patch for {paths[0][0]!r} would change the model's meaning.{hint}")
    return Recovery(None, f"No patch exists for {paths[0][0]!r}: its last path, the CPU, fails too.{hint}")


@functools.cache
def _check_backend(soc_model: int | None) -> None:
    if failure := try_tiny_model(soc_model).failure:
        raise QdqselError(
            f"The backend cannot run even a tiny model here: {failure.rstrip('.')}. This is no fault of your model. "
            "Run `qdqsel doctor`, or skip the gates with --no-verify."
        )


def broken_node(bench: Bench, rewritten: Rewritten, verdict: gates.GateResults) -> str | None:
    """The user's node at which the first broken stress sample begins to go wrong."""
    broken, tolerance = verdict.breaks[0], verdict.tolerance
    if broken.gate == gates.ON_CPU:
        node = diagnose.first_fault_on_cpu(bench.prepared, rewritten.model, [broken.sample.feed], tolerance)
    else:
        bench = replace(bench, budget=Budget())  # the warning is owed, whatever time is left
        node = diagnose.first_fault_on_htp(bench, rewritten.model, [broken.sample.feed], CLEARLY_OFF * tolerance)
    return None if node is None else lineage(node).origin


def _refinements(rewritten: Rewritten, settings: Settings, gate: str) -> set[str]:
    """The refinements that may mend this gate: any for an answer, and only a lower rank for a placement."""
    groups = filter(None, map(select, rewritten.expected))
    offered = {fault.rule.code for group in groups for fault in refinements(group, settings)}
    return {gates.ON_HTP: offered, gates.PLACEMENT: offered & {"rank-5"}}.get(gate, set())


def _culprits(job: Job, bench: Bench, rewritten: Rewritten, verdict: gates.GateResults) -> list[ir.Node]:
    assert verdict.failed is not None
    gate = verdict.failed.name
    if gate == gates.CHECKER and (fault := gates.checker_fault(job.prepared).text):
        raise QdqselError(f"{job.label} is not valid ONNX: {fault}. Export it again.")
    if any(each.undefined for each in verdict.errors) and not job.samples:
        raise QdqselError("The model gives NaN or infinity on made-up samples. Pass real ones with --data.")
    if verdict.misplaced:
        constructs = [node for node in rewritten.model.graph if bodies(node)]
        if constructs and not verdict.outcome.partitions:  # the provider gave up on the whole model
            return [node for node in constructs if PINNED not in node.metadata_props]
        return list(verdict.misplaced)
    if gate in (gates.CHECKER, gates.ON_CPU):
        named = [node for node in rewritten.model.graph if node.name in verdict.named]
        if named or gate == gates.CHECKER:
            return named[:1]
        node = diagnose.first_fault_on_cpu(
            job.prepared, rewritten.model, verdict.suspects[:MANY_SAMPLES], verdict.tolerance
        )
        return [] if node is None else [_nearest_rebuilt(node, rewritten)]
    loads = bool(verdict.outcome.placements)  # if not, the search needs no samples
    feeds = diagnose.few(verdict.suspects, rewritten.model) if loads else []
    faults = diagnose.find_faults(bench, rewritten.model, feeds, verdict.tolerance)
    groups = {group.node: group for group in diagnose.groups_of(rewritten.model)}
    if verdict.could_be_spread():
        faults = [fault for fault in faults if not diagnose.is_rounding(fault, groups, verdict.tolerance)]
    speedups = {origin for origin, decision in rewritten.tried.items() if decision.is_speedup}
    hastened = [node for fault in faults for node in fault.stretch if lineage(node).origin in speedups]
    if hastened and not loads:
        return hastened  # the user's own form may load, and costs less than any fallback
    blamed = [node for fault in faults for node in _to_blame(fault.stretch, rewritten)]
    kinds = {diagnose.likeness(groups[node]) for node in blamed if not _depends_on_values(groups[node])}
    return [*blamed, *(node for node, group in groups.items() if kinds and diagnose.likeness(group) in kinds)]


def _depends_on_values(group: Group) -> bool:
    """Whether a fault says nothing about like groups, as with a float op, which mostly fails by overflow."""
    return group.precision == "float"


def _nearest_rebuilt(node: ir.Node, rewritten: Rewritten) -> ir.Node:
    """The nearest node upstream that a builder made. On the CPU, any other only passes a change on."""
    queue, seen = [node], {node}
    for each in queue:
        decision = rewritten.tried.get(lineage(each).origin)
        if decision and decision.builder and decision.plan in (NATIVE, REWRITTEN):
            return each
        queue += [earlier for earlier in each.predecessors() if earlier not in seen]
        seen.update(each.predecessors())
    return node


def _to_blame(stretch: list[ir.Node], rewritten: Rewritten) -> list[ir.Node]:
    """The last op, until it has left its integer paths. If the fault outlasts them, it comes from further up."""
    decisions = [rewritten.tried.get(lineage(node).origin) for node in stretch]
    on_htp = [node for node, decision in zip(stretch, decisions) if decision and decision.plan != CPU]
    exhausted = bool(decisions) and decisions[-1] is not None and decisions[-1].plan in (DEGRADED, CPU)
    return (exhausted and on_htp[:1]) or stretch[-1:]

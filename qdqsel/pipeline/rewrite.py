"""Select, decide and build, until nothing changes. What a builder emits is judged like any other node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from qdqsel import limits
from qdqsel.builders import build
from qdqsel.errors import InternalError, gist
from qdqsel.graph.annotations import DIALECTS, HAS_USERS_NAME
from qdqsel.graph.editing import Editor, detach, remove_dead
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import U16
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import TRIP_LIMIT_HIT, lineage
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import bodies, is_used, reads, walk
from qdqsel.htp.bounds import Observed
from qdqsel.htp.encoder import choose
from qdqsel.htp.kernels import MAX_RANK
from qdqsel.htp.pinning import PINNED
from qdqsel.htp.precision import Precision, precision_for
from qdqsel.htp.table import apply
from qdqsel.passes import FINISHES, REWRITES
from qdqsel.passes.interface import Changes, Pass, PassInput
from qdqsel.policy import decide
from qdqsel.policy.decision import CPU, DEGRADED, NATIVE, REWRITTEN, Decision
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt, Settings
from qdqsel.selectors import select
from qdqsel.selectors.unfinished import unfinished

Observer = Callable[[ir.Model, Sequence[ir.Node]], Mapping[str, Observed]]


@dataclass
class Rewritten:
    model: ir.Model
    tried: dict[str, Decision] = field(default_factory=dict)  # by the user's node: the decision on the node itself
    setbacks: dict[str, list[tuple[str, Reason]]] = field(default_factory=dict)  # and worse plans for parts of it
    expected: dict[ir.Node, str] = field(default_factory=dict)  # where each op of the result should run

    changed_by: dict[str, dict[str, Reason]] = field(default_factory=dict)  # by pass: the user's nodes, and why
    drops_roundings: bool = False  # quantized groups were merged for speed, so a value between them no longer saturates

    def allowances(self, prepared: ir.Model, tolerance: float) -> dict[str, float]:
        """Each output's tolerance: the user's, or more after a group that took a path with a looser bound."""
        loose = {name: decision.allowance for name, decision in self.tried.items() if decision.allowance}
        allowed: dict[ir.Value, float] = {}
        for node in prepared.graph if loose else ():
            own = (loose.get(each.name or "", 0) for each in (node, *(n for body in bodies(node) for n in walk(body))))
            allowed |= dict.fromkeys(node.outputs, max([*own, *(allowed.get(value, 0) for value in reads(node))]))
        return {value.name or "": max(allowed.get(value, 0), tolerance) for value in prepared.graph.outputs}


def rewrite(
    prepared: ir.Model, settings: Settings, attempt: Attempt = FIRST_ATTEMPT, observer: Observer | None = None
) -> Rewritten:
    """Rewrite a copy of the model for the HTP. `observer` measures the ranges of new nodes, if there is data."""
    driver = _Driver(Editor(prepared.clone()), settings, attempt, observer)
    result = driver.result
    DIALECTS.set(result.model, DIALECTS.get(prepared))  # a clone has no notes
    driver.set_kept_apart()
    driver.complete()
    driver.settle()
    for each in REWRITES:
        if driver.run(each):
            driver.encode({})
            driver.settle()
    for each in FINISHES:
        driver.run(each)
    result.expected = {node: where for node, where in result.expected.items() if node.graph is not None}
    return result


class _Driver:
    def __init__(self, editor: Editor, settings: Settings, attempt: Attempt, observer: Observer | None) -> None:
        self.editor, self.result, self.observer = editor, Rewritten(editor.model), observer
        self.failed = dict(attempt.failed)
        self.settings, self.attempt = settings, replace(attempt, failed=self.failed)
        self.built: set[str] = set()
        self.planned: dict[ir.Node, Precision] = {}

    def complete(self) -> None:
        """Quantize what a half-quantized model leaves in float."""
        nodes = unfinished(self.editor.model.graph) if self.settings.stage.completing else ()
        if nodes := list(filter(self.can_quantize, nodes)):
            self.encode(dict.fromkeys(nodes, Precision(U16, wide_products=self.settings.target.wide_products)))

    def settle(self) -> None:
        """Run rounds of select, decide and build, until one builds nothing."""
        for _ in range(limits.ROUNDS):
            self.built, self.planned, self.result.expected = set(), {}, {}
            self.settings = replace(self.settings, opset=self.editor.opset)
            self.visit(self.editor.model.graph)
            if not self.built:
                return
            self.encode(self.planned)
        raise InternalError(f"{', '.join(sorted(self.built)[:3])} is rebuilt over and over")

    def encode(self, planned: Mapping[ir.Node, Precision]) -> None:
        """Put Q/DQ nodes around the planned nodes that are still alive."""
        remove_dead(self.editor.model.graph)
        planned = {node: each for node, each in planned.items() if node.graph is not None}
        observed = self.observer(self.editor.model, list(planned)) if self.observer and planned else {}
        table, unbounded = choose(planned, observed)
        apply(self.editor, table)
        for node in unbounded:
            self.leave_in_float(node)
        simplify(self.editor)

    def run(self, each: Pass) -> Changes:
        given = PassInput(self.editor, self.settings, self.result.expected, self.attempt.passes.get(each.name))
        changes = each.run(given) or {}
        for node, why in changes.items():
            self.set_back(node, each.plan, [why])
            self.result.changed_by.setdefault(each.name, {})[lineage(node).origin] = why
            if each.plan == CPU:
                self.result.expected[node] = CPU
        return changes

    def can_quantize(self, node: ir.Node) -> bool:
        group = select(node)
        settings = self.settings if self.settings.target.fp16 else self.settings.staged(quantizing=True)
        return not lineage(node).kept and (group is None or decide(group, settings, self.attempt).plan != CPU)

    def set_back(self, node: ir.Node, plan: str, reasons: Sequence[Reason]) -> None:
        self.result.setbacks.setdefault(lineage(node).origin, []).extend((plan, each) for each in reasons)

    def leave_in_float(self, node: ir.Node) -> None:
        """Give up on encoding a node, also for later rounds, in which its neighbours' Q/DQ may make a group of it."""
        unbounded = reason("unbounded-range")
        self.set_back(node, DEGRADED, [unbounded])
        if (group := select(node)) and group.quantized:
            self.failed.update({(node.name or "", plan): unbounded for plan in (NATIVE, REWRITTEN)})

    def set_kept_apart(self) -> None:
        """Move the nodes that the user keeps in float or on the CPU, before a neighbour's rewrite can swallow them."""
        for node in [node for node in self.editor.model.graph if lineage(node).kept]:
            group = select(node) if node.graph else None
            if group and decide(group, self.settings, self.attempt).plan in (DEGRADED, CPU):
                self._note(node, self._carry_out(group))
        if self.built:
            simplify(self.editor)

    def _note(self, node: ir.Node, decision: Decision) -> None:
        origin = lineage(node)
        if not origin.generated:
            self.result.tried[origin.origin] = decision
        elif decision.plan in (DEGRADED, CPU) and (decision.builder or not self.built):
            self.set_back(node, decision.plan, decision.reasons)

    def visit(self, graph: ir.Graph, on_cpu: bool = False) -> None:
        for node in list(graph):
            alive = node.graph is not None and any(map(is_used, node.outputs))
            if not alive or (group := select(node)) is None:
                continue
            decision = self._carry_out(group)
            self._note(node, decision)
            if decision.builder is None:
                stays = on_cpu or decision.plan != NATIVE
                self.result.expected[node] = CPU if stays else decision.after
                holders = group.bodies[0].graph if PINNED in node.metadata_props else [node]
                for body in [body for holder in holders for body in bodies(holder)] if group.bodies else ():
                    self.visit(body, on_cpu=True)

    def _carry_out(self, group: Group) -> Decision:
        while (decision := decide(group, self.settings, self.attempt)).builder:
            # The node budget is met by an estimate. Twice that only stops one that was far off.
            e = Emitter(self.editor, group.node, max(2 * self.settings.node_budget, limits.UNROLLED_NODES), MAX_RANK)
            try:
                results = build(e, group, decision.builder, decision.options, decision.matched)
            except Unbuildable as refusal:
                e.discard()
                if decision.plan == CPU:
                    return replace(decision, builder=None)
                self.failed[group.node.name or "", decision.plan] = reason(
                    "unbuildable", path=decision.plan, detail=gist(refusal)
                )
                continue
            self._commit(e, group, results)
            self.result.drops_roundings |= group.quantized and decision.is_speedup
            if group.quantized and decision.plan in (NATIVE, REWRITTEN):
                nodes = [node for node, arithmetic in e.nodes.items() if arithmetic]
                exact = "weights-rounded-again" in self.attempt.refinements
                precision = precision_for(group, nodes, self.settings.target, exact)
                if (lineage(group.node).origin, NATIVE) in self.failed:  # the same kernel would only fail again
                    precision = precision._replace(activations=U16)
                self.planned.update(dict.fromkeys(nodes, precision))
            break
        return decision

    def _commit(self, e: Emitter, group: Group, results: Sequence[Term | None]) -> None:
        if e.alarms:
            self._raise_alarm(e)
        e.commit()
        for old, new in zip((group.activation or group.node).outputs, results):
            if new is None or not is_used(old):
                continue
            # The name passes on, so that guards still find the value and the two models can be compared.
            keeps_name = new.value.producer() in e.nodes and not (
                old.is_graph_output() or HAS_USERS_NAME.get(new.value)
            )
            self.editor.replace(old, new.value)
            if keeps_name and not new.value.is_graph_output() and not _is_guard(e, new.value):
                self.editor.take_name(old, new.value)
            HAS_USERS_NAME.set(new.value, True)
        for node in filter(None, (group.activation, group.node)):
            detach(node)
        self.built.add(lineage(group.node).origin)

    def _raise_alarm(self, e: Emitter) -> None:
        """Join a loop's alarm to the one output that all loops share, which comes last."""
        outputs = self.editor.model.graph.outputs
        earlier = [outputs.pop()] if outputs[-1].name == TRIP_LIMIT_HIT else []
        for value in earlier:
            value.name = self.editor.name(f"{TRIP_LIMIT_HIT}:before")
        alarm = functools.reduce(operator.or_, [*e.alarms, *map(e.term, earlier)])
        flag = self.editor.node("Identity", [alarm.value], e.parent.origin)
        flag.outputs[0].name, flag.outputs[0].type, flag.outputs[0].shape = (
            TRIP_LIMIT_HIT,
            alarm.value.type,
            ir.Shape([]),
        )
        e.nodes[flag] = False
        outputs.append(flag.outputs[0])


def _is_guard(e: Emitter, value: ir.Value) -> bool:
    return value.dtype == ir.DataType.BOOL and any(
        name == value.name for node in e.nodes for name, _ in lineage(node).guards
    )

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
from qdqsel.frontend.dialects.half import quantize_inputs_directly, store_in_fp16
from qdqsel.graph.annotations import DIALECTS, HAS_USERS_NAME, IN_ROWS
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.editing import Editor, detach, remove_dead, return_constants_to_bodies
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import U16
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import TRIP_LIMIT_HIT, lineage
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import bodies, is_used, reads, walk
from qdqsel.htp.bounds import Observed
from qdqsel.htp.encoder import choose
from qdqsel.htp.high_ranks import keep_qdq_off_high_ranks
from qdqsel.htp.kernels import MAX_RANK
from qdqsel.htp.pinning import PINNED, pin
from qdqsel.htp.precision import Precision, precision_for
from qdqsel.htp.table import apply
from qdqsel.pipeline.folding import fold_signals
from qdqsel.pipeline.large_values import mend_large_values
from qdqsel.policy import decide
from qdqsel.policy.decision import CPU, DEGRADED, NATIVE, REWRITTEN, Decision
from qdqsel.policy.every_op import is_ruined_rounding
from qdqsel.policy.folding import IN_ROWS_DETAIL
from qdqsel.policy.reasons import FASTER, Reason, reason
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

    drops_roundings: bool = False  # quantized groups were merged for speed, so a value between them no longer saturates

    @property
    def in_rows(self) -> bool:
        return any(map(IN_ROWS.get, self.model.graph))

    @property
    def mended(self) -> dict[str, Reason]:
        """The user's nodes whose values fp16 did not hold, with what was done."""
        return {name: why for name, each in self.setbacks.items() for _, why in each if why.code == "large-values"}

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
    driver = _Driver(Editor(prepared.clone()), settings, attempt)
    editor, result = driver.editor, driver.result
    driver.set_kept_apart()
    if settings.stage.completing and (
        nodes := [node for node in unfinished(editor.model.graph) if driver.can_quantize(node)]
    ):
        _encode(driver, dict.fromkeys(nodes, Precision(U16, wide_products=settings.target.wide_products)), observer)
    for _ in range(limits.ROUNDS):
        driver.start_round()
        driver.visit(editor.model.graph)
        if not (driver.built or driver.mend_large_values() or driver.fold_signals()):
            keep_qdq_off_high_ranks(editor)
            quantize_inputs_directly(editor)
            driver.pin_cheap_partitions()
            pin(editor, list(filter(is_ruined_rounding, editor.model.graph)))
            result.expected = {node: where for node, where in result.expected.items() if node.graph is not None}
            if Dialect.HALF in (DIALECTS.get(prepared) or ()) and not settings.stage.quantizing:
                store_in_fp16(editor)
            return_constants_to_bodies(editor)
            return result
        remove_dead(editor.model.graph)
        _encode(driver, {node: each for node, each in driver.planned.items() if node.graph is not None}, observer)
    names = ", ".join(sorted(driver.built)[:3])
    raise InternalError(f"{names} is rebuilt over and over")


def _encode(driver: _Driver, planned: Mapping[ir.Node, Precision], observer: Observer | None) -> None:
    editor = driver.editor
    table, unbounded = choose(planned, observer(editor.model, list(planned)) if observer and planned else {})
    apply(editor, table)
    for node in unbounded:
        driver.leave_in_float(node)
    simplify(editor)


class _Driver:
    def __init__(self, editor: Editor, settings: Settings, attempt: Attempt) -> None:
        self.editor, self.result = editor, Rewritten(editor.model)
        self.failed = dict(attempt.failed)
        self.settings, self.attempt = settings, replace(attempt, failed=self.failed)
        self.built: set[str] = set()
        self.planned: dict[ir.Node, Precision] = {}
        self.large = attempt.large
        self.may_fold = not (settings.stage.quantizing or attempt.unfolded)

    def start_round(self) -> None:
        self.built, self.planned, self.result.expected = set(), {}, {}
        self.settings = replace(self.settings, opset=self.editor.opset)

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

    def mend_large_values(self) -> bool:
        """Bring values within fp16, once all else is built. Says whether there were any."""
        large, self.large = self.large, None
        mended = mend_large_values(self.editor, self.result.expected, large) if large and large.ranges else {}
        for node, why in mended.items():
            self.set_back(node, REWRITTEN, [why])
        return bool(mended)

    def fold_signals(self) -> bool:
        """Put long signals in rows, once all else is built. Says whether there were any."""
        replaced, self.may_fold = fold_signals(self.editor, self.settings.target) if self.may_fold else [], False
        for node in replaced:
            self.set_back(node, REWRITTEN, [reason(FASTER, detail=IN_ROWS_DETAIL)])
        return bool(replaced)

    def pin_cheap_partitions(self) -> None:
        names = self.attempt.not_worth_a_partition
        nodes = [node for node in self.editor.model.graph if node.name in names] if names else []
        for node in (node for node in nodes if node in self.result.expected):
            self.result.expected[node] = CPU
            self.set_back(node, CPU, [reason("cheap-partition")])
        pin(self.editor, nodes)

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

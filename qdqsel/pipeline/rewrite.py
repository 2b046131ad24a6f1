"""Select, decide and build, until nothing changes. What a builder emits is judged like any other node."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from qdqsel import limits
from qdqsel.builders import build
from qdqsel.errors import MALFORMED, GateError, gist
from qdqsel.graph import weights
from qdqsel.graph.editing import Editor, detach, remove_dead, return_constants_to_bodies
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import U8, U16, constant, grid_of
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import PINNED, TRIP_LIMIT_HIT, lineage
from qdqsel.graph.ops import CHOOSERS, NO_NEW_VALUES, WEIGHTED
from qdqsel.graph.qdq import Observed, Precision, encode, real_inputs, real_outputs
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import bodies, is_constant, is_used
from qdqsel.pipeline.survey import decision_on
from qdqsel.policy.decision import CPU, DEGRADED, NATIVE, REWRITTEN, Decision
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.settings import Settings
from qdqsel.selectors import select

Observer = Callable[[ir.Model, Sequence[ir.Node]], Mapping[str, Observed]]


@dataclass
class Rewritten:
    model: ir.Model
    tried: dict[str, Decision] = field(default_factory=dict)  # by the user's node: the decision on the node itself
    setbacks: dict[str, list[tuple[str, Reason]]] = field(default_factory=dict)  # and worse plans for parts of it
    expected: dict[ir.Node, str] = field(default_factory=dict)  # where each op of the result should run


def rewrite(prepared: ir.Model, settings: Settings, observer: Observer | None = None) -> Rewritten:
    """`prepared` is left as it is. `observer` measures the ranges of new nodes, if there is data."""
    driver = _Driver(Editor(prepared.clone()), settings)
    editor, result = driver.editor, driver.result
    for _ in range(limits.ROUNDS):
        driver.start_round()
        driver.visit(editor.model.graph)
        if not driver.built:
            return_constants_to_bodies(editor)
            return result
        remove_dead(editor.model.graph)
        planned = {node: precision for node, precision in driver.planned.items() if node.graph is not None}
        observed = observer(editor.model, list(planned)) if observer and planned else {}
        for node in encode(editor, planned, observed):
            driver.leave_in_float(node)
        simplify(editor)
    names = ", ".join(sorted(driver.built)[:3])
    raise GateError(f"No progress is being made: {names} is rebuilt over and over. Please report it.")


class _Driver:
    def __init__(self, editor: Editor, settings: Settings) -> None:
        self.editor, self.result = editor, Rewritten(editor.model)
        self.failed = dict(settings.failed)
        self.settings = replace(settings, failed=self.failed)
        self.built: set[str] = set()
        self.planned: dict[ir.Node, Precision] = {}

    def start_round(self) -> None:
        self.built, self.planned, self.result.expected = set(), {}, {}
        self.settings = replace(self.settings, opset=self.editor.opset)

    def set_back(self, node: ir.Node, plan: str, reasons: Sequence[Reason]) -> None:
        self.result.setbacks.setdefault(lineage(node).origin, []).extend((plan, each) for each in reasons)

    def leave_in_float(self, node: ir.Node) -> None:
        """If its neighbours' Q/DQ nodes make a group of it, encoding it again would not help."""
        unbounded = reason("unbounded-range")
        self.set_back(node, DEGRADED, [unbounded])
        if (group := select(node)) and group.quantized:
            self.failed.update({(node.name or "", plan): unbounded for plan in (NATIVE, REWRITTEN)})

    def visit(self, graph: ir.Graph, on_cpu: bool = False) -> None:
        for node in list(graph):
            alive = node.graph is not None and any(map(is_used, node.outputs))
            if not alive or (group := select(node)) is None:
                continue
            decision = self._carry_out(group)
            origin = lineage(node)
            if not origin.generated:
                self.result.tried[origin.origin] = decision
            elif decision.plan in (DEGRADED, CPU) and (decision.builder or not self.built):
                self.set_back(node, decision.plan, decision.reasons)
            if decision.builder is None:
                stays = on_cpu or decision.plan != NATIVE
                self.result.expected[node] = CPU if stays else decision.after
                holders = group.bodies[0].graph if PINNED in node.metadata_props else [node]
                for body in [body for holder in holders for body in bodies(holder)] if group.bodies else ():
                    self.visit(body, on_cpu=True)

    def _carry_out(self, group: Group) -> Decision:
        while (decision := decision_on(group, self.settings)).builder:
            e = Emitter(self.editor, group.node, max(2 * self.settings.node_budget, limits.UNROLLED_NODES))
            try:
                results = build(e, group, decision.builder, decision.options)
            except (Unbuildable, *MALFORMED) as refusal:
                e.discard()
                if decision.plan == CPU:
                    return replace(decision, builder=None)
                self.failed[group.node.name or "", decision.plan] = reason(
                    "unbuildable", path=decision.plan, detail=gist(refusal) or type(refusal).__name__
                )
                continue
            self._commit(e, group, results)
            if group.quantized and decision.plan in (NATIVE, REWRITTEN):
                nodes = [node for node, arithmetic in e.nodes.items() if arithmetic]
                self.planned.update(dict.fromkeys(nodes, _precision(group, nodes, self.settings)))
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
            keeps_name = new.value.producer() in e.nodes and not (old.is_graph_output() or "named" in new.value.meta)
            self.editor.replace(old, new.value)
            if keeps_name and not new.value.is_graph_output() and not _is_guard(e, new.value):
                self.editor.take_name(old, new.value)
            new.value.meta["named"] = True
        for node in filter(None, (group.activation, group.node)):
            detach(node)
        self.built.add(lineage(group.node).origin)

    def _raise_alarm(self, e: Emitter) -> None:
        """All loops share one output, which comes last."""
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


def _precision(group: Group, nodes: Sequence[ir.Node], settings: Settings) -> Precision:
    """u8 only where it adds no rounding that the group did not have."""
    encodings = [port.encoding for port in group.ports if port.encoding and not port.is_constant]
    encodings += [port.encoding for body in group.bodies for port in body.exits if port.encoding]
    narrow = bool(encodings) and all(encoding.dtype.itemsize == 1 for encoding in encodings)
    narrow = narrow and _rounds_only_once(nodes) and all(map(_constants_fit_8_bits, nodes))
    exact = "weights-rounded-again" in settings.refinements
    return Precision(U8 if narrow else U16, wide_products=settings.target.wide_products, exact_weights=exact)


def _rounds_only_once(nodes: Sequence[ir.Node]) -> bool:
    """Choosing between values of different encodings rounds too, which adds up if one choice feeds the next."""
    computing = [node for node in nodes if node.op_type not in NO_NEW_VALUES and real_outputs(node)]
    choosing = {node for node in nodes if node.op_type in CHOOSERS and real_outputs(node)}
    grids = {grid_of(value) for node in choosing for _, value in real_inputs(node) if not is_constant(value)}
    chained = any(choosing.intersection(node.successors()) for node in choosing)
    return len(computing) <= 1 and not (chained and len(grids - {None}) > 1)


def _constants_fit_8_bits(node: ir.Node) -> bool:
    for slot, value in real_inputs(node):
        if not is_constant(value) or (slot == 2 and node.op_type in WEIGHTED):
            continue
        grid, array = grid_of(value), constant(value)
        if slot == 1 and node.op_type in WEIGHTED:
            if grid is None or not weights.takes_weight(node, grid, U8):
                return False
        elif array is not None and not weights.operand_encoding(array, grid, U8).holds(array):
            return False
    return True

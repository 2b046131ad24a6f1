"""If, Loop and Scan as straight-line graphs: everything runs, and Where keeps what counts.

A body brings its own Q/DQ nodes. Where its encodings meet others, a DQ reads into a Q, and that pair is then a
group like any other: removed if the encodings are equal, and a rescale if not.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.builders.inlining import Inliner
from qdqsel.builders.registry import builds
from qdqsel.graph.editing import all_values
from qdqsel.graph.emitter import Emitter, Term


@builds("If")
def select_branch(
    e: Emitter, condition: Term, *, then_branch: ir.Graph, else_branch: ir.Graph
) -> Sequence[Term | None]:
    if condition.is_constant:
        return Inliner(e, then_branch if condition.array.item() else else_branch)()
    condition = condition.reshape()
    then = Inliner(e, then_branch)(live=condition)
    otherwise = Inliner(e, else_branch)(live=condition, when=False)
    return [e.where(condition, a, b) if e.wants(slot) else None for slot, (a, b) in enumerate(zip(then, otherwise))]


@builds("Loop")
def unroll_loop(
    e: Emitter, count: Term | None, going: Term | None, *initial: Term, body: ir.Graph, trips: int, cut_short: bool
) -> list[Term | None]:
    """Unroll a Loop. Each trip runs, and a loop that has finished keeps its state."""
    true, inline, state, rows = e.const(True), Inliner(e, body), list(initial), []

    def allows(trip: int) -> Term:
        return true if count is None else count.reshape() > trip

    live = (going or true).reshape() & allows(0)
    for trip in range(trips):
        e.next_step()
        again, *results = inline([e.const(trip, np.int64), true, *state], live)
        if live.is_constant:
            state = results[: len(state)]
        else:
            state = [e.where(live, new, old) for new, old in zip(results, state)]
        rows.append(results[len(state) :])
        live = live & again.reshape() & allows(trip + 1)
    if cut_short:
        e.alarms.append(_unless_guarded(e, live))
    slots = range(len(state), len(e.node.outputs))
    return [*state, *(_stacked(e, slot, [row[slot - len(state)] for row in rows]) for slot in slots)]


def _unless_guarded(e: Emitter, alarm: Term) -> Term:
    """A loop in a branch that was not taken has not been cut short."""
    values = {value.name: value for value in all_values(e.editor.model.graph)} if e.parent.guards else {}
    for name, wanted in e.parent.guards:
        if name in values:
            alarm &= e.term(values[name]) if wanted else ~e.term(values[name])
    return alarm


def _stacked(e: Emitter, slot: int, parts: Sequence[Term], axis: int = 0) -> Term | None:
    if not e.wants(slot):
        return None
    declared = e.term(e.node.outputs[slot])
    return e.stack(parts, axis) if parts else e.const(np.zeros(declared.shape, declared.dtype))


@builds("Scan")
def unroll_scan(
    e: Emitter,
    *inputs: Term,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Term | None]:
    state, inline, rows = list(inputs[:-num_scan_inputs]), Inliner(e, body), []
    defaults = [0] * (len(inputs) + len(body.outputs))
    scanned = list(zip(inputs[len(state) :], scan_input_axes or defaults, scan_input_directions or defaults))
    trips = scanned[0][0].shape[scanned[0][1]]
    for trip in range(trips):
        e.next_step()
        results = inline([*state, *(x.at(trips - 1 - trip if back else trip, axis) for x, axis, back in scanned)])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    layouts = zip(
        range(len(body.outputs) - len(state)), scan_output_axes or defaults, scan_output_directions or defaults
    )
    return [
        *state,
        *(
            _stacked(e, len(state) + n, [row[n] for row in rows[:: -1 if back else 1]], axis)
            for n, axis, back in layouts
        ),
    ]

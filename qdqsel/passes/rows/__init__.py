"""Running long signals in rows: `widths` chooses the ops, and each hands its rows on to the next."""

import functools
import math

import onnx_ir as ir

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.encodings import Encoding, encoding_of
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import keep, lineage
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, QUANTIZE
from qdqsel.graph.values import made_by, op_of, operand, rank_of, shape_of
from qdqsel.htp.pinning import PINNED
from qdqsel.htp.targets import Target
from qdqsel.passes.interface import OFF, Changes, Failure, Pass, PassInput
from qdqsel.passes.rows.builders import folded, in_rows, mean_of_rows, reshaped, unfolded
from qdqsel.passes.rows.signals import WINDOWED, signal_inputs, signal_of, stride_of
from qdqsel.passes.rows.widths import IN_ROWS_DETAIL, ROWS, row_widths
from qdqsel.policy.decision import FLOAT
from qdqsel.policy.reasons import FASTER, reason
from qdqsel.selectors import select


def fold_signals(editor: Editor, target: Target) -> list[ir.Node]:
    """Rewrite the main graph, and return the ops that were replaced."""
    graph = editor.model.graph
    if not any(node.op_type in WINDOWED and signal_of(node.outputs[0]) for node in graph):
        return []
    groups = list(filter(None, map(select, graph)))
    widths, rows, replaced = row_widths(groups, target), dict[ir.Value, ir.Value](), []
    for node in [node for node in graph if node in widths]:
        group, e = select(node), Emitter(editor, node)
        assert group is not None
        try:
            results = _results(e, group, widths[node], rows)
        except Unbuildable:
            e.discard()
            continue
        plain = {old: unfolded(new, shape_of(old)) for old, new in results.items()}
        e.commit()
        for mover in (each for each in e.nodes if each.op_type in (*MOVERS, "Concat") and lineage(each).kept == FLOAT):
            keep(mover, "")  # the op is kept in float, and its input may be folded in integers
        for old, new in plain.items():
            editor.replace(old, new.value)
            rows[new.value] = results[old].value
        replaced.append(node)
    replaced += [node for node in list(graph) if op_of(node) == "GlobalAveragePool" and _fold_mean(editor, node, rows)]
    remove_dead(graph)
    return replaced


def _fold_mean(editor: Editor, node: ir.Node, rows: dict[ir.Value, ir.Value]) -> bool:
    """Take a mean along the length from the rows that an earlier op made, if there are any."""
    group, e = select(node), Emitter(editor, node)
    port = group.outputs[0] if group and group.quantized and PINNED not in node.metadata_props else None
    if not (group and port and port.encoding) or len({encoding_of(each) for each in port.boundary}) > 1:
        return False
    if group.activation or (x := _earlier_rows(e, group.value(), rows)) is None:
        return False
    mean = mean_of_rows(x, math.prod(group.shape()[2:]), port.encoding)
    mean = reshaped(mean, *shape_of(port.value))
    e.commit()
    editor.replace(port.value, mean.value)
    return True


def _results(e: Emitter, group: Group, width: int, rows: dict[ir.Value, ir.Value]) -> dict[ir.Value, Term]:
    """Each of the group's results, in rows and in its encoding."""
    stride = stride_of(group)
    assert stride is not None
    signals = {slot: _operand(e, group, slot, int(width * stride), rows) for slot in signal_inputs(group)}
    results = in_rows(e, group, signals)
    if clamp := group.activation:
        results = [results[0].apply(clamp.op_type, *e.terms(clamp.inputs[1:]))]
    found = {}
    for port, y in ((port, y) for port, y in zip(group.outputs, results) if port):
        if len({encoding_of(node) for node in port.boundary}) > 1:
            raise Unbuildable("its result has several encodings")
        found[port.value] = y.pinned(port.encoding) if port.encoding else y
    return found


def _earlier_rows(e: Emitter, value: ir.Value, rows: dict[ir.Value, ir.Value], width: int | None = None) -> Term | None:
    """The value in the rows that an earlier op made of it, if they have this width or none is asked for."""
    source, encodings = value, list[Encoding]()
    while (
        source not in rows
        and (dequantize := made_by(source, DEQUANTIZE))
        and (quantize := made_by(operand(dequantize), QUANTIZE))
    ):
        if (encoding := encoding_of(dequantize)) is None or encoding != encoding_of(quantize):
            break
        source, encodings = operand(quantize), [encoding, *encodings]
    if source in rows and rows[source].graph and width in (None, shape_of(rows[source])[3]):
        return functools.reduce(Term.pinned, encodings, e.term(rows[source]))
    return None


def _operand(e: Emitter, group: Group, slot: int, width: int, rows: dict[ir.Value, ir.Value]) -> Term:
    """An input in rows of this width: those that an earlier op made, or else new ones."""
    value = group.value(slot)
    if (earlier := _earlier_rows(e, value, rows, width)) is not None:
        return earlier
    x = e.term(value)
    shape = (1,) * (rank_of(group.result) - x.rank) + x.shape
    if x.is_constant:
        raise Unbuildable("a constant runs along the length")
    made = folded(x if x.shape == shape else reshaped(x, *shape), ROWS, width)
    rows.setdefault(value, made.value)
    return made


def _run(given: PassInput) -> Changes:
    if given.setting == OFF or given.settings.stage.quantizing:
        return {}
    return dict.fromkeys(fold_signals(given.editor, given.settings.target), reason(FASTER, detail=IN_ROWS_DETAIL))


def _remedy(failure: Failure, _: object) -> str | None:
    return OFF if failure.blamed or not failure.is_wrong_on_htp else None


SIGNALS_IN_ROWS = Pass("signals in rows", _run, remedy=_remedy, is_for_speed=True)

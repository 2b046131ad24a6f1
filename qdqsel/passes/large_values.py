"""What fp16 cannot hold, though only the samples show it: values beyond 65,504, and angles of many turns.

Large values are scaled down where the graph lets a factor through. Otherwise their stretch runs in u16, as angles do.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.builders.rescaling import Scaled, rescaled
from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.emitter import Emitter, Unbuildable
from qdqsel.graph.encodings import U16, Interval
from qdqsel.graph.ops import MOVERS, QDQ, data_inputs, names
from qdqsel.graph.qdq import real_inputs, real_outputs
from qdqsel.graph.ranges import known_range
from qdqsel.graph.values import is_constant, is_float, made_by, op_of, operand
from qdqsel.htp.bounds import Observed
from qdqsel.htp.encoder import choose
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.htp.precision import Precision
from qdqsel.htp.table import apply
from qdqsel.passes.interface import Changes, Failure, Pass, PassInput
from qdqsel.patterns.masks import softmaxes_masked_by
from qdqsel.patterns.spectra import spectra
from qdqsel.policy.decision import FLOAT
from qdqsel.policy.reasons import Reason, reason
from qdqsel.runtime.feeds import Feed, State
from qdqsel.samples.observe import observe, values_of

_HEADROOM = 4  # over what the samples gave
_ROOM_FOR_LOUDER = 64  # times the samples' power, that a spectrum which is scaled up still holds
_LEAST_TAIL = 3  # times the samples' peak, which must fit. Such values are mostly squares, and so grow quickly
_LEAST_NORMAL = 2.0**-14
_SENTINEL = 1e20  # no data is as large as this: it is a mask
_LARGE_ANGLE = 32  # fp16 moves it by 0.016
_LINEAR = MOVERS | names("Add Sub Mul Div Neg Concat Resize CumSum MatMul Gemm")


class LargeValues(NamedTuple):
    """What the samples showed of a model in which fp16 does not hold every value."""

    ranges: Mapping[str, Interval] = {}  # by value. Empty once the pass has been given up
    rescale: bool = False  # or else their stretch runs in u16


def _float_nodes(expected: Mapping[ir.Node, str], graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if expected.get(node) == FLOAT and op_of(node) not in QDQ and real_inputs(node)]


def _find(failure: Failure) -> LargeValues | None:
    """Watch the values of the ops that run in fp16. None if they all fit."""
    nodes, feeds = _float_nodes(failure.expected, failure.model.graph), failure.feeds
    if not nodes:
        return None
    found = observe(failure.model, values_of(nodes), feeds, len(feeds), failure.state)
    ranges = {name: each.interval() for name, each in found.items() if each.seen and each.interval().reach < _SENTINEL}
    overflows = any(each.reach > FP16_MAX for each in ranges.values())
    rescale = overflows or bool(_quiet_spectra(nodes, ranges))
    return LargeValues(ranges, rescale) if rescale or _behind_large_angles(nodes, ranges) else None


def for_spectra(nodes: Sequence[ir.Node], ranges: Mapping[str, Interval]) -> LargeValues | None:
    """The setting for a model that is about to be quantized, with which its power spectra could be left in fp16."""
    overflows = any(_HEADROOM * _reach(node.outputs[0], ranges) > FP16_MAX for node in spectra(nodes))
    return LargeValues(ranges, rescale=True) if overflows or _quiet_spectra(nodes, ranges) else None


def _quiet_spectra(nodes: Sequence[ir.Node], ranges: Mapping[str, Interval]) -> set[ir.Node]:
    """Those of `spectra`, if there is room to scale them up, so that their small powers do not underflow."""
    found = spectra(nodes)
    peaks = [_reach(operand(node), ranges) for node in found if node.op_type == "Log"]
    return found if peaks and 0 < max(peaks) * _ROOM_FOR_LOUDER * _HEADROOM < FP16_MAX else set()


def needing_headroom(
    model: ir.Model, expected: Mapping[ir.Node, str], feeds: Sequence[Feed], state: State
) -> LargeValues | None:
    """The setting for a model whose samples fit fp16, but so narrowly that the next input may not."""
    if not (nodes := _float_nodes(expected, model.graph)):
        return None
    seen = observe(model, values_of(nodes), feeds, len(feeds), state)
    found = {name: each for name, each in seen.items() if each.seen and each.interval().reach < FP16_MAX}
    ports = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}  # which nothing can scale
    masks = {value.name for value in values_of(nodes) if softmaxes_masked_by(value)}
    ranges = {
        name: each.interval().widen(1 if name in ports | masks else max(each.tail, _LEAST_TAIL))
        for name, each in found.items()
    }
    return LargeValues(ranges, rescale=True) if any(each.reach > FP16_MAX for each in ranges.values()) else None


def _remedy(failure: Failure, large: LargeValues) -> LargeValues | None:
    """After rescaling comes u16, and after u16 the pass is given up."""
    return LargeValues(large.ranges if large.rescale else {}) if failure.blamed else None


def _reach(value: ir.Value, ranges: Mapping[str, Interval]) -> float:
    reach = known_range(value).reach if is_constant(value) else ranges.get(value.name or "", Interval(0, 0)).reach
    return reach if reach < _SENTINEL else 0


def _behind_large_angles(nodes: Sequence[ir.Node], ranges: Mapping[str, Interval]) -> set[ir.Node]:
    """The sines of large angles, and the linear ops that lead to them."""
    queue = [node for node in nodes if node.op_type in ("Sin", "Cos") and _reach(operand(node), ranges) > _LARGE_ANGLE]
    in_float = set(nodes)
    for node in queue:
        queue += [
            each for each in node.predecessors() if each in in_float and each.op_type in _LINEAR and each not in queue
        ]
    return set(queue)


def _run(given: PassInput) -> Changes:
    """Rescale or encode the ops that need it."""
    editor, settings, expected, large = given
    if not (large and large.ranges):
        return {}
    nodes, ranges = _float_nodes(expected, editor.model.graph), large.ranges
    values = {node: [*(value for _, value in real_inputs(node)), *real_outputs(node)] for node in nodes}
    peak = max((_reach(value, ranges) for each in values.values() for value in each), default=0)
    cause, done = f"Values as large as {peak:.2g} overflow fp16, so", dict[ir.Node, Reason]()
    wide = dict.fromkeys(
        _behind_large_angles(nodes, ranges), "Its angle is too large for fp16, so its stretch runs in u16."
    )
    quiet = _quiet_spectra(nodes, ranges) if large.rescale else set()
    if quiet and peak <= FP16_MAX:
        why = reason("large-values", detail="Its small powers underflow fp16, so they are scaled up.")
        done = dict.fromkeys(_rescale(editor, nodes, ranges, quiet), why)
    elif _HEADROOM * peak > FP16_MAX and large.rescale and (scaled := _rescale(editor, nodes, ranges, quiet)):
        least = peak * _HEADROOM / FP16_MAX * _LEAST_NORMAL
        done = dict.fromkeys(
            scaled,
            reason(
                "large-values",
                detail=f"{cause} they are scaled down. Beside them, a value under {least:.1g} loses digits.",
            ),
        )
    elif peak > FP16_MAX:
        near = (node for node in nodes if any(_HEADROOM * _reach(value, ranges) > FP16_MAX for value in values[node]))
        wide |= dict.fromkeys(near, f"{cause} their stretch runs in u16, within twice the samples' range.")
    planned = {
        node: Precision(U16) for node in nodes if node in wide and node not in done and not settings.stage.quantizing
    }
    apply(editor, choose(planned, {name: Observed(each.widen(2)) for name, each in ranges.items()})[0])
    return done | {node: reason("large-values", detail=wide[node]) for node in planned}


def _rescale(
    editor: Editor, nodes: Sequence[ir.Node], ranges: Mapping[str, Interval], quiet: Container[ir.Node | None]
) -> list[ir.Node]:
    """Replace the `quiet` ops and those around large values, and return them. It does all of them, or none."""

    def needed(value: ir.Value) -> int:
        fullness = _reach(value, ranges) / FP16_MAX
        if value.producer() in quiet and fullness and not made_by(value, "Log"):
            return math.ceil(math.log2(_ROOM_FOR_LOUDER * fullness))
        return math.ceil(math.log2(max(_HEADROOM * fullness, 1)))

    scaled, emitters, in_float = dict[ir.Value, Scaled](), list[Emitter](), set(nodes)
    plain = dict[ir.Value, ir.Value]()
    try:
        for node in nodes:
            inputs = [
                (slot, value)
                for slot, value in enumerate(node.inputs)
                if value and is_float(value) and (slot in data_inputs(node.op_type) or node.op_type in ("Clip", "Pad"))
            ]
            least = max(map(needed, real_outputs(node)), default=0)
            if not least and not any(needed(value) for _, value in inputs):
                continue
            emitters.append(e := Emitter(editor, node))
            operands = {slot: _operand(e, value, scaled, ranges) for slot, value in inputs}
            for value, result in zip(node.outputs, rescaled(e, operands, least)):
                scaled[value] = result
                leaves = value.is_graph_output() or not in_float.issuperset(value.consumers())
                if leaves and _reach(value, ranges) > FP16_MAX:
                    raise Unbuildable("a large value leaves the HTP")
                plain[value] = result.at(0).value
    except Unbuildable:
        for e in reversed(emitters):
            e.discard()
        return []
    for e in emitters:
        e.commit()
    for old, new in plain.items():
        editor.replace(old, new)
    remove_dead(editor.model.graph)
    return [e.node for e in emitters]


def _operand(e: Emitter, value: ir.Value, scaled: Mapping[ir.Value, Scaled], ranges: Mapping[str, Interval]) -> Scaled:
    if value in scaled:
        return Scaled(e.term(scaled[value].term.value), scaled[value].exponent)
    if not is_constant(value) and _reach(value, ranges) > FP16_MAX:
        raise Unbuildable("a large value enters the HTP")
    return Scaled(e.term(value))


LARGE_VALUES = Pass("large values", _run, mend=_find, remedy=_remedy)

"""How far its inputs can grow before a result is ruined, found by trying ever larger ones on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import Interval, interval_of
from qdqsel.graph.excerpts import showing
from qdqsel.graph.ops import QDQ, QUANTIZE
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import fed_inputs, is_constant, is_float, op_of, walk
from qdqsel.htp.costs import work_of
from qdqsel.htp.kernels import FP16_MAX
from qdqsel.policy.decision import CPU, FLOAT
from qdqsel.runtime.comparator import MOST_DB, SILENCE, decibels, difference
from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed, joined, peak
from qdqsel.runtime.input_limits import InputLimits
from qdqsel.samples.stress import is_mask
from qdqsel.verify.outputs import CHOICES, Output, outputs_of
from qdqsel.verify.quality import real_figures

_RUINED_DB, _RUINOUS_LOSS = 17, 6  # it is ruined under the first, if it also has lost the second
_SLIGHT = 1.25  # times the samples' range, which is always allowed
_LADDER, _SHORT_LADDER = (2, 4, 16, 64, 256, 1024, 8192, 65536), (2, 16, 4096)
_LADDER_WORK = 0.1  # of one run, in the seconds of `Work`, beyond which the short ladder must do
_INT32 = (-(2.0**31), 2.0**31 - 1)


def input_limits(
    original: ir.Model, result: ir.Model, placements: Mapping[str, str], feeds: Iterable[Feed], carried: Collection[str]
) -> InputLimits:
    """The range that each input may have. An input that may have any is absent. `carried` ports are not tried."""
    inputs = [value for value in fed_inputs(result.graph) if value.name not in carried]
    on_htp = (value for value in inputs if any(placements.get(node.name or "") != CPU for node in value.consumers()))
    limits = {value.name or "": _INT32 for value in on_htp if value.dtype == ir.DataType.INT64 and not is_mask(value)}
    seen, loudest = _seen([value.name or "" for value in inputs if is_float(value) and not is_mask(value)], feeds)
    if not seen or any(op_of(node) == "Loop" for node in walk(original.graph)):  # on an odd input it may never end
        return limits
    outputs = [each for name, each in outputs_of(original).items() if name not in carried]
    made = {value.name for node in result.graph for value in node.outputs}
    sources = [each.source for each in outputs if each.source in made]
    with (
        open_on_cpu(showing(original, sources)) as right,
        open_on_cpu(_saturating(showing(result, sources), placements)) as run,
    ):

        def snr_at(factor: float) -> float:
            feed = loudest | {name: _scaled(loudest[name], span, factor) for name, span in seen.items()}
            try:
                return _poorest_db(outputs, right(feed), run(feed))
            except CpuError:  # the model has no answer to this input
                return MOST_DB

        least = min(_RUINED_DB, snr_at(1) - _RUINOUS_LOSS)
        ladder = _LADDER if work_of(original).on_cpu < _LADDER_WORK else _SHORT_LADDER
        if math.isinf(factor := _largest(lambda factor: snr_at(factor) >= least, ladder)):
            return limits
        mirrors = snr_at(-1) >= least
    return limits | {name: _limits(span, max(factor, _SLIGHT), mirrors) for name, span in seen.items()}


def _seen(names: Sequence[str], feeds: Iterable[Feed]) -> tuple[dict[str, Interval], Feed]:
    """The range of each input that varies and is finite, and the loudest sample."""
    seen, loudest = dict[str, Interval](), (-1.0, Feed())
    for feed in feeds if names else ():
        spans = {name: interval_of(feed[name]) for name in names}
        seen = {name: span.join(seen.get(name, span)) for name, span in spans.items()}
        loudest = max(loudest, (peak({name: feed[name] for name in names}), feed), key=lambda each: each[0])
    return {name: span for name, span in seen.items() if span.finite and span.low < span.high}, loudest[1]


def _pivot(span: Interval) -> float:
    """What an input grows away from: zero, or the middle of a range that lies far from it."""
    return 0 if span.high - span.low > span.reach / 2 else (span.low + span.high) / 2


def _scaled(x: np.ndarray, span: Interval, factor: float) -> np.ndarray:
    """The input, reaching `factor` times as far as any sample did."""
    pivot = _pivot(span)
    own, furthest = float(abs(x - pivot).max(initial=0)), max(span.high - pivot, pivot - span.low)
    with np.errstate(over="ignore"):
        return np.asarray(pivot + (x.astype(float) - pivot) * factor * furthest / (own or 1), x.dtype)


def _limits(span: Interval, factor: float, mirrors: bool) -> tuple[float, float]:
    """If the result cannot take the samples' mirror image, it holds only a little beyond their shorter side."""
    pivot = _pivot(span)
    below, above = pivot - span.low, span.high - pivot
    least = max(below, above) * (1 if mirrors else 0.05)
    return pivot - factor * max(below, least), pivot + factor * max(above, least)


def _largest(holds: Callable[[float], bool], ladder: Sequence[float]) -> float:
    """The largest factor that holds, to within a half more. Infinite if all do."""
    low, high = 1.0, math.inf
    for rung in ladder:
        if not holds(rung):
            high = rung
            break
        low = rung
    while math.isfinite(high) and high > 1.5 * low:
        low, high = (middle, high) if holds(middle := math.sqrt(low * high)) else (low, middle)
    return low if math.isfinite(high) else high


def _poorest_db(outputs: Sequence[Output], truth: Feed, got: Feed) -> float:
    def snr_db(output: Output) -> float:
        if output.source in truth:
            return difference(truth[output.source], got[output.source]).snr_db
        if output.kind in CHOICES:
            return decibels(difference(*(joined([side], output.name) for side in (truth, got))).worst)
        signal, noise, *_ = real_figures(output.whole, truth, got)
        return decibels(noise / max(signal, SILENCE))

    return min(map(snr_db, outputs), default=MOST_DB)


def _saturating(model: ir.Model, placements: Mapping[str, str]) -> ir.Model:
    """Make a model's values end where fp16 does, around the ops that run in it and where an input is quantized."""
    editor = Editor(model)
    ends = [editor.constant(np.float32(end)) for end in (-FP16_MAX, FP16_MAX)]
    for node in list(model.graph):
        enters = op_of(node) == QUANTIZE and node.inputs[0] in model.graph.inputs
        if not (enters or (placements.get(node.name or "") == FLOAT and node.op_type not in QDQ)):
            continue
        for slot, value in [(0, node.inputs[0])] if enters else real_inputs(node):
            if value and value.dtype == ir.DataType.FLOAT and not is_constant(value):
                node.replace_input_with(slot, editor.add("Clip", [value, *ends], node))
        for value in (value for value in node.outputs if value.is_graph_output() and value.dtype == ir.DataType.FLOAT):
            clipped = editor.add("Clip", [value, *ends], node, after=True)
            editor.replace(value, clipped, keep=list(filter(None, [clipped.producer()])))
    return model

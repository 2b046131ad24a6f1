"""From samples to ranges, and the level to which masks can safely be raised."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.attention import sees_any
from qdqsel.graph.editing import Editor
from qdqsel.graph.emitter import Emitter
from qdqsel.graph.encodings import Interval, clamp_bounds
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import MOVERS
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.ranges import known_range
from qdqsel.graph.values import is_constant, is_float, made_by, only_consumer, op_of, operand, walk
from qdqsel.htp.bounds import Observed
from qdqsel.patterns.masks import ABSORBING, MASK_LEVEL, mask_slots, softmaxes_masked_by
from qdqsel.pipeline.job import Job
from qdqsel.quantization.unsampled import late_in_a_stream, ranges_beyond_samples
from qdqsel.runtime.cpu import watch
from qdqsel.samples.observe import MOST_HEADROOM, observe, values_of

METHODS = {"minmax": 0.0, "percentile": 1e-4}  # the share of values that may be cut off at either end
_STATE_HEADROOM = 1.5  # on top of any other, since state drifts
_MASK_MARGIN = 20  # exp(-20) is below any 16-bit step
_UNSEEN_SCORES = 50  # the spread assumed inside a body or an Attention, where scores cannot be watched


class Calibration(NamedTuple):
    ranges: dict[str, Observed]
    tails: dict[str, float]  # the headroom that the spread of each tensor's peaks asks for
    warnings: list[str]


def mask_inputs(job: Job) -> dict[ir.Value, float]:
    """The inputs that bring -inf, or another extreme level, to a Softmax, and that level."""
    inputs = [value for value in job.prepared.graph.inputs if is_float(value) and softmaxes_masked_by(value)]
    lowest = dict.fromkeys(inputs, 0.0)
    for feed in job.samples if inputs and job.samples else ():
        lowest = {value: feed[value.name or ""].min(initial=low) for value, low in lowest.items()}
    return {value: low for value, low in lowest.items() if low <= MASK_LEVEL}


def with_tamed_inputs(job: Job, level: float) -> Job:
    """Clip mask inputs. Quantization makes the Clip free."""
    lowest = {value.name: low for value, low in mask_inputs(job).items()}
    if not lowest:
        return job
    editor = Editor(job.prepared.clone())
    for value in (value for value in editor.model.graph.inputs if value.name in lowest):
        tamed = editor.add("Clip", [value, editor.constant(np.float32(level))], editor.model.graph[0])
        editor.replace(value, tamed, keep=list(filter(None, [tamed.producer()])))
        if -np.inf < lowest[value.name] <= ABSORBING:
            _level_masked_rows(editor, tamed, level)
    return job.varied(editor.model)


def _level_masked_rows(editor: Editor, mask: ir.Value, level: float) -> None:
    """Set a row's scores to zero where it is masked throughout, since the mask as it was would have swallowed them."""
    for add, slot in list(mask.uses()):
        if add.op_type == "Add" and op_of(only_consumer(add.outputs[0])) == "Softmax":
            e = Emitter(editor, add)
            scores = e.where(sees_any(e.term(mask) > level / 2), e.term(operand(add, 1 - slot)), 0)
            e.commit()
            add.replace_input_with(1 - slot, scores.value)


def mask_level(job: Job) -> float:
    """The mildest mask that still hides a score, given how far apart the scores lie."""
    masks = [node for node in walk(job.prepared.graph) if op_of(node) in ("Add", "Mul", "Where") and mask_slots(node)]
    sources = [*(node.outputs[0] for node in masks), *mask_inputs(job)]
    names = {operand(softmax).name or "" for value in sources for softmax in softmaxes_masked_by(value)}
    spread = float(_UNSEEN_SCORES if any(node.op_type == "Attention" for node in walk(job.prepared.graph)) else 0)
    for seen in watch(job.prepared, names, job.feeds(), job.state, only=True) if names else ():
        for name in names:
            scores = seen[name][seen[name] > MASK_LEVEL / 2] if name in seen else np.array([0, _UNSEEN_SCORES])
            spread = max(spread, float(np.ptp(scores)) if scores.size else 0)
    # A quarter more for unseen scores, and milder than MASK_LEVEL, so that it is not taken for a mask again.
    return max(-1.25 * spread - _MASK_MARGIN, MASK_LEVEL * 0.9)


def _selecting_from(values: Sequence[ir.Value]) -> Iterator[str]:
    """The values that can be a copy of one of these, and so need their range."""
    queue, known = list(values), set(values)
    while queue:
        for node in queue.pop().consumers():
            copies = [
                each for each in node.outputs if node.op_type in {*MOVERS, "Where", "Concat"} and each not in known
            ]
            known.update(copies)
            queue += copies
            yield from (each.name or "" for each in copies)


def _masked_ranges(job: Job, flat: ir.Model) -> dict[str, Interval]:
    """What masks can do to the values on their way to a Softmax, also if no sample is padded."""
    masks = {node.name for node in job.prepared.graph if op_of(node) in ("Add", "Mul", "Where") and mask_slots(node)}
    floors, flags = dict[ir.Value, float](), list[ir.Value]()
    for node in flat.graph if masks else ():
        inputs = [value for _, value in real_inputs(node)]
        lows = [floors.get(value, 0) for value in inputs]
        if lineage(node).origin in masks:
            lows += [known_range(value).low for value in inputs if is_constant(value)]
            flags += inputs if node.op_type == "Mul" else []
        if node.op_type != "Softmax" and min(lows, default=0) < 0:
            floors |= dict.fromkeys(node.outputs, sum(lows) if node.op_type == "Add" else min(lows))
    for value in flags:
        if earlier := made_by(value, "Sub", *MOVERS):
            flags += [each for _, each in real_inputs(earlier)]
    ranges = dict.fromkeys(flags, Interval(0, 1)) | {value: Interval(low, 0) for value, low in floors.items()}
    return {value.name or "": span for value, span in ranges.items()}


def calibrate(job: Job, flat: ir.Model, nodes: Sequence[ir.Node], method: str) -> Calibration:
    values, clipped, samples = values_of(nodes), METHODS[method], job.for_ranges
    found = observe(flat, values, samples, len(samples), job.state, histogram=clipped > 0)
    intervals = {name: each.interval(clipped) for name, each in found.items() if each.seen}
    tails = {name: each.tail for name, each in found.items() if not (clipped or each.whole)}
    whole = {name for name, each in found.items() if each.whole}
    for name, each in ranges_beyond_samples(job, flat, values, found):
        intervals[name] = each.interval().join(intervals.get(name, each.interval()))
        whole -= set() if each.whole else {name}
    for name, each in late_in_a_stream(job, flat, values).items():
        if name in intervals and each.seen and each.interval().reach < MOST_HEADROOM * intervals[name].reach:
            intervals[name] = intervals[name].join(each.interval())  # what grows further is cut off, or is on the CPU
    unseen = [value for value in values if value.name in found and value.name not in intervals]
    for name in _selecting_from(unseen):
        intervals.pop(name, None)
    intervals |= {
        name: span.join(intervals[name]) for name, span in _masked_ranges(job, flat).items() if name in intervals
    }
    for value in (value for value in flat.graph.inputs if value.name in intervals and value.uses()):
        if all(
            op_of(node) == "Clip" and clamp_bounds(node) for node in value.consumers()
        ):  # the rest is cut off anyway
            spans = (
                intervals.get(node.outputs[0].name or "", intervals[value.name or ""]) for node in value.consumers()
            )
            intervals[value.name or ""] = functools.reduce(Interval.join, spans)
    for value in (value for value in flat.graph.inputs if value.name in job.caches):
        for joined in (node.outputs[0].name for node in value.consumers() if node.outputs[0].name in intervals):
            intervals[value.name or ""] = intervals[joined or ""]  # which holds the past and the new entry
    for pair in job.state.items():
        if present := [intervals[name] for name in pair if name in intervals]:
            intervals.update(dict.fromkeys(pair, present[0].join(present[-1]).widen(_STATE_HEADROOM)))
    spiky = {name for name, each in found.items() if job.caches and each.is_spiky}
    ranges = {name: Observed(span.widen(1), name in whole, name in spiky) for name, span in intervals.items()}

    def origins(chosen: Sequence[ir.Value]) -> str:
        names = dict.fromkeys(lineage(node).origin if (node := value.producer()) else value.name for value in chosen)
        return ", ".join(map(repr, list(names)[:4])) + (" and more" if len(names) > 4 else "")

    warnings = []
    if unseen:
        warnings.append(
            f"No sample takes the branch or trip that holds {origins(unseen)}. Its ranges are safe bounds, "
            "but the ops after it are calibrated without it. Add samples that take it."
        )
    inputs = (
        value for value in values if value.is_graph_input() and value.name in found and value.name not in job.caches
    )
    if zeros := [value for value in inputs if found[value.name or ""].interval() == (0, 0)]:
        warnings.append(
            f"The input {origins(zeros)} is zero in every sample, so it was calibrated from -1 to 1. "
            "If it is state, pass --state IN=OUT."
        )
    return Calibration(ranges, tails, warnings)

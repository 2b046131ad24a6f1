"""From samples to ranges, and the level to which masks can safely be raised."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import MOVERS
from qdqsel.graph.patterns import MASK_LEVEL, mask_slots, softmaxes_masked_by
from qdqsel.graph.values import op_of, operand, walk
from qdqsel.htp.bounds import Observed
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.observe import observe, values_of
from qdqsel.runtime.cpu import watch

METHODS = {"minmax": 0.0, "percentile": 1e-4}  # the share of values that may be cut off at either end
_HEADROOM = {1: 1.0, 2: 1.5}  # by bytes: 16 bits can spare 0.6 of one for unseen data, and 8 bits cannot
_STATE_HEADROOM = 1.5  # on top of that, since state drifts
_MASK_MARGIN = 20  # exp(-20) is below any 16-bit step
_UNSEEN_SCORES = 50  # the spread assumed inside a body, where scores cannot be watched


class Calibration(NamedTuple):
    ranges: dict[str, Observed]
    warnings: list[str]


def mask_level(job: Job) -> float:
    """The mildest mask that still hides a score, given how far apart the scores lie."""
    masks = [node for node in walk(job.prepared.graph) if op_of(node) in ("Add", "Mul", "Where") and mask_slots(node)]
    names = {operand(softmax).name or "" for node in masks for softmax in softmaxes_masked_by(node)}
    spread = 0.0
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


def calibrate(job: Job, flat: ir.Model, nodes: Sequence[ir.Node], activations: np.dtype, method: str) -> Calibration:
    assert job.samples is not None
    values, clipped = values_of(nodes), METHODS[method]
    found = observe(flat, values, job.samples, len(job.samples), job.state, histogram=clipped > 0)
    intervals = {name: each.interval(clipped) for name, each in found.items() if each.seen}
    unseen = [value for value in values if value.name in found and not found[value.name or ""].seen]
    for name in _selecting_from(unseen):
        intervals.pop(name, None)
    for pair in job.state.items():
        if present := [intervals[name] for name in pair if name in intervals]:
            intervals.update(dict.fromkeys(pair, present[0].join(present[-1]).widen(_STATE_HEADROOM)))
    headroom = _HEADROOM[activations.itemsize]
    ranges = {
        name: Observed(span.widen(headroom), name in found and found[name].whole) for name, span in intervals.items()
    }

    def origins(chosen: Sequence[ir.Value]) -> str:
        names = dict.fromkeys(lineage(node).origin if (node := value.producer()) else value.name for value in chosen)
        return ", ".join(map(repr, list(names)[:4])) + (" and more" if len(names) > 4 else "")

    warnings = []
    if unseen:
        warnings.append(
            f"No sample takes the branch or trip that holds {origins(unseen)}. Its ranges are safe bounds, "
            "but the ops after it are calibrated without it. Add samples that take it."
        )
    if zeros := [value for value in values if value.is_graph_input() and intervals.get(value.name or "") == (0, 0)]:
        warnings.append(f"The input {origins(zeros)} is zero in every sample. If it is state, pass --state IN=OUT.")
    return Calibration(ranges, warnings)

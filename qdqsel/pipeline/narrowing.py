"""Tighter ranges for rewritten groups, from --data. They still hold what the model's own encodings let in."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.values import made_by, op_of
from qdqsel.htp.bounds import Observed
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.rewrite import Observer
from qdqsel.runtime.feeds import Feed
from qdqsel.samples.observe import observe, values_of
from qdqsel.samples.stress import answered, stress_samples

_HEADROOM = 4  # over what was seen. It costs 2 of 16 bits, and bounds still cap it


def observer_for(job: Job) -> Observer | None:
    """What measures new nodes on the job's samples. Those may be quiet or all zeros, so wide ones are watched too."""
    if job.samples is None:
        return None
    samples = job.for_ranges

    def measure(model: ir.Model, nodes: Sequence[ir.Node]) -> Mapping[str, Observed]:
        values = [value for value in values_of(nodes) if not _is_encoded(value)]
        if not values or not (wide := _wide_feeds(job)):
            return {}
        found = observe(model, values, itertools.chain(samples, wide), len(samples) + len(wide), job.state)
        return {name: Observed(each.interval().widen(_HEADROOM)) for name, each in found.items() if each.seen}

    return measure


def _wide_feeds(job: Job) -> list[Feed]:
    made = stress_samples(job.prepared, job.feeds(), ladder=True, seed=2)  # the gates draw others
    return [sample.feed for sample, _ in answered(job.reference, made)]


def _is_encoded(value: ir.Value) -> bool:
    return bool(made_by(value, DEQUANTIZE)) or all(op_of(reader) == QUANTIZE for reader in value.consumers())

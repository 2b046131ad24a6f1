"""The first half of quantizing: the model lowered in float, with the ops that will be quantized."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.lineage import keep, lineage
from qdqsel.graph.ops import MOVERS, QDQ
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import bodies, is_float, op_of
from qdqsel.htp.costs import work_of
from qdqsel.patterns.indices import index_arithmetic
from qdqsel.patterns.special_values import nodes_around, tested_values
from qdqsel.pipeline.attempts import lower_job, lower_unverified
from qdqsel.pipeline.findings import findings_for, node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.results import Made
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.pipeline.sentinels import with_tamed_sentinels
from qdqsel.policy.decision import FLOAT
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt
from qdqsel.quantization.calibration import mask_level, with_tamed_inputs
from qdqsel.verify.bench import Bench

_CHECK_WORK = 0.2  # in the seconds of `Work`


class Flat(NamedTuple):
    """A model that was lowered in float, as if it were quantized already."""

    model: ir.Model
    nodes: list[ir.Node]  # those that will be quantized
    made: Made  # with the findings on the user's groups


def flatten(job: Job, verify: bool, attempt: Attempt = FIRST_ATTEMPT) -> Flat:
    level = mask_level(job)
    staged = with_tamed_inputs(with_tamed_sentinels(job, for_integers=True), level)
    staged = staged.staged(quantizing=True, completing=False, mask_level=level)
    if verify:
        flat = lower_job(staged, _with_few_samples(staged.bench()), attempt=attempt)
    else:
        flat = lower_unverified(staged, attempt)
    for node in nodes_around(tested_values(flat.model.graph)):  # an integer holds neither NaN nor infinity
        keep(node, lineage(node).kept or FLOAT)
    _keep_what_absorbed_the_kept(job.prepared, flat.model)
    as_given = findings_for(job.prepared, node_list(job.original), job.settings)
    groups = [
        replace(row, stock=own.stock, silently_wrong=own.silently_wrong) for row, own in zip(flat.made.groups, as_given)
    ]
    casts = {name for name, op in node_list(job.original) if op == "Cast"}
    return Flat(flat.model, quantizable(flat.rewritten, casts), replace(flat.made, groups=groups, gates=None))


def _with_few_samples(bench: Bench) -> Bench:
    """Enough to find a rewrite at fault. All that is made of this model is verified again."""
    if bench.samples is None or bench.state:
        return bench
    few = max(int(_CHECK_WORK / work_of(bench.prepared).on_cpu), 2)
    return replace(bench, samples=bench.samples.subset(range(0, len(bench.samples), -(-len(bench.samples) // few))))


def _keep_what_absorbed_the_kept(prepared: ir.Model, flat: ir.Model) -> None:
    """Pass --keep-float on from a node to the later one that it was fused into."""
    alive, heirs = {lineage(node).origin for node in flat.graph}, set[str | None]()
    for node in prepared.graph:
        if (lineage(node).kept == FLOAT or node.name in heirs) and node.name not in alive and not bodies(node):
            heirs.update(each.name for each in node.successors())
    for node in (node for node in flat.graph if lineage(node).origin in heirs and not lineage(node).kept):
        keep(node, FLOAT)
    # ONNX Runtime would move Q and DQ through these, and so make an integer group of the op between them.
    for node in (node for node in flat.graph if lineage(node).kept == FLOAT and lineage(node).generated):
        keep(node, "" if node.op_type in MOVERS else FLOAT)


def quantizable(flat: Rewritten, casts: set[str]) -> list[ir.Node]:
    """Every float op on the HTP, but for index arithmetic that ends in one of the user's `casts` or in an Equal."""
    exact: set[ir.Node] = set()
    for node in flat.model.graph:
        if node.op_type == "Equal" or (node.op_type == "Cast" and lineage(node).origin in casts):
            for _, value in real_inputs(node) if not is_float(node.outputs[0]) else ():
                behind = index_arithmetic(value)
                exact |= (
                    behind | {node}
                    if behind or value.producer() is None or op_of(value.producer()) == "Cast"
                    else set()
                )
    chosen = (node for node in flat.model.graph if flat.expected.get(node) == FLOAT and node not in exact)
    chosen = (node for node in chosen if not lineage(node).kept)
    return [node for node in chosen if node.op_type not in (*QDQ, "Cast") and not node.domain and real_inputs(node)]

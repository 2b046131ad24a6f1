"""The two halves of quantizing: up to the choice of precisions, and from it to a verified model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.files import StrPath
from qdqsel.frontend.aimet import with_encodings
from qdqsel.graph.annotations import DIALECTS, IMPORTED_FROM
from qdqsel.graph.encodings import U8, U16
from qdqsel.graph.lineage import Lineage, keep, lineage, set_lineage
from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import bodies, walk
from qdqsel.graph.work import size_of
from qdqsel.htp.precision import Precision
from qdqsel.htp.weights import INT4_WEIGHTS, INT8_WEIGHTS
from qdqsel.pipeline.attempts import Lowered, lower_job
from qdqsel.pipeline.findings import findings_for, node_list
from qdqsel.pipeline.job import Job
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, INTEGER, PLANS
from qdqsel.policy.reasons import UNQUANTIZED, reason
from qdqsel.quantization.calibration import calibrate, mask_level, with_tamed_inputs
from qdqsel.quantization.plan import HEADROOM, Plan, quantizable
from qdqsel.report.findings import Finding, Promotion
from qdqsel.report.printable import Report

ACTIVATIONS = {"u8": U8, "u16": U16}
_FEW_VALUES = 4096  # in the largest tensor, over all samples. The greatest of so few says little about the next input's
WEIGHT_FORMATS = {"int8": INT8_WEIGHTS, "int4": INT4_WEIGHTS}


def flatten(job: Job, verify: bool) -> tuple[Lowered, list[ir.Node]]:
    """The model lowered in float, as if it were quantized already, and the nodes of it that will be."""
    level = mask_level(job)
    flat = lower_job(
        with_tamed_inputs(job, level).retried(quantizing=True, completing=False, mask_level=level, by_head=False),
        verify,
        on_htp=False,
    )
    _keep_what_absorbed_the_kept(job.prepared, flat.model)
    return flat, quantizable(flat.rewritten, {name for name, op in node_list(job.original) if op == "Cast"})


def _keep_what_absorbed_the_kept(prepared: ir.Model, flat: ir.Model) -> None:
    """A node that was fused into a later one passes --keep-float on to it."""
    alive, heirs = {lineage(node).origin for node in flat.graph}, set[str | None]()
    for node in prepared.graph:
        if (lineage(node).kept == FLOAT or node.name in heirs) and node.name not in alive and not bodies(node):
            heirs.update(each.name for each in node.successors())
    for node in (node for node in flat.graph if lineage(node).origin in heirs and not lineage(node).kept):
        keep(node, FLOAT)
    # ONNX Runtime would move Q and DQ through these, and so make an integer group of the op between them.
    for node in (node for node in flat.graph if lineage(node).kept == FLOAT and lineage(node).generated):
        keep(node, "" if node.op_type in MOVERS else FLOAT)


def base_precision(job: Job, activations: np.dtype, weights: str = "int8") -> Precision:
    return Precision(activations, WEIGHT_FORMATS[weights], job.settings.target.wide_products)


def plan_quantization(
    job: Job, base: Precision, method: str, verify: bool, lead: Plan | None = None
) -> tuple[Plan, Report]:
    """Everything up to the choice of precisions. Another size of the model, with the same ops, lends its ranges."""
    flat, nodes = flatten(job, verify)
    if lead and node_list(lead.flat) == node_list(flat.model):
        ranges, warnings = dict(lead.ranges), list[str]()
    else:
        ranges, warnings = calibrate(job, flat.model, nodes, method)
    as_given = findings_for(job.prepared, node_list(job.original), job.settings, job.attempt)
    for row, stock in zip(flat.report.groups, as_given):
        row.stock, row.silently_wrong = stock.stock, stock.silently_wrong
    flat.report.warnings[:0] = warnings
    seen = len(job.samples or ()) * max((size_of(node.outputs[0]) for node in nodes), default=0)
    headroom = HEADROOM * (2 if seen < _FEW_VALUES else 1)
    return Plan(flat.model, nodes, ranges, base, method, headroom=headroom), flat.report


def job_for_encoded(job: Job, encoded: ir.Model) -> Job:
    """The quantized model is lowered like any user's."""
    for node in walk(encoded.graph):
        set_lineage(node, Lineage(node.name or "", (node.name,), kept=lineage(node).kept))
        IMPORTED_FROM.set(node, None)
    DIALECTS.set(encoded, None)
    attempt = replace(job.attempt, opset=encoded.opset_imports[""], completing=False, speedups=())
    return job.varied(original=encoded, prepared=encoded, attempt=attempt, float_model=job.truth, notes=())


def finish(job: Job, plan: Plan, floats: Report, verify: bool) -> Lowered:
    encoded = plan.encoded()
    origins = {node.name: lineage(node).origin for node in walk(encoded.graph)}
    lowered = lower_job(job_for_encoded(job, encoded), verify)
    report = lowered.report
    report.groups = _as_float_findings(floats.groups, report.groups, origins)
    kept = {node.name for node in job.prepared.graph if lineage(node).kept == FLOAT}
    for row in (row for row in report.groups if row.node in kept and row.after != CPU):  # it may be part of a fused op
        row.plan, row.after, row.reasons = DEGRADED, FLOAT, (reason("kept-in-float", op=row.op),)
    report.warnings = [*floats.warnings, *report.warnings]
    report.promotions = [
        Promotion(lineage(plan.owner(unit)).origin, plan.owner(unit).op_type, level, plan.shares[unit])
        for unit, level in plan.promoted.items()
    ]
    return lowered


def _as_float_findings(
    floats: Sequence[Finding], quantized: Sequence[Finding], origins: Mapping[str | None, str]
) -> list[Finding]:
    """The float model's findings, each with the worst that became of its parts once they were quantized."""
    rows = {row.node: replace(row) for row in floats}
    for row in rows.values():
        row.after = INTEGER if row.after == FLOAT else row.after
        row.reasons = tuple(each for each in row.reasons if each.code != "not-quantized")
    for part in quantized:
        row = rows.get(origins.get(part.node, ""), part)
        if part.after != INTEGER and part.op != "Cast" and row.after != CPU:
            row.after, row.plan = part.after, max(row.plan, part.plan, DEGRADED, key=PLANS.index)
            kept = (each for each in part.reasons if each.code not in UNQUANTIZED)
            row.reasons = tuple(dict.fromkeys((*row.reasons, *kept)))
    return list(rows.values())


def with_given_encodings(job: Job, path: StrPath) -> Job:
    """The model with these encodings is what gets quantized, and the float model stays the truth."""
    if job.buckets:
        raise QdqselError("--encodings is for one size of a model. Give --shape instead of --bucket.")
    encoded = job.prepare(with_encodings(job.original, path))
    return job.varied(encoded, original=encoded, float_model=job.reference, sources=[*job.sources, path])

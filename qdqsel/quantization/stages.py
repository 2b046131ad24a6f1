"""The two halves of quantizing: up to the choice of precisions, and from it to a verified model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import U8, U16
from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.values import walk
from qdqsel.htp.precision import Precision
from qdqsel.htp.weights import INT8_WEIGHTS
from qdqsel.pipeline.findings import findings_for, node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.lower import Lowered, lower_job
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, INTEGER, PLANS
from qdqsel.policy.reasons import UNQUANTIZED
from qdqsel.quantization.calibration import calibrate, mask_level
from qdqsel.quantization.plan import Plan, quantizable
from qdqsel.quantization.simulation import worst_noise
from qdqsel.report.findings import Finding
from qdqsel.report.printable import Report
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.verify.measures import decibels

ACTIVATIONS = {"u8": U8, "u16": U16}
_POOR_DB = 15  # the noise is then a sixth of the signal


def flatten(job: Job, verify: bool) -> tuple[Lowered, list[ir.Node]]:
    """The model lowered in float, as if it were quantized already, and the nodes of it that will be."""
    flat = lower_job(job.retried(quantizing=True, mask_level=mask_level(job)), verify, on_htp=False)
    return flat, quantizable(flat.rewritten, {name for name, op in node_list(job.original) if op == "Cast"})


def base_precision(job: Job, activations: np.dtype) -> Precision:
    return Precision(activations, INT8_WEIGHTS, job.settings.target.wide_products)


def plan_quantization(job: Job, activations: str, method: str, verify: bool) -> tuple[Plan, Report]:
    """Everything up to the choice of precisions."""
    (flat, nodes), dtype = flatten(job, verify), ACTIVATIONS[activations]
    ranges, warnings = calibrate(job, flat.model, nodes, dtype, method)
    as_given = findings_for(job.prepared, node_list(job.original), job.settings, job.attempt)
    for row, stock in zip(flat.report.groups, as_given):
        row.stock, row.silently_wrong = stock.stock, stock.silently_wrong
    flat.report.warnings += warnings
    return Plan(flat.model, nodes, ranges, base_precision(job, dtype)), flat.report


def job_for_encoded(job: Job, encoded: ir.Model) -> Job:
    """The quantized model is lowered like any user's."""
    for node in walk(encoded.graph):
        set_lineage(node, None)
    return job.varied(original=encoded, prepared=encoded)


def finish(job: Job, plan: Plan, floats: Report, outputs: Sequence[str], verify: bool) -> Lowered:
    encoded = plan.encoded()
    origins = {node.name: lineage(node).origin for node in walk(encoded.graph)}
    lowered = lower_job(job_for_encoded(job, encoded), verify, float_model=job.original)
    report = lowered.report
    report.groups = _in_users_terms(floats.groups, report.groups, origins)
    report.warnings = [*floats.warnings, *report.warnings]
    if lowered.verdict and outputs:
        truth = run_on_cpu(job.original, lowered.verdict.feeds, job.state)
        snr = decibels(worst_noise(truth, lowered.verdict.outcome.outputs, outputs))
        report.result |= {"snr_db": snr, "snr_on": f"{', '.join(outputs)}, on the {report.result['ran_on']}"}
        if snr < _POOR_DB:
            report.warnings.append(f"Quantizing leaves only {snr:.0f} dB of SNR. Pass --target-snr 30.")
    return lowered


def _in_users_terms(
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

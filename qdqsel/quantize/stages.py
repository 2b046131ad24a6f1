"""The two halves of quantizing: up to the choice of precisions, and from it to a verified model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from qdqsel.graph.encodings import U8, U16
from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.qdq import Precision
from qdqsel.graph.values import walk
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.lower import Lowered, lower_job
from qdqsel.pipeline.survey import roster, survey
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, INTEGER, PLANS
from qdqsel.policy.reasons import UNQUANTIZED
from qdqsel.quantize.calibration import calibrate, mask_level
from qdqsel.quantize.plan import Plan, quantizable
from qdqsel.quantize.simulation import decibels, noise_ratio
from qdqsel.report.findings import Finding, Report
from qdqsel.runtime.cpu import run_on_cpu

ACTIVATIONS = {"u8": U8, "u16": U16}
_POOR_DB = 15


def plan_quantization(job: Job, activations: str, method: str, verify: bool) -> tuple[Plan, Report]:
    """Everything up to the choice of precisions."""
    settings = replace(job.settings, quantizing=True, mask_level=mask_level(job))
    flat = lower_job(job.varied(settings=settings), verify, on_htp=False)
    named, dtype = roster(job.original), ACTIVATIONS[activations]
    nodes = quantizable(flat.rewritten, {name for name, op in named if op == "Cast"})
    ranges, warnings = calibrate(job, flat.model, nodes, dtype, method)
    for row, stock in zip(flat.report.groups, survey(job.prepared, named, job.settings)):
        row.stock, row.silently_wrong = stock.stock, stock.silently_wrong
    flat.report.warnings += warnings
    return Plan(flat.model, nodes, ranges, Precision(dtype, 8, settings.target.wide_products)), flat.report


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
        snr = decibels(noise_ratio(truth, lowered.verdict.outcome.outputs, outputs))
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

"""The two halves of quantizing: up to the choice of precisions, and from it to a verified model."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
from qdqsel.quantize.simulation import noise_ratio
from qdqsel.report.findings import Report
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.feeds import Feed

ACTIVATIONS = {"u8": U8, "u16": U16}
_POOR_DB = 15


def plan_quantization(job: Job, activations: str, method: str, verify: bool) -> tuple[Plan, Report]:
    """Everything up to the choice of precisions."""
    settings = replace(job.settings, quantizing=True, mask_level=mask_level(job))
    flat = lower_job(job.varied(settings=settings), verify, on_htp=False)
    nodes = quantizable(flat.rewritten, {name for name, op in roster(job.original) if op == "Cast"})
    ranges, warnings = calibrate(job, flat.model, nodes, ACTIVATIONS[activations], method)
    for row, stock in zip(flat.report.groups, survey(job.prepared, roster(job.original), job.settings)):
        row.stock, row.silently_wrong = stock.stock, stock.silently_wrong
    flat.report.warnings += warnings
    return Plan(
        flat.model, nodes, ranges, Precision(ACTIVATIONS[activations], 8, settings.target.wide_products)
    ), flat.report


def job_for_encoded(job: Job, encoded: ir.Model) -> Job:
    """The quantized model is lowered like any user's."""
    for node in walk(encoded.graph):
        set_lineage(node, None)
    return job.varied(original=encoded, prepared=encoded)


def decibels_of(truth: Sequence[Feed], got: Sequence[Feed], outputs: Sequence[str]) -> float:
    return -10 * math.log10(max(noise_ratio(truth, got, outputs), 1e-20))


def finish(job: Job, plan: Plan, floats: Report, outputs: Sequence[str], verify: bool) -> Lowered:
    encoded = plan.encoded()
    origins = {node.name: lineage(node).origin for node in walk(encoded.graph)}
    lowered = lower_job(job_for_encoded(job, encoded), verify, float_model=job.original)
    report, rows = lowered.report, {row.node: replace(row) for row in floats.groups}
    for row in rows.values():
        row.after = INTEGER if row.after == FLOAT else row.after
        row.reasons = tuple(each for each in row.reasons if each.code != "not-quantized")
    for part in report.groups:
        row = rows.get(origins.get(part.node, ""), part)
        if part.after != INTEGER and part.op != "Cast" and row.after != CPU:
            row.after, row.plan = part.after, max(row.plan, part.plan, DEGRADED, key=PLANS.index)
            kept = (each for each in part.reasons if each.code not in UNQUANTIZED)
            row.reasons = tuple(dict.fromkeys((*row.reasons, *kept)))
    report.groups, report.warnings = list(rows.values()), [*floats.warnings, *report.warnings]
    if lowered.verdict and outputs:
        truth = run_on_cpu(job.original, lowered.verdict.feeds, job.state)
        decibels = decibels_of(truth, lowered.verdict.outcome.outputs, outputs)
        report.result |= {"snr_db": decibels, "snr_on": f"{', '.join(outputs)}, on the {report.result['ran_on']}"}
        if decibels < _POOR_DB:
            report.warnings.append(f"Quantizing leaves only {decibels:.0f} dB of SNR. Pass --target-snr 30.")
    return lowered

"""`quantize`: lower in float, calibrate, insert Q/DQ, promote what needs it, and pass the gates of `lower`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import GateError, QdqselError, unknown
from qdqsel.files import StrPath, check_output
from qdqsel.graph import io
from qdqsel.graph.encodings import U8, U16
from qdqsel.graph.lineage import lineage, set_lineage
from qdqsel.graph.qdq import Precision
from qdqsel.graph.values import is_float, static_shape, walk
from qdqsel.pipeline.job import Job, Options, open_job
from qdqsel.pipeline.lower import Lowered, lower_job, save
from qdqsel.pipeline.survey import roster, survey
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, INTEGER, PLANS
from qdqsel.quantize.calibration import METHODS, calibrate, mask_level
from qdqsel.quantize.plan import Plan, quantizable
from qdqsel.quantize.search import Search
from qdqsel.quantize.simulation import Simulation, noise_ratio
from qdqsel.report.findings import Promotion, Report
from qdqsel.runtime.backend import estimate
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.feeds import Feed

_ACTIVATIONS = {"u8": U8, "u16": U16}
_POOR_DB = 15
_TRIALS = 4
_CONFIRMING_SAMPLES = 128


def quantize(
    model: io.ModelSource,
    output: StrPath,
    *,
    activations: str = "u16",
    calibration: str = "minmax",
    target_snr: float | None = None,
    snr_outputs: Sequence[str] | None = None,
    verify: bool = True,
    **options: Unpack[Options],
) -> Report:
    """Quantize a float model on `data`, prove the result on the HTP, and write it to `output`."""
    path = check_output(output, model)
    if options.get("data") is None:
        raise QdqselError("Quantizing needs samples to calibrate on. Pass them with --data.")
    if activations not in _ACTIVATIONS:
        raise unknown("activation type", activations, _ACTIVATIONS)
    if calibration not in METHODS:
        raise unknown("calibration method", calibration, METHODS)
    if target_snr is not None and not 0 < target_snr < 200:
        raise QdqselError(f"--target-snr is in decibels, such as 30, and cannot be {target_snr}.")
    job = open_job(model, options)
    check_output(path, *job.sources)
    outputs = _judged_outputs(job, snr_outputs, needed=target_snr is not None)
    plan, report = plan_quantization(job, activations, calibration, verify)
    if target_snr is None:
        return save(job, _finish(job, plan, report, outputs, verify), path)
    return save(job, _search(job, plan, report, outputs, verify, target_snr), path)


def _judged_outputs(job: Job, named: Sequence[str] | None, needed: bool) -> list[str]:
    floats = [value.name or "" for value in job.prepared.graph.outputs if is_float(value)]
    for name in named or ():
        if name not in floats:
            raise unknown("float output", name, floats)
    if needed and not floats:
        raise QdqselError("The model has no float output, so it has no SNR. Leave out --target-snr.")
    return list(named or floats[:1])


def plan_quantization(job: Job, activations: str, method: str, verify: bool) -> tuple[Plan, Report]:
    """Everything up to the choice of precisions."""
    settings = replace(job.settings, quantizing=True, mask_level=mask_level(job))
    flat = lower_job(job.varied(settings=settings), verify, on_htp=False)
    nodes = quantizable(flat.rewritten, {name for name, op in roster(job.original) if op == "Cast"})
    ranges, warnings = calibrate(job, flat.model, nodes, _ACTIVATIONS[activations], method)
    for row, stock in zip(flat.report.groups, survey(job.prepared, roster(job.original), job.settings)):
        row.stock, row.silently_wrong = stock.stock, stock.silently_wrong
    flat.report.warnings += warnings
    return Plan(
        flat.model, nodes, ranges, Precision(_ACTIVATIONS[activations], 8, settings.target.wide_products)
    ), flat.report


def job_for_encoded(job: Job, encoded: ir.Model) -> Job:
    """The quantized model is lowered like any user's."""
    for node in walk(encoded.graph):
        set_lineage(node, None)
    return job.varied(original=encoded, prepared=encoded)


def _decibels(truth: Sequence[Feed], got: Sequence[Feed], outputs: Sequence[str]) -> float:
    return -10 * math.log10(max(noise_ratio(truth, got, outputs), 1e-20))


def _finish(job: Job, plan: Plan, floats: Report, outputs: Sequence[str], verify: bool) -> Lowered:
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
            kept = (each for each in part.reasons if "quantized" not in each.code and "graph-output" not in each.code)
            row.reasons = tuple(dict.fromkeys((*row.reasons, *kept)))
    report.groups, report.warnings = list(rows.values()), list(floats.warnings)
    if lowered.verdict and outputs:
        truth = run_on_cpu(job.original, lowered.verdict.feeds, job.state)
        decibels = _decibels(truth, lowered.verdict.outcome.outputs, outputs)
        report.result |= {"snr_db": decibels, "snr_on": f"{', '.join(outputs)}, on the {report.result['ran_on']}"}
        if decibels < _POOR_DB:
            report.warnings.append(f"Quantizing leaves only {decibels:.0f} dB of SNR. Pass --target-snr 30.")
    return lowered


def _search_samples(job: Job, plan: Plan) -> list[Feed]:
    """As many as keep one trial near a fixed amount of work."""
    assert job.samples is not None
    elements = sum(math.prod(static_shape(value) or ()) for node in plan.nodes for value in node.outputs)
    work = 25 * len(plan.nodes) + elements / 200 + io.weight_bytes(plan.flat) / 4000  # roughly in microseconds
    return job.samples.pick(min(max(int(4e5 / (work + 1)), 3), _CONFIRMING_SAMPLES), bool(job.state))


def _search(job: Job, plan: Plan, floats: Report, outputs: Sequence[str], verify: bool, target: float) -> Lowered:
    """The simulation proposes. The real graph on the CPU, and then on the HTP, says by how much it falls short."""
    assert job.samples is not None
    feeds = job.samples.pick(_CONFIRMING_SAMPLES, bool(job.state))
    truth = [{name: each[name] for name in outputs} for each in run_on_cpu(job.original, feeds, job.state)]
    simulation, aim, tried = Simulation(plan, _search_samples(job, plan), job.state, outputs), target + 0.5, None
    with simulation.running():
        search = Search(plan, simulation, job.settings.target.fp16)
        for _ in range(_TRIALS):
            with progress.step(f"Searching for {aim:.0f} dB"):
                for _ in range(_TRIALS):
                    search.reach(aim)
                    on_cpu = _decibels(truth, run_on_cpu(plan.encoded(), feeds, job.state), outputs)
                    if on_cpu >= target:
                        break
                    aim = max(aim, search.snr_db) + min(target - on_cpu, 10) + 1
            if plan.promoted == tried:
                break
            tried, lowered = dict(plan.promoted), _finish(job, plan, floats, outputs, verify)
            result = lowered.report.result
            if on_cpu < result.get("snr_db", math.inf) and (on_cpu < target or not verify):
                result |= {"snr_db": on_cpu, "snr_on": f"{', '.join(outputs)}, on the CPU"}
            owners = {unit: plan.owner(unit) for unit in plan.promoted}
            lowered.report.promotions = [
                Promotion(lineage(node).origin, node.op_type, plan.promoted[unit], search.shares[unit])
                for unit, node in owners.items()
            ]
            if result["snr_db"] >= target:
                if verify:
                    result |= estimate(lowered.model, job.settings.target)
                return lowered
            aim = max(aim, search.snr_db) + min(target - result["snr_db"], 10) + 2
        left = search.largest_left()
    limit = "the HTP's own arithmetic, since the CPU reaches " + f"{on_cpu:.1f} dB"
    if on_cpu < target:
        limit = f"the {left[0].kind} of {lineage(plan.owner(left[0])).origin!r}" if left else "the calibrated ranges"
    raise GateError(
        f"The target of {target:g} dB is out of reach: {result['snr_db']:.1f} dB was reached, limited by {limit}. "
        "Nothing was written. Lower --target-snr.",
        lowered.report,
    )

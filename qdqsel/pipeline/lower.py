"""`lower`: rewrite, verify, and when a gate fails, give the group at fault its next path."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from qdqsel.errors import GateError, public
from qdqsel.files import StrPath, check_output
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph import io
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.values import made_by, op_of
from qdqsel.htp.bounds import Observed
from qdqsel.pipeline.findings import findings_for, node_list
from qdqsel.pipeline.job import Job, Options, open_job
from qdqsel.pipeline.observe import observe, values_of
from qdqsel.pipeline.recovery import recover, with_inputs_through_u16
from qdqsel.pipeline.rewrite import Observer, Rewritten, rewrite
from qdqsel.policy.decision import CPU, OFF_INTEGERS, PLANS
from qdqsel.policy.reasons import UNQUANTIZED
from qdqsel.report.findings import Finding
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Outcome
from qdqsel.verify import gates

_HEADROOM = 4  # over what the samples showed. It costs 2 of 16 bits, and bounds still cap it
_ATTEMPTS = 12  # enough for a few faults, each of which may take three tries to get past


@dataclass
class Lowered:
    rewritten: Rewritten
    report: Report
    verdict: gates.Verdict | None = None

    @property
    def model(self) -> ir.Model:
        return self.rewritten.model


@public
def lower(
    model: ModelSource,
    output: StrPath,
    *,
    verify: bool = True,
    reproducer: StrPath | None = None,
    **options: Unpack[Options],
) -> Report:
    """Rewrite a model so that the stock provider runs it rightly on the HTP, prove that, and write it to `output`."""
    path = check_output(output, model)
    job = open_job(model, options)
    check_output(path, *job.sources)
    return save(job, lower_job(job, verify, reproducer), path)


def save(job: Job, lowered: Lowered, path: Path) -> Report:
    check_output(path.with_name(f"{path.name}.data"), *job.sources)
    io.save(lowered.model, path)
    lowered.report.result["path"] = str(path)
    return lowered.report


def _is_encoded(value: ir.Value) -> bool:
    return bool(made_by(value, DEQUANTIZE)) or all(op_of(reader) == QUANTIZE for reader in value.consumers())


def observer_for(job: Job) -> Observer | None:
    samples = job.samples
    if samples is None:
        return None

    def measure(model: ir.Model, nodes: Sequence[ir.Node]) -> Mapping[str, Observed]:
        values = [value for value in values_of(nodes) if not _is_encoded(value)]
        found = observe(model, values, samples, len(samples), job.state) if values else {}
        return {name: Observed(each.interval().widen(_HEADROOM)) for name, each in found.items() if each.seen}

    return measure


def lower_job(
    job: Job, verify: bool, reproducer: StrPath | None = None, float_model: ir.Model | None = None, on_htp: bool = True
) -> Lowered:
    attempt = functools.partial(_try, verify=verify, float_model=float_model, on_htp=on_htp)
    lowered, number = attempt(job), 1
    while (verdict := lowered.verdict) and (gate := verdict.failed):
        following, dead_end = recover(job, lowered.rewritten, verdict, reproducer, f"fault-{number}")
        if following is None or number == _ATTEMPTS:
            raise GateError(f'The gate "{gate.name}" failed: {gate.detail}. {dead_end}', lowered.report)
        job, lowered, number = following, attempt(following), number + 1
    if verdict is None or not on_htp or (finer := with_inputs_through_u16(job, lowered.rewritten, verdict)) is None:
        return lowered
    second = attempt(finer)
    if second.verdict and not second.verdict.failed and second.verdict.differing < verdict.differing:
        return second
    return attempt(job) if job.context else lowered  # the context on disk is the last attempt's


def _try(job: Job, verify: bool, float_model: ir.Model | None, on_htp: bool) -> Lowered:
    rewritten = rewrite(job.prepared, job.settings, job.attempt, observer_for(job))
    findings = findings_for(
        job.prepared, node_list(job.original), job.settings, replace(job.attempt, refinements=frozenset())
    )
    _record(findings, rewritten)
    report = Report(job.label, job.settings.target.arch, findings, warnings=list(job.notes))
    if not verify:
        report.result["verified"] = False
        return Lowered(rewritten, report)
    verdict = gates.verify(
        job.bench(float_model), rewritten.model, rewritten.expected, rewritten.allowance(job.settings.tolerance), on_htp
    )
    report.gates, report.outputs = verdict.gates, [each.to_json() for each in verdict.errors]
    if verdict.failed is None:
        report.result.update(_figures(verdict.outcome))
    return Lowered(rewritten, report, verdict)


def _record(findings: Sequence[Finding], rewritten: Rewritten) -> None:
    """Bring the findings' plans up to what was really built."""
    for row in findings:
        decision = rewritten.tried.get(row.node)
        if decision is None or row.folded or (row.parent and row.plan == CPU):
            continue
        setbacks = rewritten.setbacks.get(row.node, [])
        built = max([decision.plan, *(plan for plan, _ in setbacks)], key=PLANS.index)
        if built != row.plan:
            row.plan, row.after = built, OFF_INTEGERS.get(built, decision.after)
        # Q/DQ nodes that we put beside a float op are no news about the user's model.
        met = (*decision.reasons, *(each for _, each in setbacks))
        row.reasons = tuple(dict.fromkeys((*row.reasons, *(each for each in met if each.code not in UNQUANTIZED))))


def _figures(outcome: Outcome) -> dict[str, object]:
    return {
        "verified": True,
        "ran_on": "device" if outcome.on_device else "emulator",
        "partitions": outcome.partitions,
        "cpu_nodes": outcome.on_cpu.total(),
        "integer_ops": outcome.in_integer.total(),
        "float_ops": outcome.in_float.total(),
        **outcome.versions,
    }

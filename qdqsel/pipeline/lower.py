"""`lower`: rewrite, verify, and when a gate fails, give the group at fault its next path."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Unpack

import onnx_ir as ir

from qdqsel.errors import GateError, QdqselError
from qdqsel.files import StrPath, check_output
from qdqsel.graph import io
from qdqsel.graph.lineage import PINNED, lineage
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.qdq import Observed
from qdqsel.graph.values import bodies, made_by, op_of
from qdqsel.pipeline import diagnose, gates
from qdqsel.pipeline.job import Job, Options, open_job
from qdqsel.pipeline.observe import observe, values_of
from qdqsel.pipeline.rewrite import Observer, Rewritten, rewrite
from qdqsel.pipeline.survey import roster, survey
from qdqsel.policy.decision import CPU, DEGRADED, FLOAT, PLANS
from qdqsel.policy.ordinary import refinements
from qdqsel.policy.reasons import UNQUANTIZED, Reason, reason
from qdqsel.policy.settings import Settings
from qdqsel.report.findings import Finding, Report
from qdqsel.runtime.backend import Outcome
from qdqsel.selectors import select

_HEADROOM = 4  # over what the samples showed. It costs 2 of 16 bits, and bounds still cap it
_ATTEMPTS = 12
_REPRODUCER_HINT = " --reproducer DIR saves the group for a bug report."


@dataclass
class Lowered:
    rewritten: Rewritten
    report: Report
    verdict: gates.Verdict | None = None

    @property
    def model(self) -> ir.Model:
        return self.rewritten.model


def lower(
    model: io.ModelSource,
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
    failed: dict[tuple[str, str], Reason] = {}
    settings = replace(job.settings, failed=failed)
    for attempt in range(1, _ATTEMPTS + 1):
        rewritten = rewrite(job.prepared, settings, observer_for(job))
        report = Report(
            job.label,
            settings.target.arch,
            survey(job.prepared, roster(job.original), replace(settings, careful=False)),
        )
        _record(report.groups, rewritten)
        if not verify:
            report.result["verified"] = False
            return Lowered(rewritten, report)
        verdict = gates.verify(job, rewritten, float_model, on_htp)
        report.gates, report.outputs = verdict.gates, [asdict(each) for each in verdict.errors]
        if (gate := verdict.failed) is None:
            report.result.update(figures(verdict.outcome))
            return Lowered(rewritten, report, verdict)
        if gate.name == gates.ON_HTP and attempt < _ATTEMPTS and _can_be_refined(rewritten, settings):
            settings = replace(settings, careful=True)
            continue
        culprits = _culprits(job, rewritten, verdict)
        origins = dict.fromkeys(lineage(node).origin for node in culprits)
        paths = [(origin, rewritten.tried[origin].plan) for origin in origins if origin in rewritten.tried]
        if reproducer is not None and culprits and culprits[0].graph is rewritten.model.graph:
            diagnose.save_reproducer(rewritten.model, culprits[0], verdict.feeds, Path(reproducer), f"fault-{attempt}")
        constructs = {lineage(node).origin for node in culprits if bodies(node)}
        fresh = [path for path in paths if (path[1] != CPU or path[0] in constructs) and path not in failed]
        if not fresh:
            break
        failed |= {path: reason("diverged", path=path[1], detail=f"{gate.name}, {gate.detail}") for path in fresh}
    assert gate is not None
    hint = _REPRODUCER_HINT if reproducer is None and paths else ""
    raise GateError(f'The gate "{gate.name}" failed: {gate.detail}. {_dead_end(gate.name, paths, fresh)}{hint}', report)


def _culprits(job: Job, rewritten: Rewritten, verdict: gates.Verdict) -> list[ir.Node]:
    assert verdict.failed is not None
    gate, detail = verdict.failed.name, verdict.failed.detail
    if gate == gates.CHECKER and (fault := gates.checker_fault(job.prepared)):
        raise QdqselError(f"{job.label} is not valid ONNX: {fault}. Export it again.")
    if any("the original gives NaN" in each.note for each in verdict.errors) and not job.samples:
        raise QdqselError("The model gives NaN or infinity on made-up samples. Pass real ones with --data.")
    if verdict.misplaced:
        constructs = [node for node in rewritten.model.graph if bodies(node)]
        if constructs and not verdict.outcome.partitions:  # the provider gave up on the whole model
            return [node for node in constructs if PINNED not in node.metadata_props]
        return list(verdict.misplaced)
    if gate in (gates.CHECKER, gates.ON_CPU):
        named = [node for node in rewritten.model.graph if f"'{node.name}'" in detail or f"({node.name})" in detail]
        if named or gate == gates.CHECKER:
            return named[:1]
        node = diagnose.first_fault_on_cpu(job.prepared, rewritten.model, verdict.feeds, verdict.tolerance)
    else:
        soc_model = job.settings.target.soc_model
        node = diagnose.first_fault_on_htp(rewritten.model, soc_model, verdict.feeds, verdict.tolerance)
    return [] if node is None else [node]


def _can_be_refined(rewritten: Rewritten, settings: Settings) -> bool:
    groups = filter(None, map(select, rewritten.expected))
    return not settings.careful and any(refinements(group, settings) for group in groups)


def _dead_end(gate: str, paths: Sequence[tuple[str, str]], fresh: Sequence[tuple[str, str]]) -> str:
    if not paths or fresh:
        return "No progress is being made: no single group's next path mends it."
    if gate == gates.ON_CPU:
        return f"Every patch for {paths[0][0]!r} would change the model's meaning."
    return f"No patch exists for {paths[0][0]!r}: its last path, the CPU, fails too."


def _record(findings: Sequence[Finding], rewritten: Rewritten) -> None:
    """Bring the survey's plans up to what was really built."""
    for row in findings:
        decision = rewritten.tried.get(row.node)
        if decision is None or row.folded or (row.parent and row.plan == CPU):
            continue
        setbacks = rewritten.setbacks.get(row.node, [])
        row.plan = max([decision.plan, *(plan for plan, _ in setbacks)], key=PLANS.index)
        row.after = {CPU: CPU, DEGRADED: FLOAT}.get(row.plan, row.after)
        # Q/DQ nodes that we put beside a float op are no news about the user's model.
        met = (*decision.reasons, *(each for _, each in setbacks))
        row.reasons = tuple(dict.fromkeys((*row.reasons, *(each for each in met if each.code not in UNQUANTIZED))))


def figures(outcome: Outcome) -> dict[str, object]:
    return {
        "verified": True,
        "ran_on": "device" if outcome.on_device else "emulator",
        "partitions": outcome.partitions,
        "cpu_nodes": outcome.on_cpu.total(),
        "integer_ops": outcome.in_integer.total(),
        "float_ops": outcome.in_float.total(),
        **outcome.versions,
    }

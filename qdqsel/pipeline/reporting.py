"""The report on an attempt: what became of each group, the gates, and all that the user should act on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from qdqsel.graph import io
from qdqsel.graph.ops import DEQUANTIZE
from qdqsel.graph.values import is_float, op_of, stored_tensor, walk
from qdqsel.passes.large_values import LARGE_VALUES
from qdqsel.pipeline.findings import findings_for, node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.rewrite import Rewritten
from qdqsel.policy.decision import CPU, FLOAT, INTEGER, OFF_INTEGERS, PLANS
from qdqsel.policy.reasons import KEPT, UNQUANTIZED
from qdqsel.policy.settings import Attempt
from qdqsel.report.findings import Finding
from qdqsel.report.printable import Report
from qdqsel.report.result import Result
from qdqsel.report.wording import count, some
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.verify.gates import ON_CPU, GateResults, describe

_RUINED_DB = 10  # of a model's own rounding. Its noise is then a third of its signal


def report_on(job: Job, rewritten: Rewritten, attempt: Attempt, verdict: GateResults | None) -> Report:
    findings = findings_for(
        job.prepared, node_list(job.original), job.settings, replace(attempt, refinements=frozenset())
    )
    _record(findings, rewritten)
    report = Report(job.label, job.settings.target.arch, findings, warnings=list(job.notes))
    if verdict is None:
        report.result.verified = False
        return report
    report.gates, report.outputs = verdict.gates, [each.to_json() for each in verdict.errors]
    if verdict.failed is None:
        report.result.verified, report.result.samples = True, len(verdict.feeds)
        add_placement(report.result, verdict.outcome)
        report.warnings += [*_accuracy_warnings(job, verdict), *_on_large_values(rewritten)]
    return report


def _accuracy_warnings(job: Job, verdict: GateResults) -> Iterator[str]:
    if job.budget.cut_short:
        cause = "The backend hung" if job.budget.seconds is None else "--gate-seconds ran out"
        yield f"{cause}, so the gates did less than they would have. Another machine may give another result."
    if verdict.spread and not verdict.against_float:
        yield (
            f"The result has {verdict.snr_db:.0f} dB{verdict.outcome.seen}, which is outside the tolerance. "
            "No one op is at fault: the HTP's rounding adds up over the model. Check that this is enough."
        )
    for broken in verdict.breaks[:1]:
        node = verdict.broken_at
        seen = ", on the CPU" if broken.gate == ON_CPU else verdict.outcome.seen
        where = f"{f', from the node {node!r} on' if node else ''}: {describe([broken.error])}{seen}"
        if size := broken.sample.right_up_to:
            yield (
                f"On made-up inputs, the result is right up to a size of {size:,}. "
                f"On {broken.sample.name} it is not{where}. If yours can be so large, --data settles it."
            )
        else:
            yield (
                f"The result is wrong on {broken.sample.name}{where}. "
                "If such inputs can come, pass some with --data, and the gates will mend or refuse it."
            )
    for own_db, section in (each.own for each in verdict.errors if job.samples and not verdict.against_float):
        if own_db < _RUINED_DB:
            yield (
                f"The model that you gave loses {section!r} to its own rounding "
                f"({own_db:.0f} dB on your samples), and the result is no better. "
                "Quantize the float model with `qdqsel quantize`."
            )


def _on_large_values(rewritten: Rewritten) -> Iterator[str]:
    for why in dict.fromkeys((mended := rewritten.changed_by.get(LARGE_VALUES.name, {})).values()):
        yield f"From {next(name for name in mended if mended[name] == why)!r} on: {why.message}"


def import_warnings(job: Job, result: ir.Model) -> Iterator[str]:
    if (narrow := _narrow_weights(job.prepared)) > (kept := _narrow_weights(result)):
        yield (
            f"{count(narrow - kept, 'weight')} of 4 bits or fewer had to be widened, since the HTP's kernels do not "
            f"take their scales. The model's weights now take {io.weight_bytes(result) / 1e6:,.1f} MB."
        )


def _narrow_weights(model: ir.Model) -> int:
    tensors = [stored_tensor(node.inputs[0]) for node in walk(model.graph) if op_of(node) == DEQUANTIZE]
    return sum(tensor.size for tensor in tensors if tensor is not None and tensor.dtype.bitwidth < 8)


def placement_warnings(report: Report, verdict: GateResults | None) -> Iterator[str]:
    """Say what runs in a worse place than stock puts it. The report's groups must be in the user's own nodes."""
    unasked = [row for row in report.counted() if not any(each.code in KEPT for each in row.reasons)]
    for stock, after in (((INTEGER, FLOAT), CPU), ((INTEGER,), FLOAT)):
        if rows := [row for row in unasked if row.stock in stock and row.after == after]:
            why = ", ".join(
                dict.fromkeys(each.code for row in rows for each in row.reasons if each.code not in UNQUANTIZED)
            )
            moved = (
                "run on the CPU, where stock uses the HTP"
                if after == CPU
                else "run in float, where stock uses integers"
            )
            yield f"{count(len(rows), 'group')} will {moved} ({why}): {some([row.node for row in rows])}."
    partitions = verdict.outcome.partitions if verdict else 1
    if partitions != 1:
        split = f"The model is split into {partitions} partitions, and each switch to the CPU costs time"
        yield f"{split if partitions else 'Nothing runs on the HTP'}. See the reasons of the groups on the CPU."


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


def add_placement(result: Result, run: HtpRun) -> None:
    result.ran_on, result.partitions, result.cpu_nodes = run.place, run.partitions, run.on_cpu.total()
    result.integer_ops, result.float_ops = run.in_integer.total(), run.in_float.total()
    result |= run.versions


def port_warnings(job: Job, shipped: ir.Model) -> Iterator[str]:
    floats = [value.name or "" for value in (*shipped.graph.inputs, *shipped.graph.outputs) if is_float(value)]
    if job.ports.integer and floats:
        yield f"--io integer left {some(floats)} in float: it is state, or no one encoding holds it."

"""`audit`: what the stock provider does with a model, and what qdqsel would do instead."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

from qdqsel import progress
from qdqsel.commands.recorded import for_each_model
from qdqsel.errors import QdqselError, public
from qdqsel.exam.reference import Reference
from qdqsel.exam.scoring import Scorer, accuracy_rows
from qdqsel.files import StrPath
from qdqsel.frontend.loading import ModelSource
from qdqsel.graph.annotations import IMPORTED_FROM
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import QDQ
from qdqsel.options import Options
from qdqsel.pipeline.findings import findings_for, in_users_terms, node_list
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.opening import open_job
from qdqsel.policy.decision import CPU, FAILS, FLOAT, INTEGER
from qdqsel.policy.reasons import reason
from qdqsel.recordings.folders import is_recording
from qdqsel.report.findings import Finding
from qdqsel.report.printable import Report
from qdqsel.report.wording import count
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.verify import diagnose
from qdqsel.verify.accuracy import Judge, OutputError
from qdqsel.verify.bench import Bench
from qdqsel.verify.gates import describe, still_usable, worst_first
from qdqsel.verify.quality import FLOOR_DB
from qdqsel.writing import check_output, write_text

_ERROR_SAMPLES = 4  # every group is an output in that run, which makes each sample slow
_FAILURES = ("load-failure", "batch-first", "empty-tensor")


@public
def audit(
    model: ModelSource, *, static: bool = False, html: StrPath | None = None, **options: Unpack[Options]
) -> Report:
    """Say what the stock provider does with a model, and what `lower` would do.

    Args:
        model: A path, bytes or a `ModelProto`, or a recording or another folder that qdqsel wrote. It is never changed.
        static: Work from the tables alone. Otherwise the real provider is asked, and its answers are checked.
        html: Also write the report as a page, to this file.
        **options: Those of `Options`. With `data`, each group's error is measured.

    Raises:
        QdqselError: The model, the samples or an option is wrong.
    """
    if is_recording(model):
        return for_each_model(audit, model, None, {**options, "static": static, "html": html})
    job = open_job(model, options)
    page = None if html is None else check_output(html, *job.sources)
    nodes, asking = node_list(job.original), not static and not host.obstacle()
    prepared = job.prepared if asking else job.prepare(job.original)  # only the provider needs the original
    report = Report(
        job.label,
        job.settings.target.arch,
        in_users_terms(prepared, findings_for(prepared, nodes, job.settings), not job.state),
        warnings=list(job.notes),
    )
    if asking:
        with Backend() as backend:
            _consult_provider(job, job.bench(backend), report)
    elif not static:
        report.warnings.append(f"{host.obstacle()} This audit is from the tables alone.")
    if page is not None:
        from qdqsel.report.html import audit_page

        write_text(page, audit_page(report, job.settings.tolerance))
    return report


def _consult_provider(job: Job, bench: Bench, report: Report) -> None:
    judge = _judge(job, report)
    with progress.step("Asking the provider"):
        outcome = bench.run_shipped(job.original, judge.feeds[: bench.affordable(job.prepared)] if judge else [])
    report.evidence = f"the provider, on the {outcome.place}"
    _place(report.groups, outcome)
    report.groups += _stranded(report.groups, outcome, dict(node_list(job.original)))
    if outcome.cut_short and not outcome.failure:
        report.warnings.append("--gate-seconds ran out, so fewer samples were compared.")
    if outcome.types_unknown:
        report.warnings.append("The provider wrote no dump of its graph, so ops in float may be shown as integer ones.")
    if outcome.failure:
        report.failure = outcome.failure
        _blame(job, bench, report, outcome)
    elif judge:
        report.compared = count(len(outcome.outputs), "sample" if job.samples else "seeded sample")
        if job.samples:
            _measure_groups(job, bench, report)
        _check_answers(job, bench, report, judge, outcome)


def _judge(job: Job, report: Report) -> Judge | None:
    try:
        return Judge(job.reference, job.feeds(), job.state, flat_model=job.prepared)
    except QdqselError as error:
        report.warnings.append(f"The answers were not checked. {error}")
        return None


def _measure_groups(job: Job, bench: Bench, report: Report) -> None:
    with progress.step("Measuring each group's error"):
        errors = diagnose.errors_along(bench, job.prepared, job.feeds()[:_ERROR_SAMPLES], job.settings.tolerance)
    diverged, last_part = False, {IMPORTED_FROM.get(node): node.name or "" for node in job.prepared.graph}
    for row in report.groups:
        if (error := errors.get(row.node) or errors.get(last_part.get(row.node, ""))) is not None:
            row.error, row.diverges = error.error, not error.passed and not diverged
            diverged |= row.diverges


def _check_answers(job: Job, bench: Bench, report: Report, judge: Judge, outcome: HtpRun) -> None:
    """Say how near the answers are. Only what was seen to be wrong is called so, and traced to its group."""
    errors = judge.compare(outcome.outputs, job.settings.tolerance)
    reference = Reference(job.reference, judge.feeds, job.prepared)
    scorer = Scorer(reference, (), judge.feeds, job.state)
    scores = scorer.scores(range(len(judge.feeds)), zip(judge.feeds, judge.expected, outcome.outputs))
    rows = sorted(accuracy_rows(scorer, [scores]), key=lambda row: -(row["worst_snr_db"] or 0))
    poorest = {
        row["output"]: {key: row.get(key) for key in ("median_snr_db", "worst_snr_db", "agreement")} for row in rows
    }
    report.outputs = [each.to_json() | poorest[each.name] for each in errors]
    if any(each.undefined for each in errors):
        report.compared = ""
        report.warnings.append(
            "The answers were not checked, since the model gives NaN or infinity. Pass other --data."
        )
        return
    suspects = [row for row in report.groups if row.silently_wrong]
    for row in suspects:
        row.silently_wrong = False
    ruined = any(tally.size.any() and tally.worst_db < FLOOR_DB for tally in scores.tallies)
    if ruined or not all(each.passed for each in errors):
        _trace_wrong_answers(
            job, bench, report, _Seen(errors, worst_first(judge, outcome.outputs), ruined, outcome.seen), suspects
        )


class _Seen(NamedTuple):
    errors: Sequence[OutputError]
    worst_first: Sequence[Feed]
    ruined: bool
    where: str


def _trace_wrong_answers(job: Job, bench: Bench, report: Report, seen: _Seen, suspects: Sequence[Finding]) -> None:
    """Blame the groups that a search finds, and those that the tables suspect if they go wrong by themselves."""
    model, tolerance, detail = job.prepared, job.settings.tolerance, describe(seen.errors) + seen.where
    feeds, groups = diagnose.few(seen.worst_first, model), {group.node: group for group in diagnose.groups_of(model)}
    faults = diagnose.find_faults(bench, model, feeds, tolerance)
    if (
        not seen.ruined
        and still_usable(seen.errors)
        and all(diagnose.is_rounding(each, groups, tolerance) for each in faults)
    ):
        report.warnings.append(f"The HTP's rounding adds up over the model, with no one op at fault: {detail}.")
        return
    known = {row.node for row in suspects}
    stretches = [[IMPORTED_FROM.get(node) or lineage(node).origin for node in fault.stretch] for fault in faults]
    blamed = {name for stretch in stretches for name in known.intersection(stretch) or stretch[-1:]}
    blamed |= diagnose.wrong_alone(bench, model, known, feeds, tolerance)
    for row in [row for row in report.groups if row.node in blamed] or suspects or list(report.counted())[-1:]:
        row.silently_wrong = True
        if row.node not in known:
            row.reasons += (reason("wrong-answer", op=row.op, detail=detail),)


def _place(rows: Sequence[Finding], outcome: HtpRun) -> None:
    """Put the provider's word in place of the tables'. It is silent on nodes that ONNX Runtime fused or inlined."""
    if not outcome.placements and outcome.failure:
        return
    stock_of = {row.node: row for row in rows}
    for row in rows:
        real, parent = outcome.placements.get(row.node), stock_of.get(row.parent or "")
        if real is None and parent is not None:
            real = parent.stock if parent.stock in (CPU, FLOAT) else None
        if real is None and row.stock in (CPU, FAILS) and not outcome.on_cpu:
            real = FLOAT if outcome.in_float else INTEGER
        if real == INTEGER and any(outcome.placements.get(name) == FLOAT for name in row.members):
            real = FLOAT
        row.partition = outcome.partition_of.get(row.node)
        if real is None or real == row.stock or (row.folded and real != CPU):
            continue
        if (not row.reasons and row.op not in QDQ) or row.folded:
            row.reasons += (reason("provider-differs", op=row.op),)
        row.stock, row.folded = real, False
        row.silently_wrong &= real != CPU


def _stranded(rows: Sequence[Finding], outcome: HtpRun, ops: Mapping[str, str]) -> list[Finding]:
    """Members of a group that the provider leaves on the CPU although it takes the group's op."""
    found = {
        name: row for row in rows if row.stock != CPU for name in row.members if outcome.placements.get(name) == CPU
    }
    return [
        Finding(name, ops[name], CPU, row.plan, row.after, (reason("provider-differs", op=ops[name]),))
        for name, row in found.items()
        if name in ops
    ]


def _blame(job: Job, bench: Bench, report: Report, outcome: HtpRun) -> None:
    """Trust the tables if they expected a failure. Otherwise search for the op."""
    culprits = [row for row in report.groups if any(each.code in _FAILURES for each in row.reasons)]
    if not culprits:
        culprits = [row for row in report.groups if row.node in outcome.named]
    if not culprits:
        ((stretch, _),) = diagnose.find_faults(bench, job.prepared, [], job.settings.tolerance)
        culprits = [row for row in report.groups if stretch and row.node == stretch[-1].name] or report.groups[-1:]
    for row in culprits:
        row.stock, row.folded = FAILS, False
        row.reasons += (reason("provider-failure", op=row.op, detail=report.failure.rstrip(".")),)

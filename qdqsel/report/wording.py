"""The sentences that the terminal and HTML reports share."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qdqsel.policy.reasons import SILENT_FAULTS, Reason
from qdqsel.report.findings import Finding, ReportData
from qdqsel.report.result import MetricRow, ModelRow, Result

_WHERE = {"integer": "in integers", "float": "in float", "cpu": "on the CPU", "fails": "failing to load"}
_SEVERITY = ("fails", "cpu", "float", "integer")


class Topic(NamedTuple):
    """All the groups that share one reason."""

    reason: Reason
    groups: list[Finding]

    @property
    def silently_wrong(self) -> bool:
        return self.reason.code in SILENT_FAULTS and any(row.silently_wrong for row in self.groups)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def figures(row: Mapping[str, Any]) -> str:
    forms = {
        "median_snr_db": "SNR {:.1f} dB on the median sample",
        "worst_snr_db": "{:.1f} dB on the worst",
        "feature_snr_db": "{:.1f} dB on the worst feature",
        "own_snr_db": "your file's own rounding leaves {:.1f} dB",
        "agreement": "{:.1%} of the decisions are the same",
    }
    return ", ".join(form.format(row[key]) for key, form in forms.items() if row.get(key) is not None)


def _score(metric: MetricRow) -> str:
    return f"{metric['after']:.4g}, where your model scores {metric['before']:.4g}"


def metric_figures(metric: MetricRow) -> str:
    return f"{_score(metric)}, on {metric['measured_on']}; {count(metric['calls'], 'call')} in all"


def move(row: Finding, is_done: bool) -> str:
    """Where a group runs with the stock provider, and where with qdqsel."""
    rewritten = "rewritten, " * (row.plan == "rewritten")
    return f"stock: {_WHERE[row.stock]}, {'now' if is_done else 'planned'}: {rewritten}{_WHERE[row.after]}"


def _exam_figure(result: Result) -> str:
    """What a headline says of the exam."""
    if metric := result.metric:
        return f"{metric['name']} is {_score(metric)}"
    rows = result.accuracy or []
    if worst := [row["worst_snr_db"] for row in rows if row["worst_snr_db"] is not None]:
        return f"{min(worst):.1f} dB on the worst sample"
    return f"{min((row['agreement'] for row in rows if row['agreement'] is not None), default=1):.1%} agree"


def _verified(report: ReportData) -> tuple[str, bool]:
    result = report.result
    partitions, place, summary = result["partitions"], result["ran_on"], report.summary
    parts = [_exam_figure(result)] if result.accuracy else []
    parts += [count(partitions, "HTP partition"), count(result["cpu_nodes"], "CPU node")]
    if summary["groups"]:
        parts.append(f"{summary['after']['integer']:,} of {count(summary['groups'], 'group')} in integers")
    if partitions != 1:
        return f"Right on the {place}, but {'split up' if partitions else 'not on the HTP'}: {', '.join(parts)}.", False
    but = f", with {count(len(report.warnings), 'warning')}" if report.warnings else ""
    word = "Verified" if result.verified else "Passed the gates"
    return f"{word} on the {place}{but}: {', '.join(parts)}.", not (result["cpu_nodes"] or but)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {_WHERE[where]}" for where, number in counts.items() if number) or "nothing to run"


def verdict(report: ReportData) -> tuple[str, bool]:
    """One sentence, and whether it is good news."""
    summary, result = report.summary, report.result
    if report.refused and result.accuracy:
        return f"Refused by the exam: {_exam_figure(result)}.", False
    if report.refused or any(not gate.passed for gate in report.gates):
        return "Refused: the result could not be shown right.", False
    if "partitions" in result:
        return _verified(report)
    if result.compared:
        return f"Right on the CPU, but not run on the HTP: {_exam_figure(result)}.", False
    if result:
        return "Written, but not verified.", False
    if summary["stock"]["fails"]:
        return "The stock provider cannot load this model.", False
    if wrong := summary["silently_wrong"]:
        gives = "gives" if report.compared else "can give"
        return f"The stock provider {gives} wrong answers, with no warning, in {count(wrong, 'group')}.", False
    if summary["stock"]["cpu"] or summary["stock"]["float"]:
        off = {where: summary["stock"][where] for where in ("cpu", "float")}
        return f"Of {count(summary['groups'], 'group')}, the stock provider leaves {tally(off)}.", False
    unchecked = "" if report.compared else " Its answers were not checked."
    return f"The stock provider runs this model on the HTP, in integers.{unchecked}", True


def recording_verdict(rows: Sequence[ModelRow]) -> tuple[str, bool]:
    placed = sum(bool(row["result"]) for row in rows)
    return f"{placed} of {count(len(rows), 'model')} will run on the NPU.", placed == len(rows)


def sweep_verdict(rows: Sequence[Mapping[str, Any]]) -> tuple[str, bool]:
    statuses = Counter(row["status"] for row in rows)
    places = " and the ".join(sorted({row["ran_on"] for row in rows if row["ran_on"]}))
    others = (("fail", "fail"), ("error", "could not run"), ("skipped", "skipped"))
    rest = "".join(f"; {statuses[status]:,} {words}" for status, words in others if statuses[status])
    sentence = f"{statuses['pass']:,} of {count(len(rows), 'case')} pass{f' on the {places}' if places else ''}{rest}."
    return sentence, not (statuses["fail"] or statuses["error"])


def topics(report: ReportData) -> list[Topic]:
    """The worst first."""
    grouped: defaultdict[Reason, list[Finding]] = defaultdict(list)
    for row in report.groups:
        for reason in () if row.folded else row.reasons:
            grouped[reason].append(row)
    return sorted(
        map(Topic, grouped, grouped.values()),
        key=lambda topic: (
            not topic.silently_wrong,
            min(_SEVERITY.index(row.stock) for row in topic.groups),
            -len(topic.groups),
        ),
    )


def run_hint(folder: str) -> str:
    return f"To use them: qdqsel run {shlex.quote(folder)} -- YOUR COMMAND"

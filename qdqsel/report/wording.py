"""The sentences that the terminal and HTML reports share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qdqsel.policy.reasons import SILENT_FAULTS, Reason
from qdqsel.report.findings import Finding, ReportData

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


def figures(score: Mapping[str, Any]) -> str:
    forms = {"snr_db": "{:.1f} dB", "cosine": "cosine {:.4f}", "agreement": "{:.1%} agree"}
    return ", ".join(form.format(score[key]) for key, form in forms.items() if score[key] is not None)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {_WHERE[where]}" for where, number in counts.items() if number) or "nothing to run"


def verdict(report: ReportData) -> tuple[str, bool]:
    """One sentence, and whether it is good news."""
    summary, result = report.summary, report.result
    if report.refused or any(not gate.passed for gate in report.gates):
        return "Refused: the result could not be shown right.", False
    if "partitions" in result:
        parts = [count(result["partitions"], "HTP partition"), count(result["cpu_nodes"], "CPU node")]
        parts.append(f"{result['integer_ops']:,} of {result['integer_ops'] + result['float_ops']:,} ops in integers")
        partitions, place = result["partitions"], result["ran_on"]
        if partitions != 1:
            return (
                f"Right on the {place}, but {'split up' if partitions else 'not on the HTP'}: {', '.join(parts)}.",
                False,
            )
        but = f", with {count(len(report.warnings), 'warning')}" if report.warnings else ""
        return f"Verified on the {place}{but}: {', '.join(parts)}.", not (result["cpu_nodes"] or but)
    if result:
        return "Written, but not verified.", False
    if summary["stock"]["fails"]:
        return "The stock provider cannot load this model.", False
    if wrong := summary["silently_wrong"]:
        return f"The stock provider can give wrong answers, with no warning, in {count(wrong, 'group')}.", False
    if summary["stock"]["cpu"] or summary["stock"]["float"]:
        off = {where: summary["stock"][where] for where in ("cpu", "float")}
        return f"Of {count(summary['groups'], 'group')}, the stock provider leaves {tally(off)}.", False
    unchecked = "" if report.compared else " Its answers were not checked."
    return f"The stock provider runs this model on the HTP, in integers.{unchecked}", True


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

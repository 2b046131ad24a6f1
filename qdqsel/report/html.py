"""Reports as single offline HTML files. Jinja escapes all text, and the table's script only sets textContent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jinja2

from qdqsel.report.findings import Finding, Report
from qdqsel.report.wording import count, sweep_verdict, tally, topics, verdict

_DECADES = 6  # the charts run from 0.0001% to 100%


def _page(**content: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qdqsel", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("page.html").render(count=count, **content)


def _height(share: float | None) -> float:
    """From the chart's top, in percent. An error with no figure is off the scale."""
    exponent = 0 if share is None or not share < 1 else -math.log10(max(share, 10**-_DECADES))
    return round(100 * exponent / _DECADES, 2)


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.3%}"


def _runs(rows: Sequence[Finding], kinds: Iterable[tuple[str, object]]) -> list[dict[str, Any]]:
    """Neighbouring groups with one placement, in one partition, are one block."""
    runs, start = [], 0
    for (kind, _), members in itertools.groupby(kinds):
        size = len(list(members))
        span = rows[start].node if size == 1 else f"{rows[start].node} … {rows[start + size - 1].node}"
        runs.append(
            {"x": 100 * start / len(rows), "width": 100 * size / len(rows), "kind": kind, "label": f"{kind}: {span}"}
        )
        start += size
    return runs


def _partitions(kinds: Iterable[str]) -> str:
    stretches = sum(not on_cpu for on_cpu, _ in itertools.groupby(kind == "cpu" for kind in kinds))
    return f"{count(stretches, 'run')} on the HTP"


def audit_page(report: Report, tolerance: float) -> str:
    rows, summary = list(report.counted()), report.summary
    before = [("wrong" if row.silently_wrong else row.stock, row.partition) for row in rows]
    measured = [row for row in rows if row.error is not None]
    points = [
        {"y": _height(row.error), "bad": row.diverges, "label": f"{row.node}: {_percent(row.error)}"}
        for row in measured
    ]
    sentence, good = verdict(report)
    return _page(
        title=f"{report.model} on {report.arch}",
        verdict=sentence,
        good=good,
        subtitle=f"Stock placement is from {report.evidence}.",
        strips=[
            ("Stock", f"{tally(summary['stock'])}; {_partitions(row.stock for row in rows)}", _runs(rows, before)),
            ("Planned", f"{tally(summary['after'])}; {_partitions(row.after for row in rows)}", _runs(rows, ((row.after, 0) for row in rows))),
        ],
        chart=points and {
            "title": "Error along the graph",
            "caption": "The untouched model on the HTP, in graph order. The line is the tolerance; red marks the first divergence.",
            "points": points,
            "line": _height(tolerance),
        },
        topics=topics(report),
        columns=["node", "op", "stock", "plan", "after", "error", "reasons"],
        rows=[
            [row.node, row.op, row.stock + " (wrong)" * row.silently_wrong, row.plan, row.after, _percent(row.error),
             ", ".join(dict.fromkeys(reason.code for reason in row.reasons))]
            for row in rows
        ],
    )  # fmt: skip


def _latency(row: Mapping[str, Any]) -> str:
    if row["latency_us"] is None:
        return ""
    uncosted = f", {count(row['uncosted_ops'], 'op')} uncosted" if row["uncosted_ops"] else ""
    return f"{row['latency_us']:,} µs ({row['latency_source'].split()[0]}{uncosted})"


def sweep_page(rows: Sequence[Mapping[str, Any]]) -> str:
    sentence, good = sweep_verdict(rows)
    measured = [row for row in rows if row["bound"] is not None]
    setups = (f"{row['chip']} with " + ", ".join(map(" ".join, row["versions"].items())) for row in measured)
    points = [
        {"y": _height(row["error"]), "bound": _height(row["bound"]), "bad": row["status"] != "pass",
         "label": f"{row['case']}: {_percent(row['error'])} of {_percent(row['bound'])}"}
        for row in measured
    ]  # fmt: skip
    return _page(
        title="Accuracy sweep",
        verdict=sentence,
        good=good,
        subtitle="; ".join(dict.fromkeys(setups)),
        chart=points and {
            "title": "Error against bound",
            "caption": "A dot for each case, and a dash for its bound. A passing dot above its dash is within the model's own noise.",
            "points": points,
        },
        columns=["case", "arch", "status", "error", "bound", "SNR", "integer / float / CPU ops", "latency", "ran on", "note"],
        rows=[
            [row["case"], row["arch"], row["status"], _percent(row["error"]),
             row["bound"] and f"{_percent(row['bound'])} ({row['bound_source']})",
             row["snr_db"] and f"{row['snr_db']:.0f} dB",
             row["types"] and " / ".join(map(str, [*(sum(each.values()) for each in row["types"].values()), row["cpu_nodes"]])),
             _latency(row), row["ran_on"], row["note"]]
            for row in sorted(rows, key=lambda row: row["status"] == "pass")
        ],
    )  # fmt: skip

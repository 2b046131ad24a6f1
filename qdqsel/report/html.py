"""Reports as single offline HTML files. Jinja escapes all text, and the table's script only sets textContent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from qdqsel.report import overview, speed
from qdqsel.report.findings import Finding, ReportData
from qdqsel.report.wording import (
    count,
    metric_figures,
    recording_verdict,
    run_hint,
    sweep_verdict,
    tally,
    topics,
    verdict,
)

Strip = tuple[str, str, list[dict[str, Any]]]  # a name, a caption and coloured blocks
_MOST_PLOTTED_DB = 80
_DECADES = 6  # the charts run from 0.0001% to 100%


class Section(NamedTuple):
    """A heading, and under it any of warnings, named facts and a table."""

    title: str
    warnings: Sequence[str] = ()
    facts: Sequence[tuple[str, str]] = ()
    table: Sequence[Mapping[str, str]] = ()


def _page(judgement: tuple[str, bool], table: Sequence[Mapping[str, object]], **content: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qdqsel", "report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    content |= {"columns": list(table[0]) if table else [], "rows": [list(row.values()) for row in table]}
    return environment.get_template("page.html").render(count=count, verdict=judgement[0], good=judgement[1], **content)


def _height(share: float | None) -> float:
    """A bar's distance from the chart's top, in percent. An error with no figure is off the scale."""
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


def _strip(name: str, rows: Sequence[Finding], kinds: Sequence[tuple[str, object]], counts: Mapping[str, int]) -> Strip:
    stretches = sum(not on_cpu for on_cpu, _ in itertools.groupby(kind == "cpu" for kind, _ in kinds))
    return name, f"{tally(counts)}; {count(stretches, 'HTP segment')}", _runs(rows, kinds)


def _colour(bad: bool, over: bool) -> str:
    """Red, amber or green, by the names that the placements give them."""
    return "wrong" if bad else "float" if over else "integer"


def _point(name: str, error: float | None, kind: str, bound: float | None = None) -> dict[str, Any]:
    label = f"{name}: {_percent(error)}" + (f" of {_percent(bound)}" if bound else "")
    return {"y": _height(error), "bound": bound and _height(bound), "kind": kind, "label": label}


def _finding_cells(row: Finding) -> dict[str, object]:
    return {
        "node": row.node,
        "op": row.op,
        "stock": row.stock + " (wrong)" * row.silently_wrong,
        "plan": row.plan,
        "after": row.after,
        "error": _percent(row.error),
        "reasons": ", ".join(dict.fromkeys(reason.code for reason in row.reasons)),
    }


def audit_page(report: ReportData, tolerance: float) -> str:
    rows, summary = list(report.counted()), report.summary
    before = [("wrong" if row.silently_wrong else row.stock, row.partition) for row in rows]
    return _page(
        verdict(report),
        list(map(_finding_cells, rows)),
        title=f"{report.model} on {report.arch}",
        subtitle=f"Stock placement is from {report.evidence}.",
        strips=[
            _strip("Stock", rows, before, summary["stock"]),
            _strip("Planned", rows, [(row.after, None) for row in rows], summary["after"]),
        ],
        chart={
            "title": "Error along the graph",
            "caption": "The untouched model on the HTP. The line is the tolerance, and red the first divergence.",
            "points": [
                _point(row.node, row.error, _colour(row.diverges, row.error > tolerance))
                for row in rows
                if row.error is not None
            ],
            "line": _height(tolerance),
        },
        topics=topics(report),
    )


def _case_cells(row: Mapping[str, Any]) -> dict[str, object]:
    ops = row["types"] and [*(sum(each.values()) for each in row["types"].values()), row["cpu_nodes"]]
    uncosted = f", {count(row['uncosted_ops'], 'op')} uncosted" if row["uncosted_ops"] else ""
    return {
        "case": row["case"],
        "arch": row["arch"],
        "status": row["status"],
        "error": _percent(row["error"]),
        "bound": row["bound"] and f"{_percent(row['bound'])} ({row['bound_source']})",
        "SNR": row["snr_db"] and f"{row['snr_db']:.0f} dB",
        "integer / float / CPU ops": ops and " / ".join(map(str, ops)),
        "latency": row["latency_us"] and f"{row['latency_us']:,} µs ({row['latency_source'].split()[0]}{uncosted})",
        "ran on": row["ran_on"],
        "note": row["note"],
    }


def sweep_page(rows: Sequence[Mapping[str, Any]]) -> str:
    measured = [row for row in rows if row["bound"] is not None]
    setups = (f"{row['chip']} with " + ", ".join(map(" ".join, row["versions"].items())) for row in measured)
    return _page(
        sweep_verdict(rows),
        [_case_cells(row) for row in sorted(rows, key=lambda row: row["status"] == "pass")],
        title="Accuracy sweep",
        subtitle="; ".join(dict.fromkeys(setups)),
        chart={
            "title": "Error against bound",
            "caption": "A dot for each case and a dash for its bound. Amber cases pass by the model's own noise.",
            "points": [
                _point(row["case"], row["error"], _colour(row["status"] != "pass", row["own_noise"]), row["bound"])
                for row in measured
            ],
        },
    )


def _round_ticks(largest: float) -> range:
    """From zero to the largest figure or just beyond, in at most six steps of 1, 2 or 5 times a power of ten."""
    steps = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(step for step in steps if 6 * step >= largest)
    return range(0, max(math.ceil(largest / step), 1) * step + 1, step)


def _result_sections(result: Mapping[str, Any], warnings: Sequence[str]) -> list[Section]:
    sections = (
        Section("To act on", warnings),
        Section("Accuracy and latency", facts=list(overview.main_figures(result))),
        Section("Each output", table=list(map(overview.accuracy_cells, result.get("accuracy") or ()))),
        Section("Buckets", table=list(map(speed.bucket_cells, result.get("buckets") or ()))),
        Section("To run it", facts=list(overview.how_to_run(result))),
    )
    return [each for each in sections if each.warnings or each.facts or each.table]


def recording_page(report: ReportData) -> str:
    """The page of `optimize` on a recording, with a section for each model."""
    rows, sections = report.result.models or [], []
    for row in rows:
        own = row["report"] or {"result": {}, "warnings": []}
        result, place = (own["result"], "NPU") if row["result"] else ({}, "CPU")
        facts = [("runs on", f"the {place}"), ("verdict", row["summary"]), *overview.main_figures(result)]
        outputs = list(map(overview.accuracy_cells, result.get("accuracy") or ()))
        sections.append(Section(row["name"], own["warnings"], [*facts, ("by hand", row["command"])], outputs))
    return _page(
        recording_verdict(rows),
        [],
        title=f"{report.model} on {report.arch}",
        subtitle=run_hint(report.result.path or ""),
        sections=sections,
    )


def optimize_page(report: ReportData, target_db: float | None) -> str:
    rows = report.result["candidates"]
    shown = [row for row in rows if row["snr_db"] is not None and row["predicted_us"] is not None]
    ticks = _round_ticks(1.15 * max((row["predicted_us"] for row in shown), default=1))
    top = 10 * math.ceil(min(max([target_db or 0, *(row["snr_db"] for row in shown)]), _MOST_PLOTTED_DB) / 10 + 0.5)

    def height(decibels: float) -> float:
        return round(100 * (1 - min(max(decibels / top, 0), 1)), 2)

    points = [
        {
            "x": round(100 * row["predicted_us"] / ticks[-1], 2),
            "y": height(row["snr_db"]),
            "kind": {"chosen": "integer", "slower": "cpu"}.get(row["status"], "wrong"),
            "label": row["name"],
        }
        for row in shown
    ]
    scatter = {
        "points": points,
        "target": target_db and height(target_db),
        "rows": [(height(level), f"{level} dB") for level in range(0, top + 1, 10)],
        "columns": [(round(100 * tick / ticks[-1], 2), f"{tick:,} µs") for tick in ticks],
    }
    subtitle = (
        f"{speed.latency_heading(report.result, report.arch)}. The plot has the times that this predicts for the chip. "
        "A candidate's SNR is of the worst output, in tuning."
    )
    table = list(map(speed.candidate_cells, rows))
    return _page(
        verdict(report),
        table,
        title=f"{report.model} on {report.arch}",
        subtitle=subtitle,
        scatter=scatter,
        sections=_result_sections(report.result, report.warnings),
    )


def profile_page(report: ReportData) -> str:
    profile = report.result["profile"]
    table, longest = speed.profile_rows(profile), max(row["us"] or 1 for row in profile["stretches"])
    bars = [
        {"label": f"{cells['nodes']}: {cells['time']}"}
        | {key: round(100 * min((row[key] or 0) / longest, 1), 2) for key in ("us", "floor_us")}
        for row, cells in zip(profile["stretches"], table)
    ]
    for row, cells in zip(profile["stretches"], table):
        cells["costliest, timed alone"] = "; ".join("{op} {node}: {us:,} µs".format(**each) for each in row["costly"])
    title, subtitle = f"{report.model} on {report.arch}", speed.profile_caption(profile)
    return _page((speed.profile_headline(profile), True), table, title=title, subtitle=subtitle, bars=bars)


def exam_page(report: ReportData) -> str:
    result = report.result
    notes = [f"{result.metric['name']}: {metric_figures(result.metric)}."] if result.metric else []
    subtitle = " ".join([f"Against {result.reference}, on {result.measured_on}.", *notes, *report.warnings])
    title = f"{result.compared} against {report.model}, on {report.arch}"
    return _page(
        verdict(report), list(map(overview.accuracy_cells, result.accuracy or ())), title=title, subtitle=subtitle
    )

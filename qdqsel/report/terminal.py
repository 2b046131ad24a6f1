"""A report in the terminal: the verdict, what to act on, the figures, and how to run the result.

Names from the model are never read as markup.
"""

from __future__ import annotations

import io
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from qdqsel.errors import printable
from qdqsel.policy.reasons import MEASURED, SEEN, asks_for_action
from qdqsel.report import overview, speed
from qdqsel.report.findings import Gate, ReportData
from qdqsel.report.wording import (
    Topic,
    count,
    figures,
    move,
    recording_verdict,
    run_hint,
    some,
    sweep_verdict,
    tally,
    topics,
    verdict,
)

_TOPICS, _ROWS = 12, 30  # what fits a screen or two; --json has all
_WIDTH = 110  # when the output is not a terminal


def plain(text: object, style: str = "") -> Text:
    return Text(printable(text), style)


def _columns(*rows: tuple[object, ...], styles: tuple[str, ...] = ("dim",)) -> Padding:
    table = Table.grid(padding=(0, 2))
    for column in range(len(rows[0])):
        table.add_column(style=styles[column] if column < len(styles) else "", overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return Padding.indent(table, 2)


def _needs_action(topic: Topic, report: ReportData) -> bool:
    return not report.result or asks_for_action(topic.reason, quantized=report.result.weight_edits is not None)


def _topic(topic: Topic, report: ReportData) -> Iterator[RenderableType]:
    rows, result = topic.groups, report.result
    moves = Counter(move(row, is_done=bool(result)) for row in rows)
    heading = plain(topic.reason.code, "bold") + plain(f"  {count(len(rows), 'group')}  {'; '.join(moves)}", "cyan")
    alarm = plain("  WRONG ON STOCK", "bold red") if report.compared else plain("  can be wrong on stock", "yellow")
    yield heading + alarm if topic.silently_wrong else heading
    lines = [("why", topic.reason.message), ("nodes", some([row.node for row in rows]))]
    if topic.silently_wrong and topic.reason.evidence == MEASURED:
        lines.insert(1, ("seen", SEEN))
    if _needs_action(topic, report):
        lines.append(("fix", topic.reason.remedy))
    yield _columns(*lines)


def _errors(report: ReportData) -> Iterator[RenderableType]:
    rows = [row for row in report.groups if row.error is not None]
    if not rows:
        return
    if (first := next((n for n, row in enumerate(rows) if row.diverges), None)) is None:
        yield from (Text(), plain("On the HTP, no group of the untouched model diverges. --json has each one's error."))
        return
    shown = rows[max(min(first - _ROWS // 3, len(rows) - _ROWS), 0) :][:_ROWS]
    cut = f" ({len(shown)} of {len(rows):,}; --json has all)" if len(shown) < len(rows) else ""
    yield Text()
    yield plain(f"Error of the untouched model on the HTP, in graph order{cut}", "bold")
    marks = {True: plain("← first divergence", "bold red"), False: ""}
    yield _columns(*((row.node, row.op, f"{row.error:.3%}", marks[row.diverges]) for row in shown), styles=())


def _section(title: str, body: RenderableType) -> tuple[RenderableType, ...]:
    return Text(), plain(title, "bold"), body


def _topics(found: Sequence[Topic], report: ReportData) -> Iterator[RenderableType]:
    for topic in found[:_TOPICS]:
        yield from (Text(), *_topic(topic, report))
    if len(found) > _TOPICS:
        yield from (Text(), plain(f"{count(len(found) - _TOPICS, 'more reason')}; --json has all.", "dim"))


def _gates(gates: Sequence[Gate]) -> Iterator[RenderableType]:
    marks = {True: plain("pass", "green"), False: plain("FAIL", "bold red")}
    if rows := [(marks[gate.passed], gate.name, gate.detail) for gate in gates]:
        yield from _section("Checks", _columns(*rows, styles=()))


def _placement(report: ReportData) -> Padding:
    summary, result = report.summary, report.result
    lines = [
        ("model", f"{report.model} on {report.arch}"),
        ("stock", f"{tally(summary['stock'])} (from {report.evidence})"),
        ("now" if result and not report.refused else "plan", tally(summary["after"])),
    ]
    if result.compared:
        lines[1:] = [("result", result.compared)]
    if not result and not report.gates:
        lines.append(("values", f"compared on {report.compared}" if report.compared else "not compared"))
    return _columns(*lines)


def _audit(report: ReportData) -> Iterator[RenderableType]:
    """What the stock provider does with a model, or why no result was made."""
    yield _placement(report)
    yield from _gates([gate for gate in report.gates if not gate.passed])
    yield from _topics(topics(report), report)
    yield from _errors(report)
    if report.compared:
        outputs = [(each["name"], f"{figures(each)}, error {each['error']:.2%}") for each in report.outputs[:_ROWS]]
        yield from _section(f"The stock provider's answers, on {report.compared}", _columns(*outputs, styles=()))


def _result(report: ReportData) -> Iterator[RenderableType]:
    result = report.result
    yield from _gates([gate for gate in report.gates if not gate.passed])
    yield from _topics([each for each in topics(report) if _needs_action(each, report)], report)
    lines = [("model", f"{report.model} on {report.arch}"), *overview.main_figures(result)]
    lines += [(name, result[key]) for name, key in (("result", "compared"), ("wrote", "path")) if key in result]
    yield from (Text(), _columns(*lines))
    if len(rows := result.accuracy or []) > 1:
        yield from _section("Each output", _columns(*((row["part"], figures(row)) for row in rows[:_ROWS]), styles=()))
    if result.candidates:
        yield from _section("Candidates", _table(list(map(speed.candidate_cells, result.candidates))))
    if result.buckets:
        yield from _section("Buckets", _table(list(map(speed.bucket_cells, result.buckets))))
    if result.estimated_for and result.estimated_us is not None:
        yield from _section(speed.latency_heading(result, report.arch), _columns(*speed.latency_rows(result)))
    if not report.refused and (steps := list(overview.how_to_run(result))):
        yield from _section("To run it, through qdqsel or in plain ONNX Runtime", _columns(*steps))


def _details(report: ReportData) -> Iterator[RenderableType]:
    """What was changed and checked, for `-v`."""
    yield from _section("What was changed", _placement(report))
    yield from _topics([each for each in topics(report) if not _needs_action(each, report)], report)
    if rows := [(each.node, each.op, each.to, f"{each.share:.1%} of the error") for each in report.promotions]:
        yield from _section(f"{count(len(rows), 'tensor')} got more precision", _columns(*rows[:_ROWS], styles=()))
    if edits := report.result.weight_edits:
        yield from (Text(), plain(f"The weights were improved by: {', '.join(edits)}."))
    yield from _gates([gate for gate in report.gates if gate.passed])


def _table(rows: Sequence[Mapping[str, str]]) -> Padding:
    return _columns(tuple(plain(name, "dim") for name in rows[0]), *(tuple(row.values()) for row in rows), styles=())


def _models(report: ReportData) -> Iterator[RenderableType]:
    rows, path = report.result.models or [], report.result.path
    wrote, _ = recording_verdict(rows)
    yield plain(wrote if path or report.refused else f"{report.model} has {count(len(rows), 'model')}.", "bold")
    yield from (plain(f"Warning: {line}", "yellow") for line in report.warnings)
    for row in rows:
        stays = "Stays on the CPU. " * (not row["result"] and bool(path or report.refused))
        yield from (Text(), plain(row["name"], "bold") + plain(f"  {count(row['calls'], 'call')}", "cyan"))
        yield Padding.indent(plain(stays + row["summary"]), 2)
        yield Text(printable(f"  {row['command']}"), "dim", no_wrap=True, overflow="ignore")  # so that it can be copied
    if path:
        yield from (Text(), plain(run_hint(path)))


def render_recording(rows: Sequence[Mapping[str, Any]]) -> Iterator[RenderableType]:
    yield plain(f"Recorded {count(len(rows), 'model')}.", "bold")
    if rows:
        cells = [
            {"model": row["name"], **{key: f"{row[key]:,}" for key in ("calls", "kept", "shapes")}} for row in rows
        ]
        yield _table(cells)
    if few := [row["name"] for row in rows if row["needs_more"]]:
        yield plain(f"More calls are needed of {some(few)}. Record the program again, on other inputs.", "yellow")
    if not rows:
        yield plain(
            "The command opened no model with ONNX Runtime for Python, or ran Python with -I, -E or -S.", "yellow"
        )


def render(report: ReportData, verbose: bool = False) -> Iterator[RenderableType]:
    if report.result.models is not None:
        yield from _models(report)
        return
    if profile := report.result.get("profile"):
        yield from (plain(speed.profile_headline(profile), "bold"), plain(speed.profile_caption(profile)), Text())
        yield _table(speed.profile_rows(profile))
        if costly := speed.costly_rows(profile):
            yield from (Text(), _table(costly[:_TOPICS]))
        return
    sentence, good = verdict(report)
    yield plain(sentence, "bold green" if good else "bold yellow")
    yield from (plain(f"Warning: {warning}", "yellow") for warning in report.warnings)
    yield from _result(report) if report.result else _audit(report)
    if report.result and verbose:
        yield from _details(report)


def render_sweep(rows: Sequence[Mapping[str, Any]], folder: object) -> Iterator[RenderableType]:
    sentence, good = sweep_verdict(rows)
    yield plain(sentence, "bold green" if good else "bold red")
    if others := [row for row in rows if row["status"] != "pass"]:
        yield _columns(*((row["status"], row["case"], row["note"]) for row in others[:_ROWS]))
    yield plain(f"Wrote results.json, tolerances.toml and report.html to {folder}.")


def render_bundle(reports: Mapping[str, ReportData], folder: object) -> Iterator[RenderableType]:
    yield _columns(*((name, verdict(report)[0]) for name, report in reports.items()))
    found = reports["decode"].result["agreement"]
    yield plain(
        f"On {found['tokens']:,} held-out tokens, on the CPU, it picks the float model's token {found['top1']:.1%} of "
        f"the time, with a KL of {found['kl']:.3f}. Its perplexity is {found['perplexity']:,.2f}, and the float "
        f"model's is {found['float_perplexity']:,.2f}."
    )
    yield from map(plain, reports["decode"].result.advice or ())
    for name, report in reports.items():
        yield from (plain(f"Warning, in {name}: {warning}", "yellow") for warning in report.warnings)
    yield plain(f"Wrote the bundle to {folder}.")


def render_export(checked_on: str | None, warnings: Sequence[str], folder: object) -> Iterator[RenderableType]:
    if checked_on:
        yield plain(f"On the {checked_on}, onnxruntime-genai gave the bundle's logits, to the bit.", "bold green")
    yield from (plain(f"Warning: {warning}", "yellow") for warning in warnings)
    yield plain(f"Wrote the folder {folder}.")


def render_chips(chips: Sequence[Mapping[str, Any]]) -> Iterator[RenderableType]:
    yield _table(
        [
            {
                "arch": each["arch"],
                "floats": "fp16" if each["fp16"] else "none",
                "VTCM": f"{each['vtcm_mb']} MB",
                "number": each["soc_model"],
                "names": ", ".join(each["names"]),
            }
            for each in chips
        ]
    )


def render_facts(facts: Mapping[str, str]) -> Iterator[RenderableType]:
    yield _columns(*facts.items())


def show(parts: Iterable[RenderableType]) -> None:
    if sys.stdout.isatty():
        Console().print(Group(*parts), crop=False)
    else:
        print(as_text(parts))


def as_text(parts: Iterable[RenderableType]) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=_WIDTH, color_system=None).print(Group(*parts), crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

"""What the stages of a command return, and the one function that assembles a report from them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from qdqsel.exam import ExamResult
from qdqsel.htp.port_changes import as_shipped
from qdqsel.htp.ports import usage_of
from qdqsel.pipeline.job import Job
from qdqsel.report.findings import Finding, Gate, Promotion
from qdqsel.report.printable import Report
from qdqsel.report.result import BucketRow, CandidateRow, Latency, Result, TailRow, UntouchedLatency
from qdqsel.runtime import provider
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.runtime.input_limits import limits_of
from qdqsel.verify.gates import GateResults

_WORST = {"partitions": max, "cpu_nodes": max, "estimated_us": max}
_OF_THE_EXAM = ("accuracy", "snr_db", "snr_on", "measured_on", "reference", "same_shapes", "metric")
_NOT_RESULTS = ("after", "warnings")  # fields that the report holds elsewhere


class Choice(NamedTuple):
    """How a model was quantized."""

    weight_edits: list[str]
    promotions: Sequence[Promotion] = ()
    snr_db: float | None = None  # in tuning, of the poorest output that the target is about
    candidates: list[CandidateRow] | None = None


class Latencies(NamedTuple):
    after: Latency
    before: UntouchedLatency
    fp16: Latency | None
    speedup: list[float] | None
    estimated_for: str
    vtcm_mb: int | None
    warnings: Sequence[str]


@dataclass(frozen=True)
class Made:
    """A static model for the HTP, and what is known of it."""

    job: Job
    model: ir.Model
    groups: Sequence[Finding]
    gates: GateResults | None
    warnings: Sequence[str] = ()
    choice: Choice | None = None
    tail: TailRow | None = None
    checks: Sequence[Gate] = ()  # passed besides the gates

    @functools.cached_property
    def shipped(self) -> ir.Model:
        """The model, with the inputs and outputs that were asked for."""
        return as_shipped(self.model, self.job.ports, self.job.provider_options, self.job.state)


Maker = Callable[[Job], Made]


def assemble(
    label: str,
    arch: str,
    made: Made | None = None,
    exam: ExamResult | None = None,
    latencies: Latencies | None = None,
    *,
    buckets: Sequence[BucketRow] = (),
    warnings: Sequence[str] = (),
    refused: bool = False,
    **named: str,
) -> Report:
    """Assemble a report. `named` holds the `path` that was written, or the result that was `compared`."""
    report = Report(label, arch, [], refused=refused or bool(exam and exam.refusal))
    fields: dict[str, Any] = {"verified": bool(exam and exam.verified), **named}
    if made:
        report.groups, report.gates = list(made.groups), [*(made.gates.gates if made.gates else ()), *made.checks]
        report.outputs = [each.to_json() for each in made.gates.errors] if made.gates else []
        report.promotions = list(made.choice.promotions) if made.choice else []
        fields |= _of_model(made)
        fields |= (
            {"weight_edits": made.choice.weight_edits, "candidates": made.choice.candidates} if made.choice else {}
        )
    elif exam and exam.run:
        fields |= _placement(exam.run)
    if exam:
        fields |= {key: getattr(exam, key) for key in _OF_THE_EXAM}
        if made and made.tail and exam.same_shapes is not None:
            fields["tail"] = made.tail | {"same_shapes": exam.same_shapes}
    fields |= latencies._asdict() if latencies else {}
    report.result = Result(
        {key: value for key, value in fields.items() if value is not None and key not in _NOT_RESULTS}
    )
    report.result |= (dict(latencies.after) if latencies else {}) | _of_buckets(buckets)
    sources = (made and made.warnings, warnings, exam and exam.warnings, latencies and latencies.warnings)
    report.warnings = [line for lines in sources for line in lines or ()]
    return report


def _of_model(made: Made) -> dict[str, Any]:
    if made.gates and made.gates.failed:
        return {}
    options = provider.plain_options(made.job.settings.target.soc_model, made.job.provider_options)
    fields: dict[str, Any] = {
        "provider_options": options,
        "io": usage_of(made.shipped.metadata_props).io,
        "tail": made.tail,
    }
    fields["input_limits"] = {name: list(ends) for name, ends in limits_of(made.model.metadata_props).items()}
    return fields | ({"samples": len(made.gates.feeds), **_placement(made.gates.outcome)} if made.gates else {})


def _placement(run: HtpRun) -> dict[str, Any]:
    ops = {"cpu_nodes": run.on_cpu.total(), "integer_ops": run.in_integer.total(), "float_ops": run.in_float.total()}
    return {"ran_on": run.place, "partitions": run.partitions, **ops, **run.versions}


def _of_buckets(rows: Sequence[BucketRow]) -> dict[str, Any]:
    """The rows, and the worst figures of any, since the result speaks for all."""
    figures = {key: [each for row in rows if isinstance(each := row.get(key), int | float)] for key in _WORST}
    return {key: _WORST[key](each) for key, each in figures.items() if each} | ({"buckets": list(rows)} if rows else {})


def report_on(made: Made, refused: bool = False) -> Report:
    """The report on a model that is not examined."""
    return assemble(made.job.label, made.job.settings.target.arch, made, refused=refused)

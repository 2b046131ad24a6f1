"""The four gates that a model passes before it is written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import GateError, gist
from qdqsel.files import scratch
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.graph.values import walk
from qdqsel.policy.decision import CPU, FLOAT, INTEGER
from qdqsel.policy.settings import Settings
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.backend import Outcome, ask
from qdqsel.runtime.cpu import CpuError, run_on_cpu
from qdqsel.runtime.feeds import Feed, State
from qdqsel.runtime.tags import Complaint, write_tagged
from qdqsel.verify.accuracy import Judge, OutputError

CHECKER, PLACEMENT, ON_CPU, ON_HTP = "ONNX checker", "placement", "equal on the CPU", "right on the HTP"


@dataclass
class Bench:
    """What a result is judged against, and where it runs."""

    original: ir.Model
    prepared: ir.Model  # the same, with known shapes
    feeds: Callable[[], list[Feed]]
    has_users_samples: bool
    state: State
    settings: Settings
    float_model: ir.Model | None = None  # the truth, if `original` was quantized from it
    context: Path | None = None  # where the HTP gate compiles the model to, alone in a folder
    provider_options: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Verdict:
    gates: list[Gate] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    outcome: Outcome = field(default_factory=Outcome)
    errors: list[OutputError] = field(default_factory=list)
    misplaced: dict[ir.Node, str] = field(default_factory=dict)
    tolerance: float = 0.0
    named: Sequence[str] = ()  # the nodes that the checker or the CPU provider refused

    @property
    def failed(self) -> Gate | None:
        return next((gate for gate in self.gates if not gate.passed), None)

    @property
    def differing(self) -> float:
        return sum(each.differing for each in self.errors)

    def add(self, name: str, passed: bool, detail: str) -> bool:
        self.gates.append(Gate(name, passed, detail))
        return passed


def checker_fault(model: ir.Model) -> Complaint:
    with scratch() as folder:
        tags = write_tagged(model, folder / "model.onnx")
        try:
            onnx.checker.check_model(folder / "model.onnx")
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return tags.read(gist(error))
    return Complaint("", [])


def describe(errors: Sequence[OutputError]) -> str:
    worst = max(errors, key=lambda each: (not each.passed, each.error))
    figures = f"worst error {worst.error:.3%}" + (f", cosine {worst.cosine:.6f}" if worst.cosine is not None else "")
    return f"{figures} ({worst.name}{'; ' + worst.note if worst.note else ''})"


def _within_trip_limit(bench: Bench, model: ir.Model, feeds: list[Feed]) -> list[Feed]:
    """The lowered model goes first: on a made-up sample, the original's loop may never end."""
    if model.graph.outputs[-1].name != TRIP_LIMIT_HIT or bench.original.graph.outputs[-1].name == TRIP_LIMIT_HIT:
        return feeds
    results = run_on_cpu(model, feeds, bench.state)
    kept = [feed for feed, result in zip(feeds, results) if not result[TRIP_LIMIT_HIT]]
    if not kept or (bench.has_users_samples and len(kept) < len(feeds)):
        raise GateError(f"A loop needs more than {bench.settings.max_trips} trips on the samples. Raise --max-trips.")
    return kept


def misplaced(expected: Mapping[ir.Node, str], outcome: Outcome) -> dict[ir.Node, str]:
    order = (INTEGER, FLOAT, CPU)
    found = {node: outcome.placements.get(node.name or "", INTEGER) for node in expected}
    return {node: real for node, real in found.items() if order.index(real) > order.index(expected[node])}


def verify(
    bench: Bench, model: ir.Model, expected: Mapping[ir.Node, str], tolerance: float, on_htp: bool = True
) -> Verdict:
    """Stops at the first gate that fails. The cheap CPU gate goes before the two that need the backend."""
    settings, verdict = bench.settings, Verdict(tolerance=tolerance)
    fault, verdict.named = checker_fault(model)
    if not verdict.add(CHECKER, not fault, fault or f"{sum(1 for _ in walk(model.graph)):,} nodes"):
        return verdict
    with progress.step("Checking on the CPU"):
        feeds = verdict.feeds = _within_trip_limit(bench, model, bench.feeds())
        judge = Judge(bench.original, feeds, bench.state, float_model=bench.float_model, flat_model=bench.prepared)
        try:
            verdict.errors = judge.compare(run_on_cpu(model, feeds, bench.state), verdict.tolerance)
        except CpuError as error:
            verdict.add(ON_CPU, False, error.cause)
            verdict.named = error.nodes
            return verdict
    samples = count(len(feeds), "sample") + ("" if bench.has_users_samples else ", seeded")
    if not verdict.add(ON_CPU, all(each.passed for each in verdict.errors), describe(verdict.errors)) or not on_htp:
        return verdict
    with progress.step("Running on the HTP"):
        outcome = ask(
            model, settings.target.soc_model, feeds, bench.state, context=bench.context, extra=bench.provider_options
        )
    verdict.outcome = outcome
    verdict.misplaced = misplaced(expected, outcome)
    strays = "; ".join(f"{node.name} runs {real}" for node, real in list(verdict.misplaced.items())[:3])
    if verdict.add(
        PLACEMENT, not (outcome.failure or strays), outcome.failure or strays or "loads, with the planned types"
    ):
        verdict.errors = judge.compare(outcome.outputs, verdict.tolerance)
        verdict.add(ON_HTP, all(each.passed for each in verdict.errors), f"{describe(verdict.errors)}, {samples}")
    return verdict

"""The four gates that a model passes before it is written."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import GateError, gist
from qdqsel.files import scratch
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.graph.values import walk
from qdqsel.policy.decision import CPU, FLOAT, INTEGER
from qdqsel.progress import log
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.comparator import MOST_DB, poorest_db
from qdqsel.runtime.cpu import CpuError, run_on_cpu
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.runtime.tags import Complaint, write_tagged
from qdqsel.samples.stress import Stress
from qdqsel.verify.accuracy import CLEARLY_OFF, Judge, OutputError
from qdqsel.verify.bench import Bench
from qdqsel.verify.quality import FLOOR_DB
from qdqsel.verify.stress_test import StressTest

CHECKER, PLACEMENT, ON_CPU, ON_HTP = "ONNX checker", "placement", "equal on the CPU", "right on the HTP"


class Break(NamedTuple):
    """A stress sample on which the result is clearly wrong."""

    sample: Stress
    gate: str
    error: OutputError

    def is_ruinous(self) -> bool:
        """Whether it fails the gate: the input is one that any app may send, and the answer is under the floor."""
        snr_db = self.error.snr_db  # labels have none, and on such an input are often ties
        return self.sample.is_ordinary and (math.isinf(self.error.error) if snr_db is None else snr_db < FLOOR_DB)


@dataclass(frozen=True)
class GateResults:
    """What the gates found of one attempt."""

    tolerance: float = 0.0
    gates: list[Gate] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)  # those that `errors` and `outcome` are about
    outcome: HtpRun = field(default_factory=HtpRun)
    errors: list[OutputError] = field(default_factory=list)
    misplaced: dict[ir.Node, str] = field(default_factory=dict)
    named: Sequence[str] = ()  # the nodes that the checker or the CPU provider refused
    suspects: list[Feed] = field(default_factory=list)  # to look for a fault with: the worst first, with their state
    breaks: list[Break] = field(default_factory=list)
    broken_at: str | None = None  # the user's node at which the first of the breaks begins
    coverage: str = ""  # which samples the HTP ran
    against_float: bool = False  # the errors are against the float model that this one was quantized from
    spread: bool = False  # the last gate passed only because no op is at fault

    @property
    def failed(self) -> Gate | None:
        return next((gate for gate in self.gates if not gate.passed), None)

    @property
    def differing(self) -> float:
        return sum(each.differing for each in self.errors)

    @property
    def snr_db(self) -> float:
        """The SNR of the poorest section of any real output."""
        return min((each.snr_db for each in self.errors if each.snr_db is not None), default=MOST_DB)

    def with_gate(self, name: str, passed: bool, detail: str, **found: Any) -> GateResults:
        log.debug('The gate "%s" %s: %s', name, "passed" if passed else "failed", detail)
        if not passed:
            progress.note(f'The gate "{name}" failed: {detail}')
        return replace(self, gates=[*self.gates, Gate(name, passed, detail)], **found)

    def could_be_spread(self) -> bool:
        """Whether the last gate may pass after all, if no op is at fault."""
        return self.gates[-1].name == ON_HTP and bool(self.errors) and still_usable(self.errors)

    def accepted(self, note: str = "no one op is at fault") -> GateResults:
        """These results, with the last gate passed after all."""
        progress.note(f"That is accepted, since {note}.")
        errors = [each if each.passed else replace(each, note=note, excused=True, passed=True) for each in self.errors]
        last = Gate(ON_HTP, True, f"{describe(errors)}, {self.coverage}")
        return replace(self, gates=[*self.gates[:-1], last], errors=errors, spread=True)

    def failing_on(self, broken: Break) -> GateResults:
        """These results, as if that sample had been an ordinary one."""
        gates = [Gate(broken.gate, False, f"{describe([broken.error])}, on {broken.sample.name}")]
        return replace(
            self, gates=gates, errors=[], suspects=[broken.sample.feed], tolerance=CLEARLY_OFF * self.tolerance
        )


def checker_fault(model: ir.Model) -> Complaint:
    with scratch() as folder:
        tags = write_tagged(model, folder / "model.onnx")
        try:
            onnx.checker.check_model(folder / "model.onnx")
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            return tags.read(gist(error))
    return Complaint("", [])


def still_usable(errors: Sequence[OutputError]) -> bool:
    return all(each.passed or (each.snr_db is not None and each.snr_db >= FLOOR_DB) for each in errors)


def describe(errors: Sequence[OutputError]) -> str:
    """The worst error beyond the model's own rounding, which is all that a gate judges."""
    worst = max(errors, key=lambda each: (not each.passed, each.error))
    where = "; ".join(filter(None, [worst.section or worst.name, worst.note]))
    return f"an added error of {worst.error:.3%} at most ({where})"


def _within_trip_limit(bench: Bench, model: ir.Model, feeds: list[Feed]) -> list[Feed]:
    """The feeds on which no loop is cut short. The result is asked, since the original's loop may never end."""
    if model.graph.outputs[-1].name != TRIP_LIMIT_HIT or bench.original.graph.outputs[-1].name == TRIP_LIMIT_HIT:
        return feeds
    results = run_on_cpu(model, feeds, bench.state)
    kept = [feed for feed, result in zip(feeds, results) if not result[TRIP_LIMIT_HIT]]
    if not kept or (bench.samples and len(kept) < len(feeds)):
        raise GateError(f"A loop needs more than {bench.settings.max_trips} trips on the samples. Raise --max-trips.")
    return kept


def misplaced(expected: Mapping[ir.Node, str], outcome: HtpRun) -> dict[ir.Node, str]:
    order = (INTEGER, FLOAT, CPU)
    found = {node: outcome.placements.get(node.name or "", INTEGER) for node in expected}
    return {node: real for node, real in found.items() if order.index(real) > order.index(expected[node])}


def verify(
    bench: Bench, model: ir.Model, expected: Mapping[ir.Node, str], tolerances: Mapping[str, float]
) -> GateResults:
    """Pass the gates, up to the first that fails. The cheap CPU gate goes before the two that need the backend."""
    truth = bench.floats.answers if bench.floats else ()
    verdict = GateResults(max(tolerances.values()), against_float=bool(truth))
    fault, named = checker_fault(model)
    verdict = verdict.with_gate(
        CHECKER, not fault, fault or count(sum(1 for _ in walk(model.graph)), "node"), named=named
    )
    if verdict.failed:
        return verdict
    with progress.step("Checking on the CPU"):
        try:
            feeds = _within_trip_limit(bench, model, bench.feeds_for(model))
            verdict, answers = replace(verdict, feeds=feeds, suspects=feeds), run_on_cpu(model, feeds, bench.state)
        except CpuError as error:
            run_on_cpu(
                bench.original, feeds := bench.feeds(), bench.state
            )  # if that fails too, it is the user's to mend
            return verdict.with_gate(ON_CPU, False, error.cause, named=error.nodes, feeds=feeds, suspects=feeds)
        judge = Judge(bench.original, feeds, bench.state, float_answers=truth, flat_model=bench.prepared)
        if (verdict := _judged(verdict, ON_CPU, judge, answers, tolerances)).failed:
            return verdict
        stress = StressTest(bench, judge, verdict.tolerance)
        verdict = replace(verdict, breaks=[Break(sample, ON_CPU, error) for sample, error in stress.on_cpu(model)])
    if bench.backend is None:
        return verdict
    room = bench.affordable(model)
    feeds = feeds[: bench.sample_count][: bench.budget.samples or max(room - len(stress.feeds), room // 2, 2)]
    with progress.step("Running on the HTP"):
        outcome = bench.run_shipped(model, [*feeds, *stress.feeds][:room])
    usual, stressed = outcome.outputs[: len(feeds)], outcome.outputs[len(feeds) :]
    if (verdict := _placed(verdict, expected, replace(outcome, outputs=usual))).failed:
        return verdict
    breaks = [*verdict.breaks, *(Break(sample, ON_HTP, error) for sample, error in stress.broken_by(stressed))]
    coverage = _coverage(bench, len(usual), len(stressed))
    return _judged(
        replace(verdict, feeds=feeds[: len(usual)], coverage=coverage, breaks=breaks), ON_HTP, judge, usual, tolerances
    )


def _judged(
    verdict: GateResults, gate: str, judge: Judge, got: Sequence[Feed], tolerances: Mapping[str, float]
) -> GateResults:
    errors = judge.compare(got, tolerances)
    passed, detail = all(each.passed for each in errors), ", ".join(filter(None, [describe(errors), verdict.coverage]))
    suspects = verdict.suspects if passed else worst_first(judge, got)
    return verdict.with_gate(gate, passed, detail, errors=errors, suspects=suspects)


def worst_first(judge: Judge, got: Sequence[Feed]) -> list[Feed]:
    """The samples behind these answers, each with the state that it met."""
    states = [{}, *({name: answer[source] for name, source in judge.state.items()} for answer in judge.expected)]
    order = np.argsort(list(map(poorest_db, judge.expected, got)), kind="stable")
    return [judge.feeds[n] | states[n] for n in order]


def _placed(verdict: GateResults, expected: Mapping[ir.Node, str], outcome: HtpRun) -> GateResults:
    wrong = misplaced(expected, outcome)
    fault = outcome.failure or "; ".join(f"{node.name} runs {real}" for node, real in list(wrong.items())[:3])
    if not fault and outcome.types_unknown:
        fault = "the provider wrote no dump of its graph, so nothing shows in which types it runs"
    return verdict.with_gate(
        PLACEMENT, not fault, fault or "loads, with the planned types", outcome=outcome, misplaced=wrong
    )


def _coverage(bench: Bench, ran: int, stressed: int) -> str:
    if bench.samples is None:
        usual = count(ran, "seeded sample")
    else:
        given = len(bench.samples)
        usual = count(ran, "sample") if ran >= given or bench.floats else f"{ran} of {given:,} samples"
    return f"{usual} and {count(stressed, 'stress sample')}" if stressed else usual

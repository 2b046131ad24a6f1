"""One row of a sweep. A task holds all that it needs, so that it can run on another host."""

from __future__ import annotations

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx

from qdqsel.errors import QdqselError, public
from qdqsel.files import fingerprint
from qdqsel.passes.interface import OFF
from qdqsel.passes.rows import SIGNALS_IN_ROWS
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.narrowing import observer_for
from qdqsel.pipeline.opening import open_job
from qdqsel.pipeline.rewrite import Rewritten, rewrite
from qdqsel.policy.decision import DEGRADED, NATIVE
from qdqsel.policy.settings import Attempt, Settings
from qdqsel.policy.tolerances import lookup
from qdqsel.report.findings import finite
from qdqsel.runtime import host
from qdqsel.runtime.backend import Question, ask, estimate
from qdqsel.runtime.feeds import Feed, contents
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.sweeps.cases import DOUBTED, UNFOLDED, WIDE_WEIGHTS, Case
from qdqsel.sweeps.runners import runner_for
from qdqsel.verify import gates
from qdqsel.verify.accuracy import Judge
from qdqsel.version import VERSION

Row = dict[str, Any]
PASS, FAIL, SKIPPED, ERROR = "pass", "fail", "skipped", "error"
_POLICY_FOR = {NATIVE: "conservative", DEGRADED: "float"}
_MEASURES = (
    "error error_vs_float error_vs_qdq snr_db cosine own_noise partitions cpu_nodes types bound bound_source "
    "latency_us latency_source uncosted_ops ran_on host chip versions"
)


@dataclass(frozen=True)
class UserModel:
    name: str
    model: bytes
    feeds: list[Feed]
    calibrated: bool  # the feeds are the user's
    state: dict[str, str]
    kept: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Task:
    case: Case | UserModel
    settings: Settings
    place: str
    timeout: float

    @property
    def key(self) -> str:
        """Equal for tasks that would measure the same thing."""
        case = self.case
        given = []
        if isinstance(case, UserModel):
            given = [case.model, case.state, *contents(case.feeds), *(each for each in case.kept.items() if each[1])]
        return fingerprint([case.name, self.settings.chosen(), self.place, VERSION, *given])

    def row(self, status: str, note: str, **measures: Any) -> Row:
        case = self.case
        axes = {name: getattr(case, name, None) for name in ("op", "type", "path", "size", "seed")}
        blank = dict.fromkeys(_MEASURES.split()) | {"ran_on": "emulator" if self.place == "emulator" else None}
        known = {"key": self.key, "case": case.name, **axes, "arch": self.settings.target.arch, "place": self.place}
        return (
            known | {"status": status, "note": note} | blank | {name: finite(each) for name, each in measures.items()}
        )


def _job(task: Task) -> tuple[Job, list[Feed]]:
    case, settings = task.case, task.settings
    if isinstance(case, UserModel):
        job = open_job(
            onnx.load_from_string(case.model), {"data": case.feeds if case.calibrated else None, "state": case.state}
        )
        return replace(job, settings=settings, kept=case.kept), case.feeds
    model, feeds = case.example()
    # The path is forced: what is being measured must not be ruled out by an earlier measurement.
    patch = frozenset() if case.op == "Conv" or case.form in DOUBTED else frozenset({case.op})
    forced = replace(settings, policy=_POLICY_FOR.get(case.path, "auto"), table={}, patch=patch)
    return replace(open_job(model, {}), settings=forced), feeds


def _is_unfaithful(task: Task) -> bool:
    return isinstance(task.case, Case) and task.case.form == WIDE_WEIGHTS and not task.settings.target.wide_products


@public
def run_task(task: Task) -> Row:
    if _is_unfaithful(task):
        return task.row(SKIPPED, "With 16-bit weights and no v73 or later chip, the emulator's GRU returns a constant.")
    try:
        job, feeds = _job(task)
        plain = isinstance(task.case, Case) and task.case.form == UNFOLDED
        attempt = Attempt(passes={SIGNALS_IN_ROWS.name: OFF} if plain else {})
        rewritten = rewrite(job.prepared, job.settings, attempt, observer_for(job))
        runner = runner_for(task.place, task.timeout)
        outcome = ask(rewritten.model, Question(job.settings.target.soc_model, feeds, job.state, timed=True), runner)
        if outcome.failure or (task.place == "local" and not outcome.on_device):
            return task.row(ERROR, outcome.failure or "This host has no NPU, and the emulator is not a device.")
        return _judged(task, job, feeds, rewritten, outcome)
    except QdqselError as error:
        return task.row(ERROR, str(error))


def _judged(task: Task, job: Job, feeds: list[Feed], rewritten: Rewritten, outcome: HtpRun) -> Row:
    case, settings, target = task.case, task.settings, task.settings.target
    bounds = rewritten.allowances(job.prepared, settings.tolerance)
    if isinstance(case, Case):
        bounds = dict.fromkeys(bounds, settings.tolerance)
    source = "--tolerance"
    column = target.arch if outcome.on_device else "emulator"
    known = lookup(settings.table, case.op, case.path, case.type, column) if isinstance(case, Case) else None
    if known and known.bound and known.bound >= settings.tolerance:
        bounds, source = dict.fromkeys(bounds, known.bound), known.source
    errors = Judge(job.reference, feeds, job.state, flat_model=job.prepared).compare(outcome.outputs, bounds)
    worst = max(errors, key=lambda each: (not each.passed, each.error))
    faults = [] if worst.passed else [f"over the bound: {gates.describe(errors)}"]
    faults += [
        f"{node.name} was planned otherwise, and ran {real}"
        for node, real in gates.misplaced(rewritten.expected, outcome).items()
    ][:1]
    faults += ["the provider wrote no dump of its graph"] * outcome.types_unknown
    if isinstance(case, Case):
        taken = {decision.plan for decision in rewritten.tried.values()}
        faults += [f"the {case.path} path is not open on {target.arch}"] * (case.path not in taken)
        faults += ["it has CPU nodes"] * bool(outcome.on_cpu)
        faults += ["planned as integer, it ran in float"] * bool(
            outcome.in_float and case.type != "float" and case.path != DEGRADED
        )
    latency: dict[str, Any] = {"latency_us": outcome.measured_us, "latency_source": "measured on the device"}
    if outcome.measured_us is None:
        can_estimate = not (host.has_npu() or host.obstacle())
        found = estimate(rewritten.model, target) if target.costs.arch == target.arch and can_estimate else HtpRun()
        label = None if found.estimated_us is None else "estimated by the compiler"
        latency = {"latency_us": found.estimated_us, "latency_source": label, "uncosted_ops": found.uncosted_ops}
    return task.row(
        FAIL if faults else PASS,
        "; ".join(faults) or worst.note,
        error=worst.error,
        error_vs_float=worst.error_vs_float,
        error_vs_qdq=worst.error_vs_qdq,
        snr_db=worst.snr_db,
        cosine=worst.cosine,
        own_noise=worst.excused,
        partitions=outcome.partitions,
        cpu_nodes=outcome.on_cpu.total(),
        types={"integer": dict(outcome.in_integer), "float": dict(outcome.in_float)},
        bound=bounds[worst.name],
        bound_source=source,
        ran_on=outcome.place,
        host=task.place.partition(":")[2] or platform.node(),
        chip=outcome.chip if outcome.on_device else f"emulated {target.label}",
        versions=outcome.versions,
        **latency,
    )

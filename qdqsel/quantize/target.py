"""--target-snr: search in simulation, and confirm on the real graph."""

from __future__ import annotations

import math
from collections.abc import Sequence

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.graph import io
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import MOVERS
from qdqsel.graph.values import made_by, operand, static_shape
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.lower import Lowered
from qdqsel.quantize.plan import Plan
from qdqsel.quantize.search import Search
from qdqsel.quantize.simulation import Simulation
from qdqsel.quantize.stages import decibels_of, finish
from qdqsel.report.findings import Promotion, Report
from qdqsel.runtime.accuracy import joined
from qdqsel.runtime.backend import estimate
from qdqsel.runtime.cpu import run_on_cpu
from qdqsel.runtime.feeds import Feed

_TRIALS = 4
_SATURATED = 0.1
_CONFIRMING_SAMPLES = 128


def _search_samples(job: Job, plan: Plan) -> list[Feed]:
    """As many as keep one trial near a fixed amount of work."""
    assert job.samples is not None
    elements = sum(math.prod(static_shape(value) or ()) for node in plan.nodes for value in node.outputs)
    work = 25 * len(plan.nodes) + elements / 200 + io.weight_bytes(plan.flat) / 4000  # roughly in microseconds
    return job.samples.pick(min(max(int(4e5 / (work + 1)), 3), _CONFIRMING_SAMPLES), bool(job.state))


def _saturated_logits(plan: Plan, outputs: Sequence[str], truth: Sequence[Feed]) -> list[str]:
    """Probabilities near 0 and 1 hide error that a less certain sample will show. Their logits do not."""
    names = []
    for value in (value for value in plan.flat.graph.outputs if value.name in outputs):
        p = joined(truth, value.name or "")
        while mover := made_by(value, *MOVERS):
            value = operand(mover)
        squash = made_by(value, "Softmax", "Sigmoid")
        if squash and operand(squash).producer() and (p * (1 - p)).sum() < _SATURATED * p.sum():
            names.append(operand(squash).name or "")
    return names


def reach_target(job: Job, plan: Plan, floats: Report, outputs: Sequence[str], verify: bool, target: float) -> Lowered:
    """The simulation proposes. The real graph on the CPU, and then on the HTP, says by how much it falls short."""
    assert job.samples is not None
    feeds = job.samples.pick(_CONFIRMING_SAMPLES, bool(job.state))
    truth = [{name: each[name] for name in outputs} for each in run_on_cpu(job.original, feeds, job.state)]
    simulation, aim, tried = Simulation(plan, _search_samples(job, plan), job.state, outputs), target + 0.5, None
    with simulation.running():
        search = Search(plan, simulation, job.settings.target.fp16)
        for _ in range(_TRIALS):
            with progress.step(f"Searching for {aim:.0f} dB"):
                for _ in range(_TRIALS):
                    search.reach(aim)
                    on_cpu = decibels_of(truth, run_on_cpu(plan.encoded(), feeds, job.state), outputs)
                    if on_cpu >= target:
                        break
                    aim = max(aim, search.snr_db) + min(target - on_cpu, 10) + 1
            if tried is None and (logits := _saturated_logits(plan, outputs, truth)):
                hidden = Simulation(plan, _search_samples(job, plan), job.state, logits)
                with hidden.running(), progress.step("Searching behind saturated outputs"):
                    Search(plan, hidden, fp16=False).reach(target)
                on_cpu = decibels_of(truth, run_on_cpu(plan.encoded(), feeds, job.state), outputs)
            if plan.promoted == tried:
                break
            tried, lowered = dict(plan.promoted), finish(job, plan, floats, outputs, verify)
            result = lowered.report.result
            if on_cpu < result.get("snr_db", math.inf) and (on_cpu < target or not verify):
                result |= {"snr_db": on_cpu, "snr_on": f"{', '.join(outputs)}, on the CPU"}
            owners = {unit: plan.owner(unit) for unit in plan.promoted}
            lowered.report.promotions = [
                Promotion(lineage(node).origin, node.op_type, plan.promoted[unit], plan.shares[unit])
                for unit, node in owners.items()
            ]
            if result["snr_db"] >= target:
                if verify:
                    result |= estimate(lowered.model, job.settings.target)
                return lowered
            aim = max(aim, search.snr_db) + min(target - result["snr_db"], 10) + 2
        left = search.largest_left()
    limit = "the HTP's own arithmetic, since the CPU reaches " + f"{on_cpu:.1f} dB"
    if on_cpu < target:
        limit = f"the {left[0].kind} of {lineage(plan.owner(left[0])).origin!r}" if left else "the calibrated ranges"
    raise GateError(
        f"The target of {target:g} dB is out of reach: {result['snr_db']:.1f} dB was reached, limited by {limit}. "
        "Nothing was written. Lower --target-snr.",
        lowered.report,
    )

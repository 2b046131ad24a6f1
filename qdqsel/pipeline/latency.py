"""What a model costs, by the compiler's estimate, and how that compares with the model that the user gave."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import onnx_ir as ir

from qdqsel import progress
from qdqsel.graph import io
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.values import op_of, walk
from qdqsel.htp.costs import work_of
from qdqsel.htp.ports import MODES
from qdqsel.htp.targets import Target
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.results import Latencies, Made
from qdqsel.pipeline.rewrite import rewrite
from qdqsel.pipeline.uncosted import Uncosted, find_uncosted
from qdqsel.report.result import Estimate, Latency
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.htp_run import HtpRun

NO_ESTIMATES = "The provider gives no latency estimates on this machine. Its build for Linux x86-64 does."
_PATIENCE = 20  # times the expected work. The compiler never returns from some untouched models
_LEAST_SECONDS = 30
_WORTH_WARNING_US = 100  # a faster model's time goes to the call itself, whatever its types


class Cost:
    """What a model takes on the HTP. The compiler works on it in the background until a figure is read."""

    def __init__(self, model: ir.Model, target: Target, options: Mapping[str, str], backend: Backend) -> None:
        is_float = not any(op_of(node) == DEQUANTIZE for node in walk(model.graph))
        self.weight_bytes = io.weight_bytes(model) // (2 if is_float else 1)  # the HTP holds floats in fp16
        self._estimate, self._target, self._backend = backend.estimate(model, target, options), target, backend
        self._model = [model]  # only until its uncosted ops are known, since it holds a copy of the weights

    @functools.cached_property
    def uncosted(self) -> Uncosted:
        model, total = self._model.pop(), self.run.uncosted_ops
        return find_uncosted(model, total, self._target, self._backend) if total else Uncosted()

    @property
    def latency(self) -> Latency:
        charged = None if self.charged_us == math.inf else int(self.charged_us)
        return {**estimate_of(self.run), "uncosted": dict(self.uncosted.ops), "charged_us": charged}

    @property
    def run(self) -> HtpRun:
        return self._estimate.result()

    @property
    def charged_us(self) -> float:
        """The estimate, with each uncosted op charged as a like op of its size. Infinite if there is none."""
        run, charge = self.run, self.uncosted.us
        return math.inf if run.failure or run.estimated_us is None else run.estimated_us + charge

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better. No estimate covers nodes on the CPU, so they come first. Size replaces a missing one."""
        run = self.run
        return (
            math.inf if run.failure else run.on_cpu.total(),
            self.weight_bytes if run.lacks_estimate else self.charged_us,
        )


def fastest_mode(cost_in: Callable[[str], Cost]) -> str:
    """The finalization mode in which a model costs least."""
    costs = {mode: cost_in(mode) for mode in MODES}
    return min(costs, key=lambda mode: costs[mode].rank)


def cost_of(made: Made, backend: Backend) -> Cost:
    return Cost(made.shipped, made.job.settings.target, made.job.provider_options, backend)


def start_untouched_estimate(job: Job, backend: Backend) -> Future[HtpRun]:
    """Have the user's own model estimated while we work on ours."""
    seconds = max(_PATIENCE * work_of(job.prepared).compiling, _LEAST_SECONDS)
    return backend.estimate(job.original, job.settings.target, job.provider_options, seconds)


def latencies_of(made: Made, untouched: Future[HtpRun], backend: Backend) -> Latencies:
    """The latency of a result, of the user's own model, and of that as `lower` would leave it."""
    target = made.job.settings.target
    with progress.step("Estimating the latency"):
        before, after, fp16 = untouched.result(), cost_of(made, backend), _fp16_cost(made, backend)
        runs, on_device = {"Your model": before, "The result": after.run}, after.run.on_device
        warnings = [f"{name} has no estimate, since {run.failure}." for name, run in runs.items() if run.cut_short]
        if fp16 and _WORTH_WARNING_US < after.charged_us < math.inf and all(map(operator.le, fp16.rank, after.rank)):
            warnings.append(
                f"fp16 would be as fast: {fp16.charged_us:,.0f} µs against {after.charged_us:,.0f}"
                f"{'' if on_device else ', by estimate'}. Use `qdqsel lower`, or let `qdqsel optimize` choose."
            )
        return Latencies(
            after.latency,
            {**estimate_of(before), "cpu_nodes": before.on_cpu.total()},
            fp16.latency if fp16 else None,
            "device" if on_device else target.costs.arch,
            None if on_device else target.vtcm_mb,
            warnings,
        )


def estimate_of(run: HtpRun) -> Estimate:
    return {"estimated_us": run.estimated_us, "uncosted_ops": run.uncosted_ops}


def _fp16_cost(made: Made, backend: Backend) -> Cost | None:
    """Only for a float model that was quantized without fp16 as a candidate."""
    job, target = made.job, made.job.settings.target
    is_float = job.float_model is None and not any(op_of(node) == QUANTIZE for node in job.prepared.graph)
    if made.choice and not made.choice.candidates and target.fp16 and is_float:
        return Cost(rewrite(job.prepared, job.settings).model, target, job.provider_options, backend)
    return None

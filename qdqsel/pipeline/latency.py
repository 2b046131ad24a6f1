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
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.job import Job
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


def cost_of(lowered: Lowered, backend: Backend) -> Cost:
    return Cost(lowered.shipped, lowered.job.settings.target, lowered.job.provider_options, backend)


def start_untouched_estimate(job: Job, backend: Backend) -> Future[HtpRun]:
    """Have the user's own model estimated while we work on ours."""
    seconds = max(_PATIENCE * work_of(job.prepared).compiling, _LEAST_SECONDS)
    return backend.estimate(job.original, job.settings.target, job.provider_options, seconds)


def add_latency(lowered: Lowered, untouched: Future[HtpRun], backend: Backend) -> int | None:
    """Add the latencies of the result and of the user's own model to the report, and return the former."""
    with progress.step("Estimating the latency"):
        before, after = untouched.result(), cost_of(lowered, backend)
        figures = after.latency
    report, result = lowered.report, lowered.report.result
    result.update(figures)
    result.estimated_for = "device" if after.run.on_device else lowered.job.settings.target.costs.arch
    result.vtcm_mb = None if after.run.on_device else lowered.job.settings.target.vtcm_mb
    result.before = {**estimate_of(before), "cpu_nodes": before.on_cpu.total()}
    for name, run in (("Your model", before), ("The result", after.run)):
        report.warnings += [f"{name} has no estimate, since {run.failure}."] if run.cut_short else []
    return after.run.estimated_us


def estimate_of(run: HtpRun) -> Estimate:
    return {"estimated_us": run.estimated_us, "uncosted_ops": run.uncosted_ops}


def add_fp16_latency(job: Job, quantized: Lowered, backend: Backend) -> None:
    """Add the latency of the model as `lower` would leave it, and warn if quantizing did not beat that."""
    target, report = job.settings.target, quantized.report
    if not target.fp16 or job.float_model is not None or any(op_of(node) == QUANTIZE for node in job.prepared.graph):
        return
    fp16 = Cost(rewrite(job.prepared, job.settings).model, target, job.provider_options, backend)
    ours = cost_of(quantized, backend)
    report.result.fp16 = fp16.latency
    if _WORTH_WARNING_US < ours.charged_us < math.inf and all(map(operator.le, fp16.rank, ours.rank)):
        report.warnings.append(
            f"fp16 would be as fast: {fp16.charged_us:,.0f} µs against {ours.charged_us:,.0f}"
            f"{'' if ours.run.on_device else ', by estimate'}. Use `qdqsel lower`, or let `qdqsel optimize` choose."
        )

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
from qdqsel.graph.ops import DEQUANTIZE, PRODUCTS, QUANTIZE, RECURRENT
from qdqsel.graph.values import op_of, walk
from qdqsel.htp.costs import work_of
from qdqsel.htp.ports import MODES
from qdqsel.htp.silicon import CORRECTIONS
from qdqsel.htp.targets import Target
from qdqsel.patterns.long_kernels import long_kernel
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.results import Latencies, Made
from qdqsel.pipeline.rewrite import rewrite
from qdqsel.pipeline.uncosted import Uncosted, find_uncosted
from qdqsel.report.result import Estimate, Latency
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.htp_run import HtpRun

NO_ESTIMATES = "The provider gives no latency estimates on this machine. Its build for Linux x86-64 does."
# The compiler never returns from some models. It is stopped by its CPU time, which other work leaves alone.
_PATIENCE, _LEAST_CPU_SECONDS = 20, 60  # the first in times the expected work
_WORTH_WARNING_US = 100  # a faster model's time goes to the call itself, whatever its types


class Cost:
    """What a model takes on the HTP. The compiler works on it in the background until a figure is read."""

    def __init__(self, model: ir.Model, target: Target, options: Mapping[str, str], backend: Backend) -> None:
        self._is_quantized = _is_quantized(model)
        is_float = not any(op_of(node) == DEQUANTIZE for node in walk(model.graph))
        self.weight_bytes = io.weight_bytes(model) // (2 if is_float else 1)  # the HTP holds floats in fp16
        self._estimate = backend.estimate(model, target, options, _patience(model))
        self._target, self._backend, self.compiling = target, backend, work_of(model).compiling
        self._model = [model]  # only until its uncosted ops are known, since it holds a copy of the weights

    @functools.cached_property
    def uncosted(self) -> Uncosted:
        model, total = self._model.pop(), self.run.uncosted_ops
        return find_uncosted(model, total, self._target, self._backend) if total else Uncosted()

    def leave_uncharged(self) -> None:
        """Do not look for its uncosted ops, which can take minutes."""
        self.uncosted, self._model = Uncosted(), []

    @property
    def uncharged_us(self) -> float:
        """The least that `predicted_us` can be."""
        return _on_silicon(self.run.estimated_us or math.inf, self._is_quantized, self.run, self._target)

    @property
    def latency(self) -> Latency:
        charged = None if self.charged_us == math.inf else int(self.charged_us)
        return {
            **estimate_of(self.run),
            "uncosted": dict(self.uncosted.ops),
            "charged_us": charged,
            "predicted_us": None if charged is None else round(self.predicted_us),
        }

    @property
    def run(self) -> HtpRun:
        return self._estimate.result()

    @property
    def charged_us(self) -> float:
        """The estimate, with each uncosted op charged as a like op of its size. Infinite if there is none."""
        run, charge = self.run, self.uncosted.us
        return math.inf if run.failure or run.estimated_us is None else run.estimated_us + charge

    @property
    def predicted_us(self) -> float:
        """The time on a chip: as it was measured, or else as published times suggest for this estimate."""
        return _on_silicon(self.charged_us, self._is_quantized, self.run, self._target)

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better. No estimate covers nodes on the CPU, so they come first. Size replaces a missing one."""
        run = self.run
        return (
            math.inf if run.failure else run.on_cpu.total(),
            self.weight_bytes if run.lacks_estimate else self.predicted_us,
        )


def _is_quantized(model: ir.Model) -> bool:
    """Whether it computes in integers. Quantized weights alone are expanded to fp16."""
    return any(op_of(node) == QUANTIZE for node in walk(model.graph))


def _on_silicon(time: float, is_quantized: bool, run: HtpRun, target: Target) -> float:
    return time if run.on_device else CORRECTIONS[target.costs.arch].predicted_us(time, is_quantized)


def fastest_mode(cost_in: Callable[[str], Cost]) -> str:
    """The finalization mode in which a model costs least."""
    costs = {mode: cost_in(mode) for mode in MODES}
    return min(costs, key=lambda mode: costs[mode].rank)


def cost_of(made: Made, backend: Backend) -> Cost:
    return Cost(made.shipped, made.job.settings.target, made.job.provider_options, backend)


def start_untouched_estimate(job: Job, backend: Backend) -> Future[HtpRun]:
    """Have the user's own model estimated while we work on ours."""
    return backend.estimate(job.original, job.settings.target, job.provider_options, _patience(job.prepared))


def _patience(model: ir.Model) -> float:
    return max(_PATIENCE * work_of(model).compiling, _LEAST_CPU_SECONDS)


def latencies_of(made: Made, untouched: Future[HtpRun], backend: Backend) -> Latencies:
    """The latency of a result, of the user's own model, and of that as `lower` would leave it."""
    target = made.job.settings.target
    with progress.step("Estimating the latency"):
        before, after, fp16 = untouched.result(), cost_of(made, backend), _fp16_cost(made, backend)
        on_device, warnings = after.run.on_device, list[str]()
        if after.run.cut_short:
            warnings.append(f"The result has no estimate, since {after.run.failure}.")
        if fp16 and _WORTH_WARNING_US < after.charged_us < math.inf and all(map(operator.le, fp16.rank, after.rank)):
            warnings.append(
                f"fp16 would be as fast: {fp16.predicted_us:,.0f} µs against {after.predicted_us:,.0f}, "
                f"{'measured' if on_device else 'as predicted for the chip'}. "
                "Use `qdqsel lower`, or let `qdqsel optimize` choose."
            )
        theirs = before.estimated_us and round(
            _on_silicon(before.estimated_us, _is_quantized(made.job.original), before, target)
        )
        return Latencies(
            after.latency,
            {**estimate_of(before), "cpu_nodes": before.on_cpu.total(), "predicted_us": theirs},
            fp16.latency if fp16 else None,
            _speedup(made, before, theirs, after),
            "device" if on_device else target.costs.arch,
            None if on_device else target.vtcm_mb,
            warnings,
        )


def _speedup(made: Made, before: HtpRun, theirs: int | None, after: Cost) -> list[float] | None:
    """The likely range of the speed-up on a chip. None if a figure leaves out CPU nodes or a product."""
    graph = made.job.prepared.graph
    in_theirs = before.uncosted_ops and any(long_kernel(node) or op_of(node) in RECURRENT for node in graph)
    in_ours = not (PRODUCTS | RECURRENT).isdisjoint(after.uncosted.ops)
    if not theirs or after.predicted_us == math.inf or before.on_cpu or after.run.on_cpu or in_theirs or in_ours:
        return None
    spread = 1 if after.run.on_device else CORRECTIONS[made.job.settings.target.costs.arch].spread
    return [round(theirs / max(after.predicted_us, 1) * factor, 2) for factor in (1 / spread, spread)]


def estimate_of(run: HtpRun) -> Estimate:
    return {"estimated_us": run.estimated_us, "uncosted_ops": run.uncosted_ops}


def _fp16_cost(made: Made, backend: Backend) -> Cost | None:
    """Estimate the model in fp16, if it was a float model and fp16 was no candidate."""
    job, target = made.job, made.job.settings.target
    is_float = job.float_model is None and not any(op_of(node) == QUANTIZE for node in job.prepared.graph)
    if made.choice and not made.choice.candidates and target.fp16 and is_float:
        return Cost(rewrite(job.prepared, job.settings).model, target, job.provider_options, backend)
    return None

"""The compiler's estimate of a result, beside that of the model that the user gave."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

import onnx_ir as ir

from qdqsel import progress
from qdqsel.graph.ops import QUANTIZE
from qdqsel.graph.values import is_constant, op_of, static_shape
from qdqsel.htp.targets import Target
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.rewrite import rewrite
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Outcome, estimate

NO_ESTIMATES = "The provider gives no latency estimates on this machine. Its build for Linux x86-64 does."
_PATIENCE = 5  # times as long as ours took to compile. The compiler never returns from some untouched models
_LEAST_SECONDS = 30
_WORTH_WARNING_US = 100  # a faster model's time goes to the call itself, whatever its types


def figures_of(outcome: Outcome) -> dict[str, int | None]:
    return {"estimated_us": outcome.estimated_us, "uncosted_ops": outcome.uncosted_ops}


def charged(outcome: Outcome, model: ir.Model, target: Target) -> float:
    """The estimate, with each uncosted op charged as a copy of the model's largest value. Infinite if there is none."""
    if outcome.failure or outcome.estimated_us is None:
        return math.inf
    sizes = (math.prod(static_shape(v) or ()) for node in model.graph for v in node.outputs if not is_constant(v))
    copy = 2 * 2 * max(sizes, default=0) / target.costs.bytes_per_us  # read and written, in 16 bits
    return outcome.estimated_us + outcome.uncosted_ops * copy


def add_latency(job: Job, model: ir.Model, options: Mapping[str, str], report: Report) -> None:
    target, start = job.settings.target, time.monotonic()
    with progress.step("Estimating the latency"):
        after = estimate(model, target, options)
        seconds = max(_PATIENCE * (time.monotonic() - start), _LEAST_SECONDS)
        before = estimate(job.original, target, job.provider_options, seconds)
    report.result |= figures_of(after) | {"estimated_for": "device" if after.on_device else target.costs.arch}
    report.result["before"] = figures_of(before) | {"cpu_nodes": before.on_cpu.total()}


def add_fp16_latency(job: Job, quantized: ir.Model, report: Report) -> None:
    """Quantizing is worth its error only if it beats the model as `lower` would leave it."""
    target, result = job.settings.target, report.result
    if not target.fp16 or job.float_model is not None or any(op_of(node) == QUANTIZE for node in job.prepared.graph):
        return
    model = rewrite(job.prepared, job.settings, job.attempt).model
    outcome = estimate(model, target, job.provider_options)
    result["fp16"] = figures_of(outcome)
    ours = charged(Outcome(estimated_us=result["estimated_us"], uncosted_ops=result["uncosted_ops"]), quantized, target)
    as_fast = _WORTH_WARNING_US < ours < math.inf and charged(outcome, model, target) <= ours
    if as_fast and outcome.on_cpu.total() <= result["cpu_nodes"]:
        report.warnings.append(
            f"fp16 would be as fast: {outcome.estimated_us:,} µs against {result['estimated_us']:,}"
            f"{'' if outcome.on_device else ', by estimate'}. Use `qdqsel lower`, or let `qdqsel optimize` choose."
        )

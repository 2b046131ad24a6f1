"""Asking the real provider: a job goes into a folder, a runner runs it, and the outcome speaks of our own nodes."""

from __future__ import annotations

import functools
import json
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import InternalError, QdqselError
from qdqsel.files import scratch
from qdqsel.graph import io
from qdqsel.graph.ops import QDQ, RANDOM
from qdqsel.graph.values import op_of
from qdqsel.htp.targets import Target, check_device
from qdqsel.runtime import host, provider
from qdqsel.runtime.feeds import Feed, State, load_feed, save_feed
from qdqsel.runtime.tags import Tags, unseed, write_tagged

Runner = Callable[[Path], None]  # runs the job in a folder, and leaves outcome.json and the outputs there
_KILLED = (9, 15)  # SIGKILL and SIGTERM come from outside: a crash of its own gives another signal
_LEAST_FREE_BYTES = 1 << 20
_CONVERSIONS = ("Quantize", "Dequantize")
_MOVES_DATA = ("Cast", "Reshape", "Transpose", "StridedSlice", "Concat", "Split", "Gather")
_TINY = """<ir_version: 10, opset_import: ["" : 21]> tiny (uint8[2] x) => (uint8[2] y) <float s = {1}, uint8 z = {0}> {
    a = DequantizeLinear(x, s, z)  b = Add(a, a)  y = QuantizeLinear(b, s, z) }"""


@dataclass
class Outcome:
    failure: str = ""
    named: Sequence[str] = ()  # the nodes that the failure is about
    partitions: int = 0
    placements: dict[str, str] = field(default_factory=dict)  # node: integer, float or cpu. Fused nodes may be absent
    partition_of: dict[str, int] = field(default_factory=dict)
    on_cpu: Counter[str] = field(default_factory=Counter)  # ONNX op types
    in_float: Counter[str] = field(default_factory=Counter)  # QNN arithmetic op types
    in_integer: Counter[str] = field(default_factory=Counter)
    outputs: list[Feed] = field(default_factory=list)
    estimated_us: int | None = None
    uncosted_ops: int = 0
    read_bytes: int = 0  # from memory, by the compiler's estimate: weights and inputs
    spilled_bytes: int = 0  # values that do not fit the NPU's own memory, and are written out and read again
    measured_us: int | None = None
    on_device: bool = False
    chip: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    sample_seconds: float = 0.0  # how long this machine took for one, which says nothing about a device
    types_unknown: bool = False  # a partition's dump is missing, so its ops only seem to be in integers

    @property
    def lacks_estimate(self) -> bool:
        """It compiled for the HTP, but this build of the compiler gives no estimates."""
        return self.estimated_us is None and self.partitions > 0 and not self.failure

    @property
    def seen(self) -> str:
        """To end a message about a fault with. Empty if the backend did not run."""
        place = "this device" if self.on_device else "the emulator"
        return f", on {place} with onnxruntime-qnn {self.versions['onnxruntime-qnn']}" if self.versions else ""


def record_failure(folder: Path, failure: str, kind: str = "failure") -> None:
    """A `failure` is the model's, and `trouble` the machine's."""
    (folder / "outcome.json").write_text(json.dumps({kind: failure}), encoding="utf-8")


def run_here(folder: Path, timeout: float = limits.BACKEND_SECONDS) -> None:
    """In a child process. One that dies gets a second try, so that only a crash that repeats is the model's fault."""
    host.require_backend()
    for _ in range(2):
        status = _run_child(folder, timeout)
        if status is None:
            return record_failure(folder, f"the backend gave no answer in {timeout:.0f} s")
        if not status and (folder / "outcome.json").exists():
            return None
    if -(status or 0) in _KILLED:
        return record_failure(folder, "its process was killed twice. Check that memory is not running out", "trouble")
    if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        return record_failure(folder, f"the disk of {folder.parent} is full. Free some space, or set TMPDIR", "trouble")
    return record_failure(folder, f"the backend crashed (status {status})")


def _run_child(folder: Path, timeout: float) -> int | None:
    """Its exit status, or None if time ran out. The libraries' noise is kept in a log."""
    package_root = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({package_root!r}); from qdqsel.runtime.worker import *; main(Path.cwd())"
    with (folder / "log.txt").open("wb") as log:
        child = subprocess.Popen(
            [sys.executable, "-c", start], stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=folder
        )
    with child:
        try:
            return child.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            child.kill()


def ask(
    model: ir.Model,
    soc_model: int | None,
    feeds: Sequence[Feed] = (),
    state: State | None = None,
    *,
    runner: Runner = run_here,
    profile: bool = False,
    timed: bool = False,
    context: Path | None = None,
    extra: Mapping[str, str] | None = None,
    sharing: Sequence[tuple[Path, ir.Model]] = (),
    seconds: float | None = None,
) -> Outcome:
    """Load the model on the HTP and run the feeds. A crash is an outcome like any other.

    Once the samples have taken `seconds`, the rest are left out, and there are fewer outputs.

    With `context`, the model is compiled to that path, and the feeds run on what is loaded back from there.
    The models in `sharing` are compiled to their paths too, into one binary with one copy of equal weights.
    """
    if provider.is_installed():  # a runner may take the job elsewhere
        provider.warn_if_untested()
    with scratch() as folder:
        shared = [
            (str(io.write(other, folder / f"shared-{n}.onnx")), str(path)) for n, (path, other) in enumerate(sharing)
        ]
        tags = write_tagged(model, folder / "model.onnx")
        for n, feed in enumerate(feeds):
            save_feed(folder / f"in-{n}.npz", feed)
        job = {
            "soc_model": soc_model,
            "samples": len(feeds),
            "state": dict(state or {}),
            "estimate": profile,
            "sharing": shared,
            # The provider's op trace crashes on an absent output.
            "trace": all(value.name for node in tags.nodes for value in node.outputs),
            "timed": timed,
            "seconds": seconds,
            "context": context and str(context.absolute()),
            "provider_options": dict(extra or {}),
            "domains": list(model.opset_imports),
        }
        (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
        runner(folder)
        outcome = _interpret(json.loads((folder / "outcome.json").read_text("utf-8")), tags)
        if not outcome.failure:
            outcome.outputs = [load_feed(folder / f"out-{n}.npz") for n in range(len(list(folder.glob("out-*.npz"))))]
    if outcome.on_device:
        check_device(outcome.chip, soc_model)
    if context and not outcome.failure and any(op_of(node) in RANDOM for node in tags.nodes):
        unseed(context)
    return outcome


def estimate(
    model: ir.Model, target: Target, options: Mapping[str, str] | None = None, seconds: float = limits.BACKEND_SECONDS
) -> Outcome:
    """The compiler's estimate of the latency, for the nearest arch that it has costs for. A device is timed instead."""
    runner = functools.partial(run_here, timeout=seconds)
    if host.has_npu():
        outcome = ask(model, target.soc_model, timed=True, runner=runner, extra=options)
        return replace(outcome, estimated_us=outcome.measured_us)
    return ask(model, target.costs.soc_model, profile=True, runner=runner, extra=options)


def try_tiny_model(soc_model: int | None, runner: Runner = run_here) -> Outcome:
    """Any working backend runs it, so a failure is the machine's."""
    model = onnx.parser.parse_model(_TINY)
    outcome = ask(ir.from_proto(model), soc_model, [{"x": np.array([1, 2], np.uint8)}], runner=runner)
    if not outcome.failure and (not outcome.partitions or outcome.outputs[0]["y"].tolist() != [2, 4]):
        outcome.failure = "its answer is wrong" if outcome.partitions else "the provider leaves it to the CPU"
    return outcome


def _interpret(raw: dict[str, Any], tags: Tags) -> Outcome:
    if "trouble" in raw:
        raise QdqselError(f"The backend could not do its work: {raw['trouble']}. This is no fault of the model.")
    if "bug" in raw:
        raise InternalError(f"in the backend's process, {raw['bug']}")
    assigned, kernels = raw.pop("assigned", []), raw.pop("kernels", [])
    outcome = Outcome(**raw)
    outcome.failure, outcome.named = tags.read(outcome.failure)
    for name, op, partition in assigned:
        if partition is None:
            outcome.on_cpu[op] += 1
        for node in tags.found_in(name):
            if (op in QDQ) != (node.op_type in QDQ):  # a helper that the optimiser named after this node
                continue
            if partition is None:
                outcome.placements[node.name or ""] = "cpu"
            else:
                outcome.placements.setdefault(node.name or "", "integer")
                outcome.partition_of[node.name or ""] = partition
    for sources, kind, floats in kernels:
        if kind in _CONVERSIONS:
            continue
        if kind not in _MOVES_DATA:
            (outcome.in_float if floats else outcome.in_integer)[kind] += 1
        for node in tags.found_in(sources) if floats else ():
            if node.op_type not in QDQ and outcome.placements.get(node.name or "") != "cpu":
                outcome.placements[node.name or ""] = "float"
    return outcome

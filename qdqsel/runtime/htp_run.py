"""What the backend did with a model, in terms of our own nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from qdqsel.errors import InternalError, QdqselError
from qdqsel.graph.ops import QDQ
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.tags import Tags

_CONVERSIONS = ("Quantize", "Dequantize")
_MOVES_DATA = ("Cast", "Reshape", "Transpose", "StridedSlice", "Concat", "Split", "Gather")


@dataclass
class HtpRun:
    """What the backend did with a model: where it placed each node, its answers, and its estimate."""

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
    cut_short: bool = False  # by the clock: it hung, or samples were left out to keep to --gate-seconds
    types_unknown: bool = False  # a partition's dump is missing, so its ops only seem to be in integers

    @property
    def lacks_estimate(self) -> bool:
        """Whether it compiled for the HTP, but this build of the compiler gives no estimates."""
        return self.estimated_us is None and self.partitions > 0 and not self.failure

    @property
    def place(self) -> Literal["device", "emulator"]:
        return "device" if self.on_device else "emulator"

    @property
    def seen(self) -> str:
        """Where it ran, to end a message about a fault with. Empty if the backend did not run."""
        place = "this device" if self.on_device else "the emulator"
        return f", on {place} with onnxruntime-qnn {self.versions['onnxruntime-qnn']}" if self.versions else ""


def interpret(raw: dict[str, Any], tags: Tags) -> HtpRun:
    """Turn what the child wrote into our own terms."""
    if "trouble" in raw:
        raise QdqselError(f"The backend could not do its work: {raw['trouble']}. This is no fault of the model.")
    if "bug" in raw:
        raise InternalError(f"in the backend's process, {raw['bug']}")
    assigned, kernels = raw.pop("assigned", []), raw.pop("kernels", [])
    run = HtpRun(**raw)
    run.failure, run.named = tags.read(run.failure)
    for name, op, partition in assigned:
        if partition is None:
            run.on_cpu[op] += 1
        for node in tags.found_in(name):
            if (op in QDQ) != (node.op in QDQ):  # a helper that the optimiser named after this node
                continue
            if partition is None:
                run.placements[node.name] = "cpu"
            else:
                run.placements.setdefault(node.name, "integer")
                run.partition_of[node.name] = partition
    for sources, kind, floats in kernels:
        if kind in _CONVERSIONS:
            continue
        if kind not in _MOVES_DATA:
            (run.in_float if floats else run.in_integer)[kind] += 1
        for node in tags.found_in(sources) if floats else ():
            if node.op not in QDQ and run.placements.get(node.name) != "cpu":
                run.placements[node.name] = "float"
    return run

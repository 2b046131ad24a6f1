"""Get ONNX models onto the Snapdragon NPU: one partition, in integers, with the right answer."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from qdqsel.errors import GateError, QdqselError
from qdqsel.version import VERSION

if TYPE_CHECKING:
    from qdqsel import llm
    from qdqsel.auditing import audit
    from qdqsel.comparing import compare
    from qdqsel.compiling import compile
    from qdqsel.optimizing import optimize
    from qdqsel.pipeline.lower import lower
    from qdqsel.profiling import profile
    from qdqsel.quantization import quantize
    from qdqsel.report.printable import Report
    from qdqsel.session import InferenceSession, install, register
    from qdqsel.sweeps import sweep

__version__ = VERSION
__all__ = [
    "GateError",
    "InferenceSession",
    "QdqselError",
    "Report",
    "audit",
    "compare",
    "compile",
    "install",
    "llm",
    "lower",
    "optimize",
    "profile",
    "quantize",
    "register",
    "sweep",
]

# Imported on first use, so that `qdqsel --help` and the backend's child process start quickly.
# No module has a function's name: importing it would hide that function.
_HOMES = {
    "InferenceSession": "session",
    "Report": "report.printable",
    "audit": "auditing",
    "compare": "comparing",
    "compile": "compiling",
    "install": "session",
    "lower": "pipeline.lower",
    "optimize": "optimizing",
    "profile": "profiling",
    "quantize": "quantization",
    "register": "session",
    "sweep": "sweeps",
}


def __getattr__(name: str) -> Any:
    if name == "llm":
        return importlib.import_module("qdqsel.llm")
    if name not in _HOMES:
        raise AttributeError(f"module 'qdqsel' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qdqsel.{_HOMES[name]}"), name)

"""Get ONNX models onto the Snapdragon NPU: one partition, in integers, with the right answer."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from qdqsel.errors import GateError, QdqselError
from qdqsel.version import VERSION

if TYPE_CHECKING:
    from qdqsel import llm
    from qdqsel.commands.audit import audit
    from qdqsel.commands.compare import compare
    from qdqsel.commands.compile import compile
    from qdqsel.commands.lower import lower
    from qdqsel.commands.optimize import optimize
    from qdqsel.commands.profile import profile
    from qdqsel.commands.quantize import quantize
    from qdqsel.programs import record, run, use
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
    "record",
    "register",
    "run",
    "sweep",
    "use",
]

# Imported on first use, so that `qdqsel --help` and the backend's child process start quickly.
# No module has a function's name: importing it would hide that function.
_HOMES = {
    "InferenceSession": "session",
    "Report": "report.printable",
    "audit": "commands.audit",
    "compare": "commands.compare",
    "compile": "commands.compile",
    "install": "session",
    "lower": "commands.lower",
    "optimize": "commands.optimize",
    "profile": "commands.profile",
    "quantize": "commands.quantize",
    "record": "programs",
    "register": "session",
    "run": "programs",
    "sweep": "sweeps",
    "use": "programs",
}


def __getattr__(name: str) -> Any:
    if name == "llm":
        return importlib.import_module("qdqsel.llm")
    if name not in _HOMES:
        raise AttributeError(f"module 'qdqsel' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qdqsel.{_HOMES[name]}"), name)

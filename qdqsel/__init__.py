"""Get ONNX models onto the Snapdragon NPU: one partition, in integers, with the right answer."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from qdqsel.errors import GateError, QdqselError

if TYPE_CHECKING:
    from qdqsel import llm
    from qdqsel.audit import audit
    from qdqsel.compile import compile
    from qdqsel.pipeline.lower import lower
    from qdqsel.quantize import quantize
    from qdqsel.report.findings import Report
    from qdqsel.session import InferenceSession, install, register
    from qdqsel.sweep import sweep

__version__ = "0.1.0"
__all__ = [
    "GateError",
    "InferenceSession",
    "QdqselError",
    "Report",
    "audit",
    "compile",
    "install",
    "llm",
    "lower",
    "quantize",
    "register",
    "sweep",
]

# Imported on first use, so that `qdqsel --help` and the backend's child process start quickly.
_HOMES = {
    "InferenceSession": "session",
    "Report": "report.findings",
    "audit": "audit",
    "compile": "compile",
    "install": "session",
    "lower": "pipeline.lower",
    "quantize": "quantize",
    "register": "session",
    "sweep": "sweep",
}


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "llm":
            return importlib.import_module("qdqsel.llm")
        if name not in _HOMES:
            raise AttributeError(f"module 'qdqsel' has no attribute {name!r}")
        return getattr(importlib.import_module(f"qdqsel.{_HOMES[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `qdqsel.audit` must not hide the function of the same name.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package

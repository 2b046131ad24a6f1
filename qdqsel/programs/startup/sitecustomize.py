"""Python imports this at its start, in a command that `qdqsel record` or `qdqsel run` has put it on the path of.

It does nothing until the program imports ONNX Runtime. The program's Python need not have qdqsel, to be recorded.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent


def _load(name: str, spec: importlib.machinery.ModuleSpec | None) -> ModuleType:
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    if folder := os.environ.get("QDQSEL_RECORD"):
        _load("qdqsel_startup", importlib.util.spec_from_file_location("qdqsel_startup", _HERE / "__init__.py"))
        importlib.import_module("qdqsel_startup.qdqsel_recorder").record_into(Path(folder))
    if folder := os.environ.get("QDQSEL_RUN"):
        sys.path.append(str(_HERE.parents[2]))
        try:
            serving = importlib.import_module("qdqsel.programs.serving")
        except ImportError as error:
            print(
                f"qdqsel: all stays on the CPU, since {sys.executable} has no {error.name}. Install qdqsel there.",
                file=sys.stderr,
            )
        else:
            serving.serve(Path(folder))


class _AfterOnnxRuntime:
    """Calls `_start` once ONNX Runtime has been imported."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        if name != "onnxruntime":
            return None
        others = (each for each in sys.meta_path if each is not self)
        spec: Any = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                execute(module)
                _start()

            spec.loader.exec_module = execute_and_start
        return spec


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterOnnxRuntime())
    _elsewhere = [each for each in sys.path if Path(each) != _HERE]
    if _hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere):  # the machine's own
        _load("sitecustomize", _hidden)

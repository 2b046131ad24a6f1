"""This machine: whether it can run the backend, and which chip it has."""

from __future__ import annotations

import functools
import os
import platform
import re
import sys
import warnings
from pathlib import Path

from qdqsel.errors import QdqselError
from qdqsel.htp.targets import Target, find_target, target_on
from qdqsel.runtime import provider

_LINUX_FILES = ("/sys/devices/soc0/machine", "/proc/device-tree/compatible")
_WITHOUT_BACKEND = (
    "What works here: `audit --static`, and `lower` and `quantize` with --no-verify. "
    "The rest needs x86-64 Linux or Windows, or a Snapdragon with its NPU driver."
)


@functools.cache
def description() -> str:
    """What the system calls its processor."""
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
    texts = [Path(name).read_text("utf-8", "replace") for name in _LINUX_FILES if os.access(name, os.R_OK)]
    return " ".join(" ".join(texts).replace("\0", " ").split()) or platform.machine()


def has_npu() -> bool:
    return provider.has_npu()


def emulation_advice() -> str:
    """What to do if this is a Snapdragon whose Python can reach only the emulator."""
    if provider.loads_npu_libraries() or not re.search("snapdragon|qualcomm", description(), re.IGNORECASE):
        return ""
    return "This Snapdragon's Python has loaded the emulator. For the NPU, install ARM64 Python."


def target(arch: str | None, soc: str | int | None) -> Target:
    return target_on(description(), arch, soc) if has_npu() else find_target(arch, soc)


def obstacle() -> str | None:
    """Why the backend cannot run here, if that is plain without trying."""
    if not provider.is_installed():
        fix = "It has no macOS build" if sys.platform == "darwin" else "Run `pip install onnxruntime-qnn`"
        return f"The QNN provider is not installed. {fix}."
    if provider.loads_npu_libraries() and not has_npu():
        return "The QNN provider finds no NPU here, and its emulator is for x86-64 alone."
    return None


def require_backend() -> None:
    if cause := obstacle():
        raise QdqselError(f"{cause} {_WITHOUT_BACKEND}")
    if advice := emulation_advice():
        warnings.warn(advice, stacklevel=1)  # from one line, so that it is shown once

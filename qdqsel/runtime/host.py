"""This machine: whether it can run the backend, and which chip it has."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path

from qdqsel.errors import QdqselError
from qdqsel.htp.targets import Target, find_target, target_on
from qdqsel.runtime import provider

_LINUX_FILES = ("/sys/devices/soc0/machine", "/proc/device-tree/compatible")
_WITHOUT_BACKEND = (
    "What works here: `audit --static`, and `lower` and `quantize` with --no-verify. "
    "The rest needs x86-64 Linux or Windows, or a Snapdragon with its NPU driver."
)


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def description() -> str:
    """What the system calls its processor."""
    if sys.platform == "win32":
        import winreg

        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            return winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
    texts = [Path(name).read_text("utf-8", "replace") for name in _LINUX_FILES if os.access(name, os.R_OK)]
    return " ".join(" ".join(texts).replace("\0", " ").split()) or platform.machine()


def has_npu() -> bool:
    """Whether this machine has an NPU. Where there can be none, the provider is not loaded."""
    return _is_arm() and provider.is_installed() and provider.has_npu()


def target(arch: str | None, soc: str | int | None) -> Target:
    return target_on(description(), arch, soc) if has_npu() else find_target(arch, soc)


def obstacle() -> str | None:
    """Why the backend cannot run here, if that is plain without trying."""
    if not provider.is_installed():
        fix = "It has no macOS build" if sys.platform == "darwin" else "Run `pip install onnxruntime-qnn`"
        return f"The QNN provider is not installed. {fix}."
    if _is_arm() and not provider.has_npu():
        return "The QNN provider finds no NPU here, and its emulator is for x86-64 alone."
    return None


def require_backend() -> None:
    if cause := obstacle():
        raise QdqselError(f"{cause} {_WITHOUT_BACKEND}")

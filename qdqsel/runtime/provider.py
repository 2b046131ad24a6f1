"""The QNN provider. No other module imports onnxruntime_qnn."""

from __future__ import annotations

import functools
import importlib.util
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from qdqsel.errors import QdqselError, unknown
from qdqsel.htp.targets import TESTED_PROVIDER, provider_version

NAME = "QNNExecutionProvider"
_NPU = ort.OrtHardwareDeviceType.NPU
RECORD_PLACEMENT = "session.record_ep_graph_assignment_info"
EXTENSIONS_DOMAIN = "ai.onnx.contrib"
_PERFORMANCE_MODES = (
    "burst", "sustained_high_performance", "high_performance", "balanced", "low_balanced", "default",
    "high_power_saver", "power_saver", "low_power_saver", "extreme_power_saver",
)  # fmt: skip


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_qnn") is not None


def _package() -> Any:
    try:
        import onnxruntime_qnn
    except ImportError as error:
        raise QdqselError(f"The QNN provider cannot be loaded: {error}. Run `pip install onnxruntime-qnn`.") from None
    return onnxruntime_qnn


def library() -> str:
    return _package().get_library_path()


def versions() -> dict[str, str]:
    package = _package()
    qairt = getattr(getattr(package, "build_and_package_info", None), "qnn_version", "unknown")
    return {"onnxruntime": ort.__version__, "onnxruntime-qnn": package.__version__, "qairt": qairt}


@functools.cache
def warn_if_untested() -> None:
    version = versions()["onnxruntime-qnn"]
    if provider_version() != TESTED_PROVIDER:
        tested = ".".join(map(str, TESTED_PROVIDER))
        message = f"qdqsel's tables were measured with onnxruntime-qnn {tested}, and this is {version}."
        warnings.warn(f"{message} The gates still judge every result.", stacklevel=2)


@functools.cache
def devices() -> list[Any]:
    """The NPU if this machine has one, else the emulator."""
    # The emulator exports a libffi of its own, and a module that is loaded later would bind to that and crash.
    for module in ("ctypes", "_cffi_backend"):
        with suppress(ImportError):
            importlib.import_module(module)
    if not any(device.ep_name == NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(NAME, library())
    found = [device for device in ort.get_ep_devices() if device.ep_name == NAME]
    return [device for device in found if device.device.type == _NPU] or found


def loads_npu_libraries() -> bool:
    """Whether the provider's libraries are the NPU's, and not the emulator.

    On a Snapdragon laptop, Python 3.12 or later for x86-64 loads the wheel's ARM64EC libraries, which drive the NPU.
    """
    is_arm = sysconfig.get_platform().endswith(("arm64", "aarch64"))
    return is_arm or (is_installed() and Path(library()).parent.name == "arm64ec")


def has_npu() -> bool:
    """Whether the backend is a real NPU. That one is listed does not settle it, since a PC may list a virtual one."""
    return loads_npu_libraries() and is_installed() and any(each.device.type == _NPU for each in devices())


def shared_memory_options() -> dict[str, str]:
    """The option with which an app's buffers can lie in memory that the NPU reads. The emulator fails on it."""
    return {"enable_htp_shared_memory_allocator": "1"} if has_npu() else {}


def plain_options(soc_model: int | None, extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The provider's options for a chip.

    Without a soc_model, floats run at fp32 and many float ops fail to finalize.
    """
    chip = {} if soc_model is None else {"soc_model": str(soc_model)}
    return {**chip, "offload_graph_io_quantization": "0", **(extra or {})}


def backend_options() -> dict[str, str]:
    """The option that names the HTP backend.

    On Linux only an absolute path puts the DSP's libraries on its search path. Windows would read one as a narrow
    string, and finds them without.
    """
    return {"backend_type": "htp"} if sys.platform == "win32" else {"backend_path": _package().get_qnn_htp_path()}


def add_to(options: ort.SessionOptions, soc_model: int | None, extra: Mapping[str, str] | None = None) -> None:
    """Add the provider to session options."""
    backend = {} if {"backend_path", "backend_type"} & set(extra or {}) else backend_options()
    options.add_provider_for_devices(devices(), backend | plain_options(soc_model, extra))


def performance_options(mode: str | None) -> dict[str, str]:
    if mode is not None and mode not in _PERFORMANCE_MODES:
        raise unknown("performance mode", mode, _PERFORMANCE_MODES)
    return {} if mode is None else {"htp_performance_mode": mode}


def add_custom_ops(options: ort.SessionOptions, domains: Iterable[str]) -> None:
    if EXTENSIONS_DOMAIN not in domains:
        return
    try:
        import onnxruntime_extensions
    except ImportError:
        raise QdqselError("The model has ai.onnx.contrib ops. Run `pip install onnxruntime-extensions`.") from None
    # It fails if the user has registered the library already. Any other cause shows when the model is loaded.
    with suppress(Fail):
        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())

"""The QNN provider. No other module imports onnxruntime_qnn."""

from __future__ import annotations

import functools
import importlib.util
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from qdqsel.errors import QdqselError
from qdqsel.htp.targets import TESTED_PROVIDER, provider_version

NAME = "QNNExecutionProvider"
EXTENSIONS_DOMAIN = "ai.onnx.contrib"


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_qnn") is not None


def _package() -> Any:
    try:
        import onnxruntime_qnn
    except ImportError:
        raise QdqselError(
            "The QNN provider is not installed. Run `pip install onnxruntime-qnn` (Linux and Windows only), "
            "or do without it: `audit --static` and `--no-verify` need no provider."
        ) from None
    return onnxruntime_qnn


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
    if not any(device.ep_name == NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(NAME, _package().get_library_path())
    found = [device for device in ort.get_ep_devices() if device.ep_name == NAME]
    if not found:
        raise QdqselError("The QNN provider finds no NPU here, and has no emulator for this machine. Use x86-64 Linux.")
    return [device for device in found if device.device.type == ort.OrtHardwareDeviceType.NPU] or found


def has_npu() -> bool:
    return devices()[0].device.type == ort.OrtHardwareDeviceType.NPU


def plain_options(soc_model: int | None, extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Without a soc_model, floats run at fp32 and many float ops fail to finalize."""
    chip = {} if soc_model is None else {"soc_model": str(soc_model)}
    return {**chip, "offload_graph_io_quantization": "0", **(extra or {})}


def add_to(options: ort.SessionOptions, soc_model: int | None, extra: Mapping[str, str] | None = None) -> None:
    backend = {"backend_path": _package().get_qnn_htp_path()}
    options.add_provider_for_devices(devices(), backend | plain_options(soc_model, extra))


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

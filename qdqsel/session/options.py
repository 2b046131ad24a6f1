"""Options that travel through ONNX Runtime's session options, as text."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qdqsel.errors import QdqselError
from qdqsel.options import SessionOptions, flags_of
from qdqsel.runtime import provider

PREFIX = "qdqsel_"
_FLAGS = flags_of(SessionOptions)
# The provider's options that change what it builds or computes. The gates must run under the same.
SHAPING = (
    "enable_block_quant_weight_optimization", "enable_htp_fp16_precision", "htp_arch", "htp_bf16_enable",
    "htp_graph_finalization_optimization_mode", "offload_graph_io_quantization", "op_affinity", "soc_model", "vtcm_mb",
)  # fmt: skip
_ERRORS_ONLY = 3


def quieten(session_options: ort.SessionOptions) -> None:
    """Hide the provider's routine warnings. A level that the user has set stands."""
    if session_options.log_severity_level < 0:
        session_options.log_severity_level = _ERRORS_ONLY


def _is_json(name: str) -> bool:
    return name in _FLAGS and _FLAGS[name].kind not in (str, Path)


def as_text(name: str, value: Any) -> str:
    if _is_json(name):
        return json.dumps(value, default=lambda array: np.asarray(array).tolist())
    if not isinstance(value, str | int | float | os.PathLike):
        raise QdqselError(f"Provider options are text, so {name} must be a path. qdqsel.InferenceSession takes arrays.")
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _from_text(name: str, text: Any) -> Any:
    try:
        return json.loads(text) if _is_json(name) and isinstance(text, str) else text
    except json.JSONDecodeError:
        if _FLAGS[name].kind is list:
            return text
        raise QdqselError(f"The option {PREFIX}{name} must be JSON, not {text!r}.") from None


def config_entry(session_options: ort.SessionOptions, key: str) -> str | None:
    try:
        return session_options.get_session_config_entry(key)
    except RuntimeError:
        return None


def provider_keys(keys: Iterable[str], session_options: Any, providers: Any, provider_options: Any) -> dict[str, Any]:
    """These keys and any others, from either of the ways in which ONNX Runtime takes a provider's options."""
    found: dict[str, Any] = {}
    for key in keys if session_options is not None else ():
        if (text := config_entry(session_options, f"ep.{provider.NAME.lower()}.{key}")) is not None:
            found[key] = text
    pairs = [
        *(each for each in providers or () if isinstance(each, tuple)),
        *zip(providers or (), provider_options or ()),
    ]
    for name, given in pairs:
        found |= given if name == provider.NAME else {}
    return found


def requested_options(session_options: Any, providers: Any = None, provider_options: Any = None) -> dict[str, Any]:
    """The `qdqsel_*` keys."""
    keys = [PREFIX + name for name in _FLAGS]
    found = provider_keys(keys, session_options, providers, provider_options)
    ours = {key.removeprefix(PREFIX): text for key, text in found.items() if key.startswith(PREFIX)}
    return {name: _from_text(name, text) for name, text in ours.items()}


def shaping_options(session_options: Any, providers: Any = None, provider_options: Any = None) -> dict[str, str]:
    found = provider_keys(SHAPING, session_options, providers, provider_options)
    return {key: str(text) for key, text in found.items() if key in SHAPING}

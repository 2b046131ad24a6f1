"""The inputs that a result can hold. They are stored in its metadata, and a session checks each call against them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import onnxruntime as ort

from qdqsel.errors import QdqselError
from qdqsel.metadata import read_entry

LIMITS_KEY, _FORMAT_VERSION = "qdqsel.input_limits", 1
_MOST_CUT_OFF = 0.01  # of an input's energy. Less leaves it 20 dB, and is a slight overshoot

InputLimits = Mapping[str, tuple[float, float]]


class _Stored(msgspec.Struct):
    inputs: dict[str, tuple[float, float]]
    format_version: int = _FORMAT_VERSION


def limits_of(metadata: Mapping[str, str]) -> InputLimits:
    return read_entry(metadata, LIMITS_KEY, _Stored({})).inputs


def as_metadata(limits: InputLimits) -> dict[str, str]:
    return {LIMITS_KEY: msgspec.json.encode(_Stored(dict(limits))).decode()} if limits else {}


def beyond_limits(limits: InputLimits, feed: Mapping[str, Any]) -> QdqselError | None:
    """The error for an input that the result would ruin, if there is one. Quantized integers always fit."""
    for name, (low, high) in limits.items():
        x = feed.get(name, ())
        x = x.numpy() if isinstance(x, ort.OrtValue) else np.asarray(x)
        if not x.size or (x.dtype.kind != "f" and x.dtype != np.int64):
            continue
        if low <= float(np.minimum.reduce(x, None)) <= float(np.maximum.reduce(x, None)) <= high:  # in every call
            continue
        x = x[np.isfinite(x)].astype(float) if x.dtype.kind == "f" else x
        pivot = 0 if low <= 0 <= high else (low + high) / 2
        if x.dtype.kind != "f" or np.square(x - x.clip(low, high)).sum() > _MOST_CUT_OFF * np.square(x - pivot).sum():
            return QdqselError(
                f"The input {name!r} runs from {x.min():.4g} to {x.max():.4g}, and this model holds only {low:.4g} to "
                f"{high:.4g}. Check how the input is scaled, or write the model again with such inputs in --data."
            )
    return None

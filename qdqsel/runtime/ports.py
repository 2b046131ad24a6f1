"""Between the floats that a model was made for, and its integer or channels-last inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from qdqsel.graph.encodings import Encoding
from qdqsel.runtime.feeds import Feed

Ports = Mapping[str, Mapping[str, Any]]


def encoding_of_port(port: Mapping[str, Any]) -> Encoding:
    return Encoding.of(port["scale"], port["zero_point"], np.dtype(port["type"]))


def _encoding(port: Mapping[str, Any]) -> Encoding | None:
    return encoding_of_port(port) if "scale" in port else None


def quantized(feed: Mapping[str, Any], ports: Ports) -> Feed:
    """Integers pass as they are."""
    encodings = {name: _encoding(ports.get(name, {})) for name in feed}
    return {
        name: encoding.quantize(x) if (encoding := encodings[name]) and np.asarray(x).dtype.kind == "f" else x
        for name, x in feed.items()
    }


def laid_out(feed: Feed, ports: Ports, shapes: Mapping[str, Any] | None = None) -> Feed:
    """Images go channels-last, unless they have their input's shape already."""

    def moves(name: str) -> bool:
        return "layout" in ports.get(name, {}) and not (shapes and list(np.shape(feed[name])) == shapes[name])

    return {name: np.ascontiguousarray(np.moveaxis(x, 1, -1)) if moves(name) else x for name, x in feed.items()}


def dequantized(results: Feed, ports: Ports) -> Feed:
    encodings = {name: _encoding(ports.get(name, {})) for name in results}
    return {name: encoding.dequantize(y) if (encoding := encodings[name]) else y for name, y in results.items()}

"""Between the floats that a model was made for, and its integer or channels-last inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qdqsel.errors import QdqselError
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


def laid_out(feed: Mapping[str, Any], ports: Ports) -> Feed:
    """The feed with its images channels-last, where the ports are."""
    return {
        name: np.ascontiguousarray(np.moveaxis(x, 1, -1)) if "layout" in ports.get(name, {}) else x
        for name, x in feed.items()
    }


def to_lay_out(feed: Mapping[str, Any], ports: Ports, shapes: Mapping[str, Sequence[Any]]) -> Ports:
    """The ports whose images are not channels-last yet. Floats in a shape that could be either are refused."""
    images = {name: np.asarray(x) for name, x in feed.items() if "layout" in ports.get(name, {})}
    for name, image in images.items():
        is_port_type = "scale" in ports[name] and image.dtype.kind != "f"
        if (
            list(image.shape) == list(shapes[name])
            and len(set(image.shape[1:])) == 1 < image.shape[1]
            and not is_port_type
        ):
            raise QdqselError(
                f"The shape {list(image.shape)} of {name!r} could be channels-first or channels-last. "
                "Pass it channels-last to onnxruntime.InferenceSession.run(session, ...), which converts nothing."
            )
    return {name: ports[name] for name, x in images.items() if x.ndim == 4 and list(x.shape) != list(shapes[name])}


def dequantized(results: Feed, ports: Ports) -> Feed:
    encodings = {name: _encoding(ports.get(name, {})) for name in results}
    return {name: encoding.dequantize(y) if (encoding := encodings[name]) else y for name, y in results.items()}

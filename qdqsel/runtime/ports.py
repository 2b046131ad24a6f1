"""The adapter between the floats that a model was made for, and its integer or channels-last ports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.encodings import Encoding
from qdqsel.graph.values import is_float
from qdqsel.htp.ports import Port, Ports
from qdqsel.runtime.wrapping import Adapter, Values, Wrapper

_FLOAT = ir.DataType.FLOAT


def encoding_of_port(port: Port) -> Encoding:
    return Encoding.of(port["scale"], port["zero_point"], np.dtype(port["type"]))


@dataclass(frozen=True, eq=False)
class PortAdapter(Adapter):
    """Quantizes inputs and moves their channels last, and dequantizes outputs. Integer inputs pass as they are."""

    ports: Ports

    def enter(self, w: Wrapper, given: Values) -> Values:
        return {name: _into_port(w, given[name], port) for name, port in self.ports.items() if name in given}

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        integers = {name: port for name, port in self.ports.items() if "scale" in port and name in results}
        return {name: _out_of_port(w, results[name], encoding_of_port(port)) for name, port in integers.items()}


def _on_cpu(w: Wrapper, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
    result = w.op(op, *inputs, **attributes)
    w.on_cpu.append(w.editor.model.graph[-1])
    return result


def _into_port(w: Wrapper, x: ir.Value, port: Port) -> ir.Value:
    if "scale" in port and is_float(x):
        encoding = encoding_of_port(port)
        x = x if x.dtype == _FLOAT else _on_cpu(w, "Cast", x, to=_FLOAT, dtype=_FLOAT)
        x = _on_cpu(w, "QuantizeLinear", x, encoding.scale, encoding.zero_point, dtype=_type_of(encoding))
    return _on_cpu(w, "Transpose", x, perm=[0, 2, 3, 1], dtype=x.dtype) if "layout" in port else x


def _out_of_port(w: Wrapper, y: ir.Value, encoding: Encoding) -> ir.Value:
    return _on_cpu(w, "DequantizeLinear", y, encoding.scale, encoding.zero_point, dtype=_FLOAT)


def _type_of(encoding: Encoding) -> ir.DataType:
    return ir.DataType.from_numpy(encoding.dtype)


def channels_first(port: Port, shape: Sequence[Any]) -> list[Any]:
    """The shape that the user's model has for a port of this shape."""
    return [shape[0], shape[-1], *shape[1:-1]] if "layout" in port else list(shape)


def already_channels_last(feed: Mapping[str, Any], ports: Ports, shapes: Mapping[str, Sequence[Any]]) -> set[str]:
    """The images that come in their port's own layout. Floats in a shape that could be either are refused."""
    images = {name: np.asarray(x) for name, x in feed.items() if "layout" in ports.get(name, {})}
    fitting = {name for name, x in images.items() if x.ndim != 4 or list(x.shape) == list(shapes[name])}
    for name, image in ((name, images[name]) for name in fitting):
        is_port_type = "scale" in ports[name] and image.dtype.kind != "f"
        if image.ndim == 4 and len(set(image.shape[1:])) == 1 < image.shape[1] and not is_port_type:
            raise QdqselError(
                f"The shape {list(image.shape)} of {name!r} could be channels-first or channels-last. "
                "Pass it channels-last to onnxruntime.InferenceSession.run(session, ...), which converts nothing."
            )
    return fitting

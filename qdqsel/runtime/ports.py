"""The adapter between the floats that a model was made for, and its integer or channels-last ports."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.encodings import Encoding
from qdqsel.graph.values import is_float
from qdqsel.htp.ports import NHWC, SWAP, TRANSPOSED, Port, Ports, encoding_of_port, swapped
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.wrapping import Adapter, Values, Wrapper

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True, eq=False)
class PortAdapter(Adapter):
    """Quantizes inputs and moves their channels last, and dequantizes outputs. Integer inputs pass as they are."""

    ports: Ports

    def enter(self, w: Wrapper, given: Values) -> Values:
        entered = {name: _into_port(w, given[name], port) for name, port in self.ports.items() if name in given}
        return {name: value for name, value in entered.items() if value is not given[name]}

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
        if port.get("layout") == TRANSPOSED:
            return _on_cpu(w, "Transpose", x, perm=SWAP, dtype=x.dtype)
    return _on_cpu(w, "Transpose", x, perm=[0, 2, 3, 1], dtype=x.dtype) if port.get("layout") == NHWC else x


def _out_of_port(w: Wrapper, y: ir.Value, encoding: Encoding) -> ir.Value:
    return _on_cpu(w, "DequantizeLinear", y, encoding.scale, encoding.zero_point, dtype=_FLOAT)


def _type_of(encoding: Encoding) -> ir.DataType:
    return ir.DataType.from_numpy(encoding.dtype)


def users_shape(port: Port, shape: Sequence[Any]) -> list[Any]:
    """The shape that the user's model has for a port of this shape."""
    if port.get("layout") == TRANSPOSED:
        return swapped(shape)
    return [shape[0], shape[-1], *shape[1:-1]] if "layout" in port else list(shape)


def already_channels_last(feed: Mapping[str, Any], ports: Ports, shapes: Mapping[str, Sequence[Any]]) -> set[str]:
    """The images that come in their port's own layout. Floats in a shape that could be either are refused."""
    images = {name: np.asarray(x) for name, x in feed.items() if ports.get(name, {}).get("layout") == NHWC}
    fitting = {name for name, x in images.items() if x.ndim != 4 or list(x.shape) == list(shapes[name])}
    for name, image in ((name, images[name]) for name in fitting):
        is_port_type = "scale" in ports[name] and image.dtype.kind != "f"
        if image.ndim == 4 and len(set(image.shape[1:])) == 1 < image.shape[1] and not is_port_type:
            raise QdqselError(
                f"The shape {list(image.shape)} of {name!r} could be channels-first or channels-last. "
                "Pass it channels-last to onnxruntime.InferenceSession.run(session, ...), which converts nothing."
            )
    return fitting


class Conversions:
    """Converts each of some inputs only when it differs from the last, since comparing takes far less time."""

    def __init__(self, names: Collection[str], convert: Callable[[Feed], Feed]) -> None:
        self._names, self._convert = names, convert
        self._last: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # a copy, since a caller may refill its buffer

    def __call__(self, feed: Feed) -> Feed:
        return feed | {name: self._converted(name, feed[name]) for name in self._names}

    def _converted(self, name: str, x: np.ndarray) -> np.ndarray:
        last = self._last.get(name)
        if last is None or not np.array_equal(last[0], x):
            last = self._last[name] = x.copy(), self._convert({name: x})[name]
        return last[1]

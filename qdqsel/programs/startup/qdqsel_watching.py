"""What recording and serving share: a model's identity, and reading an I/O binding. It needs only NumPy."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import mmap
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f])")  # a tensor's external file, as protobuf stores its name
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}


class Source(NamedTuple):
    """A model as a session was given it."""

    model: Path | bytes
    data: dict[str, Path]  # its external files, by the names that it has for them
    key: str  # a hash of all that content


@contextmanager
def _content(model: Path | bytes) -> Iterator[Any]:
    if isinstance(model, bytes):
        yield model
        return
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def source_of(given: Any, options: Any) -> Source:
    model = given if isinstance(given, bytes) else Path(os.fsdecode(given))
    try:
        folder = Path(options.get_session_config_entry(_DATA_FOLDER))
    except (AttributeError, RuntimeError):
        folder = model.parent if isinstance(model, Path) else Path()
    with _content(model) as content:
        digest = hashlib.sha256(content)
        names = {os.fsdecode(content[found.end() : found.end() + found[1][0]]) for found in _LOCATION.finditer(content)}
    inside = (name for name in sorted(names) if not os.path.isabs(name) and ".." not in Path(name).parts)
    data = {name: folder / name for name in inside if os.path.isfile(folder / name)}
    for file in (file for file in data.values() if file.stat().st_size):
        with _content(file) as content:
            digest.update(content)
    return Source(model, data, digest.hexdigest())


def wrap(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method by the decorated function, which gets the plain one as its first argument."""

    def replace(function: Callable[..., Any]) -> None:
        plain = getattr(owner, name)
        setattr(owner, name, functools.wraps(plain)(lambda *arguments, **named: function(plain, *arguments, **named)))

    return replace


def as_array(value: Any) -> Any:
    return value.numpy() if isinstance(value, ort.OrtValue) else value


def at_address(address: int, element_type: Any, shape: Any) -> np.ndarray:
    """The array that a binding's pointer stands for, in place."""
    dtype = np.dtype(_TYPES[element_type] if isinstance(element_type, int) else element_type)
    memory = (ctypes.c_char * (dtype.itemsize * int(np.prod(shape)))).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


class Bound(NamedTuple):
    """How to get at what is bound, by name. An output that ONNX Runtime is to allocate has None."""

    inputs: dict[str, Callable[[], np.ndarray] | None]  # None if it is on another device
    outputs: dict[str, Callable[[], np.ndarray] | None]

    def feed(self) -> dict[str, np.ndarray] | None:
        feed = {name: read() for name, read in self.inputs.items() if read}
        return feed if len(feed) == len(self.inputs) else None


def bound(binding: Any) -> Bound:
    return vars(binding).setdefault("_qdqsel_bound", Bound({}, {}))


@functools.cache
def watch_bindings() -> None:
    """Have every binding remember what is bound to it."""

    def in_place(value: Any) -> Callable[[], np.ndarray] | None:
        return value.numpy if value.device_name().lower() == "cpu" else None

    @wrap(ort.IOBinding, "bind_cpu_input")
    def _array(plain: Any, self: Any, name: str, arr_on_cpu: np.ndarray) -> None:
        plain(self, name, arr_on_cpu)
        bound(self).inputs[name] = lambda: arr_on_cpu

    @wrap(ort.IOBinding, "bind_ortvalue_input")
    def _value(plain: Any, self: Any, name: str, ortvalue: Any) -> None:
        plain(self, name, ortvalue)
        bound(self).inputs[name] = in_place(ortvalue)

    @wrap(ort.IOBinding, "bind_input")
    def _address(
        plain: Any,
        self: Any,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        plain(self, name, device_type, device_id, element_type, shape, buffer_ptr)
        bound(self).inputs[name] = (
            functools.partial(at_address, buffer_ptr, element_type, shape) if device_type == "cpu" else None
        )

    @wrap(ort.IOBinding, "bind_ortvalue_output")
    def _output_value(plain: Any, self: Any, name: str, ortvalue: Any) -> None:
        plain(self, name, ortvalue)
        bound(self).outputs[name] = lambda: at_address(ortvalue.data_ptr(), ortvalue.element_type(), ortvalue.shape())

    @wrap(ort.IOBinding, "bind_output")
    def _output(
        plain: Any, self: Any, name: str, device_type: str = "cpu", device_id: int = 0, element_type: Any = None,
        shape: Any = None, buffer_ptr: int | None = None,
    ) -> None:  # fmt: skip
        plain(self, name, device_type, device_id, element_type, shape, buffer_ptr)
        bound(self).outputs[name] = (
            functools.partial(at_address, buffer_ptr, element_type, shape) if buffer_ptr else None
        )

    for side in Bound._fields:

        @wrap(ort.IOBinding, f"clear_binding_{side}")
        def _clear(plain: Any, self: Any, side: str = side) -> None:
            plain(self)
            getattr(bound(self), side).clear()

"""Reading samples from the forms in which people keep them, one at a time."""

from __future__ import annotations

import math
import re
import shlex
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from qdqsel import limits
from qdqsel.errors import QdqselError, gist
from qdqsel.files import read_text
from qdqsel.graph.values import numpy_type, static_shape
from qdqsel.runtime.feeds import Feed

Inputs = Mapping[str, ir.Value]
Labelled = Iterator[tuple[str, Feed]]  # where a sample came from, and the sample
_DAMAGE = (
    OSError,
    ValueError,
    EOFError,
    TypeError,
    KeyError,
    SyntaxError,
    tokenize.TokenError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def read(path: Path, inputs: Inputs) -> Labelled:
    if not path.exists():
        raise QdqselError(f"The samples {path} do not exist. Check the path.")
    reader = _folder if path.is_dir() else _input_list if path.suffix.lower() in (".txt", ".list") else _arrays
    return reader(path, inputs)


def _in_order(paths: Iterator[Path]) -> list[Path]:
    """So that sample 10 follows sample 9, which matters to a streaming model."""
    visible = (path for path in paths if not path.name.startswith("."))
    return sorted(visible, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _folder(folder: Path, inputs: Inputs) -> Labelled:
    sets = [folder] if any(folder.glob("input_*.pb")) else _in_order(folder.glob("test_data_set_*"))
    for each in sets:
        yield str(each), _test_data_set(each, inputs)
    for file in _in_order(folder.iterdir()) if not sets else ():
        if file.suffix.lower() in (".npz", ".npy"):
            yield from _arrays(file, inputs)


def _test_data_set(folder: Path, inputs: Inputs) -> Feed:
    try:
        tensors = [onnx.load_tensor(file) for file in _in_order(folder.glob("input_*.pb"))]
        arrays = [onnx.numpy_helper.to_array(tensor) for tensor in tensors]
    except (DecodeError, *_DAMAGE) as error:
        raise QdqselError(f"{folder} holds a file that is not an ONNX tensor ({gist(error)}). Save it again.") from None
    named = all(tensor.name in inputs for tensor in tensors)
    return dict(zip([tensor.name for tensor in tensors] if named else inputs, arrays))


class _Column:
    """One input's array in a file, read a sample at a time, so that memory does not grow with their number."""

    def __init__(self, file: IO[bytes], name: str, value: ir.Value | None) -> None:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, self.fortran, self.dtype = header(file)
        if self.dtype.hasobject:
            raise QdqselError(
                f"The samples of {name!r} are pickled objects, which are never loaded. Save plain arrays."
            )
        self.stacked = value is not None and value.shape is not None and len(shape) == len(value.shape) + 1
        self.count, self.shape = (shape[0], shape[1:]) if self.stacked else (1, shape)
        if math.prod(shape if self.fortran else self.shape) * self.dtype.itemsize > limits.SAMPLE_BYTES:
            raise QdqselError(
                f"One sample of {name!r} is over {limits.SAMPLE_BYTES >> 30} GB. Check its shape, {shape}."
            )
        self.file = file
        self.whole = self._take(shape[::-1]).T if self.fortran else None
        if not self.stacked and self.whole is None:
            self.whole = self._take(shape)

    def _take(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)

    def sample(self, index: int) -> np.ndarray:
        if self.whole is None:
            return self._take(self.shape)
        return self.whole[index] if self.stacked else self.whole


def _arrays(path: Path, inputs: Inputs) -> Labelled:
    try:
        with ExitStack() as stack:
            if zipfile.is_zipfile(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
                files = {
                    name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()
                }
            else:
                files = {"arr_0": stack.enter_context(path.open("rb"))}
            if list(files) == ["arr_0"] and len(inputs) == 1:
                files = dict(zip(inputs, files.values()))
            columns = {name: _Column(file, name, inputs.get(name)) for name, file in files.items()}
            counts = {name: column.count for name, column in columns.items() if column.stacked}
            if len(set(counts.values())) > 1:
                raise QdqselError(f"The inputs in {path} have different numbers of samples: {counts}. Make them equal.")
            for index in range(max(counts.values(), default=1)):
                yield f"sample {index} of {path}", {name: column.sample(index) for name, column in columns.items()}
    except _DAMAGE as error:
        raise QdqselError(
            f"{path} is not a whole .npz or .npy file ({gist(error, 90)}). Save plain arrays with numpy.savez."
        ) from None


def _input_list(path: Path, inputs: Inputs) -> Labelled:
    """qnn-net-run's format: one sample a line, as `name:=file` pairs or as files in the inputs' order."""
    for number, line in enumerate(read_text(path, "input list").split("\n"), 1):
        where, line = f"line {number} of {path}", re.sub(r"\s*:=\s*", ":=", line.strip())
        if not line or line.startswith(("#", "%")):
            continue
        try:
            words = shlex.split(line.replace("\\", "\\\\"))
        except ValueError:
            raise QdqselError(f"A quote is not closed on {where}. Close it.") from None
        if len(words) > len(inputs) == 1 and line.count(":=") <= 1:
            words = [line]  # one file, with spaces in its name
        if len(words) > len(inputs) and not all(":=" in word for word in words):
            raise QdqselError(f"There are more files than inputs on {where}. Quote any name that has spaces.")
        pairs = [word.split(":=", 1) if ":=" in word else (name, word) for word, name in zip(words, [*inputs, *words])]
        if len(dict(pairs)) < len(pairs):  # type: ignore[arg-type]
            raise QdqselError(f"An input is named twice on {where}. Put each sample on its own line.")
        yield where, {name: _raw(path.parent, file, inputs.get(name), where) for name, file in pairs}


def _raw(folder: Path, file: str, value: ir.Value | None, where: str) -> np.ndarray:
    """In the input's own type if the size says so, else in float32, which is qnn-net-run's default."""
    if value is None:
        return np.zeros(0)  # an unknown name, which the caller reports
    places = (folder / file, folder / PureWindowsPath(file).as_posix(), Path(file))
    path, shape = next((place for place in places if place.is_file()), None), static_shape(value)
    if path is None:
        raise QdqselError(f"The file {file!r} on {where} does not exist. Paths are relative to the list.")
    if shape is None:
        raise QdqselError(f"Raw files carry no shape, and that of {value.name!r} is not fixed. Give it with --shape.")
    for dtype in (numpy_type(value), np.dtype(np.float32)):
        if path.stat().st_size == math.prod(shape) * dtype.itemsize:
            return np.fromfile(path, dtype).reshape(shape)
    raise QdqselError(f"The file {file!r} on {where} has the wrong size for {value.name!r}, which is {list(shape)}.")

"""Reading samples from the forms in which people keep them, one at a time."""

from __future__ import annotations

import itertools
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
from qdqsel.frontend.inputs import fits
from qdqsel.graph.values import feed_type, static_shape
from qdqsel.runtime.feeds import Feed, sanitised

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
    """Sort files so that sample 10 follows sample 9, which matters to a streaming model."""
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


def layout(shape: tuple[int, ...], value: ir.Value | None) -> tuple[int | None, tuple[int, ...]]:
    """How many samples an array of this shape holds for the input, and the shape of each. None is just one."""
    if value is None or value.shape is None or fits(value, shape):
        return None, shape
    batch = value.shape[0] if len(value.shape) else None
    if len(shape) == len(value.shape) + 1:
        return shape[0], shape[1:]
    if isinstance(batch, int) and batch > 0 and shape and not shape[0] % batch and fits(value, (batch, *shape[1:])):
        return shape[0] // batch, (batch, *shape[1:])
    return None, (1, *shape) if fits(value, (1, *shape)) else shape


def unstacked(arrays: Mapping[str, np.ndarray], inputs: Inputs, where: str) -> Iterator[Feed]:
    """The samples in arrays that are in memory."""
    layouts = {name: layout(array.shape, inputs.get(name)) for name, array in arrays.items()}
    for index in range(_count({name: count for name, (count, _) in layouts.items()}, where)):
        yield {
            name: arrays[name].reshape(shape) if count is None else arrays[name].reshape(count, *shape)[index]
            for name, (count, shape) in layouts.items()
        }


def _count(counts: Mapping[str, int | None], where: object) -> int:
    stacked = {name: count for name, count in counts.items() if count is not None}
    if len(set(stacked.values())) > 1:
        raise QdqselError(f"The inputs in {where} have different numbers of samples: {stacked}. Make them equal.")
    return max(stacked.values(), default=1)


class _Column:
    """One input's array in a file, read a sample at a time, so that memory does not grow with their number."""

    def __init__(self, file: IO[bytes], name: str, value: ir.Value) -> None:
        version = np.lib.format.read_magic(file)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, fortran, self.dtype = header(file)
        if self.dtype.hasobject:
            raise QdqselError(
                f"The samples of {name!r} are pickled objects, which are never loaded. Save plain arrays."
            )
        self.file, (self.count, self.shape) = file, layout(shape, value)
        if math.prod(shape if fortran else self.shape) * self.dtype.itemsize > limits.SAMPLE_BYTES:
            raise QdqselError(
                f"One sample of {name!r} is over {limits.SAMPLE_BYTES >> 30} GB. Check its shape, {shape}."
            )
        whole = self._take(shape[::-1]).T if fortran else self._take(shape) if self.count is None else None
        self.whole = None if whole is None else whole.reshape(1 if self.count is None else self.count, *self.shape)

    def _take(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.frombuffer(self.file.read(math.prod(shape) * self.dtype.itemsize), self.dtype).reshape(shape)

    def sample(self, index: int) -> np.ndarray:
        return self._take(self.shape) if self.whole is None else self.whole[index if self.count else 0]


def _by_input(files: Mapping[str, IO[bytes]], inputs: Inputs) -> list[Mapping[str, IO[bytes]]]:
    """Arrays that were saved without names are in the inputs' order, for one sample after another."""
    if not inputs or len(files) % len(inputs) or files.keys() != {f"arr_{n}" for n in range(len(files))}:
        return [files]
    starts = range(0, len(files), len(inputs))
    return [{name: files[f"arr_{start + slot}"] for slot, name in enumerate(inputs)} for start in starts]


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
            numbers = itertools.count()
            for batch in _by_input(files, inputs):
                columns = {name: _Column(file, name, inputs[name]) for name, file in batch.items() if name in inputs}
                others = dict.fromkeys(batch.keys() - columns.keys(), np.zeros(0))  # never read: labels may be pickled
                for index in range(_count({name: column.count for name, column in columns.items()}, path)):
                    yield (
                        f"sample {next(numbers)} of {path}",
                        others | {name: each.sample(index) for name, each in columns.items()},
                    )
    except _DAMAGE as error:
        raise QdqselError(
            f"{path} is not a whole .npz or .npy file ({gist(error, 90)}). Save plain arrays with numpy.savez."
        ) from None


def _input_list(path: Path, inputs: Inputs) -> Labelled:
    """qnn-net-run's format: one sample a line, as `name:=file` pairs or as files in the inputs' order."""
    spellings = {sanitised(name): name for name in inputs}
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
        named = {name if name in inputs else spellings.get(sanitised(name), name): file for name, file in pairs}
        yield where, {name: _raw(path.parent, file, inputs.get(name), where) for name, file in named.items()}


def _raw(folder: Path, file: str, value: ir.Value | None, where: str) -> np.ndarray:
    """Read a raw file: as float32, which is qnn-net-run's default for every input, or else in the input's own type."""
    if value is None:
        return np.zeros(0)  # an unknown name, which the caller reports
    places = (folder / file, folder / PureWindowsPath(file).as_posix(), Path(file))
    path, shape = next((place for place in places if place.is_file()), None), static_shape(value)
    if path is None:
        raise QdqselError(f"The file {file!r} on {where} does not exist. Paths are relative to the list.")
    if shape is None:
        raise QdqselError(f"Raw files carry no shape, and that of {value.name!r} is not fixed. Give it with --shape.")
    own, size = feed_type(value), path.stat().st_size
    if size == math.prod(shape) * 4:
        reals = np.fromfile(path, np.float32).reshape(shape)
        # The bytes of an int32 make a whole float32 only if it is zero, or over a billion.
        with np.errstate(invalid="ignore"):
            return reals if own.kind == "f" or own.itemsize != 4 or (reals % 1 == 0).all() else reals.view(own)
    if size == math.prod(shape) * own.itemsize:
        return np.fromfile(path, own).reshape(shape)
    raise QdqselError(f"The file {file!r} on {where} has the wrong size for {value.name!r}, which is {list(shape)}.")

"""Samples in arrays: in memory, or in .npy and .npz files, which are read one sample at a time."""

from __future__ import annotations

import itertools
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import IO

import numpy as np
import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import QdqselError, gist
from qdqsel.frontend.inputs import fits
from qdqsel.runtime.feeds import Feed

Inputs = Mapping[str, ir.Value]
Labelled = Iterator[tuple[str, Feed]]  # where a sample came from, and the sample
DAMAGE = (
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
    for index in range(common_count({name: count for name, (count, _) in layouts.items()}, where)):
        yield {
            name: arrays[name].reshape(shape) if count is None else arrays[name].reshape(count, *shape)[index]
            for name, (count, shape) in layouts.items()
        }


def common_count(counts: Mapping[str, int | None], where: object) -> int:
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


def _appended(file: BufferedReader, inputs: Inputs) -> Iterator[Mapping[str, IO[bytes]]]:
    """An .npy file once for each array in it, since saving to an open file appends."""
    yield from _by_input({"arr_0": file}, inputs)
    while file.peek(1):
        yield from _by_input({"arr_0": file}, inputs)


def read_arrays(path: Path, inputs: Inputs) -> Labelled:
    try:
        with ExitStack() as stack:
            if zipfile.is_zipfile(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
                files = {
                    name.removesuffix(".npy"): stack.enter_context(archive.open(name)) for name in archive.namelist()
                }
                batches: Iterable[Mapping[str, IO[bytes]]] = _by_input(files, inputs)
            else:
                batches = _appended(stack.enter_context(path.open("rb")), inputs)
            numbers = itertools.count()
            for batch in batches:
                columns = {name: _Column(file, name, inputs[name]) for name, file in batch.items() if name in inputs}
                others = dict.fromkeys(batch.keys() - columns.keys(), np.zeros(0))  # never read: labels may be pickled
                for index in range(common_count({name: column.count for name, column in columns.items()}, path)):
                    yield (
                        f"sample {next(numbers)} of {path}",
                        others | {name: each.sample(index) for name, each in columns.items()},
                    )
    except DAMAGE as error:
        raise QdqselError(
            f"{path} is not a whole .npz or .npy file ({gist(error, 90)}). Save plain arrays with numpy.savez."
        ) from None

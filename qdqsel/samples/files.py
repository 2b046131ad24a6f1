"""Reading samples from the forms in which people keep them, one at a time."""

from __future__ import annotations

import itertools
import math
import os
import re
import shlex
import tokenize
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from io import BufferedReader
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
_ANSWERS = re.compile(r"(?<![a-z])(output|label|target|expected|golden|prediction)s?(?![a-z])", re.IGNORECASE)
_MEDIA = {
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".heic",
    ".wav",
    ".mp3",
    ".flac",
    ".ogg",
    ".m4a",
    ".mp4",
}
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
    if path.suffix.lower() in _MEDIA:
        raise _not_tensors(path)
    reader = _folder if path.is_dir() else _input_list if path.suffix.lower() in (".txt", ".list") else _arrays
    return reader(path, inputs)


def _not_tensors(file: Path) -> QdqselError:
    return QdqselError(
        f"{file} is a photo or a sound, and only your own code knows how to make the model's input of it. Record your "
        "program, with `qdqsel record -o calls -- python app.py`, and give `calls` in place of the model. Or write a "
        "function that yields one dict of inputs for each file, and pass `--data FILE.py:FUNCTION`."
    )


def _in_order(folder: Path) -> list[Path]:
    """The visible files in a folder and below it. Sample 10 follows sample 9, which matters to a streaming model."""
    paths = (Path(at, name) for at, _, names in os.walk(folder, followlinks=True) for name in names)
    visible = (path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))
    return sorted(
        visible, key=lambda path: [re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in path.parts]
    )


def _named_after(parts: Sequence[str], inputs: Inputs) -> str | None:
    """The input that a file or its folder is named after, as in mask.npy, mask_07.npy, 07_mask.npy or mask/07.npy."""
    spellings = {sanitised(name): name for name in inputs}
    for part in map(sanitised, reversed(parts)):
        for spelling in (part, re.sub(r"_?\d+$", "", part), re.sub(r"^(sample_?)?\d+_?", "", part)):
            if spelling in spellings:
                return spellings[spelling]
    return None


def _folder(folder: Path, inputs: Inputs) -> Labelled:
    files: dict[str, dict[Path, str | None]] = {".npz": {}, ".npy": {}, ".pb": {}}
    found = _in_order(folder)
    if (media := [file for file in found if file.suffix.lower() in _MEDIA]) and not any(
        file.suffix.lower() in files for file in found
    ):
        raise _not_tensors(media[0])
    for file in (file for file in found if file.suffix.lower() in files):
        parts = file.relative_to(folder).with_suffix("").parts
        if (name := _named_after(parts, inputs)) or not any(map(_ANSWERS.search, parts)):
            files[file.suffix.lower()][file] = name
    for _, tensors in itertools.groupby(files[".pb"], lambda file: file.parent):
        yield from _tensors(list(tensors), inputs)
    for file in files[".npz"] if not files[".pb"] else ():
        yield from _arrays(file, inputs)
    if files[".npy"] and not files[".pb"]:
        yield from _side_by_side(folder, _by_owner(folder, files[".npy"], inputs), inputs)


def _by_owner(folder: Path, files: Mapping[Path, str | None], inputs: Inputs) -> dict[str, list[Path]]:
    """Each input's .npy files: those named after it, or all if it is the only one, or input_0 for the first."""
    owned = defaultdict[str, list[Path]](list)
    is_named, names = any(files.values()), list(inputs)
    for file, name in files.items():
        number = re.fullmatch(r"input_?(\d+)", file.stem)
        if not is_named and len(names) > 1 and not (number and int(number[1]) < len(names)):
            raise QdqselError(
                f"{file} holds one array, and the model has {len(names)} inputs. Name each file in {folder} after its "
                f"input, as {sanitised(names[0])}_0.npy, or save each sample as an .npz file."
            )
        owned[(name or file.stem) if is_named else names[int(number[1]) if number and len(names) > 1 else 0]].append(
            file
        )
    return owned


def _side_by_side(folder: Path, files: Mapping[str, Sequence[Path]], inputs: Inputs) -> Labelled:
    def column(name: str) -> Labelled:
        return (sample for file in files[name] for sample in _arrays(file, {name: inputs[name]}))

    others = dict.fromkeys(files.keys() - inputs.keys(), np.zeros(0))
    for parts in itertools.zip_longest(*(column(name) for name in files if name in inputs)):
        if None in parts:
            raise QdqselError(f"The inputs in {folder} have different numbers of samples. Make them equal.")
        yield parts[0][0], others | {name: array for _, feed in parts for name, array in feed.items()}


def _tensor(file: Path) -> tuple[str, np.ndarray]:
    try:
        tensor = onnx.load_tensor(file, "protobuf")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, *_DAMAGE) as error:
        raise QdqselError(f"{file} is not an ONNX tensor ({gist(error)}). Save it again.") from None


def _tensors(files: Sequence[Path], inputs: Inputs) -> Labelled:
    """The .pb files of one folder. They go by their tensors' names, or else follow each other in the inputs' order."""
    columns, folder = defaultdict[str, list[Path]](list), files[0].parent
    for file in files:
        columns[_tensor(file)[0]].append(file)
    if columns.keys().isdisjoint(inputs):
        files = files[: len(inputs)] if folder.name.startswith("test_data_set") else files
        columns = defaultdict(list, {name: list(files[n :: len(inputs)]) for n, name in enumerate(inputs) if files[n:]})
    _count({name: len(each) for name, each in columns.items()}, folder)
    for sample in zip(*columns.values()):
        yield str(sample[0]), {name: _tensor(file)[1] for name, file in zip(columns, sample)}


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


def _appended(file: BufferedReader, inputs: Inputs) -> Iterator[Mapping[str, IO[bytes]]]:
    """An .npy file once for each array in it, since saving to an open file appends."""
    yield from _by_input({"arr_0": file}, inputs)
    while file.peek(1):
        yield from _by_input({"arr_0": file}, inputs)


def _arrays(path: Path, inputs: Inputs) -> Labelled:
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
    if size > limits.SAMPLE_BYTES:
        raise QdqselError(f"The file {file!r} on {where} is over {limits.SAMPLE_BYTES >> 30} GB. Check it.")
    if size == math.prod(shape) * 4:
        reals = np.fromfile(path, np.float32).reshape(shape)
        # The bytes of an int32 make a whole float32 only if it is zero, or over a billion.
        with np.errstate(invalid="ignore"):
            return reals if own.kind == "f" or own.itemsize != 4 or (reals % 1 == 0).all() else reals.view(own)
    if size == math.prod(shape) * own.itemsize:
        return np.fromfile(path, own).reshape(shape)
    raise QdqselError(f"The file {file!r} on {where} has the wrong size for {value.name!r}, which is {list(shape)}.")

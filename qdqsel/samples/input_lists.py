"""Samples as qnn-net-run takes them: a list of raw files."""

from __future__ import annotations

import math
import re
import shlex
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import QdqselError
from qdqsel.files import read_text
from qdqsel.graph.values import feed_type, static_shape
from qdqsel.runtime.feeds import sanitised
from qdqsel.samples.arrays import Inputs, Labelled


def read_input_list(path: Path, inputs: Inputs) -> Labelled:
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

"""The user's samples, checked against the model's inputs. They can be read many times and are never all in memory."""

from __future__ import annotations

import copy
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError, callers_code, unknown
from qdqsel.frontend.inputs import fits
from qdqsel.graph.values import fed_inputs, feed_type, rank_of, static_shape
from qdqsel.patterns.special_values import tested_values
from qdqsel.runtime.feeds import Feed, load_feed, save_feed
from qdqsel.samples import files as sample_files
from qdqsel.samples.arrays import Labelled, unstacked


class UnfitSample(QdqselError):
    """A sample with other names or shapes than the inputs, which may be meant for other ones."""


class UnlikeShapes(QdqselError):
    """Samples that differ in shape, for a model that is to have one."""


class Samples:
    """Checked samples, from a path, one feed, an iterable of feeds, or an object with `get_next`."""

    def __init__(
        self,
        source: Any,
        model: ir.Model,
        ignored: Collection[str] = (),
        state: Collection[str] = (),
        ragged: bool = False,
    ) -> None:
        self._inputs = {value.name or "": value for value in fed_inputs(model.graph)}
        self._ignored = {*ignored, *model.graph.initializers}  # frozen inputs may still be in the files
        self._tested = {value.name for value in tested_values(model.graph)}
        self._optional, self._ragged = state, ragged
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._unknown: set[str] = set()
        self._read: Callable[[], Labelled]
        self._change: Callable[[Feed], Feed] | None = None
        if isinstance(source, str | os.PathLike):
            self._read = lambda: sample_files.read(Path(source), self._inputs)
            self._count = sum(1 for _ in self)
        else:
            self._spool(self._unstacked(source) if isinstance(source, Mapping) else as_feeds(source))
        if not self._count:
            raise QdqselError("There are no samples. Pass at least one: an .npz file holds one array per input.")

        self.notes = list(self._notes())

    def _notes(self) -> Iterator[str]:
        """How the samples were read, where that could have been meant otherwise."""
        if self._unknown:
            yield f"The samples hold {', '.join(map(repr, sorted(self._unknown)))}, which is no input and was left out."
        for name, shape in self.shapes.items():
            declared = self._inputs[name].shape
            if (
                self._count == 1
                and declared is not None
                and len(shape) > 1
                and shape[0] > 1
                and declared[0] != shape[0]
            ):
                single = ",".join(map(str, (1, *shape[1:])))
                yield (
                    f"{name!r} has a dynamic batch, so its array was read as one sample with a batch of {shape[0]}. "
                    f"For {shape[0]} samples of one, pass --shape {name}={single}."
                )

    def _unstacked(self, arrays: Mapping[str, Any]) -> Iterator[Feed]:
        if _are_listed(arrays):
            return (dict(zip(arrays, sample)) for sample in zip(*arrays.values()))
        given = {name: _as_array(f"The input {name!r}", arrays[name]) for name in arrays if name in self._inputs}
        others = dict.fromkeys(arrays.keys() - given.keys(), np.zeros(0))
        return (others | feed for feed in unstacked(given, self._inputs, "the samples"))

    def _spool(self, feeds: Iterable[Any]) -> None:
        """Put samples on disk, since an iterator can be read only once."""
        folder, self._count = Path(tempfile.mkdtemp(prefix="qdqsel-")), 0
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for feed in from_caller(feeds):
            save_feed(folder / f"{self._count}.npz", self._checked(f"sample {self._count}", feed))
            self._count += 1
        count = self._count
        self._read = lambda: ((f"sample {n}", load_feed(folder / f"{n}.npz")) for n in range(count))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Feed]:
        feeds = (self._checked(where, feed) for where, feed in self._read())
        return map(self._change, feeds) if self._change else feeds

    def mapped(self, change: Callable[[Feed], Feed] | None) -> Samples:
        """The samples as they were read, each passed through `change`."""
        changed = self.subset(range(len(self)))
        changed._change = change
        return changed

    def subset(self, chosen: Collection[int]) -> Samples:
        """The samples with these numbers."""
        part, whole, kept = copy.copy(self), self, set(chosen)  # `whole` keeps any spooled files alive
        part._read, part._count = lambda: (each for n, each in enumerate(whole._read()) if n in kept), len(kept)
        return part

    def extended(self, feeds: Sequence[Feed]) -> Samples:
        """The samples, and then these."""
        more, own = copy.copy(self), self
        more._read = lambda: itertools.chain(own._read(), (("a shortened sample", feed) for feed in feeds))
        more._count += len(feeds)
        return more

    def pick(self, count: int, consecutive: bool = False) -> list[Feed]:
        """Up to `count` samples, spread evenly unless they must follow each other."""
        count = min(count, len(self))
        chosen = set(range(count)) if consecutive else set(np.linspace(0, len(self) - 1, count).round().tolist())
        return [feed for n, feed in zip(range(int(max(chosen)) + 1), self) if n in chosen]

    def _checked(self, where: str, feed: Any) -> Feed:
        if not isinstance(feed, Mapping):
            raise QdqselError(f"A sample maps input names to arrays, and {where} is a {type(feed).__name__}.")
        strange = [name for name in feed if name not in self._inputs and name not in self._ignored]
        self._unknown.update(strange)
        checked = {}
        for name, value in self._inputs.items():
            if name in feed:
                checked[name] = self._array(where, name, feed[name])
            elif name in self._optional and (shape := static_shape(value)) is not None:
                checked[name] = np.zeros(shape, feed_type(value))
            elif strange:
                raise UnfitSample(f"In {where}: {unknown('input', strange[0], self._inputs)}")
            else:
                raise UnfitSample(f"The input {name!r} is missing from {where}. Add it, or fix it with --freeze.")
        return checked

    def _array(self, where: str, name: str, given: Any) -> np.ndarray:
        value, subject = self._inputs[name], f"The input {name!r} in {where}"
        array = _as_array(subject, given)
        array = array[None] if not fits(value, array.shape) and fits(value, (1, *array.shape)) else array
        if not fits(value, array.shape):
            raise UnfitSample(
                f"{subject} has the shape {list(array.shape)}, not {list(value.shape or ())}. "
                + _reshaping(value, array.shape)
            )
        first = self.shapes.setdefault(name, array.shape)
        if first != array.shape and not (self._ragged and len(first) == array.ndim):
            raise UnlikeShapes(
                f"{subject} has the shape {list(array.shape)}, not {list(first)}. "
                + _bucketing(name, first, array.shape)
            )
        if value.dtype == ir.DataType.STRING and array.dtype.kind in "USO":
            return array.astype(str).astype(object)
        dtype = feed_type(value)
        if array.dtype.kind not in "biuf" or dtype.kind not in "biuf":
            raise QdqselError(f"{subject} holds {array.dtype} values. Give {dtype}.")
        with np.errstate(all="ignore"):
            converted = np.asarray(array, dtype, order="C")
        if not (np.isfinite(converted) | (array == -np.inf)).all() and name not in self._tested:  # masks hold -inf
            raise QdqselError(
                f"{subject} holds NaN, +inf or a value beyond {dtype}, which the model does not test for. "
                "Remove that sample."
            )
        if dtype.kind != "f" and not np.array_equal(converted, array):
            raise QdqselError(f"{subject} holds values that {dtype} cannot represent. Correct them.")
        return converted


def _are_listed(arrays: Mapping[str, Any]) -> bool:
    """Whether each input has a list of samples, which are of unlike lengths and so could not be stacked."""
    lists = [each for each in arrays.values() if isinstance(each, list | tuple)]
    ragged = any(len({x.shape for x in each if isinstance(x, np.ndarray)}) > 1 for each in lists)
    return ragged and len(lists) == len(arrays) and len(set(map(len, lists))) == 1


def _bucketing(name: str, one: tuple[int, ...], other: tuple[int, ...]) -> str:
    axis = next((n for n, sizes in enumerate(zip(one, other)) if sizes[0] != sizes[1]), 0)
    size = 1 << max(*one[axis : axis + 1], *other[axis : axis + 1], 2).bit_length()
    return f"For inputs of varying length, pass --bucket {name}:{axis}={size // 2},{size}. Or pad them to one shape."


def _as_array(subject: str, given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except ValueError:
        raise QdqselError(f"{subject} is ragged. Give an array.") from None


def _reshaping(value: ir.Value, shape: tuple[int, ...]) -> str:
    if len(shape) >= 3 and rank_of(value) == 4 and value.shape is not None:
        *_, first, second, third = shape
        batch = value.shape[0] if isinstance(value.shape[0], int) else 1
        if fits(value, (batch, third, first, second)):
            return "It looks like NHWC, and the model takes NCHW: use numpy.moveaxis(images, -1, -3)."
        if fits(value, (batch, second, third, first)):
            return "It looks like NCHW, and the model takes NHWC: use numpy.moveaxis(images, -3, -1)."
    return "Give every sample the input's shape; several samples are stacked on the first axis, or on a new one."


def from_caller(feeds: Iterable[Any]) -> Iterator[Any]:
    with callers_code():
        yield from feeds


def as_feeds(source: Any) -> Iterable[Any]:
    if hasattr(source, "get_next"):
        return iter(source.get_next, None)
    if not isinstance(source, Iterable):
        raise QdqselError(f"Samples are a path, a feed or an iterable of feeds, not a {type(source).__name__}.")
    return source

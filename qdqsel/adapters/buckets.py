"""The adapter for inputs of any length: pad them to a bucket's size, and crop the outputs back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

import msgspec
import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.runtime.feeds import Feed, Padded
from qdqsel.runtime.wrapping import Adapter, Values, Wrapper

Sizes = tuple[int, ...]  # one for each dimension that varies
_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32


class Axis(msgspec.Struct, frozen=True, rename={"number": "axis"}):
    input: str
    number: int

    def __str__(self) -> str:
        return f"{self.input}:{self.number}"

    def length(self, feed: Feed) -> int:
        return feed[self.input].shape[self.number]

    def part(self, feed: Feed, start: int | None, stop: int | None) -> Feed:
        """The input, sliced along this axis."""
        return {self.input: feed[self.input][(slice(None),) * self.number + (slice(start, stop),)]}


class Staircase(msgspec.Struct, frozen=True, omit_defaults=True):
    """An output's length by an input's. Under a stride of 2, it rises by 1 in each period of 2."""

    period: int
    rise: int
    phase: int
    base: int
    stretch: int = 1  # by an upsampling that comes before the stride

    @property
    def slope(self) -> Fraction:
        return Fraction(self.rise * self.stretch, self.period)

    def at(self, length: Any) -> Any:
        return self.base + self.rise * ((self.stretch * length + self.phase) // self.period)

    def as_nodes(self, w: Wrapper, length: ir.Value) -> ir.Value:
        steps = w.op("Div", w.op("Add", w.op("Mul", length, self.stretch), self.phase), self.period)
        return w.op("Max", w.op("Add", w.op("Mul", steps, self.rise), self.base), 0)


class Crop(msgspec.Struct, frozen=True):
    output: str
    axis: int
    dimension: int
    length: Staircase


class LengthInput(msgspec.Struct, frozen=True):
    """An input that we add to a static model, which tells it how long a tensor really is.

    A `mask` has ones up to that length, and a `length` is the number itself. The other two are indices that carry a
    tensor on past its end, which lies `margin` before that length: by repeating its last value, or by reflecting it.
    """

    name: str
    kind: Literal["mask", "length", "edge", "reflect"]
    dimension: int
    length: Staircase
    margin: int = 0

    def shape(self, size: Any) -> list[int | None]:
        return [1 if self.kind == "length" else self.length.at(size) if isinstance(size, int) else None]

    def make(self, w: Wrapper, input_length: ir.Value, size: int) -> ir.Value:
        length, room = self.length.as_nodes(w, input_length), self.length.at(size)
        if self.kind == "mask":
            ones = w.op("Expand", np.ones(1, np.float32), length)
            return w.op("Pad", ones, w.op("Concat", 0, w.op("Sub", room, length), axis=0), dtype=_FLOAT)
        if self.kind == "length":
            return w.cast(length, _INT32)
        counted = w.op("CumSum", w.op("Expand", 1, w.op("Max", length, room)), np.array(0), exclusive=1)
        last = w.op("Sub", length, self.margin + 1)
        beyond = last if self.kind == "edge" else w.op("Sub", w.op("Mul", last, 2), counted)
        return w.cast(w.op("Max", w.op("Min", counted, beyond), 0), _INT32)


class Halo(msgspec.Struct, frozen=True):
    """How an input can be cut into tiles along one dimension. All three are in the input's own positions."""

    dimension: int
    before: int  # at a tile's start, the answers to so many are spoiled by its edge
    after: int
    multiple: int  # a tile starts at one of this, so that strides fall as they do in the whole


def bucket_name(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def shapes_of(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(array) for name, array in arrays.items()}


@dataclass(frozen=True)
class Buckets:
    dimensions: Sequence[Sequence[Axis]]  # for each, the axes that have it. The user named the first
    sizes: Sequence[Sizes]  # smallest first
    pads: Mapping[str, float]  # by input. The others are padded with 0
    crops: Sequence[Crop] = ()
    length_inputs: Sequence[LengthInput] = ()
    halos: Sequence[Halo] = ()  # of the dimensions along which a longer input runs in tiles
    is_automatic: bool = False  # we chose the sizes
    inert: Collection[str] = ()  # the inputs whose padding may hold anything, since none of it reaches an answer
    _adapters: dict[Sizes, Bucket] = field(default_factory=dict, init=False, compare=False)

    @property
    def inputs(self) -> set[str]:
        return {axis.input for axes in self.dimensions for axis in axes}

    def at(self, sizes: Sizes) -> Bucket:
        return self._adapters.setdefault(sizes, Bucket(self, sizes))

    def lengths(self, feed: Feed) -> Sizes:
        for first, *others in self.dimensions:
            for other in others:
                if (one := first.length(feed)) != (two := other.length(feed)):
                    raise QdqselError(f"The axes {first} and {other} must be equally long, not {one} and {two}.")
        return tuple(first.length(feed) for first, *_ in self.dimensions)

    def fitting(self, lengths: Sizes) -> Sizes | None:
        return next((sizes for sizes in self.sizes if all(map(operator.le, lengths, sizes))), None)

    def shape(self, name: str, shape: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        """An input's shape, with these sizes on the axes that vary."""
        for added in (each for each in self.length_inputs if each.name == name):
            return added.shape(sizes[added.dimension])
        given = {axis: size for axes, size in zip(self.dimensions, sizes) for axis in axes}
        return [given.get(Axis(name, number), size) for number, size in enumerate(shape)]

    def cut(self, feed: Feed, sizes: Sizes | None = None) -> Feed:
        """Shorten a sample to these sizes. By default, it loses only what no bucket has room for."""
        for axes, size in zip(self.dimensions, sizes or self.fitting(self.lengths(feed)) or self.sizes[-1]):
            for axis in axes:
                feed = feed | axis.part(feed, 0, size)
        return feed

    def bucket_for(self, feed: Feed) -> Sizes:
        """The smallest that fits. An input that is too long for all is refused."""
        if (sizes := self.fitting(lengths := self.lengths(feed))) is None:
            axes = " by ".join(str(each[0]) for each in self.dimensions)
            raise QdqselError(
                f"The input is too long: {axes} is {bucket_name(lengths)}, and the largest bucket is "
                f"{bucket_name(self.sizes[-1])}. Shorten it, or write the folder with a larger --bucket."
            )
        return sizes


@dataclass(frozen=True, eq=False)
class Bucket(Adapter):
    """One size of the buckets."""

    buckets: Buckets
    sizes: Sizes

    def enter(self, w: Wrapper, given: Values) -> Values:
        padded = Values()
        for dimension, ((first, *others), limit) in enumerate(zip(self.buckets.dimensions, self.sizes)):
            length = w.length(given[first.input], first.number)
            too_long = f"The input is too long: {first} can be at most {limit}. Shorten it, or use a larger bucket."
            size = w.checked(limit, w.op("LessOrEqual", length, limit), too_long)
            size = w.checked(size, w.op("Greater", length, 0), f"The axis {first} is empty. Give at least one value.")
            for other in others:
                is_equal = w.op("Equal", w.length(given[other.input], other.number), length)
                size = w.checked(size, is_equal, f"The axes {first} and {other} must be equally long.")
            for axis in (first, *others):
                fill = self.buckets.pads.get(axis.input, 0)
                padded[axis.input] = w.resized((given | padded)[axis.input], axis.number, size, fill)
            for added in (each for each in self.buckets.length_inputs if each.dimension == dimension):
                padded[added.name] = added.make(w, w.op("Min", length, size), limit)
        return padded

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        cropped = Values()
        for crop in (crop for crop in self.buckets.crops if crop.output in results):
            axis = self.buckets.dimensions[crop.dimension][0]
            length = crop.length.as_nodes(w, w.length(given[axis.input], axis.number))
            cropped[crop.output] = w.cropped((results | cropped)[crop.output], crop.axis, length)
        return cropped

    def sample(self, feed: Feed) -> Padded:
        """A sample for the static model, which knows what will be cropped off its answers."""
        padded = Padded(self.entered(feed := self.buckets.cut(feed, self.sizes)))
        padded.blank = functools.partial(self._blanked, feed)
        return padded

    def _blanked(self, feed: Feed, results: Feed) -> Feed:
        blanked = dict(results)
        cropped = {crop.output: results[crop.output] for crop in self.buckets.crops if crop.output in results}
        for name, kept in self.left(feed, {}, cropped).items():
            blanked[name] = np.pad(kept, [(0, whole - part) for whole, part in zip(results[name].shape, kept.shape)])
        return blanked

    def filled(self, feed: Feed) -> Feed:
        """A sample with its inert inputs repeated instead of padded, so that their padding sets no range."""
        filled = self.entered(feed := self.buckets.cut(feed, self.sizes))
        for name in self.buckets.inert:
            places = (np.arange(size) % real for size, real in zip(filled[name].shape, feed[name].shape))
            filled[name] = feed[name][np.ix_(*places)]
        return filled

"""Running inputs of any length on models of a few fixed sizes: pick a bucket, pad, and crop the outputs back."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.runtime.feeds import Feed, Padded, Run

Sizes = tuple[int, ...]  # one for each dimension that varies


class Axis(NamedTuple):
    input: str
    number: int

    def __str__(self) -> str:
        return f"{self.input}:{self.number}"


class Staircase(NamedTuple):
    """An output's length by an input's. Under a stride of 2, it rises by 1 in each period of 2."""

    period: int
    rise: int
    phase: int
    base: int

    def at(self, length: Any) -> Any:
        return self.base + self.rise * ((length + self.phase) // self.period)


class Crop(NamedTuple):
    output: str
    axis: int
    dimension: int
    length: Staircase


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
    inert: Collection[str] = ()  # the inputs whose padding may hold anything, since none of it reaches an answer

    @property
    def inputs(self) -> set[str]:
        return {axis.input for axes in self.dimensions for axis in axes}

    def lengths(self, shapes: Mapping[str, Sequence[int]]) -> Sizes:
        for first, *others in self.dimensions:
            for other in others:
                if (one := shapes[first.input][first.number]) != (two := shapes[other.input][other.number]):
                    raise QdqselError(f"The axes {first} and {other} must be equally long, not {one} and {two}.")
        return tuple(shapes[first.input][first.number] for first, *_ in self.dimensions)

    def fitting(self, lengths: Sizes) -> Sizes | None:
        return next((sizes for sizes in self.sizes if all(map(operator.le, lengths, sizes))), None)

    def shape(self, name: str, shape: Sequence[Any], sizes: Sequence[Any]) -> list[Any]:
        """An input's shape, with these sizes on the axes that vary."""
        given = {axis: size for axes, size in zip(self.dimensions, sizes) for axis in axes}
        return [given.get(Axis(name, number), size) for number, size in enumerate(shape)]

    def fitted(self, feed: Feed, sizes: Sizes) -> Feed:
        """Padded or cut, at the end of each axis."""
        fitted = dict(feed)
        for name in self.inputs:
            array = feed[name]
            fitted[name] = np.full(self.shape(name, array.shape, sizes), self.pads.get(name, 0), array.dtype)
            shared = tuple(map(slice, np.minimum(array.shape, fitted[name].shape)))
            fitted[name][shared] = array[shared]
        return fitted

    def _kept(self, name: str, rank: int, lengths: Sizes) -> tuple[slice, ...]:
        ends = {crop.axis: crop.length.at(lengths[crop.dimension]) for crop in self.crops if crop.output == name}
        return tuple(slice(max(ends[axis], 0) if axis in ends else None) for axis in range(rank))

    def cropped(self, results: Feed, lengths: Sizes) -> Feed:
        names = {crop.output for crop in self.crops} & results.keys()
        return results | {name: results[name][self._kept(name, results[name].ndim, lengths)].copy() for name in names}

    def padded(self, feed: Feed, sizes: Sizes) -> Padded:
        """The feed as a session pads it, knowing what will be cropped off its answers."""
        padded, lengths = Padded(self.fitted(feed, sizes)), tuple(map(min, self.lengths(shapes_of(feed)), sizes))
        padded.blank = functools.partial(self._blanked, lengths=lengths)
        return padded

    def _blanked(self, results: Feed, lengths: Sizes) -> Feed:
        blanked = dict(results)
        for name in {crop.output for crop in self.crops} & results.keys():
            kept, blanked[name] = self._kept(name, results[name].ndim, lengths), np.zeros_like(results[name])
            blanked[name][kept] = results[name][kept]
        return blanked

    def filled(self, feed: Feed, sizes: Sizes) -> Feed:
        """The feed with its inert inputs repeated instead of padded, so that their padding sets no range."""
        filled = self.fitted(feed, sizes)
        for name in self.inert:
            places = (np.arange(size) % real for size, real in zip(filled[name].shape, feed[name].shape))
            filled[name] = feed[name][np.ix_(*places)]
        return filled

    def cut(self, feed: Feed) -> Feed:
        """The feed without what no bucket has room for."""
        lengths = self.lengths(shapes_of(feed))
        return feed if self.fitting(lengths) else self.fitted(feed, tuple(map(min, lengths, self.sizes[-1])))

    def bucket_for(self, feed: Feed) -> Sizes:
        """The smallest that fits. An input that is too long for all is refused."""
        lengths = self.lengths(shapes_of(feed))
        if (sizes := self.fitting(lengths)) is None:
            axes = " by ".join(str(each[0]) for each in self.dimensions)
            raise QdqselError(
                f"The input is too long: {axes} is {bucket_name(lengths)}, and the largest bucket is "
                f"{bucket_name(self.sizes[-1])}. Shorten it, or write the folder with a larger --bucket."
            )
        return sizes

    def answer(self, feed: Feed, sizes: Sizes, run: Run) -> Feed:
        """Pad, run the model of that size, and crop."""
        return self.cropped(run(self.fitted(feed, sizes)), self.lengths(shapes_of(feed)))

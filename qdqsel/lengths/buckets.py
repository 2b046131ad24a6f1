"""Running inputs of any length on models of a few fixed sizes: pick a bucket, pad, and crop the outputs back."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.runtime.feeds import Feed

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

    def blanked(self, feed: Feed, results: Feed) -> Feed:
        """The results with NaN for the reals that only answer the feed's padding, so that nothing is judged by them."""
        lengths, blanked = (
            tuple(max(self._unpadded(feed, axis) for axis in axes) for axes in self.dimensions),
            dict(results),
        )
        for name in {crop.output for crop in self.crops} & results.keys():
            if (array := results[name]).dtype.kind == "f":
                kept, blanked[name] = self._kept(name, array.ndim, lengths), np.full_like(array, np.nan)
                blanked[name][kept] = array[kept]
        return blanked

    def _unpadded(self, feed: Feed, axis: Axis) -> int:
        return int(np.nonzero(feed[axis.input] != self.pads.get(axis.input, 0))[axis.number].max(initial=0)) + 1

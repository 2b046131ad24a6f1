"""--bucket and --pad-value, read and checked against the model's inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Axis, Buckets, Sizes
from qdqsel.errors import QdqselError, unknown
from qdqsel.graph.values import fed_inputs, feed_type
from qdqsel.runtime.feeds import State

_MOST_BUCKETS = 64
_EXAMPLE = "--bucket input_ids:1=16,32,64 or --bucket image:2,3=224x224,320x480"
_Asked = dict[tuple[Axis, ...], list[Sizes]]  # the axes that one flag names, and its sizes


def _pairs(given: Any) -> list[tuple[Any, Any]]:
    if isinstance(given, Mapping):
        return list(given.items())
    flags = given if isinstance(given, list | tuple) else [given]
    split = (str(flag).rpartition("=") if "=" in str(flag) else (str(flag), "", "") for flag in flags)
    return [(key, sizes.split(",") if sign else None) for key, sign, sizes in split]


def _parse(key: Any, listed: Any) -> tuple[str, list[int], list[Sizes]]:
    """An input, its axes, and their sizes. There are none if the user leaves them to us."""
    name, sizes = "", list[Sizes]()
    with suppress(ValueError, TypeError, IndexError):
        given, _, axes = key.rpartition(":") if isinstance(key, str) else (key[0], ":", str(key[1]))
        numbers = [int(axis) for axis in axes.split(",")]
        words = (
            each.lower().split("x") if isinstance(each, str) else np.ravel(each)
            for each in (() if listed is None else listed)
        )
        name, sizes = given, [tuple(int(str(word)) for word in each) for each in words]
    if not name or any(len(each) != len(numbers) or not 0 < min(each) <= max(each) < 1 << 31 for each in sizes):
        shown = "" if listed is None else f"={listed}"
        raise QdqselError(f"Cannot read --bucket {key or ''}{shown}. Give sizes above zero, like {_EXAMPLE}.")
    return name, numbers, sorted(set(sizes))


def _flags(given: Any) -> list[tuple[str, list[int], list[Sizes]]]:
    return list(itertools.starmap(_parse, _pairs(given) if given else ()))


def bucketed_names(given: Any) -> list[str]:
    return list(dict.fromkeys(name for name, *_ in _flags(given)))


def names_a_first_axis(given: Any, shapes: Mapping[str, ir.Shape | None]) -> bool:
    return any(number in (0, -len(shapes.get(name) or ())) for name, numbers, _ in _flags(given) for number in numbers)


def _axis(shapes: Mapping[str, ir.Shape | None], name: str, number: int, state: State) -> Axis:
    if name not in shapes:
        raise unknown("input", name, shapes)
    shape = shapes[name]
    if shape is None or not -len(shape) <= number < len(shape):
        raise QdqselError(f"--bucket names axis {number} of {name!r}, whose shape is {shape}. Axes count from 0.")
    if isinstance(size := shape[number], int) and size >= 0:
        raise QdqselError(f"Axis {number} of {name!r} is fixed at {size}. Export the model with it dynamic.")
    if name in state:
        raise QdqselError(f"{name!r} is state, whose size cannot change between calls. Fix it with --shape.")
    return Axis(name, number % len(shape))


def _namesakes(shapes: Mapping[str, ir.Shape | None], axis: Axis) -> list[Axis]:
    """The axes whose dimension the model gives the same name."""
    dims = {Axis(name, n): dim for name, shape in shapes.items() for n, dim in enumerate(shape or ())}
    name = getattr(dims[axis], "value", None)
    return [other for other, dim in dims.items() if other != axis and name and getattr(dim, "value", None) == name]


def _pads(given: Any, named: Sequence[str], inputs: Mapping[str, ir.Value]) -> dict[str, float]:
    """Read --pad-value. A bare number is for the inputs that --bucket names, and not for a mask that follows."""
    pads = dict(given) if isinstance(given, Mapping) else dict.fromkeys(named, given) if given is not None else {}
    for name, pad in pads.items():
        if name not in inputs:
            raise unknown("input", name, inputs)
        dtype = feed_type(inputs[name])
        with np.errstate(all="ignore"):
            if (
                not isinstance(pad, Real)
                or math.isnan(pad)
                or (dtype.kind != "f" and np.float64(pad).astype(dtype) != pad)
            ):
                raise QdqselError(f"Cannot pad {name!r} with {pad!r}: it takes {dtype} values. Correct --pad-value.")
    return {name: float(pad) for name, pad in pads.items()}


def read_buckets(
    model: ir.Model,
    declared: Mapping[str, ir.Shape | None],
    given: Any,
    pad_value: Any,
    state: State,
    choose: Callable[[Sequence[Axis]], list[Sizes]],
) -> Buckets:
    """Several flags give every combination of their sizes. `declared` are the shapes from before --shape.

    `choose` gives the sizes for a flag that has none.
    """
    inputs = {value.name or "": value for value in fed_inputs(model.graph)}
    shapes = {name: declared.get(name, value.shape) for name, value in inputs.items()}
    dimensions, choices = list[list[Axis]](), list[list[Sizes]]()
    asked: _Asked = {}
    for name, numbers, sizes in (flags := _flags(given)):
        axes = tuple(_axis(shapes, name, number, state) for number in numbers)
        if len({*axes, *itertools.chain(*asked)}) < len(axes) + sum(map(len, asked)):
            raise QdqselError(f"--bucket names an axis of {name!r} twice. Give all its sizes in one flag.")
        asked[axes] = sizes or choose(axes)
    for axes, sizes in asked.items():
        if any(axes[0] in each and axes[0].input != each[0].input for each in dimensions) and sizes in choices:
            continue  # it follows an earlier flag already
        others = {axis for each in asked if each[0].input == axes[0].input or asked[each] != sizes for axis in each}
        taken = {*others, *itertools.chain(*dimensions)}
        dimensions += [[axis, *(each for each in _namesakes(shapes, axis) if each not in taken)] for axis in axes]
        choices.append(sizes)
    if math.prod(map(len, choices)) > _MOST_BUCKETS:
        raise QdqselError(f"That makes more than {_MOST_BUCKETS} buckets. List whole sizes, like {_EXAMPLE}.")
    combined = sorted((sum(each, ()) for each in itertools.product(*choices)), key=lambda each: (math.prod(each), each))
    counts = [len(sizes) for *_, sizes in flags]
    pads = _pads(pad_value, [axes[0].input for axes in asked], inputs)
    buckets = Buckets(dimensions, combined, pads, is_automatic=min(counts) == 0 and max(counts) < 2)
    for name in buckets.inputs:  # --shape may have fixed these axes, on its way to the others
        inputs[name].shape = ir.Shape(buckets.shape(name, list(inputs[name].shape or ()), [None] * len(dimensions)))
    return buckets

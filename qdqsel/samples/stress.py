"""Samples that try to break a result: zeros, the ends of each range, one peak, a masked row, and a ladder of sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import Encoding, Interval, encoding_of, interval_of, scalar
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE, RANDOM, names
from qdqsel.graph.values import fed_inputs, is_float, op_of, walk
from qdqsel.runtime.cpu import CpuError, open_on_cpu
from qdqsel.runtime.feeds import Feed, joined
from qdqsel.samples.seeded import integer_range, readers, real_range

LADDER = (10, 100, 1000)  # pixels, box sides and time steps all come in these sizes
MASKED_ROW = "a row that is masked throughout"
SILENCE = "an input of zeros"
_NEAR_ZERO = 0.05  # of a range
_QUIET = 1 / 8  # of an encoding: three of its bits are never used
_PERIODIC = names("Sin Cos Tan")
_FINEST_JITTER = 2.0**-12  # of an encoded input's range: about what fp16 moves it by
_FLOAT_JITTER = 2.0**-10  # of each value: one step of fp16


class Stress(NamedTuple):
    name: str  # completes "wrong on ..."
    feed: Feed
    allowed: bool  # the model's own encodings and types say that such an input can come
    right_up_to: int = 0  # on the ladder of sizes: the rung below
    is_ordinary: bool = False  # any app may send it


def _input_encoding(value: ir.Value) -> Encoding | None:
    found = (encoding_of(node) for node, slot in readers(value) if node.op_type == QUANTIZE and slot == 0)
    return next((each for each in found if each and each.per_tensor and each.interval.finite), None)


def _is_encoded(value: ir.Value) -> bool:
    return any(op_of(node) == DEQUANTIZE for node in value.consumers())


def is_mask(value: ir.Value) -> bool:
    """Whether an input holds flags, or the levels that hide a score, so that no other size means anything."""
    if value.dtype == ir.DataType.BOOL or "mask" in (value.name or "").lower():
        return True
    as_flags = any(node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.BOOL for node in value.consumers())
    return as_flags or any(
        node.op_type == "Sub" and slot and scalar(node.inputs[0]) == 1 for node, slot in readers(value)
    )


def has_periodic_op(model: ir.Model) -> bool:
    """A sine of a large number is lost in fp16. That is a fault of the result, however well rounding explains it."""
    return any(op_of(node) in _PERIODIC for node in walk(model.graph))


def stress_samples(model: ir.Model, usual: Sequence[Feed], ladder: bool, seed: int = 1) -> list[Stress]:
    """Variations of the first of the `usual` feeds. With `ladder`, the inputs that nothing bounds grow to 1,000."""
    ops = {op_of(node) for node in walk(model.graph)}
    if "Loop" in ops or not RANDOM.isdisjoint(ops):  # on an odd input a loop may never end, and no draw comes twice
        return []
    rng, base = np.random.default_rng(seed), usual[0]
    inputs = {value.name or "": value for value in fed_inputs(model.graph) if base[value.name or ""].size}
    masks = [name for name, value in inputs.items() if is_mask(value)]
    reals = {name: value for name, value in inputs.items() if is_float(value) and name not in masks}
    unbounded = [name for name, value in reals.items() if _input_encoding(value) is None]
    ranges = {name: _seen(usual, name) if name in unbounded else real_range(value) for name, value in reals.items()}

    def varied(
        label: str, changed: Iterable[str], make: Callable[[str, tuple[int, ...]], Any], allowed: bool
    ) -> Stress:
        feed = {name: np.asarray(make(name, base[name].shape), base[name].dtype) for name in changed}
        return Stress(label, base | feed, allowed)

    def peaked(name: str, shape: tuple[int, ...]) -> np.ndarray:
        """One value at the end of the range. The rest are quiet, so that a norm makes the most of it."""
        low, high = ranges[name]
        array = np.clip(rng.uniform(low, high, shape) / 16, low, high).reshape(-1, *shape[-1:])
        array[..., rng.integers(array.shape[-1])] = high if high >= -low else low
        return array.reshape(shape)

    def grown(size: int, name: str, shape: tuple[int, ...]) -> np.ndarray:
        return rng.uniform(size * real_range(inputs[name]).low if name in reals else 0, size, shape)

    makers: dict[str, Callable[[str, tuple[int, ...]], Any]] = {
        SILENCE: lambda name, shape: np.clip(np.zeros(shape), *ranges[name]),
        "an input at the ends of its range": lambda name, shape: rng.choice(ranges[name], shape),
        "an input with one peak": peaked,
        "an input spread over its range": lambda name, shape: rng.uniform(*ranges[name], shape),
    }
    found = [varied(label, reals, make, not unbounded) for label, make in makers.items() if reals]
    if reals and all(map(reaches_zero, ranges.values())) and "TopK" not in ops:  # on silence, all its scores tie
        found[0] = found[0]._replace(is_ordinary=True)
    plain_masks = (name for name in masks if not _is_encoded(inputs[name]))  # of the others, no level is known to hide
    if rows := [name for name in plain_masks if base[name].ndim > 1 and min(base[name].shape[-2:]) > 1]:
        masked = varied(MASKED_ROW, rows, lambda name, _: _masked(base[name]), True)
        found.append(masked._replace(is_ordinary=True))
    whole = (name for name, value in inputs.items() if base[name].dtype.kind in "iu" and name not in masks)
    growing = unbounded + [name for name in whole if integer_range(inputs[name]) is None]
    for below, size in itertools.pairwise([1, *LADDER]) if ladder and growing else ():
        rung = varied(f"inputs as large as {size:,}", growing, functools.partial(grown, size), False)
        found.append(rung._replace(right_up_to=below))
    return found


def reaches_zero(span: Interval) -> bool:
    return span.low - _NEAR_ZERO * span.reach <= 0 <= span.high + _NEAR_ZERO * span.reach


def _seen(feeds: Sequence[Feed], name: str) -> Interval:
    numbers = joined(feeds, name)
    return interval_of(numbers[np.isfinite(numbers)])


def _masked(mask: np.ndarray) -> np.ndarray:
    hidden = mask.copy()
    hidden[..., -1, :] = min(mask.min(), 0)
    return hidden


def jittered(model: ir.Model, feed: Feed) -> Feed:
    """The feed with each real input moved by about its own rounding."""
    rng, moved = np.random.default_rng(0), dict(feed)
    for value in (value for value in fed_inputs(model.graph) if is_float(value) and not is_mask(value)):
        array, encoding = feed[value.name or ""], _input_encoding(value)
        if encoding:
            size = max(encoding.step, _FINEST_JITTER * (encoding.interval.high - encoding.interval.low))
        elif has_periodic_op(model):
            continue
        else:
            size = np.nan_to_num(abs(array), posinf=0) * _FLOAT_JITTER
        moved[value.name or ""] = np.asarray(array + size * rng.choice([-1, 1], array.shape), array.dtype)
    return moved


def answered(model: ir.Model, samples: Sequence[Stress]) -> Iterator[tuple[Stress, Feed]]:
    """The stress samples for which the model itself has a finite answer, with that answer."""
    if not samples:
        return
    with open_on_cpu(model) as run:
        for sample in samples:
            try:
                answer = run(sample.feed)
            except CpuError:  # such as a division by zero
                continue
            arrays = (joined([answer], name) for name in answer)
            if all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f"):
                yield sample, answer


def _encoded_inputs(model: ir.Model) -> dict[str, Interval]:
    values = (value for value in fed_inputs(model.graph) if is_float(value) and not is_mask(value))
    return {value.name or "": real_range(value) for value in values if _input_encoding(value)}


def are_quiet(model: ir.Model, feeds: Sequence[Feed]) -> bool:
    """Whether they fill so little of the inputs' encodings that their outputs give no range to judge by."""
    ranges = _encoded_inputs(model)
    return bool(ranges) and all(_seen(feeds, name).reach < _QUIET * span.reach for name, span in ranges.items())


def widely_spread(model: ir.Model, feed: Feed) -> Feed:
    rng, ranges = np.random.default_rng(0), _encoded_inputs(model)
    return feed | {name: rng.uniform(*span, feed[name].shape).astype(feed[name].dtype) for name, span in ranges.items()}

"""Does padding an input, and cropping the outputs, give the answer that the model gives without?"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Buckets, Sizes, bucket_name
from qdqsel.errors import GateError
from qdqsel.graph.ops import RESHAPES
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.comparator import difference, worst_change
from qdqsel.runtime.cpu import CpuError, watch
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.wrapping import around

PADDING = "padding"
_UNCHANGED, VISIBLE = 1e-5, 1e-4  # of an output's range


def shortened(run: Run, buckets: Buckets, feeds: Sequence[Feed]) -> list[Feed]:
    """Copies of the feeds, cut to lengths from 1 up to just under each bucket's, as far as the model takes them."""
    largest, copies = buckets.sizes[-1], dict[Sizes, Feed]()
    edges = [np.subtract(sizes, 1) for sizes in buckets.sizes] + [np.add(sizes, 1) for sizes in buckets.sizes[:-1]]
    ladder = [
        np.ones_like(largest),
        np.full_like(largest, 2),
        *(np.floor_divide(largest, n) for n in (8, 4, 2)),
        *edges,
    ]
    for wanted, feed in zip(ladder, itertools.cycle(feeds)):
        own = buckets.lengths(feed)
        lengths = tuple(np.minimum(np.clip(wanted, 1, largest), own).tolist())
        if lengths != own and lengths not in copies:
            with suppress(CpuError):  # many models take only some lengths
                answer = run(copy := buckets.cut(feed, lengths))
                # ONNX Runtime gives a pool one place, where the input is too short for any.
                if all(
                    0 < crop.length.at(lengths[crop.dimension]) == answer[crop.output].shape[crop.axis]
                    for crop in buckets.crops
                ):
                    copies[lengths] = copy
    return list(copies.values())


def find_inert(run: Run, buckets: Buckets, feeds: Sequence[Feed]) -> frozenset[str]:
    """The inputs that can be repeated instead of padded, with no change in the answers to these short feeds."""
    sizes, inert = buckets.sizes[-1], frozenset[str]()
    plain = list(map(around([buckets.at(sizes)], run), feeds))
    for name in sorted(buckets.inputs) if feeds else ():
        trial = replace(buckets, inert=inert | {name}).at(sizes)
        with suppress(CpuError):
            got = (trial.left(feed, {}, run(trial.filled(feed))) for feed in feeds)
            if all(worst_change(*pair)[0] < _UNCHANGED for pair in zip(plain, got)):
                inert |= {name}
    return inert


class Change(NamedTuple):
    """What padding does to one sample's answer."""

    error: float  # as a share of the output's range
    output: str
    feed: Feed


def changes(plain: Run, padded: Run, buckets: Buckets, feeds: Iterable[Feed]) -> list[Change]:
    """Run each feed as it is through `plain`, and in its bucket through `padded`. The worst comes first."""
    worst, others = list[Change](), list[Change]()
    for feed in feeds:
        lengths = buckets.lengths(feed)
        if not (sizes := buckets.fitting(lengths)) or sizes == lengths:
            continue
        try:
            answer = plain(feed)
        except CpuError:  # at a length that the model refuses, there is no answer to change
            continue
        found = Change(*worst_change(answer, around([buckets.at(sizes)], padded)(feed)), feed)
        *lesser, top = sorted([*worst, found], key=lambda each: each.error)
        worst, others = [top], [*others, *(each._replace(feed={}) for each in lesser)]
    return [*worst, *others]


def check(found: Sequence[Change], buckets: Buckets, tolerance: float, culprit: Callable[[Feed], str]) -> Gate:
    """The gate: each feed must get the same answer in its bucket as without. Raises `GateError`."""
    if not found and len(buckets.sizes) == math.prod(buckets.sizes[-1]):
        return Gate(PADDING, True, "every length has a bucket of its own")
    if not found:
        raise GateError("The model runs at no length short of a bucket's. Lower each size by itself, with --shape.")
    error, name, feed = found[0]
    if error > tolerance:
        pads = ", ".join(f"{each} with {buckets.pads.get(each, 0):g}" for each in sorted(buckets.inputs))
        change = f"by {error:.1%}" if math.isfinite(error) else "its shape, or becomes NaN"
        raise GateError(
            f'The gate "{PADDING}" failed: padding changes the answer of your model. From '
            f"{bucket_name(buckets.lengths(feed))} to {bucket_name(buckets.bucket_for(feed))} ({pads}), {name!r} "
            f"changes {change}. {culprit(feed) or 'Something in it'} sees the padding, and cannot be masked. "
            "Cut it off with --to, set --pad-value, or lower each size with --shape."
        )
    masks = f", with {count(len(buckets.length_inputs), 'input')} added for masks" * bool(buckets.length_inputs)
    return Gate(PADDING, True, f"worst change {error:.3%}, on {count(len(found), 'padded sample')}{masks}")


def first_to_change(plain: ir.Model, padded: ir.Model, buckets: Buckets, feed: Feed) -> str:
    """Name the first node whose result differs between two models with open lengths, once its input is padded."""
    made = {value.name for node in padded.graph for value in node.outputs}
    names = [value.name or "" for node in plain.graph for value in node.outputs if value.name and value.name in made]
    try:
        (right,) = watch(plain, names, [feed], {})
        (got,) = watch(padded, names, [buckets.at(buckets.bucket_for(feed)).entered(feed)], {})
    except CpuError:
        return ""
    # A merged axis holds its padding in the middle. That is no fault until something reads across it.
    for node in (node for node in plain.graph if node.op_type not in {*RESHAPES, "InstanceNormalization"}):
        one, other = (side.get(node.outputs[0].name or "") for side in (right, got))
        if not (isinstance(one, np.ndarray) and other is not None and one.dtype.kind == "f" and one.ndim == other.ndim):
            continue
        if difference(one, other[tuple(map(slice, one.shape))]).worst > VISIBLE:
            return f"{node.op_type} {node.name!r}"
    return ""

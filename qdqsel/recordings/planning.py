"""Working out from a model's recorded calls the options that a user would otherwise give by hand."""

from __future__ import annotations

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.bucket_options import bucketed_names
from qdqsel.adapters.buckets import Axis, bucket_name, shapes_of
from qdqsel.adapters.merged import unmerged
from qdqsel.errors import QdqselError
from qdqsel.frontend.inputs import freeze_inputs, set_shapes
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.values import fed_inputs, walk
from qdqsel.htp.costs import multiplications, work_of
from qdqsel.options import Options
from qdqsel.patterns.caches import cache_switch, fused_caches, growing_caches, has_open_cache
from qdqsel.patterns.dynamism import causes, depends_on_data, inputs_to_freeze
from qdqsel.pipeline.bucketing import halos_of
from qdqsel.pipeline.cut_advice import Cut, best_cut
from qdqsel.pipeline.opening import load_model, open_job
from qdqsel.recordings.folders import Recorded
from qdqsel.runtime.cpu import watch
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.samples.batches import rows_are_independent
from qdqsel.samples.checked import Samples
from qdqsel.samples.for_cuts import keeping_fed_defaults

_WORTH_A_CALL = 1_000_000  # multiplications. The CPU does fewer in less time than it takes to reach the NPU
_WORTH_A_CUT = 0.1  # of the multiplications, at a short length after it. Real ones are longer
_USUAL = 0.9  # of the calls. If so many have one size, the rest are left to the CPU
_FEW_NUMBERS = 8  # in an input that may be a setting
_FEW_SIZES = 3  # that each get a bucket of their own, if the program keeps to them
_LEAST_CACHE = 128
_TILE_WORK, _LEAST_TILE = 2.5, 64  # one sample of a tile on the emulator, in the seconds of `Work`

Shapes = Mapping[str, tuple[int, ...]]


class Calls(NamedTuple):
    """What a model's recorded calls have in common, and how they differ."""

    model: ir.Model
    shapes: list[Shapes]
    first: Feed
    largest: Feed
    constants: Feed  # the small inputs that never changed

    def lengths(self, axis: Axis) -> tuple[int, ...]:
        return tuple(each[axis.input][axis.number] for each in self.shapes)

    @property
    def axes(self) -> list[Axis]:
        return [Axis(name, number) for name, shape in self.shapes[0].items() for number in range(len(shape))]

    def varying(self, axes: Sequence[Axis]) -> list[Axis]:
        """List the axes that vary. Of those that vary in step, only the first, since the others follow it."""
        first = {self.lengths(axis): axis for axis in reversed(axes) if len(set(self.lengths(axis))) > 1}
        return [axis for axis in axes if axis in first.values()]


def plans(recorded: Recorded, given: Options) -> Iterator[Options]:
    """The options to try for a model, the best first. Raises `QdqselError` if it is not worth any."""
    calls = _read(recorded)
    if has_open_cache(calls.model.graph) or (fused_caches(calls.model.graph) and calls.varying(calls.axes)):
        yield from _for_a_decoder(calls, given.get("cache_length"), recorded.state)
        return
    frozen = _settings(calls)
    prepared = _prepared(calls, frozen)
    roots = [node for node, cause in causes(prepared.graph).items() if cause is node and depends_on_data(node)]
    cut = best_cut(prepared, roots) if roots else None
    if not cut and (work := sum(map(multiplications, walk(prepared.graph)))) < _WORTH_A_CALL:
        raise QdqselError(f"With {work:,} multiplications, the CPU answers sooner than the NPU can be reached.")
    inputs = {value.name for value in fed_inputs(prepared.graph)}
    state = {name: source for name, source in recorded.state.items() if name in inputs}
    base: Options = {"freeze": frozen, "state": state}
    if bucket := _after(cut, calls) if cut and cut.share > _WORTH_A_CUT else _buckets(calls):
        tiled = None
        with suppress(QdqselError):  # the plan without tiles will then say what is wrong
            tiled = _in_tiles(recorded.model, [calls.first, calls.largest], base | {"bucket": bucket})
        yield from filter(None, [tiled, base | {"bucket": bucket}])
    if len({repr(each) for each in calls.shapes}) == 1:
        yield base | {"shape": {name: shape for name, shape in calls.shapes[0].items() if name in inputs}}


def _read(recorded: Recorded) -> Calls:
    model, shapes, largest = load_model(recorded.model), list[Shapes](), Feed()
    samples = Samples(keeping_fed_defaults(recorded.folder, model), model, ragged=True)
    first = next(iter(samples))
    constants = {name: x for name, x in first.items() if 0 < x.size <= _FEW_NUMBERS}
    for feed in samples:
        shapes.append(shapes_of(feed))
        largest = max(largest, feed, key=lambda each: sum(map(np.size, each.values())))
        constants = {name: x for name, x in constants.items() if np.array_equal(x, feed[name])}
    return Calls(model, shapes, first, largest, constants)


def _prepared(calls: Calls, frozen: Mapping[str, Any]) -> ir.Model:
    set_shapes(model := calls.model.clone(), shapes_of(calls.largest))
    freeze_inputs(model, frozen)
    return prepare(model, infer_foreign).model


def _settings(calls: Calls) -> dict[str, Any]:
    """The inputs that never changed, and that alone decide a shape or a branch."""
    graph = _prepared(calls, {}).graph if calls.constants else None
    deciding = (node for node in graph or () if node.op_type == "If" or depends_on_data(node))
    names = ([value.name or "" for value in inputs_to_freeze([node])] for node in deciding)
    return {
        name: calls.constants[name].tolist() for each in names if calls.constants.keys() >= set(each) for name in each
    }


def _after(cut: Cut, calls: Calls) -> list[str]:
    """Buckets for the tensors at a cut, along the axis on which two calls differ, or else the last."""
    one, other = watch(calls.model, cut.starts, [calls.first, calls.largest], {}, only=True)
    axes = {
        name: [-1 % one[name].ndim, *np.flatnonzero(np.subtract(one[name].shape, other[name].shape))]
        for name in cut.starts
    }
    return [f"{name}:{found[-1]}" for name, found in axes.items()]


def _buckets(calls: Calls) -> list[str]:
    """A batch of independent rows gets a bucket of 1, and each other axis that varies gets sizes."""
    declared = {value.name or "": list(value.shape or ()) for value in fed_inputs(calls.model.graph)}
    firsts = [axis for axis in calls.axes if not axis.number and not _is_fixed(declared[axis.input])]
    widest = max(firsts, key=lambda axis: max(calls.lengths(axis)), default=None)
    batch = [
        axis
        for axis in firsts
        if widest and calls.lengths(axis) == calls.lengths(widest) and max(calls.lengths(axis)) > 1
    ]
    if batch and not (len(declared[batch[0].input]) > 1 and _has_rows(calls, batch)):
        batch = []
    by_input = defaultdict[str, list[Axis]](list)
    for axis in calls.varying([axis for axis in calls.axes if axis not in batch]):
        by_input[axis.input].append(axis)
    return [*(f"{axis}=1" for axis in batch[:1]), *(_flag(calls, axes) for axes in by_input.values())]


def _is_fixed(shape: Sequence[object]) -> bool:
    return bool(shape) and isinstance(shape[0], int) and shape[0] >= 0


def _has_rows(calls: Calls, batch: Sequence[Axis]) -> bool:
    twice = {axis.input: np.concatenate([x := calls.largest[axis.input][:1], x[..., ::-1]]) for axis in batch}
    return rows_are_independent(calls.model, calls.largest | twice, twice)


def _flag(calls: Calls, axes: Sequence[Axis]) -> str:
    seen = Counter(zip(*map(calls.lengths, axes)))
    ((usual, count),) = seen.most_common(1)
    keeps_to_them = len(seen) <= _FEW_SIZES and min(seen.values()) > 1 and len(axes) > 1
    chosen = [usual] if count >= _USUAL * seen.total() else sorted(seen) if keeps_to_them else []
    sizes = f"={','.join(map(bucket_name, chosen))}" * bool(chosen)
    return f"{axes[0].input}:{','.join(str(axis.number) for axis in axes)}{sizes}"


def _in_tiles(model: Path, feeds: Sequence[Feed], options: Options) -> Options | None:
    """Plan one smaller bucket, if the largest is slow to examine and tiles give the same answers."""
    job, named = open_job(model, options | {"data": feeds}), bucketed_names(options.get("bucket"))
    buckets = job.contract.buckets
    assert buckets is not None
    long = [n for n, size in enumerate(job.sizes) if size > _LEAST_TILE]
    excess = work_of(job.prepared).emulating / _TILE_WORK
    shrinking = excess ** (1 / max(len(long), 1))
    choices = [
        [min(size, 32 * math.ceil(max(size / factor, _LEAST_TILE) / 32)) for size in job.sizes]
        for factor in (shrinking, shrinking / 2, shrinking / 4, shrinking / 6)
        if long and factor > 1.4
    ]

    def tiled(sizes: Sequence[int]) -> Options:
        pairs = zip(buckets.dimensions, sizes)
        return options | {"bucket": [f"{axis}={size}" for axes, size in pairs for axis in axes if axis.input in named]}

    def fits(sizes: Sequence[int]) -> bool:
        return {each.dimension for each in halos if 2 * (each.before + each.after) < sizes[each.dimension]} >= set(long)

    halos = halos_of(open_job(model, tiled(choices[-1]) | {"data": feeds})) if choices else ()
    return next(map(tiled, filter(fits, choices)), None)


def _for_a_decoder(calls: Calls, slots: int | None, fed_back: Mapping[str, str]) -> Iterator[Options]:
    """A cache with room to spare, as far as the model has positions, and buckets for a source that varies."""
    cache, *others = growing_caches(unmerged(calls.model).decoder.graph)
    pasts, first = {each.past.name for each in (cache, *others)}, calls.shapes[0]
    state = {
        name: source
        for name, source in fed_back.items()
        if name not in pasts
        and not cache_switch(calls.model.graph)
        and all(each[name] == first[name] for each in calls.shapes)
    }
    past = np.array(calls.lengths(Axis(cache.past.name or "", cache.axis)))

    def is_source(axis: Axis) -> bool:
        lengths = np.array(calls.lengths(axis))
        return bool(
            lengths.min() > 0 and np.median(lengths) > 1 and np.median(lengths - past) != 1 and (lengths != past).any()
        )

    sources = calls.varying(list(filter(is_source, calls.axes)))
    roomy = max(2 ** math.ceil(math.log2(2 * past.max() + 2)), _LEAST_CACHE)
    for length in [slots] if slots else dict.fromkeys([roomy, max(int(past.max()), 2)]):
        yield {"cache_length": length, "bucket": list(map(str, sources)), "state": state}


def as_flags(options: Options) -> str:
    """The options, as a shell takes them."""
    words = [word for flag in options.get("bucket") or () for word in ("--bucket", flag)]
    for option in ("shape", "freeze", "state"):
        pairs: Mapping[str, Any] = options.get(option) or {}  # type: ignore[assignment]
        for name, value in pairs.items():
            words += [f"--{option}", f"{name}={','.join(map(str, np.ravel(value).tolist()))}"]
    return shlex.join(
        [*words, *(["--cache-length", str(options["cache_length"])] if "cache_length" in options else [])]
    )

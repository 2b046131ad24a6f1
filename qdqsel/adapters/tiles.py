"""Running an input that no bucket holds in tiles, where every answer depends on a bounded neighbourhood."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.buckets import Buckets, Crop, Halo
from qdqsel.adapters.padding import VISIBLE
from qdqsel.adapters.reading import LOCAL, WINDOWS, Probed
from qdqsel.graph.values import attribute, operand, reads
from qdqsel.report.findings import Gate
from qdqsel.runtime.comparator import worst_change
from qdqsel.runtime.cpu import CpuError
from qdqsel.runtime.feeds import Feed, Run

Spoiled = tuple[Fraction, Fraction]  # at a tile's start and at its end, in the input's positions
_NONE = (Fraction(0), Fraction(0))
_TAPS = {"nearest": 0, "linear": 1, "cubic": 2}  # that a Resize reads beyond a place, on each side


def find_halos(graph: ir.Graph, probed: Probed, buckets: Buckets, run: Run, feed: Feed) -> list[Halo]:
    """The halo of each dimension that can be tiled. The graph gives it, and one run shows that tiles give the whole."""
    found = (_halo(graph, probed, buckets, dimension) for dimension in range(len(buckets.dimensions)))
    return [
        halo for halo in found if halo and _step(buckets, halo) > 0 and _tiles_give_the_whole(buckets, halo, run, feed)
    ]


def gates(buckets: Buckets) -> list[Gate]:
    """What the report says of tiles, if there are any."""
    along = [
        f"{buckets.dimensions[each.dimension][0]} with a halo of {max(each.before, each.after)}"
        for each in buckets.halos
    ]
    return [Gate("tiles", True, f"they give the whole, along {' and '.join(along)}")] if along else []


def _halo(graph: ir.Graph, probed: Probed, buckets: Buckets, dimension: int) -> Halo | None:
    """Follow the places that a tile's edges spoil, through each op that pads or interpolates."""
    crops, spoiled = _crops(buckets, dimension), dict[ir.Value, Spoiled]()
    if sorted(crop.output for crop in crops) != sorted(value.name or "" for value in graph.outputs):
        return None
    periods = [crop.length.period for crop in crops]
    for node in graph:
        before, after = (max(side) for side in zip(_NONE, *(spoiled.get(value, _NONE) for value in reads(node))))
        for axis in (axis for axis, followed in probed.read_across(node).items() if dimension in followed):
            ends = [
                probed.lengths.along(value.name or "", axis)
                for value in (operand(node), node.outputs[0])
                if node.op_type in LOCAL and axis in probed.lengths.varying(value.name)
            ]
            if len(ends) != 2 or None in ends:
                return None
            jump, jump_after = (1 / each.length.slope for each in ends if each)
            periods += [each.length.period for each in ends if each]
            own = _overhang(probed, node, axis)
            before, after = (
                math.ceil((had + more * jump) / jump_after) * jump_after for had, more in zip((before, after), own)
            )
        spoiled |= dict.fromkeys(node.outputs, (before, after))
    before, after = (max(side) for side in zip(_NONE, *(spoiled.get(value, _NONE) for value in graph.outputs)))
    return Halo(dimension, math.ceil(before), math.ceil(after), math.lcm(*periods))


def _overhang(probed: Probed, node: ir.Node, axis: int) -> tuple[Fraction | int, Fraction | int]:
    """How far past each end of its input an op reads, in that input's places."""
    grown = probed.shape(node.outputs[0])[axis] - probed.shape(operand(node))[axis]
    if node.op_type not in WINDOWS:
        reach = max(grown, 0) if node.op_type == "Pad" else _TAPS[attribute(node, "mode", "nearest")] * bool(grown)
        return reach, reach
    kernel, stride, before, after = probed.window(node, axis)
    if node.op_type != "ConvTranspose":
        return before, after
    extra, is_automatic = max(attribute(node, "output_padding", [0])), attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    before, after = (0, 0) if is_automatic else (before, after)
    return Fraction(max(kernel - stride - before, 0), stride), Fraction(max(kernel - stride - after + extra, 0), stride)


def _crops(buckets: Buckets, dimension: int) -> list[Crop]:
    return [crop for crop in buckets.crops if crop.dimension == dimension]


def _scaled(crop: Crop, positions: int) -> int:
    """Convert a number of the input's positions into an output's."""
    return math.ceil(positions * crop.length.slope)


def _step(buckets: Buckets, halo: Halo) -> int:
    """How far apart tiles can start, so that their unspoiled answers meet."""

    def reach(crop: Crop) -> int:
        kept = (
            crop.length.at(buckets.sizes[-1][halo.dimension]) - _scaled(crop, halo.before) - _scaled(crop, halo.after)
        )
        return kept // crop.length.slope

    return min(map(reach, _crops(buckets, halo.dimension))) // halo.multiple * halo.multiple


def _part(buckets: Buckets, feed: Feed, dimension: int, start: int) -> Feed:
    for axis in buckets.dimensions[dimension]:
        feed = feed | axis.part(feed, start, start + buckets.sizes[-1][dimension])
    return feed


def _too_long(buckets: Buckets, feed: Feed) -> list[Halo]:
    lengths, largest = buckets.lengths(feed), buckets.sizes[-1]
    return [
        halo
        for halo in buckets.halos
        if not buckets.fitting(lengths) and lengths[halo.dimension] > largest[halo.dimension]
    ]


def in_tiles(buckets: Buckets, run: Run, feed: Feed) -> Feed:
    """Answer a feed in as many calls as it needs. Rows of a batch are tiles without a halo."""
    if not (halos := _too_long(buckets, feed)):
        return run(feed)
    halo, whole = halos[0], Feed()
    length, size = buckets.lengths(feed)[halo.dimension], buckets.sizes[-1][halo.dimension]
    last = -(-(length - size) // halo.multiple) * halo.multiple
    for start in (*range(0, last, _step(buckets, halo)), last):
        answer = in_tiles(buckets, run, _part(buckets, feed, halo.dimension, start))
        for crop in _crops(buckets, halo.dimension):
            part, offset = answer.pop(crop.output), _scaled(crop, start)
            if not start:
                shape = (*part.shape[: crop.axis], crop.length.at(length), *part.shape[crop.axis + 1 :])
                whole[crop.output] = np.zeros(shape, part.dtype)
            first, end = _scaled(crop, halo.before) * bool(start), part.shape[crop.axis]  # the next tile covers the end
            np.moveaxis(whole[crop.output], crop.axis, 0)[offset + first : offset + end] = np.moveaxis(
                part, crop.axis, 0
            )[first:]
        whole |= answer
    return whole


def _tiles_give_the_whole(buckets: Buckets, halo: Halo, run: Run, feed: Feed) -> bool:
    """Try two tiles that only just meet. The input swells along its length, so that anything global shows."""
    length = buckets.sizes[-1][halo.dimension] + _step(buckets, halo)
    for axis in buckets.dimensions[halo.dimension]:
        x = np.moveaxis(feed[axis.input].take(range(length), axis.number, mode="wrap"), axis.number, -1)
        x = (x * np.linspace(0.5, 1, length)).astype(x.dtype) if x.dtype.kind == "f" else x
        feed = feed | {axis.input: np.ascontiguousarray(np.moveaxis(x, -1, axis.number))}
    try:
        return worst_change(run(feed), in_tiles(replace(buckets, halos=[halo]), run, feed))[0] < VISIBLE
    except (CpuError, ValueError):  # it takes no such length, or its answer's length does not go on in even steps
        return False


def crops_of(buckets: Buckets, feeds: Iterable[Feed], each: int) -> Iterator[Feed]:
    """Samples that fit: of one that needs tiles, so many from all over it."""
    rng = np.random.default_rng(0)
    for feed in feeds:
        halos, lengths = _too_long(buckets, feed), buckets.lengths(feed)
        for _ in range(each if halos else 1):
            room = {halo.dimension: lengths[halo.dimension] - buckets.sizes[-1][halo.dimension] for halo in halos}
            starts = [(dimension, int(rng.integers(most + 1))) for dimension, most in room.items()]
            yield functools.reduce(lambda part, at: _part(buckets, part, *at), starts, feed)

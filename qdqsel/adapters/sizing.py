"""A model and its samples at the size of one bucket."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from qdqsel.adapters.buckets import Axis, Buckets, Sizes, bucket_name, shapes_of
from qdqsel.adapters.contract import NodeArg
from qdqsel.errors import QdqselError
from qdqsel.files import fingerprint
from qdqsel.frontend.inputs import set_shapes
from qdqsel.graph.ops import POOLS
from qdqsel.graph.values import fed_inputs, shape_of
from qdqsel.report.wording import count
from qdqsel.runtime.feeds import Feed


def at_largest_size(model: ir.Model, buckets: Buckets, feeds: Iterable[Feed]) -> tuple[ir.Model, Buckets]:
    """A static copy of a dynamic model, and the buckets with all that the samples show of them."""
    inputs = {value.name or "": value for value in fed_inputs(model.graph)}
    seen = list(map(shapes_of, feeds))
    buckets = _with_followers(buckets, inputs, seen)
    sized = [{name: buckets.shape(name, shape, buckets.sizes[-1]) for name, shape in each.items()} for each in seen]
    largest = {axis: size for axes, size in zip(buckets.dimensions, buckets.sizes[-1]) for axis in axes}
    shapes = sized[0] if seen else declared_shapes(inputs.values(), largest)
    for name, shape in ((name, shape) for each in sized for name, shape in each.items() if shape != shapes[name]):
        axis = next(n for n, size in enumerate(shape) if size != shapes[name][n])
        raise QdqselError(f"The samples also vary along {name}:{axis}. Give that a --bucket too, or pad it.")
    static = model.clone()
    set_shapes(static, shapes)
    return static, buckets


def _with_followers(buckets: Buckets, inputs: Mapping[str, ir.Value], seen: Sequence[Mapping[str, Sizes]]) -> Buckets:
    """Add to a dimension each axis that varies in step with it in all the samples, whatever its name."""
    axes = [Axis(name, n) for name in inputs for n in range(len(seen[0][name]))] if seen else []
    lengths = {axis: [each[axis.input][axis.number] for each in seen] for axis in axes}
    taken, dimensions = set(itertools.chain(*buckets.dimensions)), []
    for first, *namesakes in buckets.dimensions:
        varies = len(set(lengths.get(first, ()))) > 1
        alike = [axis for axis in lengths if axis not in taken and varies and lengths[axis] == lengths[first]]
        dimensions.append([first, *(axis for axis in namesakes if lengths.get(axis) == lengths.get(first)), *alike])
        taken.update(alike)
    return replace(buckets, dimensions=dimensions)


def name_axes_by_their_lengths(model: ir.Model, names: Collection[str], feeds: Iterable[Feed]) -> None:
    """Open these inputs' axes, with one name for those that are always equally long. At a cut they have none."""
    seen = list(map(shapes_of, feeds))
    for value in (value for value in fed_inputs(model.graph) if value.name in names):
        value.shape = ir.Shape([fingerprint(lengths) for lengths in zip(*(each[value.name or ""] for each in seen))])


def declared_shapes(inputs: Iterable[ir.Value], sizes: Mapping[Axis, int]) -> dict[str, list[int]]:
    """Each input's shape, with these sizes. With no samples to say otherwise, a dynamic batch is one."""
    shapes, missing = {}, []
    for value in inputs:
        shape = [sizes.get(Axis(value.name or "", n), size) for n, size in enumerate(value.shape or ())]
        fixed = [size if isinstance(size, int) and size >= 0 else None if n else 1 for n, size in enumerate(shape)]
        missing += [f"{value.name!r} {value.shape}"] * (value.shape is None or None in fixed)
        shapes[value.name or ""] = [size for size in fixed if size is not None]
    if missing:
        raise QdqselError(f"These inputs have other dynamic axes: {', '.join(missing)}. Give --shape or --data.")
    return shapes


def coverage(buckets: Buckets, feeds: Iterable[Feed]) -> Iterator[str]:
    """What the user should know of how their samples fit the buckets."""
    needed = [buckets.fitting(buckets.lengths(feed)) for feed in feeds]
    if None in needed:
        yield f"No bucket is large enough for {count(needed.count(None), 'sample')}, whose ends were cut off."
    elif needed and buckets.sizes[-1] not in needed and not buckets.is_automatic:
        yield (
            f"No sample needs the bucket {bucket_name(buckets.sizes[-1])}, so it has seen only shorter inputs. "
            "Add longer ones to --data."
        )


def with_sizes(model: ir.Model, buckets: Buckets, sizes: Sizes | None) -> ir.Model:
    """A copy of a static model at other sizes, or with its lengths open again."""
    copy, lengths = model.clone(), sizes or [None] * len(buckets.dimensions)
    set_shapes(copy, {v.name or "": buckets.shape(v.name or "", shape_of(v), lengths) for v in fed_inputs(copy.graph)})
    return copy


def empties_a_pool(model: ir.Model, buckets: Buckets, sizes: Sizes) -> bool:
    """Whether a pool's window does not fit at these sizes. ONNX Runtime may crash on its empty result."""
    if not any(node.op_type in POOLS for node in model.graph):
        return False
    sized = ShapeInferencePass(strict_mode=False)(with_sizes(model, buckets, sizes)).model
    shapes = (node.outputs[0].shape or () for node in sized.graph if node.op_type in POOLS)
    return any(isinstance(size, int) and size < 1 for shape in shapes for size in shape)


def ports_of(graph: ir.Graph, buckets: Buckets) -> tuple[list[NodeArg], list[NodeArg]]:
    """The inputs and outputs as a caller sees them, before padding and after cropping."""
    names, cropped = [str(axes[0]) for axes in buckets.dimensions], {(crop.output, crop.axis) for crop in buckets.crops}

    def port(value: ir.Value) -> NodeArg:
        name, dims = value.name or "", enumerate(value.shape or ())
        known = [size if isinstance(size, int) and (name, n) not in cropped else None for n, size in dims]
        return NodeArg.of(value, buckets.shape(name, known, names))

    added = {each.name for each in buckets.length_inputs}
    return [port(value) for value in graph.inputs if value.name not in added], list(map(port, graph.outputs))

"""The jobs of a model's buckets. Each has all the samples, padded or cut to its size."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import QdqselError
from qdqsel.frontend.inputs import set_shapes
from qdqsel.graph.values import fed_inputs, shape_of, static_shape
from qdqsel.pipeline.job import Job
from qdqsel.report.findings import Gate
from qdqsel.report.wording import count
from qdqsel.runtime.bucket_folders import NodeArg
from qdqsel.runtime.buckets import Axis, Buckets, Sizes, bucket_name, shapes_of
from qdqsel.runtime.cpu import open_on_cpu, run_on_cpu
from qdqsel.verify import padding
from qdqsel.verify.references import without_rounding
from qdqsel.verify.seeded import seeded_samples

_PADDING_SAMPLES = 6


def at_largest_size(job: Job, buckets: Buckets) -> Job:
    """`job` has dynamic inputs, and samples of any length."""
    inputs = {value.name or "": value for value in fed_inputs(job.original.graph)}
    seen = [shapes_of(feed) for feed in job.samples or ()]
    buckets = _with_followers(buckets, inputs, seen)
    sized = [{name: buckets.shape(name, shape, buckets.sizes[-1]) for name, shape in each.items()} for each in seen]
    shapes = sized[0] if seen else {name: _declared(buckets, value) for name, value in inputs.items()}
    for name, shape in ((name, shape) for each in sized for name, shape in each.items() if shape != shapes[name]):
        axis = next(n for n, size in enumerate(shape) if size != shapes[name][n])
        raise QdqselError(f"The samples also vary along {name}:{axis}. Give that a --bucket too, or pad it.")
    model = job.original.clone()  # the samples' reader goes on with the dynamic one
    set_shapes(model, shapes)
    notes = [*job.notes, *_coverage(buckets, [buckets.lengths(each) for each in seen])]
    job = replace(job, original=model, buckets=buckets, unpadded=job.samples, notes=notes)
    job.samples = job.samples and job.fitted(job.samples)
    return job


def _with_followers(buckets: Buckets, inputs: Mapping[str, ir.Value], seen: Sequence[Mapping[str, Sizes]]) -> Buckets:
    """An axis that varies in step with a dimension in all the samples shares it, whatever the model calls it."""
    lengths = (
        {Axis(name, n): [each[name][n] for each in seen] for name in inputs for n in range(len(seen[0][name]))}
        if seen
        else {}
    )
    taken, dimensions = set(itertools.chain(*buckets.dimensions)), []
    for first, *namesakes in buckets.dimensions:
        varies = len(set(lengths.get(first, ()))) > 1
        alike = [axis for axis in lengths if axis not in taken and varies and lengths[axis] == lengths[first]]
        dimensions.append([first, *(axis for axis in namesakes if lengths.get(axis) == lengths.get(first)), *alike])
        taken.update(alike)
    return replace(buckets, dimensions=dimensions)


def _declared(buckets: Buckets, value: ir.Value) -> list[int]:
    """With no samples to say otherwise, a dynamic batch is one."""
    shape = buckets.shape(value.name or "", list(value.shape or ()), buckets.sizes[-1])
    fixed = [size if isinstance(size, int) and size >= 0 else None if axis else 1 for axis, size in enumerate(shape)]
    if value.shape is None or None in fixed:
        raise QdqselError(f"The input {value.name!r} has other dynamic axes: {value.shape}. Give --shape or --data.")
    return [size for size in fixed if size is not None]


def _coverage(buckets: Buckets, lengths: Sequence[Sizes]) -> Iterator[str]:
    needed = list(map(buckets.fitting, lengths))
    if None in needed:
        yield f"No bucket is large enough for {count(needed.count(None), 'sample')}, whose ends were cut off."
    elif lengths and buckets.sizes[-1] not in needed:
        yield (
            f"No sample needs the bucket {bucket_name(buckets.sizes[-1])}, so it has seen only shorter inputs. "
            "Add longer ones to --data."
        )


def _with_sizes(job: Job, sizes: Sequence[int | None]) -> ir.Model:
    assert job.buckets is not None
    model = job.original.clone()
    set_shapes(
        model, {v.name or "": job.buckets.shape(v.name or "", shape_of(v), sizes) for v in fed_inputs(model.graph)}
    )
    return model


def resized(job: Job, sizes: Sizes) -> Job:
    assert job.buckets is not None
    held_out = [job.buckets.fitted(feed, sizes) for feed in job.held_out]
    other = replace(job, original=_with_sizes(job, sizes), held_out=held_out, budget=replace(job.budget, spent=0))
    other.samples = job.samples and other.fitted(job.samples)
    return other


def with_crops(job: Job, verify: bool) -> tuple[Job, Gate | None]:
    """Find how long the outputs are for any input, and show that padding does not change them."""
    buckets = job.buckets
    assert buckets is not None
    feeds = job.unpadded.pick(_PADDING_SAMPLES) if job.unpadded else seeded_samples(job.prepared, 2)
    static = [value.name or "" for value in job.prepared.graph.outputs if static_shape(value) is not None]
    with progress.step("Checking that padding changes nothing"), _at_any_size(job, buckets) as run:
        buckets = replace(buckets, crops=padding.find_crops(run, buckets, job.feeds()[0], static))
        gate = padding.check(run, buckets, feeds, job.settings.tolerance) if verify else None
    return job.varied(buckets=buckets), gate


@contextmanager
def _at_any_size(job: Job, buckets: Buckets) -> Iterator[padding.Run]:
    """The model's meaning, without roundings that could fall either way. An importer needs to know the size."""

    def exact(model: ir.Model) -> ir.Model:
        return without_rounding(model) or model

    if job.reference is job.original:
        with open_on_cpu(exact(_with_sizes(job, [None] * len(buckets.dimensions)))) as session:
            yield session
    else:
        yield lambda feed: run_on_cpu(exact(resized(job, buckets.lengths(shapes_of(feed))).reference), [feed])[0]


def ports_of(job: Job) -> tuple[list[NodeArg], list[NodeArg]]:
    """As a caller sees them, before padding and after cropping."""
    buckets, graph = job.buckets, job.prepared.graph
    assert buckets is not None
    names, cropped = [str(axes[0]) for axes in buckets.dimensions], {(crop.output, crop.axis) for crop in buckets.crops}

    def port(value: ir.Value) -> NodeArg:
        name, kind = value.name or "", ir.DataType(value.dtype or 0).name.lower()
        known = [
            size if isinstance(size, int) and (name, n) not in cropped else None
            for n, size in enumerate(value.shape or ())
        ]
        return NodeArg(name, f"tensor({kind})", buckets.shape(name, known, names))

    return list(map(port, graph.inputs)), list(map(port, graph.outputs))

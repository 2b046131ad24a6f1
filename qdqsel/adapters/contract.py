"""How a result is called: its adapters, its files, and the manifests that record them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import onnx_ir as ir

from qdqsel.adapters.buckets import Axis, Buckets, Crop, Halo, LengthInput, Sizes, bucket_name
from qdqsel.adapters.caches import Cache
from qdqsel.adapters.fronts import Front, after_front
from qdqsel.adapters.merged import FirstStep
from qdqsel.adapters.tiles import in_tiles
from qdqsel.graph.lineage import TRIP_LIMIT_HIT
from qdqsel.graph.values import fed_inputs
from qdqsel.htp.port_changes import with_float_inputs
from qdqsel.htp.ports import Usage, set_usage, usage_of
from qdqsel.htp.targets import Target
from qdqsel.runtime import manifests
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.ports import PortAdapter, users_shape
from qdqsel.runtime.wrapping import Adapter, wrap

DROP_IN, STEP, FIRST, FRONT, WEIGHTS = "model.onnx", "step.onnx", "first.onnx", "front.onnx", "weights.bin"
BUCKET_MANIFEST, CACHE_MANIFEST = "manifest.json", "cache.json"
_AGAIN = "Write the folder again with {}, or copy all its files again."
FORMATS = {  # a decoder with buckets has both, and the first speaks for all its files
    CACHE_MANIFEST: manifests.Format("qdqsel-cache", 2, _AGAIN.format("--cache-length")),
    BUCKET_MANIFEST: manifests.Format("qdqsel-buckets", 2, _AGAIN.format("--bucket")),
}


class NodeArg(msgspec.Struct, frozen=True):
    """An input or output, as ONNX Runtime describes one. An axis that varies has a name, or None, for its size."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(value: ir.Value, shape: Iterable[int | str | None] | None = None) -> NodeArg:
        declared = (dim if isinstance(dim, int) else dim.value for dim in value.shape or ())
        kind = ir.DataType(value.dtype or 0).name.lower()
        return NodeArg(value.name or "", f"tensor({kind})", list(declared if shape is None else shape))


class Signature(msgspec.Struct, frozen=True):
    """What every folder's manifest begins with."""

    arch: str
    soc_model: int | None
    verified: bool
    inputs: Sequence[NodeArg]
    outputs: Sequence[NodeArg]


class _BucketFile(msgspec.Struct):
    sizes: Sizes
    model: str


class BucketManifest(msgspec.Struct):
    dimensions: Sequence[Sequence[Axis]]
    buckets: list[_BucketFile]
    pad_values: dict[str, str]  # as text, since JSON has no -inf
    crops: Sequence[Crop]
    length_inputs: Sequence[LengthInput] = ()  # version 1 has neither
    halos: Sequence[Halo] = ()

    def read(self) -> Buckets:
        pads = {name: float(text) for name, text in self.pad_values.items()}
        return Buckets(
            self.dimensions, [each.sizes for each in self.buckets], pads, self.crops, self.length_inputs, self.halos
        )


@dataclass(frozen=True)
class Contract:
    """How the user's calls reach a result's static models. One that is a single file has an empty contract."""

    inputs: Sequence[NodeArg] = ()  # the user's
    outputs: Sequence[NodeArg] = ()
    cache: Cache | None = None
    first: ir.Model | None = None  # what only a merged decoder's first step computes
    buckets: Buckets | None = None
    front: ir.Model | None = None  # what computes a bucketed tensor that is no input

    @property
    def is_folder(self) -> bool:
        return bool(self.cache or self.buckets)

    @property
    def has_own_ports(self) -> bool:
        """Whether the static models take the user's own inputs, padded at most."""
        return not (self.cache or self.front)

    @property
    def sizes(self) -> Sequence[Sizes]:
        """The sizes of each static model, smallest first."""
        return self.buckets.sizes if self.buckets else [()]

    @functools.cached_property
    def decoding(self) -> list[Adapter]:
        """The adapters that make a decoder's calls those of its step."""
        cache = self.cache
        return [] if cache is None else [FirstStep(cache, self.first), cache] if cache.start else [cache]

    def adapters(self, sizes: Sizes) -> list[Adapter]:
        """The adapters around the static model of these sizes, the outermost first."""
        return [*self.decoding, self.buckets.at(sizes)] if self.buckets else self.decoding

    def sizes_for(self, feed: Feed) -> Sizes:
        """Pick the static model for a call. While a bucketed tensor is yet to be computed, that is the largest."""
        is_first = self.cache and self.cache.is_first(feed)
        is_known = self.buckets and not is_first and self.buckets.inputs <= feed.keys()
        return self.buckets.bucket_for(feed) if self.buckets and is_known else self.sizes[-1]

    def runner(self, adapted: Callable[[Sizes], Run], front: Run | None = None) -> Run:
        """Answer any call, given each static model inside its adapters. This is all that the host does."""

        def step(feed: Feed) -> Feed:
            return adapted(self.sizes_for(feed))(feed)

        if self.cache:
            return functools.partial(self.cache.by_tokens, step)
        tiled = functools.partial(in_tiles, self.buckets, step) if self.buckets else step
        return functools.partial(after_front, front or self._on_host, tiled) if self.front else tiled

    @functools.cached_property
    def _on_host(self) -> Run:
        assert self.front is not None
        return Front(self.front).entered

    def static_file(self, sizes: Sizes) -> str:
        return f"{bucket_name(sizes)}.onnx" if sizes else STEP

    def drop_in_file(self, sizes: Sizes) -> str:
        return DROP_IN if sizes == self.sizes[-1] else f"model-{bucket_name(sizes)}.onnx"

    def session_file(self, sizes: Sizes) -> str:
        """The file that a session runs for this size. It runs a front by itself, to pick the size by its result."""
        return f"rest-{bucket_name(sizes)}.onnx" if self.front else self.drop_in_file(sizes)

    def after_front(self, static: ir.Model) -> Contract:
        """The contract of what follows the front."""
        assert self.front and self.buckets
        given = {port.name: port for port in (*self.inputs, *map(NodeArg.of, self.front.graph.outputs))}
        ports, made = usage_of(static.metadata_props).io, {value.name for value in static.graph.outputs}
        inputs = [
            NodeArg(name, given[name].type, list(users_shape(ports.get(name, {}), list(value.shape or ()))))
            for value in fed_inputs(static.graph)
            if (name := value.name or "") in given
        ]
        opened = [
            NodeArg(each.name, each.type, self.buckets.shape(each.name, each.shape, [None] * len(self.sizes[-1])))
            for each in inputs
        ]
        return Contract(opened, [port for port in self.outputs if port.name in made], buckets=self.buckets)

    @property
    def on_cpu(self) -> dict[str, ir.Model]:
        """The parts of the user's model that stay on the CPU, by their files' names."""
        return {name: model for name, model in ((FIRST, self.first), (FRONT, self.front)) if model}

    @property
    def files(self) -> set[str]:
        """The names that its folder may need, apart from those of compiled models."""
        models = (
            name(sizes) for sizes in self.sizes for name in {self.static_file, self.drop_in_file, self.session_file}
        )
        return {WEIGHTS, *models, *self.on_cpu}

    @property
    def varying(self) -> set[Axis]:
        """The inputs' axes whose lengths may differ from call to call."""
        bucketed = [axis for axes in self.buckets.dimensions for axis in axes] if self.buckets else []
        return {*bucketed, *(self.cache.step_sizes if self.cache else ())}

    @property
    def unchanging(self) -> Sequence[str]:
        """The inputs that a session converts once for a sequence."""
        return self.cache.unchanging if self.cache else ()

    @property
    def carried(self) -> set[str]:
        """The outputs that a caller only hands on to the next call."""
        start = self.cache and self.cache.start
        return {*(self.cache.fed_back.values() if self.cache else ()), *(start.computed if start else ())}

    def drop_in(self, static: ir.Model, sizes: Sizes) -> ir.Model:
        """A static model inside its adapters, with the user's own inputs and outputs."""
        # This file keeps nothing between calls, and the HTP converts faster than the CPU.
        in_float32 = [
            port.name for port in self.inputs if port.name in self.unchanging and port.type == "tensor(float)"
        ]
        static = with_float_inputs(static, in_float32)
        usage, varying = usage_of(static.metadata_props), self.varying
        shapes = {
            v.name: users_shape(usage.io.get(v.name or "", {}), list(v.shape or ())) for v in fed_inputs(static.graph)
        }
        for name in self.cache.start.computed.values() if self.cache and self.cache.start else ():
            del shapes[name]  # a first step takes a placeholder of any shape

        def declared(port: NodeArg) -> ir.Value:
            fixed = shapes.get(port.name, port.shape)
            shape = [port.shape[n] if Axis(port.name, n) in varying else size for n, size in enumerate(fixed)]
            return ir.val(port.name, ir.DataType[port.type[len("tensor(") : -1].upper()], ir.Shape(shape))

        alarm = [value.name or "" for value in static.graph.outputs if value.name == TRIP_LIMIT_HIT]
        names = [*(port.name for port in self.outputs if port.name != TRIP_LIMIT_HIT), *alarm]
        adapters = [*([Front(self.front)] if self.front else []), *self.adapters(sizes), PortAdapter(usage.io)]
        model = wrap(static, adapters, list(map(declared, self.inputs)), names)
        for value, port in zip(model.graph.outputs, self.outputs):
            value.shape = ir.Shape(port.shape) if value.shape is None else value.shape
        set_usage(model, Usage(provider_options=usage.provider_options))
        return model

    def write_manifests(self, folder: Path, target: Target, verified: bool) -> None:
        signature, parts = Signature(target.arch, target.soc_model, verified, self.inputs, self.outputs), {}
        if buckets := self.buckets:
            files = [_BucketFile(sizes, self.static_file(sizes)) for sizes in buckets.sizes]
            pads = {name: str(value) for name, value in buckets.pads.items()}
            parts[BUCKET_MANIFEST] = BucketManifest(
                buckets.dimensions, files, pads, buckets.crops, buckets.length_inputs, buckets.halos
            )
        for name in FORMATS:
            (folder / name).unlink(missing_ok=True)
        for name, part in (parts | ({CACHE_MANIFEST: self.cache} if self.cache else {})).items():
            manifests.write(folder / name, FORMATS[name], list(folder.iterdir()), signature, part)


def earlier_files(folder: Path) -> list[str]:
    """The names of the files in a folder that an earlier run wrote."""
    return next(filter(None, (manifests.written_files(folder / name, form) for name, form in FORMATS.items())), [])

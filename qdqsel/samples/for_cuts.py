"""Samples for a part of a model. They may name the whole model's inputs, from which the part's are then computed."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import QdqselError
from qdqsel.frontend.inputs import drop_defaults
from qdqsel.graph.values import fed_inputs
from qdqsel.htp.ports import Ports, usage_of
from qdqsel.runtime.cpu import watch
from qdqsel.runtime.feeds import Feed, State
from qdqsel.runtime.ports import PortAdapter, users_shape
from qdqsel.samples import files as sample_files
from qdqsel.samples.batches import one_for_each_row
from qdqsel.samples.checked import Samples, UnfitSample, as_feeds, from_caller
from qdqsel.users_code import file_of, generated


@dataclass
class SampleReader:
    model: ir.Model
    whole: ir.Model | None = None  # what `model` was cut from, if that has other inputs
    ignored: Collection[str] = ()  # names that may be in the files, and are no longer inputs
    state: State = field(default_factory=dict)
    ragged: bool = False
    splits_batches: bool = False  # an open first axis is taken for a batch, of which each row is a sample

    def read(self, source: Any) -> Samples:
        source = generated(os.fspath(source)) if file_of(source) else source
        source = keeping_fed_defaults(source, self.whole or self.model)
        if self.whole is None:
            rows = one_for_each_row(source, self.model, self._for) if self.splits_batches else None
            return rows or self._for_part(source)
        again = _rewindable(source)
        try:
            return self._for_part(again())
        except UnfitSample as for_part:
            try:
                given = Samples(again(), self.whole, state=self.state, ragged=True)
            except UnfitSample as for_whole:
                raise QdqselError(f"For the part: {for_part} For the whole model: {for_whole}") from None
        return self._for_part(self._computed(self.whole, given))

    def _for_part(self, source: Any) -> Samples:
        """A model with integer or channels-last ports also takes the samples of the model that it was made from."""
        if not (ports := usage_of(self.model.metadata_props).io):
            return self._for(self.model, source)
        again = _rewindable(source)
        try:
            return self._for(self.model, again())
        except QdqselError:
            plain = self._for(_with_plain_inputs(self.model, ports), again())
        return self._for(self.model, map(PortAdapter(ports).entered, plain))

    def _for(self, model: ir.Model, source: Any) -> Samples:
        return Samples(source, model, self.ignored, self.state, self.ragged)

    def _computed(self, whole: ir.Model, given: Samples) -> Iterator[Feed]:
        inputs = {value.name or "": value for value in fed_inputs(self.model.graph)}
        seen, any_fits = watch(whole, inputs, given, {}, only=True), False
        for values in progress.track(seen, "Computing the part's inputs", len(given)):
            for feed in _windows({name: values[name] for name in inputs}, inputs):
                any_fits = True
                yield feed
        if not any_fits:
            shapes = ", ".join(f"{name!r} {list(values[name].shape)}" for name in inputs)
            raise QdqselError(f"The samples give {shapes} at the cut, less than --shape asks for. Give longer ones.")


def keeping_fed_defaults(source: Any, model: ir.Model) -> Any:
    """Take the default from each input that the samples feed, so that it stays an input. Returns the samples."""
    if not any(value.is_initializer() for value in model.graph.inputs):
        return source
    again, inputs = _rewindable(source), {value.name or "": value for value in fed_inputs(model.graph)}
    if isinstance(source, str | os.PathLike):
        first: object = next(iter(sample_files.read(Path(source), inputs)), ("", {}))[1]
    else:
        first = source if isinstance(source, Mapping) else next(again(), {})
    drop_defaults(model, first if isinstance(first, Mapping) else ())
    return again()


def _rewindable(source: Any) -> Callable[[], Any]:
    """A source that can be read again, if the first reading stops at the first sample."""
    if isinstance(source, str | os.PathLike | Mapping):
        return lambda: source
    feeds = from_caller(as_feeds(source))
    first = list(itertools.islice(feeds, 1))
    return lambda: itertools.chain(first, feeds)


def _windows(feed: Feed, inputs: Mapping[str, ir.Value]) -> Iterator[Feed]:
    """Cut a tensor that is longer than its fixed shape into as many samples as fit, end to end."""
    sizes = {name: list(value.shape or feed[name].shape) for name, value in inputs.items()}
    wanted = {
        name: [size if isinstance(size, int) else real for size, real in zip(sizes[name], array.shape)]
        for name, array in feed.items()
    }
    counts = [real // size for name in feed for size, real in zip(wanted[name], feed[name].shape) if size != real]
    for n in range(min(counts, default=1)):
        yield {
            name: array[
                tuple(
                    slice(None) if size == real else slice(n * size, (n + 1) * size)
                    for size, real in zip(wanted[name], array.shape)
                )
            ]
            for name, array in feed.items()
        }


def _with_plain_inputs(model: ir.Model, ports: Ports) -> ir.Model:
    """A copy that only serves to read samples by: its inputs are floats, and channels-first."""
    copy = model.clone()
    for value in (value for value in copy.graph.inputs if value.name in ports):
        port, shape = ports[value.name or ""], list(value.shape or ())
        value.type = ir.TensorType(ir.DataType.FLOAT) if "scale" in port else value.type
        value.shape = ir.Shape(users_shape(port, shape))
    return copy

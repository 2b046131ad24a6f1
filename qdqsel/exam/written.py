"""A result as it lies on disk, run as a session would run it: through its buckets and its ports."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.errors import GateError, QdqselError
from qdqsel.exam.reference import made_names
from qdqsel.frontend import loading
from qdqsel.graph import io
from qdqsel.graph.excerpts import showing
from qdqsel.graph.values import attribute, fed_inputs, feed_type
from qdqsel.htp.ports import added_ports, usage_of
from qdqsel.htp.targets import Target
from qdqsel.lengths.buckets import Sizes, shapes_of
from qdqsel.lengths.cache_folders import FIRST_FILE, STEP_FILE, is_cache_folder, open_cache_folder
from qdqsel.lengths.caches import Cache
from qdqsel.lengths.folders import model_file, open_bucket_folder
from qdqsel.runtime import contexts
from qdqsel.runtime.backend import Backend, Question
from qdqsel.runtime.cpu import CpuError, open_as_needed, open_on_cpu
from qdqsel.runtime.feeds import Feed, Run, State, stream
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.runtime.ports import Ports, dequantized, laid_out, quantized


class _Model(NamedTuple):
    """One of the result's files."""

    model: ir.Model
    ports: Ports  # those that differ from the user's model's
    binaries: list[Path]

    def given(self, feed: Feed) -> Feed:
        feed = quantized(laid_out(feed, self.ports), self.ports)
        return {v.name or "": np.asarray(feed[v.name or ""], feed_type(v)) for v in fed_inputs(self.model.graph)}


class Written:
    """A model, a compiled context or a folder, which claims to do the job of `users` model."""

    def __init__(self, path: Path, users: ir.Model, target: Target, options: Mapping[str, str]) -> None:
        self._options, self.buckets, self.target = options, None, target
        self.cache = open_cache_folder(path).cache if is_cache_folder(path) else None
        self._first = loading.load(path / FIRST_FILE) if self.cache and (path / FIRST_FILE).exists() else None
        path = path / STEP_FILE if self.cache and (path / STEP_FILE).exists() else path
        files: dict[Sizes, Path] = {(): path}
        if path.is_dir():
            folder = open_bucket_folder(path)
            self.buckets, files = folder.buckets, {sizes: path / model_file(sizes) for sizes in folder.buckets.sizes}
        self._models = {sizes: _opened(file, users, self.cache) for sizes, file in files.items()}
        self.is_compiled = any(node.op_type == "EPContext" for node in self.largest.graph)
        self.runs: list[HtpRun] = []

    @property
    def largest(self) -> ir.Model:
        return list(self._models.values())[-1].model

    def show(self, names: Sequence[str]) -> list[str]:
        """Make these tensors further outputs, if it has them all. Returns those that are then shown."""
        if not names or not all(made_names(each.model).issuperset(names) for each in self._models.values()):
            return []
        self._models = {sizes: each._replace(model=showing(each.model, names)) for sizes, each in self._models.items()}
        return list(names)

    def release(self) -> None:
        """Unmap its files, since Windows cannot move them otherwise."""
        for tensor in (tensor for each in self._models.values() for tensor in io.external_tensors(each.model)):
            tensor.release()

    def _bucket(self, feed: Feed) -> Sizes:
        return self.buckets.bucket_for(feed) if self.buckets else ()

    def _given(self, feed: Feed, sizes: Sizes) -> Feed:
        return self._models[sizes].given(self.buckets.fitted(feed, sizes) if self.buckets else feed)

    def _returned(self, feed: Feed, sizes: Sizes, raw: Feed) -> Feed:
        results = dequantized(raw, self._models[sizes].ports)
        return self.buckets.cropped(results, self.buckets.lengths(shapes_of(feed))) if self.buckets else results

    @contextmanager
    def on_cpu(self) -> Iterator[Run]:
        def model_at(sizes: Sizes) -> ir.Model:
            return self._models[sizes].model

        def run(feed: Feed) -> Feed:
            sizes = self._bucket(feed)
            try:
                return self._returned(feed, sizes, session(sizes)(self._given(feed, sizes)))
            except CpuError as error:
                raise GateError(f"The result does not run on the CPU: {error.cause}.") from None

        with open_as_needed(model_at, len(self._models)) as session, self._decoding(run) as whole:
            yield whole

    @contextmanager
    def _decoding(self, step: Run) -> Iterator[Run]:
        with open_on_cpu(self._first) if self._first else nullcontext() as first:
            yield functools.partial(self.cache.answer, step=step, first=first) if self.cache else step

    def on_htp(self, backend: Backend, feeds: Sequence[Feed], state: State) -> list[Feed]:
        """The HTP's answers. Raises `GateError` if it gives none."""
        if self.cache is None:
            return self._steps_on_htp(backend, feeds, state)
        with self._decoding(lambda feed: self._steps_on_htp(backend, [feed], {})[0]) as run:
            return list(stream(run, feeds, state))

    def _steps_on_htp(self, backend: Backend, feeds: Sequence[Feed], state: State) -> list[Feed]:
        answers, buckets = dict[int, Feed](), list(map(self._bucket, feeds))
        for sizes in sorted(set(buckets)):
            numbers, (model, _, binaries) = [n for n, each in enumerate(buckets) if each == sizes], self._models[sizes]
            options = {**usage_of(model.metadata_props).provider_options, **self._options}
            given = [self._given(feeds[n], sizes) for n in numbers]
            run = backend.ask(model, Question(self.target.soc_model, given, state, options, binaries=binaries))
            if run.failure:
                raise GateError(f"The result does not run on the HTP: {run.failure.rstrip('.')}.")
            answers |= {n: self._returned(feeds[n], sizes, raw) for n, raw in zip(numbers, run.outputs)}
            self.runs.append(replace(run, outputs=[]))
        return [answers[n] for n in range(len(feeds))]


def _opened(path: Path, users: ir.Model, cache: Cache | None) -> _Model:
    if contexts.manifest_path(path).exists():
        contexts.check(path)
    model = loading.load(path)
    inputs, outputs = ({value.name for value in side} for side in (fed_inputs(users.graph), model.graph.outputs))
    if cache:
        inputs, outputs = {*inputs, cache.position}, {*outputs, *(cache.start.computed if cache.start else ())}
    for value in (value for value in fed_inputs(model.graph) if value.name not in inputs):
        raise QdqselError(f"The result has an input {value.name!r} that the model lacks. Give the --from that made it.")
    for value in (value for value in users.graph.outputs if value.name not in outputs):
        raise QdqselError(f"The result lacks the output {value.name!r}. Give the --to that made it.")
    return _Model(model, added_ports(model, users), list(_binaries(model, path)))


def _binaries(model: ir.Model, path: Path) -> Iterator[Path]:
    for node in model.graph:
        if node.op_type == "EPContext" and not attribute(node, "embed_mode", 1):
            if (name := attribute(node, "ep_cache_context")) and not (path.parent / Path(name).name).is_file():
                raise QdqselError(f"The binary {name} is missing. Put it beside {path}.")
            yield from [path.parent / Path(name).name] if name else []

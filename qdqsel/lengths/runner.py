"""What a session on a folder of buckets, or of a decoder, does with each call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from qdqsel.errors import QdqselError, unknown
from qdqsel.lengths.buckets import Sizes
from qdqsel.lengths.cache_folders import CacheFolder
from qdqsel.lengths.folders import BucketFolder, NodeArg
from qdqsel.runtime import provider
from qdqsel.runtime.feeds import Feed


class _Runner:
    """Stands for the user's model, with its inputs and outputs."""

    _folder: BucketFolder | CacheFolder

    def get_inputs(self) -> list[NodeArg]:
        return list(self._folder.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._folder.outputs)

    def get_providers(self) -> list[str]:
        return [provider.NAME, "CPUExecutionProvider"]

    @property
    def _sess(self) -> NoReturn:
        """Refuse ONNX Runtime's other methods, which all go through this."""
        raise QdqselError("A session on a folder offers `run`. For more, open one of its .onnx files.")

    def _names(self, wanted: Sequence[str] | None) -> list[str]:
        known = [port.name for port in self._folder.outputs]
        for name in (name for name in wanted or () if name not in known):
            raise unknown("output", name, known)
        return list(wanted or known)


class BucketRunner(_Runner):
    """Picks the smallest bucket that fits, loads that if it is the first call, pads, runs and crops."""

    _folder: BucketFolder

    def __init__(self, folder: BucketFolder, load: Callable[[Sizes], Any]) -> None:
        self._folder, self._open, self._loading = folder, load, threading.Lock()
        self.loaded_buckets: dict[Sizes, Any] = {}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        buckets, feed = self._folder.buckets, {port.name: _checked(port, input_feed) for port in self._folder.inputs}
        for name in (name for name, array in feed.items() if not array.size):
            raise QdqselError(f"The input {name!r} has the shape {list(feed[name].shape)}. Give it at least one value.")
        sizes, names = buckets.bucket_for(feed), self._names(output_names)
        with self._loading:
            if sizes not in self.loaded_buckets:
                self.loaded_buckets[sizes] = self._open(sizes)
        run = functools.partial(self.loaded_buckets[sizes].run, names, run_options=run_options)
        cropped = buckets.answer(feed, sizes, lambda padded: dict(zip(names, run(padded))))
        return [cropped[name] for name in names]


class CacheRunner(_Runner):
    """Puts the past into the slots, runs one step for each token, and hands back the longer cache."""

    _folder: CacheFolder

    def __init__(self, folder: CacheFolder, step: Any, first: Any) -> None:
        """`step` is a session on the HTP. `first` is one on the CPU, if the decoder is merged and needs it."""
        self._folder, self._step, self._first = folder, step, first

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        def on(session: Any, feed: Feed) -> Feed:
            given = {port.name: _checked(port, feed) for port in session.get_inputs()}
            return dict(zip((port.name for port in session.get_outputs()), session.run(None, given, run_options)))

        feed, names = {port.name: _checked(port, input_feed) for port in self._folder.inputs}, self._names(output_names)
        first = self._first and functools.partial(on, self._first)
        results = self._folder.cache.answer(feed, functools.partial(on, self._step), first)
        return [results[name] for name in names]


def _checked(port: NodeArg, feed: Mapping[str, Any]) -> np.ndarray:
    if port.name not in feed:
        raise QdqselError(f"The input {port.name!r} is missing. Add it to the feed.")
    array = np.asarray(feed[port.name])
    fixed = all(size == real for size, real in zip(port.shape, array.shape) if isinstance(size, int))
    if array.ndim != len(port.shape) or not fixed:
        raise QdqselError(f"The input {port.name!r} has the shape {list(array.shape)}. Give it {port.shape}.")
    if "float" in port.type and array.dtype.kind != "f":  # a bucket with --io integer would take it, and pad it wrongly
        raise QdqselError(f"The input {port.name!r} holds {array.dtype} values. Give floats.")
    return array

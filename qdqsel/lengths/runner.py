"""What a session on a folder of buckets does with each call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from qdqsel.errors import QdqselError
from qdqsel.lengths.buckets import Sizes
from qdqsel.lengths.folders import BucketFolder, NodeArg
from qdqsel.runtime import provider


class BucketRunner:
    """Picks the smallest bucket that fits, loads that if it is the first call, pads, runs and crops."""

    def __init__(self, folder: BucketFolder, load: Callable[[Sizes], Any]) -> None:
        self._folder, self._open, self._loading = folder, load, threading.Lock()
        self.loaded_buckets: dict[Sizes, Any] = {}

    def get_inputs(self) -> list[NodeArg]:
        return list(self._folder.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._folder.outputs)

    def get_providers(self) -> list[str]:
        return [provider.NAME, "CPUExecutionProvider"]

    @property
    def _sess(self) -> NoReturn:
        """Refuse ONNX Runtime's other methods, which all go through this."""
        raise QdqselError("A session on buckets offers `run`. For more, open one bucket's own .onnx file.")

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        buckets, feed = self._folder.buckets, {port.name: _checked(port, input_feed) for port in self._folder.inputs}
        sizes = buckets.bucket_for(feed)
        with self._loading:
            if sizes not in self.loaded_buckets:
                self.loaded_buckets[sizes] = self._open(sizes)
        names = list(output_names or (port.name for port in self._folder.outputs))
        run = functools.partial(self.loaded_buckets[sizes].run, names, run_options=run_options)
        cropped = buckets.answer(feed, sizes, lambda padded: dict(zip(names, run(padded))))
        return [cropped[name] for name in names]


def _checked(port: NodeArg, feed: Mapping[str, Any]) -> np.ndarray:
    if port.name not in feed:
        raise QdqselError(f"The input {port.name!r} is missing. Add it to the feed.")
    array = np.asarray(feed[port.name])
    fixed = all(size == real for size, real in zip(port.shape, array.shape) if isinstance(size, int))
    if array.ndim != len(port.shape) or not fixed or not array.size:
        raise QdqselError(f"The input {port.name!r} has the shape {list(array.shape)}. Give it {port.shape}.")
    if "float" in port.type and array.dtype.kind != "f":  # a bucket with --io integer would take it, and pad it wrongly
        raise QdqselError(f"The input {port.name!r} holds {array.dtype} values. Give floats.")
    return array

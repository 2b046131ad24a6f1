"""The prompt processor and the token generator. They work with any graphs: float or quantized, on any provider."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qdqsel.graph.encodings import Encoding
from qdqsel.llm.cache import KVCache
from qdqsel.llm.earlier_caches import Format1Cache
from qdqsel.llm.graphs import FROM_HOST
from qdqsel.llm.sampling import Sampler
from qdqsel.runtime.feeds import Feed

Cache = KVCache | Format1Cache


class GraphPart(NamedTuple):
    run: Callable[[Feed], Feed]
    encodings: Mapping[str, Encoding] = {}  # of its integer inputs and outputs


@dataclass
class Graph:
    """One of the two graphs, with the little that runs on the host."""

    parts: Sequence[GraphPart]
    tokens: int
    embeddings: np.ndarray
    reads: str = "x_0"

    def __post_init__(self) -> None:
        self._encodings = {name: each for part in self.parts for name, each in part.encodings.items()}
        self._from_host = [name for name in self._encodings if name == self.reads or name.startswith(FROM_HOST)]

    def __call__(self, cache: Cache, ids: Sequence[int]) -> np.ndarray:
        """The logits after each of these tokens, which join the cache."""
        padded = [*ids, *[ids[-1]] * (self.tokens - len(ids))]
        values = cache.feed(self.tokens) | {self.reads: self.embeddings[padded].astype(np.float32)}
        for name in self._from_host:
            values[name] = self._encodings[name].quantize(values[name])
        results = Feed()
        for part in self.parts:
            results |= part.run(values | results)
        cache.append(results, len(ids))
        logits = [self._real(name, each[: len(ids)]) for name, each in results.items() if name.startswith("logits")]
        return logits[0] if len(logits) == 1 else np.hstack(logits)

    def _real(self, name: str, array: np.ndarray) -> np.ndarray:
        return self._encodings[name].dequantize(array) if name in self._encodings else array


def process_prompt(prefill: Graph, decode: Graph, cache: Cache, ids: Sequence[int]) -> Iterator[np.ndarray]:
    """Logits, chunk by chunk."""
    done = 0
    while done < len(ids):
        graph, count = (prefill, room) if (room := cache.takes(prefill.tokens)) else (decode, 1)
        yield graph(cache, ids[done : done + count])
        done += count


def generate_tokens(
    decode: Graph, cache: Cache, logits: np.ndarray, sample: Sampler
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield tokens without end. Each is run only when the next is asked for."""
    while True:
        token = sample(logits)
        yield token, logits
        (logits,) = decode(cache, [token])

"""The prompt processor and the token generator. They work with any graphs: float or quantized, on any provider."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qdqsel.llm.cache import KVCache
from qdqsel.llm.config import Config
from qdqsel.runtime.feeds import Feed

Sampler = Callable[[np.ndarray], int]


@dataclass
class Graph:
    """One of the two graphs, with the little that runs on the host: the embedding table and RoPE's angles."""

    run: Callable[[Feed], Feed]
    tokens: int
    config: Config
    embeddings: np.ndarray

    def feed(self, cache: KVCache, ids: Sequence[int]) -> Feed:
        padded = [*ids, *[ids[-1]] * (self.tokens - len(ids))]
        rotation = self.config.rotation(cache.position + np.arange(self.tokens))
        return {"x": self.embeddings[padded].astype(np.float32), **rotation, **cache.feed(self.tokens)}

    def __call__(self, cache: KVCache, ids: Sequence[int]) -> np.ndarray:
        """The logits after each of these tokens, which join the cache."""
        outputs = self.run(self.feed(cache, ids))
        cache.append(outputs, len(ids))
        return outputs["logits"][: len(ids)]


def process_prompt(prefill: Graph, decode: Graph | None, cache: KVCache, ids: Sequence[int]) -> Iterator[np.ndarray]:
    """Logits, chunk by chunk. Once padding would push real tokens out of view, the rest go one at a time."""
    done = 0
    while done < len(ids):
        graph = prefill if decode is None or cache.length + prefill.tokens <= cache.context else decode
        yield graph(cache, ids[done : done + graph.tokens])
        done += graph.tokens


def generate_tokens(
    decode: Graph, cache: KVCache, logits: np.ndarray, sample: Sampler
) -> Iterator[tuple[int, np.ndarray]]:
    """Without end. Each token is run only when the next is asked for."""
    while True:
        token = sample(logits)
        yield token, logits
        (logits,) = decode(cache, [token])


def sampler(temperature: float, top_p: float, seed: int) -> Sampler:
    rng = np.random.default_rng(seed)

    def sample(logits: np.ndarray) -> int:
        if temperature == 0:
            return int(logits.argmax())
        order = np.argsort(-logits, kind="stable")
        mass = np.cumsum(np.exp((logits[order].astype(float) - logits.max()) / temperature))
        kept = mass[np.searchsorted(mass, top_p * mass[-1])]
        return int(order[np.searchsorted(mass, rng.random() * kept)])

    return sample

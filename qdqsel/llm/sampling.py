"""Choosing the next token, with the settings and in the order that transformers has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from qdqsel.errors import QdqselError

Sampler = Callable[[np.ndarray], int]


class Sampling(NamedTuple):
    temperature: float = 0.0  # greedy
    top_k: int = 0  # no limit
    top_p: float = 1.0
    repetition_penalty: float = 1.0


def checkpoints_sampling(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = Sampling(1.0, 50)._asdict()
    found = {
        name: value if generation_config.get(name) is None else generation_config[name]
        for name, value in defaults.items()
    }
    return found if generation_config.get("do_sample") else found | {"temperature": 0.0}


def sampler(settings: Sampling, seed: int, prompt: Sequence[int]) -> Sampler:
    temperature, top_k, top_p, penalty = settings
    if not (0 <= temperature < np.inf and 0 < top_p <= 1 and isinstance(top_k, Integral) and min(top_k, seed) >= 0):
        raise QdqselError("--temperature, --top-k and --seed must be 0 or more, and --top-p in (0, 1].")
    rng, seen = np.random.default_rng(seed), set(prompt)

    def draw(logits: np.ndarray) -> int:
        if temperature == 0:
            return int(logits.argmax())
        likeliest = np.argpartition(-logits, top_k)[:top_k] if 0 < top_k < len(logits) else np.arange(len(logits))
        order = likeliest[np.argsort(-logits[likeliest], kind="stable")]
        mass = np.cumsum(np.exp((logits[order].astype(float) - logits.max()) / temperature))
        kept = mass[np.searchsorted(mass, top_p * mass[-1])]
        return int(order[np.searchsorted(mass, rng.random() * kept)])

    def sample(logits: np.ndarray) -> int:
        if penalty != 1:
            logits, ids = logits.copy(), list(seen)
            logits[ids] *= np.where(logits[ids] < 0, penalty, 1 / penalty)
        seen.add(token := draw(logits))
        return token

    return sample

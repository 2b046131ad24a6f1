"""Which of many samples go to the slow emulator? All run on the CPU, and the most extreme are sent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.runtime.comparator import poorest_db
from qdqsel.runtime.cpu import CpuError, CpuSession, open_on_cpu
from qdqsel.runtime.feeds import Feed, joined, peak
from qdqsel.samples.checked import Samples

_SKETCH, _MOST_RANKED = 16, 256


def most_extreme(samples: Samples, count: int, original: ir.Model, result: ir.Model | None = None) -> list[Feed]:
    """The telling samples, in turn: those that `result` changes most, and with extreme inputs and outputs."""
    if len(samples) == 1:
        return list(samples)
    with open_on_cpu(original) as before, open_on_cpu(result) if result else nullcontext() as after:
        feeds = progress.track(samples, "Running every sample on the CPU", len(samples))
        changed, inputs, outputs = np.array([_figures(feed, before(feed), after) for feed in feeds]).T
    chosen = in_turn([-changed, -inputs, -outputs, inputs, outputs][0 if result else 1 :], count)
    found = {n: feed for n, feed in enumerate(samples) if n in chosen}
    return [found[n] for n in chosen]


def in_turn(rankings: Sequence[np.ndarray], count: int) -> list[int]:
    """The numbers of the lowest in each ranking, then of the second lowest, and so on."""
    return list(dict.fromkeys(np.argsort(rankings, kind="stable").T.ravel().tolist()))[:count]


def sketch(answer: Feed) -> np.ndarray:
    """A few numbers from each output, by which answers are told apart."""
    numbers = (joined([answer], name) for name in answer)
    spread = (each[np.linspace(0, each.size - 1, _SKETCH).astype(int)] for each in numbers if each.size)
    found = [each.astype(float) for each in spread if each.dtype.kind in "biuf"]
    return np.nan_to_num(np.resize(np.concatenate([[0], *found]), _SKETCH * min(len(answer), 8)), posinf=0, neginf=0)


def most_unlike_first(sketches: Sequence[np.ndarray]) -> np.ndarray:
    """Rank samples so that each lies furthest from all before it."""
    points = np.array(sketches) / np.maximum(np.std(sketches, 0), 1e-30)
    distances, ranks = np.square(points - points.mean(0)).sum(1), np.full(len(points), np.inf)
    for rank in range(min(len(points), _MOST_RANKED)):
        ranks[number := np.where(np.isinf(ranks), distances, -1).argmax()] = rank
        distances = np.minimum(distances if rank else np.inf, np.square(points - points[number]).sum(1))
    return ranks


def _figures(feed: Feed, expected: Feed, result: CpuSession | None) -> tuple[float, float, float]:
    try:
        got = result(feed) if result else expected
    except CpuError:  # the gate then meets this sample, and says why
        return math.inf, peak(feed), peak(expected)
    return -poorest_db(expected, got), peak(feed), peak(expected)

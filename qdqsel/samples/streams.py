"""A stream that is far longer than its samples, to see what becomes of a model's state."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from qdqsel.htp.costs import work_of
from qdqsel.runtime.feeds import Feed, State, peak

_MOST_FRAMES, _WORK = 4096, 2  # the latter in the seconds of `Work`
_MOST_REPEATED = 512  # frames, which are held in memory
GROWTH = 2  # times its peak over the samples, which is more than the headroom of a state


def long_stream(samples: Iterable[Feed], model: ir.Model) -> tuple[list[Feed], int]:
    """The samples over and over, and how many there are in one round."""
    once = list(itertools.islice(samples, _MOST_REPEATED))
    frames = max(min(int(_WORK / work_of(model).on_cpu), _MOST_FRAMES), 4 * len(once))
    return list(itertools.islice(itertools.cycle(once), frames)), len(once)


def state_peaks(answer: Feed, state: State) -> list[float]:
    return [peak({source: answer[source]}) for source in state.values()]


def growing(peaks: Sequence[Sequence[float]], first_round: int, state: State) -> Iterator[str]:
    """The state inputs that outgrow the first round, given `state_peaks` for each frame."""
    table = np.array(peaks)
    return itertools.compress(state, table.max(0) > GROWTH * table[:first_round].max(0))

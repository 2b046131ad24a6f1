"""Measuring a result on the CPU and on the HTP. A large model runs only the most telling samples there."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qdqsel import progress
from qdqsel.exam.reference import Reference, made_names
from qdqsel.exam.running import LoadedResult
from qdqsel.exam.scoring import Scorer, Scores
from qdqsel.graph.excerpts import showing
from qdqsel.graph.ops import RANDOM
from qdqsel.graph.values import walk
from qdqsel.htp.costs import work_of
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.cpu import open_on_cpu
from qdqsel.runtime.feeds import Feed, State, peak, stream
from qdqsel.samples.checked import Samples
from qdqsel.samples.splitting import MOST_JUDGED
from qdqsel.samples.streams import growing, long_stream, state_peaks
from qdqsel.verify.references import dithered
from qdqsel.verify.screening import in_turn, most_unlike_first, sketch

_HTP_WORK, _LONG_STREAM_WORK = 5, 15  # in the seconds of `Work`
_AS_GOOD_AS_EXACT = 90  # decibels, beyond which the CPU says nothing of how a sample will fare


class Calls(NamedTuple):
    """The exam's samples, as the result is called with them."""

    samples: Samples | Sequence[Feed]
    state: State
    most_on_htp: int | None  # if the user has said


@dataclass(frozen=True)
class Measurements:
    scorer: Scorer
    on_cpu: Scores | None  # of every sample. A compiled result has no form for the CPU
    on_htp: Scores | None
    late: Scores | None = None  # at the end of a long stream, if the state keeps growing
    own: Scores | None = None  # of a file that quantizes at run time, against itself

    @property
    def places(self) -> list[Scores]:
        """The scores that count. Those of the CPU do not, if the HTP ran every sample."""
        if self.on_htp and self.on_cpu and len(self.on_htp.numbers) == len(self.on_cpu.numbers):
            return [self.on_htp]
        return [each for each in (self.on_htp, self.on_cpu) if each]


def measure(reference: Reference, result: LoadedResult, calls: Calls, backend: Backend | None) -> Measurements:
    """Run a result beside its reference."""
    scorer = Scorer(reference, result.show(reference.handover), calls.samples, calls.state)
    on_cpu, rankings = _on_cpu(scorer, reference, result, calls)
    on_htp = None
    if backend:
        chosen = _most_telling(on_cpu, rankings, reference, calls)
        on_htp = _on_htp(scorer, reference, result, calls, chosen, backend)
        on_htp = on_htp.picked_from(on_cpu) if len(chosen) < len(calls.samples) else on_htp
    is_stream = calls.state and not result.artifact.contract.cache
    late = _late(scorer, reference, result, calls, backend) if is_stream else None
    return Measurements(scorer, None if result.is_compiled else on_cpu, on_htp, late, _own(scorer, reference, calls))


def _on_cpu(
    scorer: Scorer, reference: Reference, result: LoadedResult, calls: Calls
) -> tuple[Scores, list[np.ndarray]]:
    """The scores of all samples, and rankings of them by their extremes."""
    samples, state, traits, sketches = calls.samples, calls.state, list[tuple[float, ...]](), list[np.ndarray]()

    def answered() -> Iterator[tuple[Feed, Feed, Feed]]:
        truths, answers = stream(right, samples, state), stream(run, samples, state) if run else itertools.repeat(None)
        for feed, truth, got in zip(progress.track(samples, "Examining on the CPU", len(samples)), truths, answers):
            traits.append((peak(feed), peak(truth), sum(each.size for each in feed.values())))
            sketches.append(sketch(truth))
            yield feed, truth, got or truth

    with (
        reference.running(scorer.watched) as right,
        nullcontext(None) if result.is_compiled else result.on_cpu() as run,
    ):
        scores = scorer.scores(range(len(samples)), answered())
    inputs, outputs, sizes = np.array(traits).T
    return scores, [-inputs, -outputs, *[sizes] * bool(np.ptp(sizes)), inputs, outputs, most_unlike_first(sketches)]


def _most_telling(on_cpu: Scores, rankings: list[np.ndarray], reference: Reference, calls: Calls) -> list[int]:
    """The samples for the HTP, in turn: the worst, the loudest, the shortest, the quietest and the most unlike."""
    model = reference.prepared
    work = work_of(model)
    affordable = max(int(_HTP_WORK / work.emulating), MOST_JUDGED if host.has_npu() else work.fewest_on_htp)
    room = min(calls.most_on_htp or affordable, len(calls.samples))
    if calls.state or any(node.op_type in RANDOM for node in walk(model.graph)):  # each answer follows from the last
        return list(range(room))
    worst = np.min([each.sample_db - each.choices + each.agreeing for each in on_cpu.tallies], 0)
    return sorted(in_turn([worst, *rankings][int(worst.min() > _AS_GOOD_AS_EXACT) :], room))


def _on_htp(
    scorer: Scorer, reference: Reference, result: LoadedResult, calls: Calls, chosen: list[int], backend: Backend
) -> Scores:
    wanted, state = set(chosen), calls.state
    picked = {number: feed for number, feed in enumerate(calls.samples) if number in wanted}
    # The backend holds one model at a time, so the samples of a size go together.
    order = chosen if state else sorted(chosen, key=lambda number: result.artifact.contract.sizes_for(picked[number]))
    with result.on_htp(backend) as run:
        feeds = progress.track(map(picked.__getitem__, order), "Examining on the HTP", len(order))
        answers = dict(zip(order, list(stream(run, feeds, state))))
    with reference.running(scorer.watched) as right:
        truths = stream(right, picked.values(), state)
        return scorer.scores(chosen, zip(picked.values(), truths, map(answers.__getitem__, chosen)))


def _late(
    scorer: Scorer, reference: Reference, result: LoadedResult, calls: Calls, backend: Backend | None
) -> Scores | None:
    """Run the samples over and over. If the user's model shows a state that keeps growing, score the last frames."""
    (feeds, once), state, peaks, truths = long_stream(calls.samples, reference.prepared), calls.state, [], []
    last = range(len(feeds) - min(once, MOST_JUDGED), len(feeds))
    with reference.running(scorer.watched) as right:
        for number, truth in enumerate(stream(right, feeds, state)):
            peaks.append(state_peaks(truth, state))
            truths += [truth] * (number in last)
    affordable = host.has_npu() or len(feeds) * work_of(reference.prepared).emulating < _LONG_STREAM_WORK
    if not any(growing(peaks, once, state)) or (result.is_compiled and not (backend and affordable)):
        return None
    with result.on_htp(backend) if backend and affordable else result.on_cpu() as run:
        answers = stream(run, progress.track(feeds, "Examining a long stream", len(feeds)), state)
        return scorer.scores(last, zip(feeds[last.start :], truths, itertools.islice(answers, last.start, None)))


def _own(scorer: Scorer, reference: Reference, calls: Calls) -> Scores | None:
    """How far the rounding of a file that quantizes at run time moves its own answers."""
    other = None if reference.stand_in else dithered(reference.model)
    if other is None or not made_names(other).issuperset(scorer.shown):
        return None
    with reference.running(scorer.watched) as right, open_on_cpu(showing(other, scorer.shown)) as run:
        answers = (stream(each, calls.samples, calls.state) for each in (right, run))
        return scorer.scores(range(len(calls.samples)), zip(calls.samples, *answers))

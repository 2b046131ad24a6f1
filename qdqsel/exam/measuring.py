"""Measuring a result: every sample runs on the CPU, and the worst and most extreme also on the HTP."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qdqsel import progress
from qdqsel.exam.reference import Reference
from qdqsel.exam.running import LoadedResult
from qdqsel.exam.scoring import Scorer
from qdqsel.graph.ops import RANDOM
from qdqsel.graph.values import walk
from qdqsel.htp.costs import work_of
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend
from qdqsel.runtime.feeds import Feed, State, peak, stream
from qdqsel.samples.checked import Samples
from qdqsel.samples.splitting import MOST_JUDGED
from qdqsel.verify.quality import Tally, tallies_of
from qdqsel.verify.screening import in_turn

_HTP_WORK = 5  # in the seconds of `Work`
_AS_GOOD_AS_EXACT = 90  # decibels, beyond which the CPU says nothing of how a sample will fare


class Calls(NamedTuple):
    """The exam's samples, as the result is called with them."""

    samples: Samples | Sequence[Feed]
    state: State
    most_on_htp: int | None  # if the user has said


@dataclass(frozen=True)
class Measurements:
    """What a result reached, by section."""

    scorer: Scorer
    tallies: list[Tally]
    numbers: Sequence[int]  # of the samples that they are of
    same_shapes: float  # the share of those whose outputs have the reference's shapes
    on_htp: Sequence[int] = ()
    htp_costs: Sequence[tuple[float, float]] = ()  # the SNR of those on the CPU, and on the HTP


def measure(reference: Reference, result: LoadedResult, calls: Calls, backend: Backend | None) -> Measurements:
    """Run a result beside its reference. A compiled one has no form for the CPU, so it gets only the HTP's samples."""
    samples, state = calls.samples, calls.state
    scorer = Scorer(reference, result.show(reference.handover), samples, state)
    figures, traits, shapes = [], [], {}
    with (
        reference.running(scorer.shown) as right,
        nullcontext(None) if result.is_compiled else result.on_cpu() as run,
    ):
        truths, answers = stream(right, samples, state), stream(run, samples, state) if run else itertools.repeat(None)
        feeds = progress.track(samples, "Examining on the CPU", len(samples))
        for number, (feed, truth, got) in enumerate(zip(feeds, truths, answers)):
            traits.append((peak(feed), peak(truth), sum(each.size for each in feed.values())))
            figures.append(scorer.figures(feed, truth, got or truth))
            shapes[number] = scorer.has_same_shapes(truth, got or truth)
    on_cpu = tallies_of(figures)
    if backend is None:
        return Measurements(scorer, on_cpu, range(len(samples)), statistics.mean(shapes.values()))

    chosen = _most_telling(on_cpu, np.array(traits), reference, calls)
    picked = {number: feed for number, feed in enumerate(samples) if number in chosen}
    # The backend holds one model at a time, so the samples of a size go together.
    order = chosen if state else sorted(chosen, key=lambda number: result.artifact.contract.sizes_for(picked[number]))
    with result.on_htp(backend) as run:
        feeds = progress.track(map(picked.__getitem__, order), "Examining on the HTP", len(order))
        answered = dict(zip(order, list(stream(run, feeds, state))))
    got_there = [answered[number] for number in chosen]
    with reference.running(scorer.shown) as right:
        expected = list(stream(right, picked.values(), state))
    on_htp = tallies_of(map(scorer.figures, picked.values(), expected, got_there))
    shapes = ({} if result.is_compiled else shapes) | dict(
        zip(chosen, map(scorer.has_same_shapes, expected, got_there))
    )
    if result.is_compiled:
        return Measurements(scorer, on_htp, chosen, statistics.mean(shapes.values()), chosen)
    tallies = [cpu.with_htp(chosen, htp) for cpu, htp in zip(on_cpu, on_htp)]
    costs = [(Tally(*np.array(cpu)[:, chosen]).snr_db, htp.snr_db) for cpu, htp in zip(on_cpu, on_htp)]
    return Measurements(scorer, tallies, range(len(samples)), statistics.mean(shapes.values()), chosen, costs)


def _most_telling(on_cpu: Sequence[Tally], traits: np.ndarray, reference: Reference, calls: Calls) -> list[int]:
    """The samples for the HTP, in turn: the worst, the loudest, the shortest and the quietest."""
    model = reference.prepared
    affordable = MOST_JUDGED if host.has_npu() else max(int(_HTP_WORK / work_of(model).emulating), 2)
    room = min(calls.most_on_htp or min(affordable, MOST_JUDGED), len(traits))
    if calls.state or any(node.op_type in RANDOM for node in walk(model.graph)):  # each answer follows from the last
        return list(range(room))
    worst = np.min([each.sample_db - each.choices + each.agreeing for each in on_cpu], 0)
    inputs, outputs, sizes = traits.T
    rankings = [worst, -inputs, -outputs, *[sizes] * bool(np.ptp(sizes)), inputs, outputs]
    return sorted(in_turn(rankings[int(worst.min() > _AS_GOOD_AS_EXACT) :], room))

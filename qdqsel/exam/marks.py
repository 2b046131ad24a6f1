"""Sitting the exam: every sample runs on the CPU, and the worst and most extreme also on the HTP."""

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
from qdqsel.exam.rubric import Rubric
from qdqsel.exam.written import Written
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


class Questions(NamedTuple):
    """The exam's samples."""

    samples: Samples | Sequence[Feed]
    noun: str  # what one is called in a report
    state: State
    most_on_htp: int | None  # if the user has said


@dataclass
class Marks:
    """What a result reached, by section."""

    rubric: Rubric
    tallies: list[Tally]
    numbers: Sequence[int]  # of the samples that they are of
    same_shapes: float  # the share of those whose outputs have the reference's shapes
    on_htp: Sequence[int] = ()
    htp_costs: Sequence[tuple[float, float]] = ()  # the SNR of those on the CPU, and on the HTP


def sit(reference: Reference, written: Written, questions: Questions, backend: Backend | None) -> Marks:
    """Run a result beside its reference. A compiled one has no form for the CPU, so it gets only the HTP's samples."""
    samples, state = questions.samples, questions.state
    rubric = Rubric(reference, written.show(reference.handover), samples, state)
    figures, traits, shapes = [], [], {}
    with (
        reference.running(rubric.shown) as right,
        nullcontext(None) if written.is_compiled else written.on_cpu() as run,
    ):
        truths, answers = stream(right, samples, state), stream(run, samples, state) if run else itertools.repeat(None)
        feeds = progress.track(samples, "Examining on the CPU", len(samples))
        for number, (feed, truth, got) in enumerate(zip(feeds, truths, answers)):
            traits.append((peak(feed), peak(truth), sum(each.size for each in feed.values())))
            figures.append(rubric.figures(feed, truth, got or truth))
            shapes[number] = rubric.has_same_shapes(truth, got or truth)
    on_cpu = tallies_of(figures)
    if backend is None:
        return Marks(rubric, on_cpu, range(len(samples)), statistics.mean(shapes.values()))

    chosen = _most_telling(on_cpu, np.array(traits), reference, questions)
    picked = [feed for number, feed in enumerate(samples) if number in chosen]
    with progress.step("Examining on the HTP"):
        got_there = written.on_htp(backend, picked, state)
    with reference.running(rubric.shown) as right:
        expected = list(stream(right, picked, state))
    on_htp = tallies_of(map(rubric.figures, picked, expected, got_there))
    shapes = ({} if written.is_compiled else shapes) | dict(
        zip(chosen, map(rubric.has_same_shapes, expected, got_there))
    )
    if written.is_compiled:
        return Marks(rubric, on_htp, chosen, statistics.mean(shapes.values()), chosen)
    tallies = [cpu.with_htp(chosen, htp) for cpu, htp in zip(on_cpu, on_htp)]
    costs = [(Tally(*np.array(cpu)[:, chosen]).snr_db, htp.snr_db) for cpu, htp in zip(on_cpu, on_htp)]
    return Marks(rubric, tallies, range(len(samples)), statistics.mean(shapes.values()), chosen, costs)


def _most_telling(on_cpu: Sequence[Tally], traits: np.ndarray, reference: Reference, questions: Questions) -> list[int]:
    """The samples for the HTP, in turn: the worst, the loudest, the shortest and the quietest."""
    model = reference.prepared
    affordable = MOST_JUDGED if host.has_npu() else max(int(_HTP_WORK / work_of(model).emulating), 2)
    room = min(questions.most_on_htp or min(affordable, MOST_JUDGED), len(traits))
    if questions.state or any(
        node.op_type in RANDOM for node in walk(model.graph)
    ):  # each answer follows from the last
        return list(range(room))
    worst = np.min([each.sample_db - each.choices + each.agreeing for each in on_cpu], 0)
    inputs, outputs, sizes = traits.T
    rankings = [worst, -inputs, -outputs, *[sizes] * bool(np.ptp(sizes)), inputs, outputs]
    return sorted(in_turn(rankings[int(worst.min() > _AS_GOOD_AS_EXACT) :], room))

"""The one loop that chooses: always work on the candidate that may still be the fastest, until that one is proven."""

from __future__ import annotations

import functools
import gc
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qdqsel.errors import GateError
from qdqsel.exam.standard import Standard
from qdqsel.pipeline.attempts import Lowered
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import NO_ESTIMATES, fastest_mode
from qdqsel.progress import log
from qdqsel.quantization.evaluator import Evaluator
from qdqsel.quantization.recipe import Calibrated, Recipe
from qdqsel.quantization.tuning import Accuracy
from qdqsel.report.result import CandidateRow
from qdqsel.runtime.backend import Backend

CHOSEN, SHORT, SLOWER, REFUSED = "chosen", "under the target", "slower", "refused on the HTP"
_PROOFS, _IMPROVEMENTS = 4, 10  # for one candidate, and before each of its proofs
# Promotions cost time. So a candidate that is this many decibels short, once its weights are edited, is only searched
# while it takes this share of the others' time.
_LEAST_WIN = {15: 0.8, 0: 0.95}
_GAIN_OF_EDITS = 6  # decibels, as a rule
_OTHER_MODE = 0.8  # of the time, at best


class Candidate(NamedTuple):
    """A recipe, and what is known of it so far."""

    recipe: Recipe
    status: str = SLOWER
    accuracy: Accuracy | None = None
    lowered: Lowered | None = None
    error: GateError | None = None
    in_best_mode: bool = True  # or else it has only been costed in the first

    def promise(self, evaluator: Evaluator) -> tuple[float, float]:
        """The lowest rank that working on it may lead to."""
        on_cpu, time = evaluator.cost(self.recipe).rank
        missing = (self.accuracy.missing if self.accuracy else 0) - (_GAIN_OF_EDITS if self.recipe.edits is None else 0)
        least_win = next((share for short, share in _LEAST_WIN.items() if missing > short), 1)
        return on_cpu, time * (1 if self.in_best_mode else _OTHER_MODE) / least_win


class Choice(NamedTuple):
    recipe: Recipe
    lowered: Lowered
    candidates: list[Candidate]  # the last of each name, the chosen one among them


def choose(starts: Sequence[Recipe], evaluator: Evaluator) -> Choice:
    """The fastest model that grows from these recipes and meets its goals on the HTP. Else it raises `GateError`."""
    racing = len(starts) > 1
    pursuits = {_pursue(start, evaluator, racing): Candidate(start, in_best_mode=False) for start in starts}
    latest, given_up = {start.name: Candidate(start) for start in starts}, list[Candidate]()
    for start in starts if racing else ():
        evaluator.cost(start)  # the compiler works on one while the next is built
    while pursuits:
        leader, *others = pursuits
        leader = min(pursuits, key=lambda each: pursuits[each].promise(evaluator)) if others else leader
        if (best := pursuits[leader]).status == CHOSEN and best.lowered:
            rest = (each._replace(status=SLOWER) if each.status == CHOSEN else each for each in latest.values())
            return Choice(best.recipe, best.lowered, [best if each.recipe == best.recipe else each for each in rest])
        if (following := next(leader, None)) is None:
            given_up.append(pursuits.pop(leader))
        else:
            log.debug("%s is %s", following.recipe, "still open" if following.status == SLOWER else following.status)
            pursuits[leader] = latest[following.recipe.name] = following
    nearest = min(given_up, key=lambda each: each.accuracy.missing if each.accuracy else -math.inf)
    if nearest.error:
        raise nearest.error
    assert nearest.accuracy is not None
    raise evaluator.improver.refusal(
        nearest.recipe, nearest.accuracy, nearest.lowered.report if nearest.lowered else None, racing
    )


def _pursue(recipe: Recipe, evaluator: Evaluator, racing: bool) -> Iterator[Candidate]:
    """Improve a recipe until it is proven or hopeless. It pauses whenever another may have become the faster."""
    if racing:  # edits come before the other mode is compiled, so that its estimate is of the weights that are written
        if (accuracy := evaluator.accuracy(recipe)).missing > 0:
            yield Candidate(recipe, SHORT, accuracy, in_best_mode=False)
            recipe = evaluator.improver.edited(recipe)
            yield Candidate(recipe, SLOWER, evaluator.accuracy(recipe), in_best_mode=False)
        yield Candidate(recipe := _in_fastest_mode(recipe, evaluator))
    for left in reversed(range(_PROOFS)):
        recipe = yield from _on_the_cpu(recipe, evaluator)
        if (accuracy := evaluator.accuracy(recipe)).unmet or accuracy.failed_score:
            return
        if (secured := evaluator.improver.secured(recipe)) != recipe:
            yield Candidate(recipe, SHORT, accuracy)
            yield Candidate(recipe := secured)
        recipe = _fastest_form(recipe, evaluator) if racing else recipe
        try:
            lowered, accuracy = evaluator.prove(recipe)
        except GateError as error:
            log.debug("%s", error)
            yield Candidate(recipe, REFUSED, error=error)
            return
        yield Candidate(recipe, REFUSED if accuracy.unmet else CHOSEN, accuracy, lowered)
        if not left or (improved := evaluator.improver.improved(recipe, accuracy)) is None:
            return
        yield Candidate(recipe := improved)


def _on_the_cpu(recipe: Recipe, evaluator: Evaluator) -> Generator[Candidate, None, Recipe]:
    """Improve a recipe until it has all that is sought on the CPU, or nothing is left to try."""
    for left in reversed(range(_IMPROVEMENTS + 1)):
        if (accuracy := evaluator.accuracy(recipe)).missing <= 0:
            break
        yield Candidate(recipe, SHORT, accuracy)
        if not left or (improved := evaluator.improver.improved(recipe, accuracy)) is None:
            break
        yield Candidate(recipe := improved)
    return recipe


def _in_fastest_mode(recipe: Recipe, evaluator: Evaluator) -> Recipe:
    if evaluator.cost(recipe).run.lacks_estimate:
        return recipe
    return replace(recipe, mode=fastest_mode(lambda mode: evaluator.cost(replace(recipe, mode=mode))))


def _fastest_form(recipe: Recipe, evaluator: Evaluator) -> Recipe:
    """The recipe, split and compiled in the way that costs least."""
    forms = [replace(recipe, by_head=by_head) for by_head in (False, True)]
    return _in_fastest_mode(min(forms, key=lambda each: evaluator.cost(each).rank), evaluator)


@dataclass
class Chooser:
    """Makes a job's model by choosing among recipes. Any further size of the model starts from the first's choice."""

    starts: Sequence[Recipe]
    standard: Standard
    backend: Backend | None
    method: str = "minmax"
    raced: dict[str, Callable[[], Lowered]] = field(default_factory=dict)  # what makes each candidate again, by name
    _lead: Calibrated | None = None

    def __call__(self, job: Job) -> Lowered:
        evaluator = Evaluator(job, self.standard, self.backend, self.method, self._lead)
        choice = choose(self.starts, evaluator)
        if len(self.starts) > 1:
            _list_candidates(choice, evaluator)
            self.raced = {
                each.recipe.name: functools.partial(evaluator.unproven, each.recipe) for each in choice.candidates
            }
            gc.collect()  # graphs are cyclic, so the losers' weights would still be held in the exam
        if self._lead is None and job.buckets:
            self.starts, self._lead = [replace(choice.recipe, edits=choice.recipe.edits or ())], evaluator.calibrated
            self.standard = self.standard._replace(metric=None)  # its feeds need not fit a smaller bucket
        return choice.lowered


def _list_candidates(choice: Choice, evaluator: Evaluator) -> None:
    ranked = sorted(choice.candidates, key=lambda each: evaluator.cost(each.recipe).rank)
    choice.lowered.report.result.candidates = [_row(each, evaluator) for each in ranked]
    if evaluator.cost(choice.recipe).run.lacks_estimate:
        choice.lowered.report.warnings.append(
            f"This is the smallest candidate, which may not be the fastest. {NO_ESTIMATES}"
        )


def _row(candidate: Candidate, evaluator: Evaluator) -> CandidateRow:
    recipe, status = candidate.recipe, candidate.status
    cost, accuracy = evaluator.cost(recipe), candidate.accuracy or evaluator.accuracy(recipe)
    if status == SLOWER and accuracy.missing > 0:
        status = SHORT
    return {
        "name": recipe.name,
        "mode": recipe.mode,
        "by_head": recipe.by_head,
        "status": "no smaller" if status == SLOWER and cost.run.lacks_estimate else status,
        **cost.latency,
        "bytes": cost.weight_bytes,
        "snr_db": accuracy.snr_db,
        "measured_on": accuracy.place,
    }

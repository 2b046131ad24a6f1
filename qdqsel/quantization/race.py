"""The one loop that chooses: always work on the candidate that may still be the fastest, until that one is proven."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.pipeline.latency import Cost, fastest_mode
from qdqsel.pipeline.results import Made
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt
from qdqsel.progress import log
from qdqsel.quantization import constants
from qdqsel.quantization.evaluator import Evaluator
from qdqsel.quantization.recipe import Recipe
from qdqsel.quantization.tuning import Accuracy
from qdqsel.report.result import CandidateRow

CHOSEN, SHORT, SLOWER, REFUSED = "chosen", "under the target", "slower", "refused on the HTP"
FAILED_EXAM = "failed the exam"


class Candidate(NamedTuple):
    """A recipe, and what is known of it so far."""

    recipe: Recipe
    status: str = SLOWER
    accuracy: Accuracy | None = None
    made: Made | None = None
    learnt: Attempt = FIRST_ATTEMPT  # by its proof
    error: GateError | None = None
    in_best_mode: bool = True  # or else it has only been costed in the first


Pursuit = Iterator[Candidate]  # what one recipe becomes, step by step


def _missing(candidate: Candidate) -> float:
    return candidate.accuracy.missing if candidate.accuracy else -math.inf


def _left_for_a_search(candidate: Candidate) -> float:
    """The decibels that better weights are not expected to bring."""
    if candidate.status == CHOSEN:
        return 0
    return _missing(candidate) - (constants.GAIN_OF_EDITS if candidate.recipe.edits is None else 0)


class Race:
    """Finds the fastest model that grows from some recipes and meets its goals on the HTP."""

    def __init__(self, starts: Sequence[Recipe], evaluator: Evaluator, barred: Container[Recipe] = ()) -> None:
        """`barred` are recipes that the exam has refused."""
        self._barred = barred
        self._starts, self._evaluator, self._is_contested = starts, evaluator, len(starts) > 1
        self._costs: dict[Recipe, Cost] = {}  # by structure, since other weights take the same time
        self.candidates = {start.name: Candidate(start) for start in starts}  # the last of each name
        self._proven: list[Candidate] = []
        self.was_interrupted = False

    def cost(self, recipe: Recipe) -> Cost:
        if recipe.structure not in self._costs:
            self._costs[recipe.structure] = self._evaluator.cost(recipe)
        return self._costs[recipe.structure]

    def _best_case(self, candidate: Candidate) -> tuple[float, float]:
        """Best-case CPU node count and latency after further tuning, with a handicap for the work that tuning takes."""
        on_cpu, time = self.cost(candidate.recipe).rank
        time *= 1 if candidate.in_best_mode else constants.OTHER_MODE
        if (missing := _left_for_a_search(candidate)) <= 0:
            return on_cpu, time
        if candidate.recipe.activations == "u8" and missing > constants.HOPELESS_IN_8_BITS:
            return on_cpu, math.inf
        least_win = next(share for short, share in constants.LEAST_WIN.items() if missing > short)
        return on_cpu, time / least_win * (1 + self._search_work / constants.WORTH_TWICE_THE_SPEED)

    @functools.cached_property
    def _search_work(self) -> float:
        return self._evaluator.improver.search_work()

    def _fastest(self, pursuits: Mapping[Pursuit, Candidate]) -> Pursuit:
        first, *others = pursuits
        return min(pursuits, key=lambda each: self._best_case(pursuits[each])) if others else first

    def _next_to_work_on(self, pursuits: Mapping[Pursuit, Candidate]) -> Pursuit:
        """Pick the candidate that may still be the fastest. Before a long search, first prove one that needs none."""
        leader = self._fastest(pursuits)
        is_unsecured = len(pursuits) > 1 and _left_for_a_search(pursuits[leader]) > 0 and not self._proven
        if not is_unsecured or self._search_work < constants.LONG_SEARCH:
            return leader
        slowest = constants.FAR_SLOWER * self.cost(pursuits[leader].recipe).uncharged_us
        ready = {
            key: each
            for key, each in pursuits.items()
            if each.status == SLOWER and self.cost(each.recipe).uncharged_us < slowest
        }
        return self._fastest(ready or pursuits)

    def winner(self) -> Candidate:
        """The fastest candidate that is proven, also after an interrupt. Raises `GateError` if there is none."""
        try:
            return self._run()
        except KeyboardInterrupt:
            if not self._proven:
                raise
            self.was_interrupted = True
            progress.note("Interrupted. The best candidate so far is examined and written. Interrupt again to stop.")
            return min(self._proven, key=self._best_case)

    def _run(self) -> Candidate:
        pursuits = {self._pursue(start): Candidate(start, in_best_mode=False) for start in self._starts}
        given_up, second_best = list[Candidate](), list[Candidate]()
        costs = list(map(self.cost, self._starts)) if self._is_contested else []  # all are compiled in the background
        for cost in costs:
            if cost.uncharged_us > constants.FAR_SLOWER * min(each.uncharged_us for each in costs):
                cost.leave_uncharged()
        while pursuits:
            if (best := pursuits[leader := self._next_to_work_on(pursuits)]).status == CHOSEN:
                if not (best.accuracy and best.accuracy.has_poor_feature):
                    return best
                second_best.append(best)
            if (following := next(leader, None)) is None:
                given_up.append(pursuits.pop(leader))
                continue
            log.debug("%s is %s", following.recipe, "still open" if following.status == SLOWER else following.status)
            pursuits[leader] = self.candidates[following.recipe.name] = following
            self._proven += [following] * (following.status == CHOSEN)
        return min(second_best, key=_missing) if second_best else self._most_accurate(given_up)

    def _most_accurate(self, given_up: Sequence[Candidate]) -> Candidate:
        """Pick the most accurate candidate, if all missed only a target that the user did not give."""
        for each in sorted((each for each in given_up if each.accuracy), key=_missing):
            if each.accuracy and self._evaluator.improver.is_acceptable(each.accuracy):
                with suppress(GateError):
                    proof = (each.made, each.accuracy, each.learnt)
                    made, accuracy, learnt = proof if each.made else self._evaluator.prove(each.recipe, each.learnt)
                    self.candidates[each.recipe.name] = Candidate(each.recipe, CHOSEN, accuracy, made, learnt)
                    return self.candidates[each.recipe.name]
        nearest = min(given_up, key=_missing)
        if nearest.error:
            raise nearest.error
        assert nearest.accuracy is not None
        raise self._evaluator.improver.refusal(nearest.recipe, nearest.accuracy, nearest.made, self._is_contested)

    def _pursue(self, recipe: Recipe) -> Pursuit:
        """Improve a recipe until it is proven or hopeless. It pauses whenever another may have become the faster."""
        evaluator, learnt = self._evaluator, FIRST_ATTEMPT
        if self._is_contested:  # edits come first, so that the other mode's estimate is of the weights that are written
            if (accuracy := evaluator.accuracy(recipe)).missing > 0:
                yield Candidate(recipe, SHORT, accuracy, in_best_mode=False)
                recipe = evaluator.improver.edited(recipe)
                yield Candidate(recipe, SLOWER, evaluator.accuracy(recipe), in_best_mode=False)
            yield Candidate(recipe := self._in_fastest_mode(recipe))
        for left in reversed(range(constants.PROOFS)):
            recipe = yield from self._on_the_cpu(recipe)
            if (accuracy := evaluator.accuracy(recipe)).unmet or accuracy.failed_score:
                return
            if (secured := evaluator.improver.secured(recipe)) != recipe:
                yield Candidate(recipe, SHORT, accuracy)
                yield Candidate(recipe := secured)
            if recipe.arithmetic in self._barred:
                yield Candidate(recipe, FAILED_EXAM, error=GateError("The search ended at the same model again."))
                return
            recipe = self._fastest_form(recipe) if self._is_contested else recipe
            try:
                made, accuracy, learnt = evaluator.prove(recipe, learnt)
            except GateError as error:
                log.debug("%s", error)
                yield Candidate(recipe, REFUSED, error=error)
                return
            if self._is_contested:
                self._costs[recipe.structure] = evaluator.cost(recipe, made)
            yield Candidate(recipe, REFUSED if accuracy.unmet else CHOSEN, accuracy, made, learnt)
            if not left or (improved := evaluator.improver.improved(recipe, accuracy)) is None:
                return
            yield Candidate(recipe := improved)

    def _on_the_cpu(self, recipe: Recipe) -> Generator[Candidate, None, Recipe]:
        """Improve a recipe until it has all that is sought on the CPU, or nothing is left to try."""
        for left in reversed(range(constants.IMPROVEMENTS + 1)):
            if (accuracy := self._evaluator.accuracy(recipe)).missing <= 0:
                break
            yield Candidate(recipe, SHORT, accuracy)
            if not left or (improved := self._evaluator.improver.improved(recipe, accuracy)) is None:
                break
            yield Candidate(recipe := improved)
        return recipe

    def _in_fastest_mode(self, recipe: Recipe) -> Recipe:
        if self.cost(recipe).run.lacks_estimate or self.cost(recipe).compiling > constants.LONG_COMPILING:
            return recipe
        return replace(recipe, mode=fastest_mode(lambda mode: self.cost(replace(recipe, mode=mode))))

    def _fastest_form(self, recipe: Recipe) -> Recipe:
        """The recipe, split and compiled in the way that costs least."""
        if self.cost(recipe).compiling > constants.LONG_COMPILING:
            return recipe
        forms = [replace(recipe, by_head=by_head) for by_head in (False, True)]
        return self._in_fastest_mode(min(forms, key=lambda each: self.cost(each).rank))

    def rows(self, winner: Candidate) -> list[CandidateRow]:
        """The table of candidates, the fastest first."""
        ranked = sorted(self.candidates.values(), key=lambda each: self.cost(each.recipe).rank)
        return [self._row(each, each is winner) for each in ranked]

    def _row(self, candidate: Candidate, has_won: bool) -> CandidateRow:
        recipe, status = candidate.recipe, candidate.status
        cost, accuracy = self.cost(recipe), candidate.accuracy or self._evaluator.accuracy(recipe)
        if status == SLOWER and accuracy.missing > 0:
            status = SHORT
        elif status in (SLOWER, CHOSEN) and not has_won:
            status = "no smaller" if cost.run.lacks_estimate else SLOWER
        return {
            "name": recipe.name,
            "mode": recipe.mode,
            "by_head": recipe.by_head,
            "status": status,
            **cost.latency,
            "bytes": cost.weight_bytes,
            "snr_db": accuracy.snr_db,
            "measured_on": accuracy.place,
        }

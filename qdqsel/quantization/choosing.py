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
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import NO_ESTIMATES, Cost, fastest_mode
from qdqsel.pipeline.results import Made
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt
from qdqsel.progress import log
from qdqsel.quantization import constants
from qdqsel.quantization.evaluator import Evaluator
from qdqsel.quantization.recipe import Calibrated, Recipe
from qdqsel.quantization.silence import with_missed_silence
from qdqsel.quantization.tuning import Accuracy
from qdqsel.report.result import CandidateRow
from qdqsel.runtime.backend import Backend

CHOSEN, SHORT, SLOWER, REFUSED = "chosen", "under the target", "slower", "refused on the HTP"


class Candidate(NamedTuple):
    """A recipe, and what is known of it so far."""

    recipe: Recipe
    status: str = SLOWER
    accuracy: Accuracy | None = None
    made: Made | None = None
    learnt: Attempt = FIRST_ATTEMPT  # by its proof
    error: GateError | None = None
    in_best_mode: bool = True  # or else it has only been costed in the first


class Race:
    """Finds the fastest model that grows from some recipes and meets its goals on the HTP."""

    def __init__(self, starts: Sequence[Recipe], evaluator: Evaluator) -> None:
        self._starts, self._evaluator, self._is_contested = starts, evaluator, len(starts) > 1
        self._costs: dict[Recipe, Cost] = {}  # by structure, since other weights take the same time
        self.candidates = {start.name: Candidate(start) for start in starts}  # the last of each name

    def cost(self, recipe: Recipe) -> Cost:
        if recipe.structure not in self._costs:
            self._costs[recipe.structure] = self._evaluator.cost(recipe)
        return self._costs[recipe.structure]

    def _best_case(self, candidate: Candidate) -> tuple[float, float]:
        """Best-case CPU node count and latency after further tuning."""
        recipe, accuracy = candidate.recipe, candidate.accuracy
        on_cpu, time = self.cost(recipe).rank
        missing = (accuracy.missing if accuracy else 0) - (constants.GAIN_OF_EDITS if recipe.edits is None else 0)
        least_win = next((share for short, share in constants.LEAST_WIN.items() if missing > short), 1)
        return on_cpu, time * (1 if candidate.in_best_mode else constants.OTHER_MODE) / least_win

    def winner(self) -> Candidate:
        """Always work on the candidate that may still be the fastest. Raises `GateError` if none is proven."""
        pursuits = {self._pursue(start): Candidate(start, in_best_mode=False) for start in self._starts}
        given_up, second_best = list[Candidate](), list[Candidate]()
        for start in self._starts if self._is_contested else ():
            self.cost(start)  # the compiler works on one while the next is built
        while pursuits:
            leader, *others = pursuits
            leader = min(pursuits, key=lambda each: self._best_case(pursuits[each])) if others else leader
            if (best := pursuits[leader]).status == CHOSEN:
                if not (best.accuracy and best.accuracy.has_poor_feature):
                    return best
                second_best.append(best)
            if (following := next(leader, None)) is None:
                given_up.append(pursuits.pop(leader))
            else:
                log.debug(
                    "%s is %s", following.recipe, "still open" if following.status == SLOWER else following.status
                )
                pursuits[leader] = self.candidates[following.recipe.name] = following
        if second_best:
            return min(second_best, key=lambda each: each.accuracy.missing if each.accuracy else 0)
        nearest = min(given_up, key=lambda each: each.accuracy.missing if each.accuracy else -math.inf)
        if nearest.error:
            raise nearest.error
        assert nearest.accuracy is not None
        raise self._evaluator.improver.refusal(nearest.recipe, nearest.accuracy, nearest.made, self._is_contested)

    def _pursue(self, recipe: Recipe) -> Iterator[Candidate]:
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
        if self.cost(recipe).run.lacks_estimate:
            return recipe
        return replace(recipe, mode=fastest_mode(lambda mode: self.cost(replace(recipe, mode=mode))))

    def _fastest_form(self, recipe: Recipe) -> Recipe:
        """The recipe, split and compiled in the way that costs least."""
        forms = [replace(recipe, by_head=by_head) for by_head in (False, True)]
        return self._in_fastest_mode(min(forms, key=lambda each: self.cost(each).rank))

    def rows(self, winner: Candidate) -> list[CandidateRow]:
        """The table of candidates, the fastest first."""
        ranked = sorted(self.candidates.values(), key=lambda each: self.cost(each.recipe).rank)
        return [self._row(each, each is winner) for each in ranked]

    def _row(self, candidate: Candidate, has_won: bool) -> CandidateRow:
        recipe, status = candidate.recipe, candidate.status
        cost, accuracy = self.cost(recipe), candidate.accuracy or self._evaluator.accuracy(recipe)
        if status == SLOWER or (status == CHOSEN and not has_won):
            status = (
                SHORT
                if status == SLOWER and accuracy.missing > 0
                else "no smaller"
                if cost.run.lacks_estimate
                else SLOWER
            )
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


@dataclass
class Chooser:
    """Makes a job's model by choosing among recipes. Any further size of the model starts from the first's choice."""

    starts: Sequence[Recipe]
    standard: Standard
    backend: Backend | None
    method: str = "minmax"
    raced: dict[str, Callable[[], Made]] = field(default_factory=dict)  # what makes each candidate again, by name
    _lead: Calibrated | None = None

    def __call__(self, job: Job) -> Made:
        evaluator = Evaluator(job, self.standard, self.backend, self.method, self._lead)
        winner = (race := Race(self.starts, evaluator)).winner()
        if winner.made and (heard := with_missed_silence(job, winner.made.model, self.standard)):
            evaluator = Evaluator(heard, self.standard, self.backend, self.method, self._lead)
            winner = (race := Race(self.starts, evaluator)).winner()
        made, recipe = winner.made, winner.recipe
        assert made is not None and made.choice is not None
        if len(self.starts) > 1:
            unsure = [f"This is the smallest candidate, which may not be the fastest. {NO_ESTIMATES}"]
            warnings = [*made.warnings, *unsure * race.cost(recipe).run.lacks_estimate]
            made = replace(made, choice=made.choice._replace(candidates=race.rows(winner)), warnings=warnings)
            self.raced = {
                name: functools.partial(evaluator.unproven, each.recipe, each.learnt)
                for name, each in race.candidates.items()
            }
        if self._lead is None and job.sizes:
            self.starts, self._lead = [replace(recipe, edits=recipe.edits or ())], evaluator.calibrated
            self.standard = self.standard._replace(metric=None)  # its feeds need not fit a smaller bucket
        del race
        gc.collect()  # graphs are cyclic, so the losers' weights would still be held in the exam
        return made

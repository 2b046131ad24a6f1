"""The next recipe to try, when one falls short: edited weights, then wider ranges, then promotions.

Only calibration samples choose what is promoted. The tuning samples say whether that was enough.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from qdqsel import progress
from qdqsel.errors import GateError
from qdqsel.htp.costs import work_of
from qdqsel.pipeline.results import Choice, Made, report_on
from qdqsel.progress import log
from qdqsel.quantization import constants
from qdqsel.quantization.goals import Goal, behind_saturation, worst_of
from qdqsel.quantization.recipe import Calibrated, Recipe
from qdqsel.quantization.search import Search
from qdqsel.quantization.simulation import Simulation
from qdqsel.quantization.tuning import Accuracy, Tuning
from qdqsel.quantization.weight_edits import WEIGHT_EDITS
from qdqsel.samples.observe import MOST_HEADROOM
from qdqsel.samples.splitting import MOST_JUDGED


def _samples_in_trial(work: float) -> int:
    fewest = min(constants.FEWEST_IN_TRIAL, max(int(constants.MOST_TRIAL_WORK / work), 1))
    return min(max(int(constants.TRIAL_WORK / work), fewest), MOST_JUDGED)


class Improver(NamedTuple):
    calibrated: Calibrated
    tuning: Tuning
    accuracy: Callable[[Recipe], Accuracy]

    def improved(self, recipe: Recipe, found: Accuracy) -> Recipe | None:
        """A recipe that should come nearer the goals than this one was found to, or None if nothing is left to try."""
        if recipe.activations is None:
            return None
        if found.place != "CPU":
            return self._promoted(recipe, found)
        if recipe.edits is None:
            return self.edited(recipe)
        # A target that the user has set comes before room for rare inputs. The floor is sought with that room kept.
        worst = worst_of([found.on_tuning, found.on_calibration])
        for_target = (
            worst and worst.missing > 0 and worst.goal.decibels == self.tuning.standard.target_for(worst.goal.name)
        )
        return (
            self._widened(recipe)
            or (self._with_shorter_tails(recipe) if for_target else None)
            or self._promoted(recipe, found)
            or self._with_shorter_tails(recipe)
        )

    def secured(self, recipe: Recipe) -> Recipe:
        """A recipe that meets its goals, with what they cannot ask for: care for its weights, and for logits."""
        if recipe.activations is None:
            return recipe
        if self._needs_every_edit(recipe) and recipe.edits is None:
            recipe = self.edited(recipe)
        tuning = self.tuning
        targeted = [goal for goal in tuning.goals if tuning.standard.target_for(goal.name)]
        if not (logits := behind_saturation(self.calibrated.plain.flat, targeted, tuning.seen_truth)):
            return recipe
        with progress.step("Searching behind saturated outputs"), self._search(recipe, logits, fp16=False) as search:
            return replace(recipe, promotions=search.reach(0))

    def _needs_every_edit(self, recipe: Recipe) -> bool:
        """Whether tuning flatters it. It feeds a decoder the true cache, while in use the errors there add up."""
        return recipe.weights == "int4" or bool(self.calibrated.job.caches)

    def edited(self, recipe: Recipe) -> Recipe:
        """Keep each edit of the weights that helps. They cost nothing at run time, so they come first."""
        best = replace(recipe, edits=())
        for name in WEIGHT_EDITS if recipe.activations else ():
            before = self.accuracy(best)
            if before.on_tuning is None or (before.missing <= 0 and not self._needs_every_edit(recipe)):
                break
            edits = (*(best.edits or ()), name)
            with progress.step(f"Trying {name}"):
                if self.calibrated.edited(recipe.weights, edits) is None:
                    continue
            after = self.accuracy(replace(best, edits=edits)).on_tuning
            if after and after.missing < before.on_tuning.missing - constants.LEAST_GAIN:
                best = replace(best, edits=edits)
        return best

    def _widened(self, recipe: Recipe) -> Recipe | None:
        """Double the ranges, if the tuning samples seem to run over them and that helps."""
        before, wider = self.accuracy(recipe), replace(recipe, widening=2 * recipe.widening)
        tuned, seen = before.on_tuning, before.on_calibration
        if not (tuned and seen and tuned.missing > seen.missing + constants.OVERRUN_DB):
            return None
        fits = self.calibrated.plain.headroom * wider.widening <= MOST_HEADROOM
        return wider if fits and self.accuracy(wider).missing <= before.missing - 1 else None

    def _with_shorter_tails(self, recipe: Recipe) -> Recipe | None:
        """Give up as little of the headroom for long tails as meets the goals, or all of it if that helps."""
        longest = min(max(self.calibrated.plain.tails.values(), default=1), recipe.longest_tail)
        before = self.accuracy(recipe)
        shorter = [replace(recipe, longest_tail=each) for each in constants.SHORTER_TAILS if each < longest / 2]
        best = next((each for each in shorter if self.accuracy(each).missing <= 0), shorter[-1] if shorter else None)
        return best if best and self.accuracy(best).missing <= before.missing - constants.LEAST_GAIN else None

    def _promoted(self, recipe: Recipe, found: Accuracy) -> Recipe | None:
        """Promote until the simulation meets the goals.

        If the simulation passed but the real model failed, raise the target by the shortfall.
        """
        missing, goals = found.missing, self._goals(found)
        with progress.step("Searching for the largest sources of error"), self._search(recipe, goals) as search:
            now = search.margin_db
            foreseen = now < 1 - missing
            aim = max(
                constants.FIRST_MARGIN,
                now + (0 if foreseen and now < 0 else min(missing, constants.LARGEST_RAISE) + constants.RAISE_MARGIN),
            )
            log.debug("The simulation of %s has %.1f dB to spare, and aims for %.1f", recipe, now, aim)
            promotions = search.reach(aim)
        return None if promotions == recipe.promotions else replace(recipe, promotions=promotions)

    def search_work(self) -> float:
        """What one search for promotions takes, in the seconds of `Work`."""
        work = work_of(self.calibrated.plain.flat).on_cpu
        return constants.TRIALS * work * min(_samples_in_trial(work), len(self.calibrated.job.samples or ()))

    def _goals(self, found: Accuracy) -> list[Goal]:
        """Features join the goals only while they are short, so that healthy ones cost nothing."""
        return [*self.tuning.goals, *(each.goal for each in found.features)]

    @contextmanager
    def _search(self, recipe: Recipe, goals: Sequence[Goal], fp16: bool = True) -> Iterator[Search]:
        job, plan = self.calibrated.job, self.calibrated.plan(replace(recipe, promotions=()))
        assert job.samples is not None
        feeds = job.samples.pick(_samples_in_trial(work_of(plan.flat).on_cpu), bool(job.state))
        simulation = Simulation(plan, feeds, job.state, goals)
        with simulation.running():
            yield Search(plan, simulation, recipe.promotions, fp16 and job.settings.target.fp16)

    def is_acceptable(self, found: Accuracy) -> bool:
        """Whether a model misses nothing but the default target."""
        standard = self.tuning.standard
        return standard.target is None and bool(standard.default_target) and found.meets_floors

    def refusal(self, recipe: Recipe, found: Accuracy, made: Made | None, raced: bool) -> GateError:
        """The error for goals that are out of reach. It names what holds the model back.

        If the recipe `raced` others, floats have been tried already.
        """
        floats = ", or keep floats with `qdqsel lower`" * (self.calibrated.job.settings.target.fp16 and not raced)
        standard, made = self.tuning.standard, made or self.calibrated.in_float
        report = report_on(replace(made, choice=made.choice or Choice(list(recipe.edits or ()))), refused=True)
        if found.unmet is None:
            assert found.failed_score and standard.metric
            before, after, _ = found.failed_score
            return GateError(
                f"The metric {standard.metric.name} is out of reach: it still drops from {before:.4g} to {after:.4g}. "
                f"Nothing was written. Raise --max-drop{floats}.",
                report,
            )
        goal, reached, _ = found.unmet
        by_target = goal.decibels == standard.target_for(goal.name)
        what = f"The {'target' if by_target else 'floor'} of {goal.decibels:g} dB"
        what += ", with choices that agree," if reached >= goal.decibels else ""
        return GateError(
            f"{what} is out of reach: {reached:.1f} dB was reached, limited by {self._limit(recipe, found)}. "
            f"That is in {goal.section.name!r}. Nothing was written. "
            f"{'Lower --target-snr' if by_target else 'Judge it by --metric' if raced else 'Lower --min-snr'}{floats}.",
            report,
        )

    def _limit(self, recipe: Recipe, found: Accuracy) -> str:
        if recipe.activations is None:
            return "the HTP's fp16 arithmetic"
        if found.place != "CPU":
            return "the HTP's own arithmetic, since the CPU meets it"
        assert found.unmet is not None
        with self._search(recipe, self._goals(found)) as search:
            foreseen = search.margin_db < found.unmet.reached - found.unmet.goal.decibels + constants.LARGEST_RAISE
            if foreseen and (unit := search.largest_left()):
                return search.plan.describe(unit)
        return "the calibrated ranges. Add samples that are like the held-out ones"

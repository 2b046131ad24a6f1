"""Making a quantized result: race the recipes for each of its sizes, and publish the winner."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from qdqsel import progress
from qdqsel.errors import GateError, NarrowMiss
from qdqsel.exam.standard import Standard
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import NO_ESTIMATES, fastest_mode
from qdqsel.pipeline.publishing import model_writer, publish
from qdqsel.pipeline.results import Made
from qdqsel.quantization import constants
from qdqsel.quantization.evaluator import Evaluator
from qdqsel.quantization.race import Candidate, Race
from qdqsel.quantization.recipe import Calibrated, Recipe
from qdqsel.quantization.silence import with_missed_silence
from qdqsel.report.printable import Report
from qdqsel.runtime.backend import Backend

INTERRUPTED = "The search was interrupted, so a faster result may exist."


@dataclass
class Chooser:
    """Makes a job's model by choosing among recipes. Any further size of the model starts from the first's choice."""

    starts: Sequence[Recipe]
    standard: Standard
    backend: Backend | None
    method: str = "minmax"
    raced: dict[str, Callable[[], Made]] = field(default_factory=dict)  # what makes each candidate again, by name
    barred: Sequence[Recipe] = ()  # that the exam has refused
    chosen: list[Recipe] = field(default_factory=list)  # for each size
    spare_db: float = 0  # by which the choice for the largest size beat its goals on the CPU
    _lead: Calibrated | None = None

    def __call__(self, job: Job) -> Made:
        evaluator = Evaluator(job, self.standard, self.backend, self.method, self._lead)
        if job.caches and self.backend and len(self.starts) == 1:  # a race would try both modes by itself
            (start,) = self.starts
            self.starts = [replace(start, mode=fastest_mode(lambda mode: evaluator.cost(replace(start, mode=mode))))]
        winner = (race := Race(self.starts, evaluator, self.barred)).winner()
        if (
            winner.made
            and not race.was_interrupted
            and (heard := with_missed_silence(job, winner.made.model, self.standard))
        ):
            evaluator = Evaluator(heard, self.standard, self.backend, self.method, self._lead)
            winner = (race := Race(self.starts, evaluator, self.barred)).winner()
        made, recipe = winner.made, winner.recipe
        assert made is not None
        self.spare_db = self.spare_db if self.chosen else -evaluator.accuracy(recipe).missing
        self.chosen.append(recipe.arithmetic)
        made = replace(made, warnings=[*made.warnings, *self._warnings(race, winner)])
        if len(self.starts) > 1:
            assert made.choice is not None
            made = replace(made, choice=made.choice._replace(candidates=race.rows(winner)))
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

    def _warnings(self, race: Race, winner: Candidate) -> Iterator[str]:
        if race.was_interrupted:
            yield INTERRUPTED
        if winner.accuracy and (unmet := winner.accuracy.unmet):
            yield (
                f"No candidate reached the default target of {self.standard.default_target:g} dB. This is the most "
                f"accurate, with {unmet.reached:.1f} dB. Check that this is enough for your task."
            )
        if len(self.starts) > 1 and race.cost(winner.recipe).run.lacks_estimate:
            yield f"This is the smallest candidate, which may not be the fastest. {NO_ESTIMATES}"


def choose_and_publish(job: Job, path: Path, chooser: Chooser) -> tuple[Report, Chooser]:
    """Write the chosen model. If the exam refuses it narrowly, search once more, for more accuracy."""
    standard, backend, starts = chooser.standard, chooser.backend, chooser.starts
    try:
        return publish(job, model_writer(chooser, backend), path, standard, backend, timed=True), chooser
    except NarrowMiss as miss:
        if INTERRUPTED in miss.report.warnings:
            raise
        # What the first had to spare counts too, or the same model would meet the higher goal.
        beyond = min(max(chooser.spare_db, constants.SPARE), constants.LARGEST_RAISE)
        higher = standard._replace(extra_db=beyond + miss.decibels + constants.RAISE_MARGIN)
        as_fine = [each for each in starts if each.activations != "u8" or chooser.chosen[0].activations == "u8"]
        again = Chooser(as_fine, higher, backend, chooser.method, barred=chooser.chosen[:1])
        notice = (
            f"A first result missed the exam's floor by {miss.decibels:.1f} dB, so the search ran again and aimed "
            f"{again.standard.extra_db:.1f} dB higher. Check the result on new samples, with `qdqsel compare`."
        )
        progress.note(f"The exam's floor was missed by {miss.decibels:.1f} dB. Searching again, for more accuracy.")
        try:
            report = publish(job, model_writer(again, backend), path, standard, backend, timed=True)
        except GateError:
            raise miss from None
    report.warnings.append(notice)
    return report, again

"""One evaluator answers what a recipe reaches, what it costs and whether it holds on the HTP.

No answer depends on what was asked before it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from qdqsel import progress
from qdqsel.exam.standard import Standard
from qdqsel.passes.large_values import LARGE_VALUES, for_spectra
from qdqsel.patterns.spectra import spectra
from qdqsel.pipeline.attempts import lower_job, lower_unverified
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import Cost, cost_of
from qdqsel.pipeline.results import Choice, Made
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt
from qdqsel.progress import log
from qdqsel.quantization.flattening import flatten
from qdqsel.quantization.improving import Improver
from qdqsel.quantization.recipe import Built, Calibrated, Recipe, build
from qdqsel.quantization.reporting import in_float_terms
from qdqsel.quantization.tuning import Accuracy, Tuning
from qdqsel.runtime.backend import Backend
from qdqsel.verify.outputs import Kind
from qdqsel.verify.references import in_fp16


class Proof(NamedTuple):
    """A model that has passed the gates, and what it reached there."""

    made: Made
    accuracy: Accuracy
    learnt: Attempt  # of the HTP's faults. A later proof in the same types may start from it


class Evaluator:
    """Evaluates one job's recipes. Without a backend, nothing is costed, and a proof is only the CPU's word."""

    def __init__(
        self,
        job: Job,
        standard: Standard,
        backend: Backend | None,
        method: str = "minmax",
        lead: Calibrated | None = None,
    ) -> None:
        flat = flatten(job, verify=backend is not None)
        self._tuning, self._backend = Tuning(job, flat.model, standard, method), backend
        self.calibrated = Calibrated(job, flat, method, self._tuning.seen_truth, lead)
        if scaling := for_spectra(flat.nodes, self.calibrated.plain.reaches()):
            flat = flatten(job, backend is not None, FIRST_ATTEMPT.with_setting(LARGE_VALUES.name, scaling))
            self.calibrated = Calibrated(job, flat, method, self._tuning.seen_truth, lead)
        self._last_built: dict[Recipe, Built] = {}  # only one, since each holds a copy of the weights
        self._accuracies: dict[Recipe, Accuracy] = {}

    @property
    def improver(self) -> Improver:
        return Improver(self.calibrated, self._tuning, self.accuracy)

    def _built(self, recipe: Recipe) -> Built:
        if (key := recipe.arithmetic) not in self._last_built:
            self._last_built.clear()
            self._last_built[key] = build(self.calibrated, key)
        return self._last_built[key]

    def accuracy(self, recipe: Recipe) -> Accuracy:
        """What the recipe reaches on the CPU."""
        if (key := recipe.arithmetic) not in self._accuracies:
            with progress.step(f"Measuring {key}"):
                found = self._accuracies[key] = self._tuning.measure(self._on_cpu(key), bool(key.activations))
            log.debug("%s has %.1f dB to spare on the CPU", key, -found.missing)
        return self._accuracies[key]

    def _on_cpu(self, recipe: Recipe) -> ir.Model:
        if recipe.activations is None:
            model = self.calibrated.job.prepared
            return in_fp16(model, scaled={node.name for node in spectra(model.graph)})
        if self._tuning.hidden:
            return self.calibrated.plan(recipe).encoded(showing=self._tuning.hidden)
        return self._built(recipe).job.prepared

    def cost(self, recipe: Recipe, proven: Made | None = None) -> Cost:
        """What the recipe takes on the HTP, as it is built or as the gates left it."""
        assert self._backend is not None
        with progress.step(f"Estimating {recipe}"):
            if proven is None:
                job = self._built(recipe).compiled_as(recipe)
                proven = Made(job, lower_unverified(job).model, (), None)
            return cost_of(proven, self._backend)

    def unproven(self, recipe: Recipe, learnt: Attempt) -> Made:
        return lower_unverified(self._built(recipe).compiled_as(recipe), learnt).made

    def prove(self, recipe: Recipe, learnt: Attempt = FIRST_ATTEMPT) -> Proof:
        """Take the recipe's model through the gates. Raises `GateError` if it cannot pass them."""
        accuracy, built = self.accuracy(recipe), self._built(recipe)
        job = built.compiled_as(recipe)
        if self._backend is None:
            lowered = lower_unverified(job)
        else:
            progress.note(f"Proving {recipe}")
            lowered = lower_job(job, job.bench(self._backend, self._tuning.for_gates(accuracy)), attempt=learnt)
            assert lowered.verdict is not None
            accuracy = self._tuning.on_htp(accuracy, lowered.verdict)
        choice = Choice(list(recipe.edits or ()), built.promotions, self._poorest(accuracy))
        made = replace(lowered.made, choice=choice)
        if recipe.activations:
            made = in_float_terms(made, self.calibrated.in_float, built.origins, self.calibrated.job)
        return Proof(made, accuracy, lowered.attempt)

    def _poorest(self, accuracy: Accuracy) -> float | None:
        """The poorest SNR that the target is about. Labels have none of their own."""
        outputs, named = self._tuning.outputs, self._tuning.standard.targeted
        figures = [
            tally.snr_db
            for goal, tally in zip(accuracy.goals, accuracy.tallies)
            if outputs[goal.name].kind is not Kind.LABELS and (not named or goal.name in named)
        ]
        return min(figures, default=None)

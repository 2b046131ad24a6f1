"""One evaluator answers what a recipe reaches, what it costs and whether it holds on the HTP, and remembers."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from qdqsel import progress
from qdqsel.exam.standard import Standard
from qdqsel.pipeline.attempts import Lowered, lower_job, lower_unverified
from qdqsel.pipeline.job import Job
from qdqsel.pipeline.latency import Cost, cost_of
from qdqsel.policy.settings import FIRST_ATTEMPT, Attempt
from qdqsel.progress import log
from qdqsel.quantization.flattening import flatten
from qdqsel.quantization.improving import Improver
from qdqsel.quantization.recipe import Built, Calibrated, Recipe, build
from qdqsel.quantization.reporting import describe_quantized
from qdqsel.quantization.tuning import Accuracy, Tuning
from qdqsel.runtime.backend import Backend
from qdqsel.verify.outputs import Kind
from qdqsel.verify.references import in_fp16


class Proof(NamedTuple):
    """A model that has passed the gates, and what it reached there."""

    lowered: Lowered
    accuracy: Accuracy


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
        self._last_built: dict[Recipe, Built] = {}  # only one, since each holds a copy of the weights
        self._accuracies: dict[Recipe, Accuracy] = {}
        self._costs: dict[Recipe, Cost] = {}
        self._proofs: dict[Recipe, Proof] = {}
        self._learnt: dict[str | None, Attempt] = {}  # of the HTP's faults, by activation type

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
            return in_fp16(self.calibrated.job.prepared)
        if self._tuning.hidden:
            return self.calibrated.plan(recipe).encoded(showing=self._tuning.hidden)
        return self._built(recipe).job.prepared

    def cost(self, recipe: Recipe) -> Cost:
        """What the recipe takes on the HTP: as the gates left it, once they have run."""
        assert self._backend is not None
        if recipe.structure not in self._costs:
            proof = self._proofs.get(recipe)
            with progress.step(f"Estimating {recipe}"):
                lowered = proof.lowered if proof else lower_unverified(self._built(recipe).compiled_as(recipe))
                self._costs[recipe.structure] = cost_of(lowered, self._backend)
        return self._costs[recipe.structure]

    def unproven(self, recipe: Recipe) -> Lowered:
        """The recipe's model, without the gates, but with whatever they have shown of the HTP's faults."""
        attempt = self._learnt.get(recipe.activations, FIRST_ATTEMPT)
        return lower_unverified(self._built(recipe).compiled_as(recipe), attempt)

    def prove(self, recipe: Recipe) -> Proof:
        """Take the recipe's model through the gates. Raises `GateError` if it cannot pass them."""
        if recipe not in self._proofs:
            accuracy, built = self.accuracy(recipe), self._built(recipe)
            job = built.compiled_as(recipe)
            if self._backend is None:
                lowered = lower_unverified(job)
            else:
                progress.note(f"Proving {recipe}")
                bench = job.bench(self._backend, self._tuning.for_gates(accuracy))
                lowered = lower_job(job, bench, attempt=self._learnt.get(recipe.activations, FIRST_ATTEMPT))
                assert lowered.verdict is not None
                accuracy = self._tuning.on_htp(accuracy, lowered.verdict)
                self._learnt[recipe.activations] = lowered.attempt
                self._costs.pop(recipe.structure, None)
            if recipe.activations:
                describe_quantized(lowered.report, self.calibrated.report, built, self.calibrated.job)
            lowered.report.result.weight_edits = list(recipe.edits or ())
            self._record(lowered, accuracy)
            self._proofs[recipe] = Proof(lowered, accuracy)
        return self._proofs[recipe]

    def _record(self, lowered: Lowered, accuracy: Accuracy) -> None:
        """Note the poorest SNR that the target is about. Labels have none of their own."""
        result, outputs, named = lowered.report.result, self._tuning.outputs, self._tuning.standard.targeted
        figures = [
            (tally.snr_db, goal.section.name)
            for goal, tally in zip(accuracy.goals, accuracy.tallies)
            if outputs[goal.name].kind is not Kind.LABELS and (not named or goal.name in named)
        ]
        if figures:
            lowered.snr_db = result.snr_db = min(figures)[0]
            result.snr_on = f"{min(figures)[1]}, on the {accuracy.place}"

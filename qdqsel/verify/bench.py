"""The bench on which the gates try a result: its samples, its backend, and how much work that may take."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import GateError
from qdqsel.graph import io
from qdqsel.htp.costs import work_of
from qdqsel.htp.port_changes import PortChanges, as_shipped
from qdqsel.htp.ports import added_ports
from qdqsel.policy.settings import Settings
from qdqsel.runtime import host
from qdqsel.runtime.backend import Backend, Question
from qdqsel.runtime.feeds import Feed, State, without_padding
from qdqsel.runtime.htp_run import HtpRun
from qdqsel.runtime.ports import PortAdapter
from qdqsel.samples.checked import Samples
from qdqsel.samples.seeded import seeded_samples
from qdqsel.samples.stress import are_quiet, widely_spread
from qdqsel.verify.screening import most_extreme

FEW_SAMPLES, MANY_SAMPLES = 8, 32
_LARGE_BYTES, _LARGE_NODES = 8 << 20, 10_000
# In the seconds of `Work`, which are reckoned from the model and not read from a clock.
_RUN_WORK = 40  # the samples of one run
_SCREENED_RUN_WORK = 8  # the same, where the float model has already picked out the worst samples
_SEARCH_WORK = 900  # all runs for one model


class OutOfTime(GateError):
    """The budget is spent."""


@dataclass
class Budget:
    """What the gates may spend in the backend, and have spent. All the attempts at one model share it."""

    samples: int | None = None  # --gate-samples
    seconds: float | None = None  # --gate-seconds, which replaces the limit on work
    work_done: float = 0.0
    seconds_spent: float = 0.0
    cut_short: bool = False  # by the clock, so that another machine may give another result

    def check(self) -> None:
        """Raise `OutOfTime` if nothing is left."""
        if self.seconds is None and self.work_done >= _SEARCH_WORK:
            raise OutOfTime("The search for the fault has reached its limit. To allow more, pass --gate-seconds.")
        if self.seconds is not None and self.seconds_spent >= self.seconds:
            self.cut_short = True
            raise OutOfTime(
                f"The gates ran out of time after {self.seconds_spent:.0f} s, before the result was shown right. "
                "Raise --gate-seconds, or lower --gate-samples."
            )


class FloatAnswers(NamedTuple):
    """For a model that we quantized: the samples to try, the most telling first, and the float model's answers."""

    feeds: Sequence[Feed]
    answers: Sequence[Feed]
    enough_db: float  # with this much against them, no fault is looked for
    model: ir.Model | None = None  # that gave them, if it is at hand
    targets: Mapping[str, float] = {}  # by output, where one may need more than that

    def is_enough(self, output: str, snr_db: float | None) -> bool:
        return snr_db is None or snr_db >= max(self.enough_db, self.targets.get(output, 0))


@dataclass
class Bench:
    """What a result is compared with, and how it is run."""

    original: ir.Model
    prepared: ir.Model  # the same, with known shapes
    settings: Settings
    backend: Backend | None  # without one, only the gates on the CPU run
    samples: Samples | None = None
    state: State = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    floats: FloatAnswers | None = None
    context: Path | None = None  # where the HTP gate compiles the model to, alone in a folder
    provider_options: Mapping[str, str] = field(default_factory=dict)
    ports: PortChanges = field(default_factory=PortChanges)
    caches: State = field(default_factory=dict)  # if the model is a decoder's step

    @property
    def sample_count(self) -> int:
        """How many samples the gates run. A stream gets more, since its state takes time to build up."""
        large = io.weight_bytes(self.original) > _LARGE_BYTES or len(self.original.graph) > _LARGE_NODES
        few = (large or self.samples is None) and not self.state
        return self.budget.samples or (FEW_SAMPLES if few else MANY_SAMPLES)

    def feeds(self) -> list[Feed]:
        """A fair choice of the user's samples, or else seeded ones."""
        if self.samples is None:
            return seeded_samples(self.prepared, self.sample_count)
        return self.samples.pick(self.sample_count, consecutive=bool(self.state))

    def feeds_for(self, result: ir.Model) -> list[Feed]:
        """What the gates run, the most telling first. A stream cannot be picked from, so it comes whole."""
        if self.floats:
            return list(self.floats.feeds[: self.sample_count])
        if self.samples is None or self.state:
            return list(self.samples or self.feeds())
        feeds = most_extreme(self.samples, self.sample_count, self.original, result)
        if are_quiet(self.prepared, feeds):  # they may be there only to fix shapes
            feeds[1:1] = [widely_spread(self.prepared, feeds[0])]
        return feeds

    def affordable(self, model: ir.Model) -> int:
        """How many samples one run of this model takes: at least any that the user asked for."""
        work = math.inf if host.has_npu() else _SCREENED_RUN_WORK if self.floats else _RUN_WORK
        each = work_of(model)
        return max(int(min(work / each.emulating, limits.NODES)), self.budget.samples or each.fewest_on_htp)

    def run(self, model: ir.Model, feeds: Sequence[Feed] = ()) -> HtpRun:
        """Run a piece of the result on the HTP, on as many of the feeds as are affordable."""
        question = Question(self.settings.target.soc_model, feeds[: self.affordable(model)])
        return self._ask(model, question)

    def run_shipped(self, model: ir.Model, feeds: Sequence[Feed]) -> HtpRun:
        """Run the whole result as it will be shipped: with its ports, its state, and from its context."""
        plain, model = model, as_shipped(model, self.ports, self.provider_options, self.state)
        ports = PortAdapter(added_ports(model, plain) if any(self.ports) else {})
        given = list(map(ports.entered, feeds))
        run = self._ask(model, Question(self.settings.target.soc_model, given, self.state, context=self.context))
        run.outputs = list(map(without_padding, feeds, map(ports.left, feeds, given, run.outputs)))
        return run

    def _ask(self, model: ir.Model, question: Question) -> HtpRun:
        assert self.backend is not None
        self.backend.finish_estimates()  # their time is not the gates'
        budget, work, start = self.budget, work_of(model), time.monotonic()
        left = None if budget.seconds is None else max(budget.seconds - budget.seconds_spent, 0)
        question = question._replace(options=self.provider_options, seconds=left and left / 2)  # half is for a retry
        run = self.backend.ask(model, question, limits.BACKEND_SECONDS if left is None else left)
        budget.work_done += work.compiling + work.emulating * len(question.feeds)
        budget.seconds_spent += time.monotonic() - start
        budget.cut_short |= run.cut_short
        if run.failure and budget.seconds is not None:
            budget.check()
        return run

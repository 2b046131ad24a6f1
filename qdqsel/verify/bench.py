"""What a result is judged against, where it runs, and how much of the user's time that may take."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import GateError
from qdqsel.graph import io
from qdqsel.graph.ports import PortChanges, as_shipped, usage_of
from qdqsel.policy.settings import Settings
from qdqsel.runtime.backend import Outcome, ask, run_here
from qdqsel.runtime.feeds import Feed, State
from qdqsel.runtime.ports import dequantized, laid_out, quantized
from qdqsel.verify.samples import Samples
from qdqsel.verify.screening import most_extreme
from qdqsel.verify.seeded import seeded_samples
from qdqsel.verify.stress import are_quiet, widely_spread

FEW_SAMPLES, MANY_SAMPLES = 8, 32
_LARGE_BYTES, _LARGE_NODES = 8 << 20, 10_000  # the emulator takes seconds a sample for such a model
_RUN_SECONDS = 40  # one run of the gates takes no further sample after this
_SEARCH_SECONDS = 900  # without --gate-seconds, no search for a fault goes on past this


@dataclass
class Budget:
    """--gate-samples and --gate-seconds. All the attempts at one model share it."""

    samples: int | None = None
    seconds: float | None = None
    spent: float = 0.0  # in the backend

    def check(self) -> None:
        if self.spent >= (self.seconds or _SEARCH_SECONDS):
            raise OutOfTime(
                f"The gates ran out of time after {self.spent:.0f} s, before the result was shown right. "
                "Raise --gate-seconds, or lower --gate-samples."
            )


class OutOfTime(GateError):
    pass


@dataclass
class Bench:
    original: ir.Model
    prepared: ir.Model  # the same, with known shapes
    settings: Settings
    samples: Samples | None = None
    state: State = field(default_factory=dict)
    budget: Budget = field(default_factory=Budget)
    held_out: Sequence[Feed] = ()  # they go first, since the report is about them
    float_model: ir.Model | None = None  # the truth, if `original` was quantized from it
    context: Path | None = None  # where the HTP gate compiles the model to, alone in a folder
    provider_options: Mapping[str, str] = field(default_factory=dict)
    ports: PortChanges = field(default_factory=PortChanges)

    @property
    def sample_count(self) -> int:
        """The most that go to the HTP. State takes many to build up."""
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
        if self.samples is None:
            return self.feeds()
        if self.state:
            return [*self.held_out, *self.samples]
        first = list(self.held_out[: self.held_out_count])
        feeds = first + most_extreme(self.samples, self.original, result, max(self.sample_count - len(first), 1))
        if self.float_model is None and are_quiet(self.prepared, feeds):  # they may be there only to fix shapes
            feeds[1:1] = [widely_spread(self.prepared, feeds[0])]
        return feeds

    @property
    def held_out_count(self) -> int:
        """How many of them go to the HTP. One place is kept for the most extreme of the other samples."""
        return min(len(self.held_out), self.sample_count if self.state else max(self.sample_count - 1, 1))

    def run(self, model: ir.Model, feeds: Sequence[Feed] = (), whole: bool = False) -> Outcome:
        """On the HTP, for as many feeds as there is time. Only the `whole` result runs as it will be shipped."""
        budget, start = self.budget, time.monotonic()
        left = limits.BACKEND_SECONDS if budget.seconds is None else max(budget.seconds - budget.spent, 0)
        model = as_shipped(model, self.ports, self.provider_options, self.state) if whole else model
        ports = usage_of(model.metadata_props).io if whole and any(self.ports) else {}
        outcome = ask(
            model,
            self.settings.target.soc_model,
            [quantized(laid_out(feed, ports), ports) for feed in feeds],
            self.state if whole else None,
            runner=functools.partial(run_here, timeout=left),
            context=self.context if whole else None,
            extra=self.provider_options,
            seconds=_RUN_SECONDS if budget.seconds is None else left / 2,  # the rest is for a retry
        )
        outcome.outputs = [dequantized(each, ports) for each in outcome.outputs]
        budget.spent += time.monotonic() - start
        if outcome.failure and budget.seconds is not None:
            budget.check()
        return outcome

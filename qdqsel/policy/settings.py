"""Everything that a decision may depend on, besides the group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from qdqsel import limits
from qdqsel.htp.targets import Target, find_target
from qdqsel.policy import tolerances
from qdqsel.policy.reasons import Reason

POLICIES = ("auto", "conservative", "float")
ANY, QUANTIZED, UNQUANTIZED = "any", "quantized", "float"  # the groups that a rule is about
DEFAULT_TOLERANCE = 0.004  # the provider's own tests use this


@dataclass(frozen=True)
class Stage:
    """What one pass of the rewrite is for. By default, it lowers a model at the precision that it came with."""

    quantizing: bool = False  # float groups are about to be quantized, so they are judged as integer ones
    completing: bool = True  # a product that has quantized inputs and a float result is given the rest
    speedups: tuple[str, ...] = (QUANTIZED, UNQUANTIZED)  # the groups that are rewritten for speed
    by_head: bool = False  # attention is split too
    mask_level: float = -1e4  # what extreme masks are raised to. A few of these still fit fp16


# For a model that we have just quantized ourselves: it lacks no encoding, and has been made fast already.
ENCODED = Stage(completing=False, speedups=())


@dataclass(frozen=True)
class Settings:
    """What the user chose, and the stage that the model is in."""

    target: Target = field(default_factory=find_target)
    policy: str = "auto"
    tolerance: float = DEFAULT_TOLERANCE
    table: tolerances.Table = field(default_factory=tolerances.shipped)
    max_trips: int | None = None
    node_budget: int = limits.UNROLLED_NODES
    patch: frozenset[str] = frozenset()
    calibrated: bool = False  # ranges will come from data
    stage: Stage = Stage()
    opset: int = 21  # of the model being rewritten

    def staged(self, **changes: Any) -> Settings:
        return replace(self, stage=replace(self.stage, **changes))

    def chosen(self) -> tuple[object, ...]:
        """What the user chose, in a form whose repr is the same in every process."""
        tables = (sorted(self.table.items()), sorted(self.patch))
        return (self.target, self.policy, self.tolerance, self.max_trips, self.node_budget, self.calibrated, *tables)


@dataclass(frozen=True)
class Attempt:
    """What the gates have shown in earlier tries at a model."""

    refinements: frozenset[str] = frozenset()  # the codes of those that a failed gate has called for
    failed: Mapping[tuple[str, str], Reason] = field(default_factory=dict)  # (node, plan): what happened when tried
    passes: Mapping[str, Any] = field(default_factory=dict)  # by name: the setting of a pass over the whole graph
    error_is_spread: bool = False  # a search found no op at fault, so the next attempt need not search again

    def with_setting(self, name: str, setting: Any) -> Attempt:
        return replace(self, passes={**self.passes, name: setting})


FIRST_ATTEMPT = Attempt()

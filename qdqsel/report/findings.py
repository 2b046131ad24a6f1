"""The result of every command that looks at a model."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qdqsel.graph.ops import QDQ
from qdqsel.policy.decision import CPU, FAILS, FLOAT, PLACEMENTS, PLANS
from qdqsel.policy.reasons import Reason
from qdqsel.report.result import Result

SCHEMA_VERSION = 1


@dataclass(slots=True)
class Finding:
    """One group of the user's model."""

    node: str
    op: str
    stock: str  # integer, float, cpu or fails: what the untouched model gets
    plan: str  # native, rewritten, degraded or cpu
    after: str  # integer, float or cpu: what the plan gets
    reasons: tuple[Reason, ...] = ()
    silently_wrong: bool = False
    members: tuple[str, ...] = ()  # the Q, DQ and activation nodes folded with it
    folded: bool = False  # it leaves the graph, and so runs nowhere
    parent: str | None = None  # the If, Loop or Scan that holds it
    imported_from: tuple[str, str] | None = None  # the name and op of the user's node that it was imported from
    partition: int | None = None  # in the untouched model, if the provider was asked
    error: float | None = None  # on the HTP, against the CPU, with --data
    diverges: bool = False  # the first group whose error is over the tolerance

    @property
    def counts(self) -> bool:
        """Whether it does work. A stray Q or DQ counts only where it is in the way."""
        return not self.folded and (self.op not in QDQ or self.stock in (CPU, FAILS))

    def to_json(self) -> dict[str, Any]:
        row = {
            "node": self.node,
            "op": self.op,
            "stock": self.stock,
            "plan": self.plan,
            "after": self.after,
            "silently_wrong": self.silently_wrong,
            "nodes": [self.node, *self.members],
            "folded": self.folded,
            "parent": self.parent,
            "reasons": [reason._asdict() for reason in self.reasons],
        }
        return row if self.error is None else row | {"error": finite(self.error), "first_divergence": self.diverges}


class Gate(NamedTuple):
    name: str
    passed: bool
    detail: str


class Promotion(NamedTuple):
    node: str
    op: str
    to: str
    share: float  # of the error before any promotion


def finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, list | dict):
        return list(map(finite, value)) if isinstance(value, list) else {key: finite(value[key]) for key in value}
    return value if not isinstance(value, float) else float(value) if math.isfinite(value) else None


@dataclass
class ReportData:
    """All that a command found. `to_json()` is its stable form."""

    model: str
    arch: str
    groups: list[Finding]
    evidence: str = "the tables"  # where `stock` comes from
    failure: str = ""  # why the untouched model does not load
    gates: list[Gate] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)  # each output's error on the HTP
    result: Result = field(default_factory=Result)
    promotions: list[Promotion] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    compared: str = ""  # in an audit: the samples on which the untouched model's answers were checked, if any
    refused: bool = False  # nothing was written, whatever the gates said

    def counted(self) -> Iterator[Finding]:
        return (row for row in self.groups if row.counts)

    @property
    def summary(self) -> dict[str, Any]:
        rows = list(self.counted())
        stock, plan, after = (Counter(getattr(row, name) for row in rows) for name in ("stock", "plan", "after"))
        return {
            "groups": len(rows),
            "stock": {name: stock[name] for name in PLACEMENTS},
            "plan": {name: plan[name] for name in PLANS},
            "after": {name: after[name] for name in PLACEMENTS[:-1]},
            "silently_wrong": sum(row.silently_wrong for row in rows),
            "evidence": self.evidence,
            "failure": self.failure or None,
            "compared_on": self.compared or None,
        }

    def trips(self, level: str) -> bool:
        """Whether the untouched model fails `--fail-on level`."""
        if level == "wrong":
            return any(row.silently_wrong or row.stock == FAILS for row in self.groups)
        return any(row.stock in (CPU, FAILS) or row.stock == FLOAT == level for row in self.counted())

    def to_json(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "model": self.model,
            "arch": self.arch,
            "summary": self.summary,
            "groups": [row.to_json() for row in self.groups],
            "gates": [gate._asdict() for gate in self.gates],
            "outputs": [{key: finite(value) for key, value in row.items()} for row in self.outputs],
            "result": {key: finite(value) for key, value in self.result.items()},
            "promotions": [promotion._asdict() for promotion in self.promotions],
            "warnings": self.warnings,
        }

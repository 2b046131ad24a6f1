"""A decision, and the one procedure that reaches it: take the first path that nothing stands against."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qdqsel.graph.group import Group
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import CONTROL_FLOW, QDQ
from qdqsel.graph.values import is_float
from qdqsel.policy.reasons import FASTER, Reason, reason
from qdqsel.policy.settings import Attempt, Settings
from qdqsel.policy.tolerances import lookup, percent

NATIVE, REWRITTEN, DEGRADED, CPU = PLANS = ("native", "rewritten", "degraded", "cpu")
# What the untouched model gets. WRONG is reported as the precision that it runs at, with a warning.
INTEGER, FLOAT, FAILS, WRONG = "integer", "float", "fails", "wrong"
PLACEMENTS = (INTEGER, FLOAT, CPU, FAILS)
OFF_INTEGERS = {DEGRADED: FLOAT, CPU: CPU}  # the plans that decide the placement by themselves


class Path(NamedTuple):
    plan: str
    builder: str | None = None  # None leaves the group as it is
    against: Sequence[Reason] = ()
    notes: Sequence[Reason] = ()  # what the user should know if it is taken
    options: Mapping[str, Any] = {}  # for the builder
    own_bound: bool = False  # judged by the table's bound instead of --tolerance
    matched: Any = None  # what its rule found, for the builder


@dataclass(slots=True)
class Decision:
    plan: str
    stock: str
    after: str  # where the plan puts the group
    builder: str | None = None
    reasons: tuple[Reason, ...] = ()
    silently_wrong: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)
    matched: Any = None
    allowance: float = 0.0  # the error that this path may have, where that is more than --tolerance

    @property
    def is_speedup(self) -> bool:
        """Whether the group is rewritten only to be faster."""
        return self.plan == REWRITTEN and any(each.code == FASTER for each in self.reasons)


def as_written(group: Group) -> str:
    """The precision at which the group runs if the provider simply takes it."""
    in_integers = group.quantized and group.op != "Cast"
    return FLOAT if not in_integers and any(is_float(port.value) for port in group.ports) else INTEGER


def kept(group: Group) -> str:
    """Where the group must run, if that was said."""
    places = {lineage(node).kept for node in (group.node, group.activation) if node and node.op_type not in QDQ}
    return CPU if CPU in places else FLOAT if FLOAT in places else ""


def _lacks_floats(group: Group, settings: Settings) -> bool:
    """Whether the group would run in float on a chip that has none."""
    stays_float = (
        not (settings.stage.quantizing or group.op == "Cast" or group.op in CONTROL_FLOW) or kept(group) == FLOAT
    )
    return not settings.target.fp16 and stays_float and as_written(group) == FLOAT


def _objections(group: Group, settings: Settings, attempt: Attempt, path: Path) -> Iterator[Reason]:
    yield from path.against
    origin = lineage(group.node)
    if path.plan == CPU:
        return
    if kept(group) == CPU:
        yield reason("kept-on-cpu", op=group.op)
    elif kept(group) == FLOAT and group.quantized and path.plan != DEGRADED:
        yield reason("kept-in-float", op=group.op)
    for name in {group.node.name or ""} if origin.generated else {group.node.name or "", origin.origin}:
        if failure := attempt.failed.get((name, path.plan)):
            yield failure
    if _lacks_floats(group, settings) or (path.plan == DEGRADED and not settings.target.fp16):
        yield reason("no-fp16", chip=settings.target.label)
    if origin.generated:
        return
    # Neither of these adds any rounding to a float group, so no bound is theirs to meet.
    as_it_is = (path.plan == NATIVE and path.builder is None) or group.op in CONTROL_FLOW
    if path.own_bound or (as_it_is and not group.quantized):
        return
    precision = "u16" if settings.stage.quantizing else group.precision
    row = lookup(settings.table, group.op, path.plan, precision, settings.target.arch)
    if (
        row
        and row.bound is not None
        and row.bound > settings.tolerance
        and not math.isclose(row.bound, settings.tolerance)
    ):
        shares = {"bound": percent(row.bound), "tolerance": percent(settings.tolerance)}
        yield reason("over-tolerance", op=group.op, path=path.plan, source=row.source, **shares)


def first_open(
    group: Group, settings: Settings, attempt: Attempt, paths: Iterable[Path], stock: str, reasons: Sequence[Reason]
) -> Decision:
    """The decision for the first path that is open, with the reasons against those before it.

    The last of `paths` must be one that is always open.
    """
    found = list(reasons)
    for path in paths:
        objections = list(_objections(group, settings, attempt, path))
        found += objections
        if not objections:
            break
    if path.plan == CPU and path.builder is None and (taken := attempt.failed.get((group.node.name or "", CPU))):
        path = Path(CPU, "pin_to_cpu", notes=[taken])  # the provider took it after all, or gave up on the whole model
    elif kept(group) == CPU or _lacks_floats(group, settings):
        path = to_cpu(stock)
    row = lookup(settings.table, group.op, path.plan, group.precision, settings.target.arch) if path.own_bound else None
    placed = as_written(group) if stock == WRONG else stock
    if placed == FLOAT and not settings.target.fp16 and group.op != "Cast":
        placed = stock = CPU
    return Decision(
        path.plan,
        placed,
        OFF_INTEGERS.get(path.plan) or as_written(group),
        path.builder,
        tuple(dict.fromkeys((*found, *path.notes))),
        silently_wrong=stock == WRONG,
        options=path.options,
        matched=path.matched,
        allowance=(row and row.bound) or 0.0,
    )


def to_cpu(stock: str) -> Path:
    """An op that the provider would take has to be pinned."""
    return Path(CPU, None if stock == CPU else "pin_to_cpu")

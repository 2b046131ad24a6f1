"""Deciding for every op that the rule tables cover."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from qdqsel.graph.annotations import NOT_IMPORTED
from qdqsel.graph.group import REQUANTIZE, Group
from qdqsel.graph.lineage import lineage
from qdqsel.graph.values import is_float
from qdqsel.htp.kernels import SUPPORTED
from qdqsel.policy import every_op
from qdqsel.policy.decision import (
    CPU,
    DEGRADED,
    FAILS,
    FLOAT,
    INTEGER,
    NATIVE,
    REWRITTEN,
    WRONG,
    Decision,
    Path,
    as_written,
    first_open,
    to_cpu,
)
from qdqsel.policy.operators import REFINEMENTS, RULES, SPECIAL_CASES
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.rule import DEGRADE, DISSOLVE, LEAVE, REBUILD, REENCODE, Fault, Rule
from qdqsel.policy.settings import ANY, QUANTIZED, UNQUANTIZED, Attempt, Settings
from qdqsel.policy.speedups import BY_HEAD, SPEEDUPS

# Of several faults, the one that shows: an op on the CPU is not miscomputed by the HTP.
_PRECEDENCE = (CPU, FAILS, WRONG, FLOAT, INTEGER)
_NEVER_EMIT_THEMSELVES = ("Floor", "Ceil", "Round", "Mod")
_NARROWING = ("Add", "Sub", "Mul", "Pow", "ReduceSum", "ReduceProd", "CumSum")
_TABLES = {"operators": RULES, "encodings": every_op.ENCODINGS, "refinements": REFINEMENTS, "speedups": SPEEDUPS}


@functools.cache
def rules_for(op: str, table: str, scope: str | None = None) -> tuple[Rule, ...]:
    rules = (rule for rule in _TABLES[table] if not rule.ops or op in rule.ops.split())
    return tuple(rule for rule in rules if scope is None or rule.scope in (ANY, scope))


@functools.cache
def patchable() -> list[str]:
    """The ops that have a builder of their own."""
    return sorted({op for rule in RULES if rule.then is REBUILD and not rule.builder for op in rule.ops.split()})


def _matching(rules: Iterable[Rule], group: Group, settings: Settings) -> list[Fault]:
    return [fault for rule in rules if (fault := rule.match(group, settings.target))]


def _operator_rules(group: Group, settings: Settings) -> tuple[Rule, ...]:
    about_to_be = settings.stage.quantizing and any(is_float(port.value) for _, port in group.data())
    return rules_for(group.op, "operators", QUANTIZED if group.quantized or about_to_be else UNQUANTIZED)


def _patch(group: Group, settings: Settings) -> Fault | None:
    """What --patch does: the first row kept for it that holds, or else the op's own builder."""
    if group.op not in patchable():
        return None
    rows = [rule for rule in _operator_rules(group, settings) if rule.on_request]
    fitting = _matching((rule for rule in rows if group.quantized or rule.then is not DEGRADE), group, settings)
    rule, matched = fitting[0] if fitting else Fault(Rule("", ""))
    return Fault(rule._replace(code="patch-requested", stock=as_written(group)), matched)


def refinements(group: Group, settings: Settings) -> list[Fault]:
    return _matching(rules_for(group.op, "refinements"), group, settings)


def _faults(group: Group, settings: Settings, attempt: Attempt) -> list[Fault]:
    op = group.op
    if (why := NOT_IMPORTED.get(group.node)) and not every_op.is_dynamic_on_entry(group):
        return [Fault(Rule("", "not-imported", then=LEAVE, detail=why))]
    if "." in op:
        return [Fault(Rule("", "dynamic-shape" if why else "custom-op", then=LEAVE))]
    for rule in every_op.OBSTACLES:
        if fault := rule.match(group, settings.target):
            return [fault]
    if op == REQUANTIZE:
        found = _matching([every_op.MERGED_RESCALE], group, settings)
    else:
        rules = _operator_rules(group, settings)
        if op not in SUPPORTED and not rules:
            return [Fault(Rule("", "no-patch", then=LEAVE))]
        needed = (rule for rule in rules if not rule.on_request and (group.quantized or rule.then is not DEGRADE))
        found = _matching(needed, group, settings)
        if group.quantized:
            found += _matching(rules_for(op, "encodings"), group, settings)
        if attempt.refinements:
            found += [fault for fault in refinements(group, settings) if fault.rule.code in attempt.refinements]
    if op in settings.patch and (op in _NEVER_EMIT_THEMSELVES or not lineage(group.node).generated):
        found += filter(None, [_patch(group, settings)])
    if too_high := every_op.rank_rule(group):
        # An op that is rebuilt anyway goes there first, and comes back in parts.
        waits = too_high.then is LEAVE and found and _rebuilds_the_op(found[0].rule)
        found.insert(len(found) if waits else 0, Fault(too_high))
    return found


def _rebuilds_the_op(rule: Rule) -> bool:
    """Whether a rule calls the op's own builder, which --policy float rules out. Others fuse or re-encode."""
    return rule.then is REBUILD and (not rule.builder or rule.builder in SPECIAL_CASES)


def _rebuilt(group: Group, fault: Fault, settings: Settings, against: Sequence[Reason] = ()) -> Path:
    builder = fault.rule.builder or group.op
    options = {"level": settings.stage.mask_level} if builder in ("tame_mask", "Attention") else {}
    return Path(REWRITTEN, builder, against, options=options, matched=fault.matched)


def _speedup(group: Group, settings: Settings) -> Fault | None:
    scope = QUANTIZED if group.quantized else UNQUANTIZED
    rules = (rules_for(group.op, "speedups", scope) if scope in settings.stage.speedups else ()) + (
        BY_HEAD,
    ) * settings.stage.by_head
    return None if group.declined else next(filter(None, (rule.match(group, settings.target) for rule in rules)), None)


def _paths(group: Group, settings: Settings, faults: Sequence[Fault], stock: str) -> Iterator[Path]:
    stranded = any(rule.then is LEAVE and rule.code != "rank-above-5" for rule, _ in faults)
    then = LEAVE if stranded else faults[0].rule.then if faults else None
    can_degrade = group.quantized and group.op != REQUANTIZE
    if then is None and (faster := _speedup(group, settings)):
        note = reason(faster.rule.code, op=group.op, detail=faster.rule.detail)
        yield Path(REWRITTEN, faster.rule.builder, notes=[note], matched=faster.matched)
    if then is None or then is REENCODE:
        yield Path(NATIVE, (faults[0].rule.builder or "reencode") if faults else None)
        if (patch := _patch(group, settings)) and patch.rule.then is REBUILD:
            yield _rebuilt(group, patch, settings)
        elif can_degrade and not faults:
            yield Path(REWRITTEN, "reencode")
    elif then is DISSOLVE:
        yield Path(REWRITTEN)
    elif then is REBUILD:
        chooses_float = settings.policy == "float" and group.quantized and _rebuilds_the_op(faults[0].rule)
        yield _rebuilt(group, faults[0], settings, [reason("policy", policy="float")] * chooses_float)
    if can_degrade and then is not LEAVE:
        yield Path(DEGRADED, "degrade")
    yield Path(CPU) if group.op == REQUANTIZE else to_cpu(stock)


def _notes(group: Group, settings: Settings) -> Iterator[Reason]:
    if as_written(group) == FLOAT and not settings.stage.quantizing and group.op != "Cast":
        yield from [reason(decline.code) for decline in group.declined] or [reason("not-quantized")]
    if group.op in _NARROWING and group.result.dtype == ir.DataType.INT64:
        yield reason("int64-narrowed")


def decide(group: Group, settings: Settings, attempt: Attempt) -> Decision:
    faults = _faults(group, settings, attempt)
    stock = min((rule.stock for rule, _ in faults), key=_PRECEDENCE.index) if faults else as_written(group)
    reasons = [reason(rule.code, op=group.op, detail=rule.detail) for rule, _ in faults]
    if stock != CPU:
        reasons += _notes(group, settings)
    return first_open(group, settings, attempt, _paths(group, settings, faults, stock), stock, reasons)

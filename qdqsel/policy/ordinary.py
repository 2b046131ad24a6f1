"""Deciding for every op that the rule tables cover."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from qdqsel.graph.group import REQUANTIZE, Group
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import PRODUCTS
from qdqsel.graph.values import is_float
from qdqsel.policy import general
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
    choose,
    to_cpu,
)
from qdqsel.policy.operators import REFINEMENTS, RULES, SUPPORTED
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.rule import ANY, DEGRADE, DISSOLVE, LEAVE, OWN, QUANTIZED, REENCODE, Rule
from qdqsel.policy.settings import Settings

# Of several faults, the one that shows: an op on the CPU is not miscomputed by the HTP.
_PRECEDENCE = (CPU, FAILS, WRONG, FLOAT, INTEGER)
_NEVER_EMIT_THEMSELVES = ("Floor", "Ceil", "Round", "Mod")
_CONTRIB_ON_HTP = {f"com.microsoft.{op}" for op in ("FusedMatMul", "MatMulNBits", "QuickGelu")}
_MERGED = Rule("", "merged-rescale", general.merges, INTEGER, "rescale")
_NARROWING = ("Add", "Sub", "Mul", "Pow", "ReduceSum", "ReduceProd", "CumSum")


@functools.cache
def rules_for(op: str, table: Sequence[Rule] = RULES) -> tuple[Rule, ...]:
    return tuple(rule for rule in table if not rule.ops or op in rule.ops.split())


@functools.cache
def _operator_rules(op: str, scope: str) -> tuple[Rule, ...]:
    return tuple(rule for rule in rules_for(op) if rule.scope in (ANY, scope))


@functools.cache
def _encoding_rules(op: str) -> tuple[Rule, ...]:
    return rules_for(op, general.ENCODINGS)


def patchable() -> list[str]:
    return sorted({op for rule in RULES if rule.then == OWN for op in rule.ops.split()})


def _scope(group: Group, settings: Settings) -> str:
    about_to_be = settings.quantizing and any(is_float(port.value) for _, port in group.data())
    return QUANTIZED if group.quantized or about_to_be else FLOAT


def _patch(group: Group, settings: Settings) -> Rule | None:
    """The op's own builder, or the degrade that leads to it."""
    rules = _operator_rules(group.op, _scope(group, settings))
    if not any(rule.then == OWN for rule in rules_for(group.op)):
        return None
    degrades = group.op in _NEVER_EMIT_THEMSELVES and group.quantized and rules[0].then == DEGRADE
    return Rule("", "patch-requested", stock=as_written(group), then=DEGRADE if degrades else OWN)


def refinements(group: Group, settings: Settings) -> list[Rule]:
    """Widening weights needs a target that multiplies 16 bits by 16 bits."""
    offered = rules_for(group.op, REFINEMENTS)
    return [rule for rule in offered if rule.when(group) and (settings.target.wide_products or rule.then != REENCODE)]


def _faults(group: Group, settings: Settings) -> list[Rule]:
    op = group.op
    if "." in op:
        return [] if op in _CONTRIB_ON_HTP else [Rule("", "custom-op", then=LEAVE)]
    for rule in general.OBSTACLES:
        if rule.when(group):
            return [rule]
    if op == REQUANTIZE:
        found = [_MERGED] if _MERGED.when(group) else []
    else:
        rules = _operator_rules(op, _scope(group, settings))
        found = [rule for rule in rules if rule.when(group) and (group.quantized or rule.then != DEGRADE)]
        if op not in SUPPORTED and not rules:
            return [Rule("", "no-patch", then=LEAVE)]
        if group.quantized:
            found += [rule for rule in _encoding_rules(op) if rule.when(group)]
        if settings.refinements:
            found += [rule for rule in refinements(group, settings) if rule.code in settings.refinements]
    if op in settings.patch and (op in _NEVER_EMIT_THEMSELVES or not lineage(group.node).generated):
        found += filter(None, [_patch(group, settings)])
    if too_high := general.rank_rule(group):  # an op with its own builder goes there first, and comes back in parts
        found.insert(len(found) if too_high.then == LEAVE and found and found[0].then == OWN else 0, too_high)
    return found


def _paths(group: Group, settings: Settings, faults: Sequence[Rule], stock: str) -> Iterator[Path]:
    then = LEAVE if any(rule.then == LEAVE and rule.code != "rank-above-5" for rule in faults) else None
    then = then or (faults[0].then if faults else None)
    chooses_float = settings.policy == "float" and group.quantized and then == OWN
    if then is None:
        yield Path(NATIVE)
        if _patch(group, settings):
            yield Path(REWRITTEN, group.op)
        elif group.quantized and group.op != REQUANTIZE:
            yield Path(REWRITTEN, REENCODE)
    elif then == REENCODE or then == "rescale":
        yield Path(NATIVE, then)
    elif then == DISSOLVE:
        yield Path(REWRITTEN)
    elif then not in (DEGRADE, LEAVE):
        against = [reason("policy", policy="float")] if chooses_float else []
        options = {"level": settings.mask_level} if then == "tame_mask" else {}
        yield Path(REWRITTEN, group.op if then == OWN else then, against, options=options)
    if group.quantized and then != LEAVE and group.op != REQUANTIZE:
        yield Path(DEGRADED, "degrade")
    yield Path(CPU) if group.op == REQUANTIZE else to_cpu(stock)


def _notes(group: Group, settings: Settings) -> Iterator[Reason]:
    if as_written(group) == FLOAT and not settings.quantizing and group.op != "Cast":
        yield from [reason(decline.code) for decline in group.declined] or [reason("not-quantized")]
        if not settings.target.fp16:
            yield reason("no-fp16", arch=settings.target.arch)
    if group.op in _NARROWING and group.result.dtype == ir.DataType.INT64:
        yield reason("int64-narrowed")


def _too_wide(group: Group, settings: Settings) -> list[Rule]:
    weight = group.encoding(1) if group.op in PRODUCTS else None
    if settings.target.wide_products or weight is None or weight.dtype.itemsize == 1:
        return []
    return [Rule("", "unsupported-encoding", then=REENCODE, detail=f"the weight on {settings.target.arch}")]


def decide(group: Group, settings: Settings) -> Decision:
    faults = _faults(group, settings) + _too_wide(group, settings)
    stock = min((rule.stock for rule in faults), key=_PRECEDENCE.index) if faults else as_written(group)
    reasons = [reason(rule.code, op=group.op, detail=rule.detail) for rule in faults]
    if stock != CPU:
        reasons += _notes(group, settings)
    return choose(group, settings, _paths(group, settings, faults, stock), stock, reasons)

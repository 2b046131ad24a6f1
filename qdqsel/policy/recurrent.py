"""Deciding for GRU, LSTM and RNN: unrolled, the HTP's quantized GRU kernel, its float kernels, or the CPU."""

from __future__ import annotations

from collections.abc import Iterator

from qdqsel.graph.encodings import I32, U8, U16
from qdqsel.graph.group import Group
from qdqsel.graph.ranges import known_range
from qdqsel.graph.recurrent import BIAS, DEFAULT_ACTIVATIONS, INITIAL_C, INITIAL_H, KERNEL_STATE, LENGTHS, R, W, X
from qdqsel.graph.recurrent import activations as activations_of
from qdqsel.graph.values import static_shape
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
    choose,
    to_cpu,
)
from qdqsel.policy.general import has_odd_type, is_dynamic
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.settings import Settings

_NODES_PER_STEP = {"RNN": 5, "GRU": 17, "LSTM": 21}
_BOUNDED = {"Sigmoid", "HardSigmoid", "Tanh", "ScaledTanh", "Softsign"}
_GATING = {"Sigmoid", "HardSigmoid"}
ASSUMED_CELL = 32.0  # a wider range costs more accuracy than any trained LSTM's cell needs
ASSUMED_STATE = 8.0


def _steps(group: Group) -> int:
    return group.shape()[1 if group.attribute("layout") else 0]


def _refusals(group: Group) -> Iterator[str]:
    """The forms that neither of the HTP's recurrent kernels takes."""
    spelled, lengths = group.attribute("activations"), group.constant(LENGTHS)
    if group.op == "RNN":
        yield "it has no RNN kernel"
    if group.attribute("layout"):
        yield "layout=1"
    if group.attribute("clip") is not None:
        yield "clip"
    if group.attribute("input_forget"):
        yield "input_forget"
    if spelled and group.op != "RNN":
        usual = [name.lower() for name in DEFAULT_ACTIVATIONS[group.op]]
        if [name if group.op == "LSTM" else name.lower() for name in spelled] not in (usual, usual * 2):
            yield "other activations, or other spellings"
    if group.port(LENGTHS) and (lengths is None or (lengths != _steps(group)).any()):
        yield "ragged sequence_lens"


def _has_kernel_types(group: Group) -> bool:
    x = group.encoding(X)
    if x is None or x.dtype not in KERNEL_STATE:
        return False
    allowed = {X: [x.dtype], INITIAL_H: [x.dtype], W: [U8, x.dtype], R: [U8, x.dtype]}
    allowed[BIAS] = [I32, U8] if x.dtype == U8 else [I32]
    pairs = [(port.encoding, allowed[slot]) for slot, port in group.data()]
    pairs += [(port.encoding, [x.dtype]) for port in group.outputs if port]
    return all(encoding and encoding.per_tensor and encoding.dtype in dtypes for encoding, dtypes in pairs)


def _unproven(group: Group, settings: Settings) -> Iterator[str]:
    """What keeps a GRU from the quantized kernel, by the rule proven on silicon."""
    weight = group.encoding(W)
    if not group.attribute("linear_before_reset"):
        yield "linear_before_reset=0"
    if group.attribute("direction", "forward") != "forward":
        yield "a direction other than forward"
    if not (group.has_output(0) and group.has_output(1)):
        yield "a missing output"
    if not _has_kernel_types(group) or (weight and weight.dtype == U16 and not settings.target.wide_products):
        yield "these types"
    elif group.port(INITIAL_H) and known_range(group.value(INITIAL_H)).reach > 1.01:
        yield "an initial state beyond ±1"


def _is_pinned(group: Group) -> bool:
    states = [port.encoding for port in (group.port(INITIAL_H), *group.outputs) if port]
    bias = group.encoding(BIAS)
    return all(each in KERNEL_STATE.values() for each in states) and bias is not None and bias.dtype == I32


def _stock(group: Group, unproven: list[str]) -> str:
    """onnxruntime-qnn 2.7 strays from the proven rule in three ways."""
    if not group.quantized or group.op != "GRU":
        return FLOAT
    bias, wide = group.encoding(BIAS), group.precision == "u16"
    faults = [each for each in unproven if "initial state" not in each and not (wide and "linear_before" in each)]
    if faults or (bias.dtype == U8 if bias else wide):
        return FLOAT
    return INTEGER if _is_pinned(group) or _steps(group) == 1 else WRONG


def _unrolled(group: Group, settings: Settings) -> Path:
    sides = activations_of(group.node) or []
    nodes = _steps(group) * len(sides) * _NODES_PER_STEP[group.op]
    against = [reason("node-budget", nodes=nodes, budget=settings.node_budget)] if nodes > settings.node_budget else []
    if not sides:
        against.append(reason("unsupported-form", op=group.op, detail="an unknown activation"))
    options, notes = {}, []
    if group.quantized and not settings.calibrated:
        seen = max((port.encoding.interval.reach for port in group.outputs if port and port.encoding), default=0)
        gated = all(group.op == "RNN" or side[0].name in _GATING for side in sides)
        if not gated or any(each.name not in _BOUNDED for side in sides for each in side):
            options["state_reach"] = reach = max(ASSUMED_STATE, 2 * seen)
            notes.append(reason("assumed-range", detail="the hidden state", reach=reach))
        start = known_range(group.value(INITIAL_C)).reach if group.port(INITIAL_C) else 0
        if group.op == "LSTM" and (options or start + _steps(group) > max(ASSUMED_CELL, 2 * seen, 2 * start)):
            options["cell_reach"] = reach = max(ASSUMED_CELL, 2 * seen, 2 * start)
            notes.append(reason("assumed-range", detail="the LSTM's cell", reach=reach))
    return Path(REWRITTEN, group.op, against, notes, options)


def _paths(group: Group, settings: Settings, refused: list[Reason], unproven: list[Reason]) -> Iterator[Path]:
    cautious, integer = settings.policy == "conservative", group.quantized or settings.quantizing
    if not integer or (settings.quantizing and settings.policy != "auto"):
        yield Path(NATIVE, against=refused)
        if not cautious:
            yield _unrolled(group, settings)
        return
    if settings.policy == "auto":
        yield _unrolled(group, settings)
    if not group.quantized:
        yield Path(NATIVE, against=refused)
        return
    if group.op == "GRU":
        ruled_out = [reason("policy", policy="float")] if settings.policy == "float" else []
        builder = None if _is_pinned(group) else "gru_kernel"
        yield Path(NATIVE, builder, refused + unproven + ruled_out, own_bound=cautious)
    # Where the float kernel refuses the form too, the float op is unrolled in its turn.
    yield Path(DEGRADED, "degrade", refused if cautious or _unrolled(group, settings).against else [])


def decide(group: Group, settings: Settings) -> Decision:
    batch_first = [reason("batch-first")] if group.attribute("layout") else []
    if is_dynamic(group) or has_odd_type(group):
        code = (
            "unsupported-type" if static_shape(group.value()) is not None and has_odd_type(group) else "dynamic-shape"
        )
        stock = FAILS if batch_first else CPU
        return choose(group, settings, [to_cpu(stock)], stock, [reason(code, op=group.op), *batch_first])
    refused = [reason("recurrent-refused", op=group.op, detail=each) for each in _refusals(group)]
    forms = list(_unproven(group, settings)) if group.quantized and group.op == "GRU" and not refused else []
    unproven = [reason("gru-kernel-form", detail=each) for each in forms]
    stock = FAILS if batch_first else CPU if refused else _stock(group, forms)
    reasons = [*batch_first, *refused, *(reason(decline.code) for decline in group.declined)]
    if stock == WRONG:
        reasons.append(reason("gru-state-encoding"))
    elif stock == INTEGER and settings.policy == "auto":
        reasons.append(reason("slow-kernel"))
    elif stock == FLOAT and not group.declined:
        reasons += unproven or [reason("float-kernel", op=group.op) if group.quantized else reason("not-quantized")]
    return choose(group, settings, [*_paths(group, settings, refused, unproven), to_cpu(stock)], stock, reasons)

"""Deciding for GRU, LSTM and RNN: unrolled, the HTP's quantized GRU kernel, its float kernels, or the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum

from qdqsel.graph.encodings import U8
from qdqsel.graph.group import Group
from qdqsel.graph.ranges import known_range
from qdqsel.graph.recurrent import BIAS, DEFAULT_ACTIVATIONS, INITIAL_C, INITIAL_H, LENGTHS
from qdqsel.graph.recurrent import activations as activations_of
from qdqsel.graph.values import static_shape
from qdqsel.htp.gru import gru_is_pinned, gru_takes_types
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
    first_open,
    to_cpu,
)
from qdqsel.policy.every_op import has_odd_type, is_dynamic
from qdqsel.policy.reasons import Reason, reason
from qdqsel.policy.settings import Attempt, Settings

_NODES_PER_STEP = {"RNN": 5, "GRU": 17, "LSTM": 21}  # of the longest form of each cell
_BOUNDED = {"Sigmoid", "HardSigmoid", "Tanh", "ScaledTanh", "Softsign"}
_GATING = {"Sigmoid", "HardSigmoid"}
ASSUMED_CELL = 32.0  # a wider range costs more accuracy than any trained LSTM's cell needs
ASSUMED_STATE = 8.0  # for unbounded activations: past a Relu6, at a cost of 3 of 16 bits


class Unproven(StrEnum):
    """What keeps a GRU from the quantized kernel, by the rule proven on silicon."""

    RESET_FIRST = "linear_before_reset=0"
    DIRECTION = "a direction other than forward"
    MISSING_OUTPUT = "a missing output"
    TYPES = "these types"
    LARGE_STATE = "an initial state beyond ±1"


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


def _unproven(group: Group, settings: Settings) -> Iterator[Unproven]:
    if not group.attribute("linear_before_reset"):
        yield Unproven.RESET_FIRST
    if group.attribute("direction", "forward") != "forward":
        yield Unproven.DIRECTION
    if not (group.has_output(0) and group.has_output(1)):
        yield Unproven.MISSING_OUTPUT
    if not gru_takes_types(group, settings.target):
        yield Unproven.TYPES
    elif group.port(INITIAL_H) and known_range(group.value(INITIAL_H)).reach > 1.01:  # ±1, and a u8 step
        yield Unproven.LARGE_STATE


def _stock(group: Group, unproven: list[Unproven]) -> str:
    """onnxruntime-qnn 2.7 strays from the proven rule in three ways."""
    if not group.quantized or group.op != "GRU":
        return FLOAT
    bias, wide = group.encoding(BIAS), group.precision == "u16"
    overlooked = {Unproven.LARGE_STATE, Unproven.RESET_FIRST} if wide else {Unproven.LARGE_STATE}
    if set(unproven) - overlooked or (bias.dtype == U8 if bias else wide):
        return FLOAT
    return INTEGER if gru_is_pinned(group) or _steps(group) == 1 else WRONG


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
    cautious, integer = settings.policy == "conservative", group.quantized or settings.stage.quantizing
    if not integer or (settings.stage.quantizing and settings.policy != "auto"):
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
        builder = None if gru_is_pinned(group) else "gru_kernel"
        yield Path(NATIVE, builder, refused + unproven + ruled_out, own_bound=cautious)
    # Where the float kernel refuses the form too, the float op is unrolled in its turn.
    yield Path(DEGRADED, "degrade", refused if cautious or _unrolled(group, settings).against else [])


def decide(group: Group, settings: Settings, attempt: Attempt) -> Decision:
    batch_first = [reason("batch-first")] if group.attribute("layout") else []
    if is_dynamic(group) or has_odd_type(group):
        code = (
            "unsupported-type" if static_shape(group.value()) is not None and has_odd_type(group) else "dynamic-shape"
        )
        stock = FAILS if batch_first else CPU
        return first_open(group, settings, attempt, [to_cpu(stock)], stock, [reason(code, op=group.op), *batch_first])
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
    return first_open(
        group, settings, attempt, [*_paths(group, settings, refused, unproven), to_cpu(stock)], stock, reasons
    )

"""Rules that hold for every op: what no HTP op takes, and which encodings the provider folds."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qdqsel.graph import ops
from qdqsel.graph.annotations import READER_COUNTS
from qdqsel.graph.encodings import I8, I16, U8, clamp_bounds, encoding_of, saturates_within
from qdqsel.graph.group import REQUANTIZE, Group
from qdqsel.graph.qdq import before_reshapes
from qdqsel.graph.values import is_float, only_consumer, rank_of, static_shape
from qdqsel.htp import weights
from qdqsel.htp.activations import narrows_second_operand, takes_activation
from qdqsel.htp.kernels import MAX_RANK, TAKE_SIGNED, TENSOR_TYPES
from qdqsel.patterns.dynamism import sets_scales
from qdqsel.policy.decision import FAILS, FLOAT, INTEGER, WRONG
from qdqsel.policy.rule import DEGRADE, DISSOLVE, LEAVE, REENCODE, Condition, Rule

_T = ir.DataType
_ANY_RANK = ops.UNARY | ops.BROADCASTING | ops.REDUCTIONS | ops.PER_CHANNEL
_ANY_RANK |= ops.names(
    "ArgMax ArgMin Cast Concat Expand Gather IsNaN LogSoftmax LpNormalization MatMul Slice Softmax Split Tile TopK "
    "Transpose"
)
_RUINED_STEP = 1e20  # no data is this coarse: a float-min mask was calibrated with it
_VIEWS = ops.RESHAPES | {REQUANTIZE}


def is_dynamic(group: Group) -> bool:
    return any(static_shape(port.value) is None for port in group.ports)


def is_dynamic_on_entry(group: Group) -> bool:
    return any(static_shape(port.value) is None for port in group.inputs if port)


def has_odd_type(group: Group) -> bool:
    return any(port.value.dtype not in TENSOR_TYPES for port in group.ports) and group.op not in ("Cast", REQUANTIZE)


def _has_run_time_parameter(group: Group) -> bool:
    slots = (slot for slot, port in enumerate(group.inputs) if port and not port.is_constant)
    return any(ops.is_parameter(group.op, slot) for slot in slots) and group.op not in ("Clip", "CastLike", "Trilu")


def _is_empty(group: Group) -> bool:
    return any(0 in (static_shape(port.value) or ()) for port in group.ports if not port.is_constant)


def _has_wide_constant(group: Group) -> bool:
    arrays = (group.constant(slot) for slot, port in group.data() if port.value.dtype == _T.INT64)
    return any(array is not None and array.size and abs(array.astype(float)).max() > 2**31 for array in arrays)


def _has_int64_end_at_rank_5(group: Group) -> bool:
    """Whether the group meets an int64 port of the model at rank 5. The kernel that converts one stops at 4."""
    values = (port.value for port in group.ports if port.value.dtype == _T.INT64)
    ends = (value for value in values if value.is_graph_input() or value.is_graph_output())
    return any(rank_of(value) == MAX_RANK for value in ends) and group.op not in ("ArgMax", "ArgMin", "TopK")


def _has_ruined_encoding(group: Group) -> bool:
    return group.quantized and any(port.encoding and port.encoding.step > _RUINED_STEP for port in group.ports)


def is_ruined_rounding(node: ir.Node) -> bool:
    """Whether it is a Q or DQ whose step the HTP cannot hold, so that it must follow its op to the CPU."""
    encoding = encoding_of(node) if node.op_type in ops.QDQ else None
    return encoding is not None and encoding.step > _RUINED_STEP


def _above_rank(group: Group) -> bool:
    return any(rank_of(port.value) > MAX_RANK for port in group.ports)


def _view_of_low_rank(group: Group) -> bool:
    return group.op in _VIEWS and rank_of(before_reshapes(group.value(), MAX_RANK)[0]) <= MAX_RANK


def _leaves_model(value: ir.Value) -> bool:
    while (reader := only_consumer(value)) and reader.op_type in ops.QDQ:
        value = reader.outputs[0]
    return value.is_graph_output()


# In order: the first that holds ends the search.
OBSTACLES = (
    Rule("", "dynamic-shape", is_dynamic, then=LEAVE),
    Rule("", "unsupported-type", has_odd_type, then=LEAVE),
    Rule("", "run-time-parameter", _has_run_time_parameter, then=LEAVE),
    Rule("", "decides-a-shape", lambda g: sets_scales(g.node), FLOAT, then=LEAVE),
    Rule("", "empty-tensor", lambda g: _is_empty(g) and g.op != "Concat", FAILS, then=LEAVE),
    Rule("", "load-failure", _has_int64_end_at_rank_5, FAILS, then=LEAVE, detail="an int64 input or output of rank 5"),
    Rule("", "ruined-encoding", _has_ruined_encoding, WRONG, then=LEAVE),
    Rule("", "int64-narrowed", _has_wide_constant, WRONG, then=LEAVE),
)


def rank_rule(group: Group) -> Rule | None:
    if not _above_rank(group):
        return None
    lowered, high_result = Rule("", "rank-above-5", builder="lower_rank"), rank_of(group.result) > MAX_RANK
    if _view_of_low_rank(group) and not (high_result and _leaves_model(group.result)):
        return lowered._replace(then=DISSOLVE) if high_result else lowered
    return lowered if group.op in _ANY_RANK else lowered._replace(then=LEAVE)


def _is_weight(group: Group, slot: int) -> bool:
    return (
        slot > 0 and group.op in ops.WEIGHTED and (group.is_constant(slot) or (slot == 1 and group.op in ops.PRODUCTS))
    )


def _operand_types(group: Group) -> set[np.dtype]:
    """The types of everything but weights and biases."""
    ports = [port for slot, port in group.data() if not _is_weight(group, slot)] + list(filter(None, group.outputs))
    return {port.encoding.dtype for port in ports if port.encoding}


def _has_unreadable_encoding(group: Group) -> bool:
    """Computed at run time, or for activations finer than per tensor, or of a type such as float8."""
    for port in group.ports:
        encoding = port.encoding
        if port.boundary and encoding is None:
            return True
        if encoding and not port.is_constant and not takes_activation(encoding):
            return True
    return False


def _has_float_constant(group: Group) -> bool:
    return any(not port.boundary and is_float(port.value) for _, port in group.data())


def _shares_integers(group: Group) -> bool:
    """One initializer, read through DQs that disagree."""
    for _, port in group.data():
        integers = port.boundary[0].inputs[0] if port.is_constant and port.boundary else None
        if integers is not None and len(integers.uses()) > 1 and _encodings_of(integers) > 1:
            return True
    return False


def _encodings_of(integers: ir.Value) -> int:
    """Remembered, since thousands of nodes may share a weight."""
    uses, counts = integers.uses(), READER_COUNTS.get(integers)
    if counts is None or counts[0] != len(uses):
        readers = (node for node, slot in uses if slot == 0 and node.op_type == ops.DEQUANTIZE)
        READER_COUNTS.set(integers, counts := (len(uses), len(set(map(encoding_of, readers)))))
    return counts[1]


def _has_per_axis_operand(group: Group) -> bool:
    encodings = (port.encoding for slot, port in group.data() if not _is_weight(group, slot))
    return any(encoding and not encoding.per_tensor for encoding in encodings)


def _has_refused_weight(group: Group) -> bool:
    activations, weight = group.encoding(0), group.encoding(1)
    if activations is None or weight is None or not group.is_constant(1):
        return False
    return not weights.takes_weight(group.node, weight, activations.dtype)


def _has_refused_bias(group: Group) -> bool:
    bias = group.encoding(2)
    return bias is not None and group.is_constant(2) and not weights.takes_bias(bias)


def _narrows_operand(group: Group) -> bool:
    first, second = group.encoding(0), group.encoding(1)
    return bool(first and second and not group.is_constant(1) and narrows_second_operand(first, second))


def _has_wide_weight(group: Group) -> bool:
    weight = group.encoding(1)
    return weight is not None and weight.dtype.itemsize > 1


def _moves_and_rescales(group: Group) -> bool:
    source = group.encoding(0)
    return any(port and port.encoding and port.encoding != source for port in group.outputs)


def _has_live_activation(group: Group) -> bool:
    if group.activation is None:
        return False
    bounds, encoding = clamp_bounds(group.activation), group.result_encoding
    return not (bounds and encoding and saturates_within(encoding, bounds))


def _has_several_quantizers(group: Group) -> bool:
    return any(port and len(set(map(encoding_of, port.boundary))) > 1 for port in group.outputs)


def _is_signed(group: Group) -> bool:
    return group.op not in TAKE_SIGNED and any(dtype.kind == "i" for dtype in _operand_types(group))


def _is_signed_beside_unsigned_weight(dtype: np.dtype) -> Condition:
    return lambda g: dtype in _operand_types(g) and (weight := g.encoding(1)) is not None and weight.dtype == U8


def _merges(group: Group) -> bool:
    before, after = group.encoding(0), group.result_encoding
    return before is not None and after is not None and before.dtype == after.dtype and before != after


_WEIGHTED, _PRODUCTS, _MOVERS = map(" ".join, (ops.WEIGHTED, ops.PRODUCTS, ops.MOVERS))

# For quantized groups only.
ENCODINGS = (
    Rule("", "unsupported-encoding", _has_unreadable_encoding, then=DEGRADE, detail="an activation"),
    Rule("", "unsupported-encoding", _has_per_axis_operand, then=REENCODE, detail="a constant"),
    Rule(_WEIGHTED, "unsupported-encoding", _has_refused_weight, then=REENCODE, detail="the weight"),
    Rule(_WEIGHTED, "unsupported-encoding", _has_refused_bias, FLOAT, then=REENCODE, detail="the bias"),
    Rule("MatMul", "narrowed-operand", _narrows_operand, INTEGER, then=REENCODE),
    Rule("Gemm", "narrowed-operand", _narrows_operand),
    Rule("", "live-activation", _has_live_activation, then=REENCODE),
    Rule("", "shared-initializer", _shares_integers, WRONG, then=REENCODE),
    Rule("", "float-constant", _has_float_constant, FLOAT, then=REENCODE),
    Rule("", "mixed-types", lambda g: len(_operand_types(g)) > 1, FLOAT, then=REENCODE),
    Rule("", "several-quantizers", _has_several_quantizers, FLOAT, then=REENCODE),
    Rule("", "signed-activation", _is_signed, WRONG, then=REENCODE),
    Rule(
        _PRODUCTS,
        "signed-activation",
        _is_signed_beside_unsigned_weight(I8),
        FLOAT,
        then=REENCODE,
        detail="int8, by uint8 weights",
    ),
    Rule(
        _PRODUCTS,
        "signed-activation",
        _is_signed_beside_unsigned_weight(I16),
        then=REENCODE,
        detail="int16, by uint8 weights",
    ),
    Rule(
        "Tile DepthToSpace SpaceToDepth",
        "signed-activation",
        lambda g: I16 in _operand_types(g),
        then=REENCODE,
        detail="int16",
    ),
    Rule(_MOVERS, "moved-rescale", _moves_and_rescales, WRONG, then=REENCODE),
    Rule(
        _PRODUCTS,
        "unsupported-encoding",
        _has_wide_weight,
        then=REENCODE,
        on=lambda chip: not chip.wide_products,
        detail="the weight, which has 16 bits on a chip before v73",
    ),
)
# For a DQ that a Q reads.
MERGED_RESCALE = Rule("", "merged-rescale", _merges, INTEGER, "rescale", then=REENCODE)

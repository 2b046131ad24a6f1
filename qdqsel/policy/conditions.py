"""The conditions of the rules in `policy.operators`. Each is a question put to a group; some answer with a match."""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import U16, Interval, carried_encoding, clamp_bounds, constant, saturates_within, scalar
from qdqsel.graph.group import Group
from qdqsel.graph.lineage import lineage
from qdqsel.graph.ops import CHOOSERS, DEQUANTIZE, INDEX_SLOTS, PLAIN_MOVERS, PRODUCTS, QDQ, QUANTIZE, RESHAPES, names
from qdqsel.graph.ranges import bound, bound_from_graph, known_range
from qdqsel.graph.values import (
    attribute,
    behind,
    is_float,
    made_by,
    only_consumer,
    op_of,
    operand,
    rank_of,
    shape_of,
    static_shape,
)
from qdqsel.graph.windows import windows
from qdqsel.htp import weights
from qdqsel.htp.activations import PREFERRED, is_too_narrow_for_log, is_too_narrow_for_softmax
from qdqsel.htp.kernels import EXP_FLOOR, FP16_MAX, LACKED_TYPES, MAX_RANK, MOST_COMPARISONS, MOST_IN_MASK
from qdqsel.htp.weights import is_rounded_again
from qdqsel.patterns import formulas
from qdqsel.patterns.chains import moved_on
from qdqsel.patterns.masks import mask_slots
from qdqsel.policy.rule import Condition, always

_T = ir.DataType
_SAME_RANGE = 1e-3  # a quarter of the default tolerance, on a range of 1
FLOATS, INTS = (_T.FLOAT, _T.FLOAT16), (_T.INT32, _T.INT64)
_LEAST_FP16 = 2.0**-24


def sets(name: str, default: object = 0) -> Condition:
    """Whether an attribute has another value than its default."""
    return lambda g: g.attribute(name, default) != default


def is_integer(group: Group) -> bool:
    return not is_float(group.value())


def is_dilated(group: Group) -> bool:
    return any(step != 1 for step in group.attribute("dilations", ()))


def is_grouped_or_uneven(group: Group) -> bool:
    uneven = (len(set(group.attribute(name, ()))) > 1 for name in ("strides", "pads"))
    return group.attribute("group", 1) > 1 or any(uneven)


def adds_into_few_rows(group: Group) -> bool:
    *updates, depth = group.shape(1)
    is_sum = group.attribute("reduction") == "add" and is_float(group.value()) and not group.is_constant(1)
    return is_sum and math.prod(updates) * math.prod(group.shape()[:depth]) <= MOST_IN_MASK


def may_be_negative(group: Group) -> bool:
    slot = INDEX_SLOTS[group.op]
    return not group.is_constant(slot) and not formulas.is_non_negative(group.value(slot))


def is_16_bit(group: Group) -> bool:
    return group.precision != "u8"  # a group that is about to be quantized may become either


def has_16_rows(group: Group) -> bool:
    return group.precision == "u16" and math.prod(group.shape()[:-1]) == 16


def has_odd_bias(group: Group) -> bool:
    columns = group.result.shape[1] if group.result.shape else None
    return group.port(2) is not None and group.shape(2) not in ((columns,), (1, columns))


def is_batched_matmul(group: Group) -> bool:
    """Whether an Einsum is a plain batched MatMul, which the provider takes."""
    terms, _, result = group.attribute("equation", "").replace(" ", "").partition("->")
    a, _, b = terms.partition(",")
    return len(a) == len(b) > 1 and a[:-2] == b[:-2] and a[-1] == b[-2] and result == a[:-1] + b[-1]


def casts(sources: tuple[ir.DataType, ...], results: tuple[ir.DataType, ...]) -> Condition:
    return lambda g: g.dtype() in sources and g.result.dtype in results


def feeds_only_casts(group: Group) -> bool:
    return not group.result.is_graph_output() and all(op_of(node) == "Cast" for node in group.result.consumers())


def truncates_into_cast(group: Group) -> bool:
    whole = group.result.dtype in INTS
    return whole and is_float(group.value()) and any(op_of(node) == "Cast" for node in group.result.consumers())


def casts_to_int64(group: Group) -> bool:
    return group.result.dtype == _T.INT64 and group.dtype() not in INTS and not truncates_into_cast(group)


def may_wrap(group: Group) -> bool:
    clip = made_by(group.value(), "Clip")
    safe = group.dtype() == _T.BOOL or (clip and is_integer(group) and clamp_bounds(clip) == (0, 255))
    return group.result.dtype == _T.UINT8 and not safe


def casts_odd_type(group: Group) -> bool:
    usual = (_T.FLOAT, _T.FLOAT16, _T.INT32, _T.INT64, _T.UINT8, _T.BOOL)
    if group.result.dtype in LACKED_TYPES and feeds_only_casts(group):
        return False
    return group.result.dtype not in usual or (group.dtype() not in usual and not made_by(group.value(), "Cast"))


def movers_of_float_ids(group: Group) -> list[ir.Node]:
    """The nodes that move a float about before it is cast, last first. Above 2048, fp16 loses whole numbers."""
    movers: list[ir.Node] = []
    value = group.value()
    if is_float(value) and group.result.dtype in (*INTS, _T.INT16, _T.UINT16):
        while (mover := made_by(value, *PLAIN_MOVERS)) and not made_by(value := operand(mover), DEQUANTIZE):
            movers.append(mover)
    return movers


def quantizes_picked_booleans(group: Group) -> bool:
    picked = group.dtype() == _T.BOOL and made_by(group.value(), "Gather", "GatherElements", "GatherND", "Slice")
    return bool(picked) and any(op_of(reader) == QUANTIZE for reader in group.result.consumers())


def hands_on_its_own_encoding(group: Group) -> bool:
    """The u16 kernel writes its preferred encoding whatever the model says. Only a reader that computes is told."""
    encoding, own = group.result_encoding, PREFERRED[group.op]
    if (
        encoding is None
        or encoding.dtype != U16
        or np.allclose(encoding.interval, own.interval, rtol=0, atol=_SAME_RANGE)
    ):
        return False
    if group.op == "Tanh" and not encoding.zero_point and known_range(group.value()).low < 0:
        return True  # the encoding stands for a Relu
    careless = names("Gather Tile" if encoding.zero_point != own.zero_point else "")
    careless |= RESHAPES if group.op == "HardSigmoid" else set()
    return any(
        node.op_type in careless
        or rank_of(node.outputs[0]) > MAX_RANK
        or (node.op_type == QUANTIZE and node.outputs[0].is_graph_output())
        for node in moved_on(group.result)
    )


def log_is_narrow(group: Group) -> bool:
    encoding = group.result_encoding
    return encoding is not None and is_too_narrow_for_log(encoding)


def clips_a_product(group: Group) -> bool:
    bounds, encoding, source = clamp_bounds(group.node), group.result_encoding, group.value()
    while node := made_by(source, *QDQ, *RESHAPES):
        source = operand(node)
    return bool(bounds and encoding and made_by(source, *PRODUCTS) and not saturates_within(encoding, bounds))


def has_positive_base(group: Group) -> bool:
    base = group.constant(0)
    return base is not None and bool((base > 0).all())


def factors(group: Group, among: Container[int] | None = None) -> int | None:
    """A Pow's exponent, if that many factors can take its place. Any integer but ±1 overflows after 31."""
    count = scalar(group.value(1))
    allowed = among or range(1, 32 if is_integer(group) else 5)  # in reals, more would add up too much rounding
    return int(count) if count is not None and count in allowed and len(group.shape(1)) <= len(group.shape()) else None


def _may_be_negative_zero(group: Group) -> bool:
    """Whether a float Pow's base has a sign. The distance from a mean, as in a norm, is fused with its square."""
    centred = (difference := made_by(group.value(), "Sub")) and made_by(difference.inputs[1], "ReduceMean")
    return not ((centred and scalar(group.value(1)) == 2) or made_by(group.value(), "Abs", "Relu") or is_integer(group))


def squares_negative_zero(group: Group) -> int | None:
    return factors(group, among=[1, 2, 4]) if _may_be_negative_zero(group) else None


def ignores_the_sign(group: Group) -> bool:
    """Whether a Pow gives the same for its base's magnitude, wherever it is defined: no exponent is odd."""
    if (exponent := constant(group.value(1))) is None or squares_negative_zero(group):
        return False
    return _may_be_negative_zero(group) and not (exponent % 2 == 1).any()


def vanishing_floor(group: Group) -> float | None:
    """The constant that keeps a Log's input above zero, if it is too small for fp16."""
    node = made_by(behind(group.value(), PLAIN_MOVERS), "Clip", "Max", "Add")
    floors = map(scalar, node.inputs[:2]) if node else ()
    return next((floor for floor in floors if floor is not None and 0 < floor < _LEAST_FP16), None)


def masks_beyond_fp16(group: Group) -> list[int]:
    return mask_slots(group.node) if mask_slots(group.node, -FP16_MAX) else []


def _pads_with(group: Group) -> float:
    port = group.port(2)
    return (scalar(port.value) or 0) if port and group.attribute("mode", "constant") == "constant" else 0


def pad_value_is_lost(group: Group) -> bool:
    value, encoding = _pads_with(group), group.encoding(0)
    return value != 0 and not (encoding and encoding.interval.low <= value <= encoding.interval.high)


def resize_is_refused(group: Group) -> bool:
    odd_mode = group.attribute("coordinate_transformation_mode") in ("half_pixel_symmetric", "tf_crop_and_resize")
    odd = any(group.attribute(name) for name in ("antialias", "exclude_outside", "axes"))
    same_channels = group.result.shape is not None and group.shape()[:2] == tuple(group.result.shape[:2])
    return odd or odd_mode or not same_channels or len(group.shape()) not in (3, 4, 5)


def resize_is_wrong(group: Group) -> bool:
    ratios = np.divide(shape_of(group.result), group.shape())
    scales = group.constant(2)
    if scales is not None and scales.size == ratios.size and not np.allclose(scales, ratios, rtol=1e-6):
        return True
    coordinates = group.attribute("coordinate_transformation_mode", "half_pixel")
    if group.attribute("mode", "nearest") != "nearest":
        return group.attribute("mode") == "cubic" and group.quantized
    form = (coordinates, group.attribute("nearest_mode", "round_prefer_floor"))
    whole = bool((ratios == np.rint(ratios)).all())
    right = [("asymmetric", "floor"), ("half_pixel", "round_prefer_ceil")]
    return form not in right and not (whole and form == ("half_pixel", "round_prefer_floor"))


def looks_like_gelu(group: Group) -> bool:
    """Whether the provider would take an Erf for a Gelu. It matches the ops around one, and not their constants."""
    shaped = made_by(group.value(), "Div", "Mul") and op_of(only_consumer(group.result)) == "Add"
    return bool(shaped) and not formulas.ends_in_gelu(group.node)


def odd_softmax_factor(group: Group) -> tuple[ir.Value, float] | None:
    """x and the factor, in a Mul that the provider would wrongly fuse into the Softmax after it."""
    softmax, scaled = only_consumer(group.result), formulas.with_number(group.result, "Mul")
    if softmax is None or op_of(softmax) != "Softmax" or scaled is None or math.prod(shape_of(group.result)) == 1:
        return None
    last = attribute(softmax, "axis", -1) in (-1, rank_of(group.result) - 1)
    return scaled if scaled[1] < 0 or not last else None


def normalizes_inner_axes(group: Group) -> bool:
    return group.attribute("axis", -1) not in (-1, len(group.shape()) - 1)


def is_training(group: Group) -> bool:
    flag = group.constant(2) if group.op == "Dropout" else group.attribute("training_mode", 0)
    return bool(flag)


def has_no_axes(group: Group) -> bool:
    return bool(group.attribute("noop_with_empty_axes")) and (group.port(1) is None or not math.prod(group.shape(1)))


def reduces_a_unit_axis(group: Group) -> bool:
    axes, shape = group.constant(1), group.shape()
    sizes = shape if axes is None or not axes.size else [shape[axis] for axis in axes.ravel()]
    faulty = "u8" if group.op in CHOOSERS else "u16"
    return group.precision == faulty and len(sizes) > 1 and 1 in sizes and (faulty == "u16" or len(shape) > 3)


def softmax_is_narrow(group: Group) -> bool:
    encoding = group.encoding(0) if group.precision == "u16" else group.result_encoding
    return encoding is not None and is_too_narrow_for_softmax(encoding)


def drops_last_window(group: Group) -> bool:
    """Whether the last window would start in the padding after the data, and so does not count."""
    return bool(group.attribute("ceil_mode")) and any(
        math.ceil(each.room) > each.number for each in windows(group.node)
    )


def has_partial_window(group: Group) -> bool:
    return bool(group.attribute("ceil_mode")) and any(each.room % 1 for each in windows(group.node))


def minds_padding(group: Group) -> bool:
    return any(group.attribute("pads", ())) or bool(group.attribute("count_include_pad"))


def only_scales_in_u16(group: Group) -> bool:
    filters, inputs, *kernel = group.shape(1)
    one_tap = (filters, inputs, max(kernel)) == (group.attribute("group", 1), 1, 1)
    return one_tap and filters > 1 and group.precision == "u16"


def scales_a_feature_map(group: Group) -> bool:
    """Whether a float batch norm works on a deep image, and no Conv before it can take it over."""
    shape, x = group.shape(), group.value()
    folds = made_by(x, "Conv", "ConvTranspose") and only_consumer(x)
    is_deep_image = len(shape) == 4 and shape[1] >= 32 and min(shape[2:]) > 1
    return is_deep_image and not (group.quantized or folds) and all(map(group.is_constant, range(1, 5)))


def narrower_inputs(group: Group) -> dict[int, Interval]:
    """By slot, the ranges that end inside the result's."""
    result = group.result_encoding
    if result is None or lineage(group.node).generated:  # our own Concat has its clamps already
        return {}
    spans = {slot: port.encoding.interval for slot, port in group.data() if port.encoding and not port.is_constant}
    return {slot: span for slot, span in spans.items() if not saturates_within(result, span)}


def is_depthwise_strided_and_dilated(group: Group) -> bool:
    depthwise = group.shape(1)[:2] == (group.attribute("group", 1), 1)
    return depthwise and is_dilated(group) and max(group.attribute("strides", [1])) > 1


def fills_first_of_5_axes(group: Group) -> bool:
    shape = shape_of(group.result)
    return len(shape) == MAX_RANK and shape[0] > 1 and group.attribute("axis", 0) % len(group.shape()) == 0


def at_rank_5(when: Condition = always) -> Condition:
    return lambda g: any(rank_of(port.value) == MAX_RANK for port in g.ports) and when(g)


def rounds_weights_again(group: Group) -> bool:
    activations, weight = group.encoding(0), group.encoding(1)
    widens = group.is_constant(1) and weights.gains_by_wide(group.node)
    return bool(activations and weight and widens and is_rounded_again(weight, activations.dtype))


def rescale_bounds(group: Group) -> Interval | None:
    """What a Mul by 1 confines its input to, if its encoding is narrower than the one before."""
    before, after = group.encoding(0), group.result_encoding
    if before is None or after is None or scalar(group.value(1)) != 1 or group.shape(1):
        return None
    return None if saturates_within(before, after.interval) else after.interval


def is_computed_in_float(group: Group) -> bool:
    return not group.quantized and group.dtype() == _T.FLOAT and not group.value().is_graph_input()


def follows_float_conv(group: Group) -> bool:
    return is_computed_in_float(group) and made_by(group.value(), "Conv") is not None


def reduces(*kinds: str) -> Condition:
    return lambda g: g.attribute("reduction", "none") in kinds


def is_small_depthwise_at_stride_2(group: Group) -> bool:
    channels, (filters, inputs, *kernel) = group.attribute("group", 1), group.shape(1)
    depthwise = channels <= 4 and (filters, inputs) == (channels, 1) and list(group.attribute("strides", ())) == [2, 2]
    tiny = group.precision == "u8" and channels > 1 and max(kernel) <= 2
    return depthwise and group.quantized and (tiny or max(kernel) >= 8)


def is_depthwise_off_zero_at_stride_2(group: Group) -> bool:
    """Unless the input's zero point is 0, the u16 kernel wraps around in some channels, and is off at the left edge."""
    channels, (filters, inputs, *kernel), x = group.attribute("group", 1), group.shape(1), group.encoding(0)
    depthwise = (filters, inputs) == (channels, 1) and channels > 1 and max(kernel) > 2
    strided = list(group.attribute("strides", ())) == [2, 2]
    return bool(depthwise and strided and x and x.dtype == U16 and x.zero_point.any())


def is_short_beside_its_dilated_padding(group: Group) -> bool:
    *_, last = axes = windows(group.node)
    is_signal = group.attribute("group", 1) == 1 and all(each.size == 1 for each in axes[:-1])
    return is_signal and last.dilation > 1 and last.size % 32 > 0 and last.size <= 8 * max(last.before, last.after)


def is_depthwise_with_output_padding(group: Group) -> bool:
    channels = group.attribute("group", 1)
    return channels > 1 and group.shape(1)[:2] == (channels, 1) and any(group.attribute("output_padding", ()))


def leaks_after_stride_and_dilation(group: Group) -> bool:
    strided = group.precision == "u16" and is_dilated(group) and max(group.attribute("strides", [1])) > 1
    values = (value for node in moved_on(group.result) for value in node.outputs)
    return strided and any(op_of(reader) == "LeakyRelu" for value in values for reader in value.consumers())


def has_window_wider_than_its_input(group: Group) -> bool:
    counts_padding = group.attribute("count_include_pad")
    return (
        group.precision == "u8" and not counts_padding and any(each.kernel > each.size for each in windows(group.node))
    )


def averages_padding_wrongly(group: Group) -> bool:
    channels, axes = group.shape()[1], windows(group.node)
    if not any(each.before or each.after for each in axes):
        return False
    return len(axes) == 1 or channels == 1 if group.attribute("count_include_pad") else channels < 32


def u16_silu_input(group: Group) -> ir.Value | None:
    """x, if the group is the Mul of x · sigmoid(x)."""
    return formulas.silu_input(group.node) if group.precision == "u16" and len(group.shape()) > 2 else None


def silu_in_short_tiles(group: Group) -> ir.Value | None:
    """x, if a SiLU's tiles are short.

    After a Conv, the HTP takes its last two axes for rows and columns. Otherwise it may take the two before the last.
    """
    if (x := u16_silu_input(group)) is None:
        return None
    shape = shape_of(x)
    after_conv = len(shape) == 4 and made_by(behind(x, QDQ), "Conv")
    if after_conv and 12 < shape[2] <= 16 and shape[3] > 8:
        return None
    layouts = [shape[-2:]] if after_conv else [shape[-3:-1], *[shape[-2:]] * (len(shape) > 3)]
    return x if any(rows > 8 and (rows <= 20 or columns <= 8) for rows, columns in layouts) else None


def may_be_far_below_zero(group: Group) -> bool:
    return bound_from_graph(group.value()).low < EXP_FLOOR


def may_spread_widely(group: Group) -> bool:
    low, high = bound_from_graph(group.value())
    return low - high <= 2 * EXP_FLOOR


def encoding_to_saturate_at(group: Group) -> Interval | None:
    """The range of the result's encoding, if the op can give values beyond it."""
    encoding, reach = group.result_encoding, bound(group.node, [known_range(group.value())])
    if encoding is None:
        return None
    low, high = encoding.interval
    return encoding.interval if reach.low < low - 2 * encoding.step or reach.high > high + 2 * encoding.step else None


def is_plain_attention(group: Group) -> bool:
    """Whether it is in float32, with a whole mask, and with no output of its scores, no lengths and no window."""
    usual = {"is_causal", "kv_num_heads", "q_num_heads", "scale", "softcap", "softmax_precision"}
    keys = group.shape(1)[-2] + (group.shape(4)[2] if group.port(4) else 0)
    whole_mask = group.port(3) is None or (group.shape(3)[-1] == keys and group.dtype(3) in (_T.BOOL, _T.FLOAT))
    plain = usual.issuperset(group.node.attributes) and not group.port(6) and not group.has_output(3)
    return plain and whole_mask and group.dtype() == _T.FLOAT


def spans_less_than_one(group: Group) -> bool:
    encoding = group.result_encoding
    return encoding is not None and encoding.interval.high - encoding.interval.low < 1


def overwrites_few_rows(group: Group) -> bool:
    *lists, depth = group.shape(1)
    plain = not group.is_constant(1) and group.attribute("reduction", "none") == "none"
    return plain and math.prod(group.shape()[:depth]) * math.prod(lists) <= MOST_COMPARISONS


def has_only_a_finely_scaled_weight(group: Group) -> bool:
    weights = (port.value for _, port in group.data() if port.is_constant and made_by(port.value, DEQUANTIZE))
    return any((encoding := carried_encoding(weight)) and not encoding.per_tensor for weight in weights)


def is_reshaped_there_and_back(group: Group) -> bool:
    before, after = made_by(group.value(), "Reshape"), only_consumer(group.result)
    if not (before and after and after.op_type == "Reshape" and len(group.shape()) == len(group.shape(1)) == 2):
        return False
    shape = static_shape(operand(before)) or ()
    return len(shape) > 2 and shape == static_shape(after.outputs[0]) and shape[-1] != group.shape()[-1]


def has_spoilt_wide_weights(group: Group) -> bool:
    weight = group.encoding(1)
    return weight is not None and weight.dtype.itemsize == 2 and weights.spoils_wide(group.node)

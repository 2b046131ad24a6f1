"""What the provider does with each op, and our answer. docs/operators.md is generated from these tables."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qdqsel.graph import patterns
from qdqsel.graph.encodings import U16, clamp_bounds, saturates_within, scalar
from qdqsel.graph.group import Group
from qdqsel.graph.ops import (
    BROADCASTING,
    CHOOSERS,
    INDEX_SLOTS,
    MAX_RANK,
    MOVERS,
    ORDERINGS,
    PRODUCTS,
    QDQ,
    QUANTIZE,
    REDUCTIONS,
    RESHAPES,
    names,
)
from qdqsel.graph.qdq import LOG_SPAN, PREFERRED, SOFTMAX_SPAN
from qdqsel.graph.ranges import known_range
from qdqsel.graph.values import attribute, is_float, made_by, only_consumer, op_of, operand, rank_of, shape_of
from qdqsel.graph.weights import is_rounded_again, takes_wide
from qdqsel.policy.decision import FAILS, FLOAT, INTEGER, WRONG
from qdqsel.policy.rule import (
    DEGRADE,
    DISSOLVE,
    LEAVE,
    QUANTIZED,
    REENCODE,
    UNQUANTIZED,
    Rule,
    Test,
    always,
    on_request,
)

_T = ir.DataType
FP16_MAX = 65504.0

# The provider takes these, except where a rule says otherwise.
SUPPORTED = (MOVERS | ORDERINGS) | names(
    "Abs Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos "
    "CumSum Div Elu Equal Exp Floor Gelu Gemm GlobalAveragePool GridSample GroupNormalization HardSigmoid HardSwish "
    "InstanceNormalization IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul Max "
    "Mean Min Mish Mod Mul Neg Not OneHot Or PRelu Pow RMSNormalization Reciprocal ReduceL2 ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceSum Relu Resize RoiAlign Round ScatterElements ScatterND Selu Sigmoid Sign Sin Softmax "
    "Softplus Sqrt Sub Sum Tan Tanh ThresholdedRelu TopK Where Xor"
)
# ONNX defines these by a function body in ops that are supported or patched.
BY_FUNCTION_BODY = names("AffineGrid Attention CenterCropPad MeanVarianceNormalization RotaryEmbedding SwiGLU Swish")
_NARROW = (_T.INT8, _T.INT16, _T.UINT16, _T.DOUBLE)


def _set(name: str, default: object = 0) -> Test:
    """Whether an attribute has another value than its default."""
    return lambda g: g.attribute(name, default) != default


def _is_integer(group: Group) -> bool:
    return not is_float(group.value())


def _dilated(group: Group) -> bool:
    return any(step != 1 for step in group.attribute("dilations", ()))


def _is_grouped_or_uneven(group: Group) -> bool:
    uneven = (len(set(group.attribute(name, ()))) > 1 for name in ("strides", "pads"))
    return group.attribute("group", 1) > 1 or any(uneven)


def _may_be_negative(group: Group) -> bool:
    slot = INDEX_SLOTS[group.op]
    return not group.is_constant(slot) and not patterns.is_non_negative(group.value(slot))


def _is_16_bit(group: Group) -> bool:
    return group.precision != "u8"  # a group that is about to be quantized may become either


def _has_16_rows(group: Group) -> bool:
    return group.precision == "u16" and math.prod(group.shape()[:-1]) == 16


def _odd_gemm_bias(group: Group) -> bool:
    columns = group.result.shape[1] if group.result.shape else None
    return group.port(2) is not None and group.shape(2) not in ((columns,), (1, columns))


def _simple_einsum(group: Group) -> bool:
    """The provider takes an Einsum that is a plain batched MatMul."""
    terms, _, result = group.attribute("equation", "").replace(" ", "").partition("->")
    a, _, b = terms.partition(",")
    return len(a) == len(b) > 1 and a[:-2] == b[:-2] and a[-1] == b[-2] and result == a[:-1] + b[-1]


def _casts(sources: tuple[ir.DataType, ...], results: tuple[ir.DataType, ...]) -> Test:
    return lambda g: g.dtype() in sources and g.result.dtype in results


def _feeds_only_casts(group: Group) -> bool:
    return not group.result.is_graph_output() and all(op_of(node) == "Cast" for node in group.result.consumers())


def _truncates_into_cast(group: Group) -> bool:
    whole = group.result.dtype in (_T.INT32, _T.INT64)
    return whole and is_float(group.value()) and any(op_of(node) == "Cast" for node in group.result.consumers())


def _casts_to_int64(group: Group) -> bool:
    return group.result.dtype == _T.INT64 and group.dtype() not in _INTS and not _truncates_into_cast(group)


def _may_wrap(group: Group) -> bool:
    clip = made_by(group.value(), "Clip")
    safe = group.dtype() == _T.BOOL or (clip and _is_integer(group) and clamp_bounds(clip) == (0, 255))
    return group.result.dtype == _T.UINT8 and not safe


def _casts_odd_type(group: Group) -> bool:
    usual = (_T.FLOAT, _T.FLOAT16, _T.INT32, _T.INT64, _T.UINT8, _T.BOOL)
    if group.result.dtype in _NARROW and _feeds_only_casts(group):
        return False
    return group.result.dtype not in usual or (group.dtype() not in usual and not made_by(group.value(), "Cast"))


def _moves_ids_in_float(group: Group) -> bool:
    """Whole numbers above 2048 do not survive being moved about in fp16."""
    mover = made_by(group.value(), *patterns.PLAIN_MOVERS)
    return mover is not None and is_float(group.value()) and group.result.dtype in (_T.INT32, _T.INT64)


def _quantizes_picked_booleans(group: Group) -> bool:
    picked = group.dtype() == _T.BOOL and made_by(group.value(), "Gather", "GatherElements", "GatherND", "Slice")
    return bool(picked) and any(op_of(reader) == QUANTIZE for reader in group.result.consumers())


def _hands_on_its_own_encoding(group: Group) -> bool:
    """The u16 kernel writes its preferred encoding whatever the model says. Only a reader that computes is told."""
    encoding, own = group.result_encoding, PREFERRED[group.op]
    if encoding is None or encoding.dtype != U16 or np.allclose(encoding.interval, own.interval, rtol=0, atol=1e-3):
        return False
    if group.op == "Tanh" and not encoding.zero_point and known_range(group.value()).low < 0:
        return True  # the encoding stands for a Relu
    careless = names("Gather Tile" if encoding.zero_point != own.zero_point else "")
    careless |= RESHAPES if group.op == "HardSigmoid" else set()
    return any(
        node.op_type in careless
        or rank_of(node.outputs[0]) > MAX_RANK
        or (node.op_type == QUANTIZE and node.outputs[0].is_graph_output())
        for node in patterns.moved_on(group.result)
    )


def _log_is_narrow(group: Group) -> bool:
    encoding = group.result_encoding
    return encoding is not None and encoding.dtype == U16 and encoding.step * 65535 < LOG_SPAN


def _clips_a_product(group: Group) -> bool:
    bounds, encoding, source = clamp_bounds(group.node), group.result_encoding, group.value()
    while node := made_by(source, *QDQ, *RESHAPES):
        source = operand(node)
    return bool(bounds and encoding and made_by(source, *PRODUCTS) and not saturates_within(encoding, bounds))


def _has_positive_base(group: Group) -> bool:
    base = group.constant(0)
    return base is not None and bool((base > 0).all()) and is_float(group.value(1))


def _pads_with(group: Group) -> float:
    port = group.port(2)
    return (scalar(port.value) or 0) if port and group.attribute("mode", "constant") == "constant" else 0


def _pad_value_is_lost(group: Group) -> bool:
    value, encoding = _pads_with(group), group.encoding(0)
    return value != 0 and not (encoding and encoding.interval.low <= value <= encoding.interval.high)


def _resize_is_refused(group: Group) -> bool:
    odd_mode = group.attribute("coordinate_transformation_mode") in ("half_pixel_symmetric", "tf_crop_and_resize")
    odd = any(group.attribute(name) for name in ("antialias", "exclude_outside", "axes"))
    same_channels = group.result.shape is not None and group.shape()[:2] == tuple(group.result.shape[:2])
    return odd or odd_mode or not same_channels or len(group.shape()) not in (3, 4)


def _resize_is_wrong(group: Group) -> bool:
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


def _looks_like_gelu(group: Group) -> bool:
    """The provider matches the ops around an Erf, and never reads their constants."""
    shaped = made_by(group.value(), "Div", "Mul") and op_of(only_consumer(group.result)) == "Add"
    return bool(shaped) and not patterns.ends_in_gelu(group.node)


def _scales_softmax_oddly(group: Group) -> bool:
    softmax = only_consumer(group.result)
    if softmax is None or op_of(softmax) != "Softmax":
        return False
    factors = [factor for port in group.inputs if port and (factor := scalar(port.value)) is not None]
    last = attribute(softmax, "axis", -1) in (-1, rank_of(group.result) - 1)
    return bool(factors) and math.prod(shape_of(group.result)) > 1 and (factors[0] < 0 or not last)


def _normalizes_inner_axes(group: Group) -> bool:
    return group.attribute("axis", -1) not in (-1, len(group.shape()) - 1)


def _is_training(group: Group) -> bool:
    flag = group.constant(2) if group.op == "Dropout" else group.attribute("training_mode", 0)
    return bool(flag)


def _has_no_axes(group: Group) -> bool:
    return bool(group.attribute("noop_with_empty_axes")) and (group.port(1) is None or not math.prod(group.shape(1)))


def _reduces_a_unit_axis(group: Group) -> bool:
    axes, shape = group.constant(1), group.shape()
    sizes = shape if axes is None or not axes.size else [shape[axis] for axis in axes.ravel()]
    faulty = "u8" if group.op in CHOOSERS else "u16"
    return group.precision == faulty and len(sizes) > 1 and 1 in sizes and (faulty == "u16" or len(shape) > 3)


def _softmax_is_narrow(group: Group) -> bool:
    encoding = group.encoding(0) if group.precision == "u16" else group.result_encoding
    return encoding is not None and encoding.interval.high - encoding.interval.low < SOFTMAX_SPAN


def _windows(group: Group) -> np.ndarray:
    """How many fit along each spatial axis. ceil_mode counts the fraction as one more."""
    spatial = len(group.shape()) - 2
    kernel, pads = np.array(group.attribute("kernel_shape")), np.array(group.attribute("pads", [0] * 2 * spatial))
    room = group.shape()[2:] + pads[:spatial] + pads[spatial:] - (kernel - 1) * group.attribute("dilations", 1) - 1
    return room / group.attribute("strides", 1) + 1


def _drops_last_window(group: Group) -> bool:
    """A window that would start in the padding after the data does not count."""
    return bool(group.attribute("ceil_mode") and (np.ceil(_windows(group)) > shape_of(group.result)[2:]).any())


def _has_partial_window(group: Group) -> bool:
    return bool(group.attribute("ceil_mode") and (_windows(group) % 1).any())


def _minds_padding(group: Group) -> bool:
    return any(group.attribute("pads", ())) or bool(group.attribute("count_include_pad"))


def _is_depthwise_strided_and_dilated(group: Group) -> bool:
    depthwise = group.shape(1)[:2] == (group.attribute("group", 1), 1)
    return depthwise and _dilated(group) and max(group.attribute("strides", [1])) > 1


def _at_rank_5(when: Test = always) -> Test:
    return lambda g: any(rank_of(port.value) == MAX_RANK for port in g.ports) and when(g)


def _rounds_weights_again(group: Group) -> bool:
    activations, weight = group.encoding(0), group.encoding(1)
    widens = group.is_constant(1) and takes_wide(group.node)
    return bool(activations and weight and widens and is_rounded_again(weight, activations.dtype))


def _is_saturating_rescale(group: Group) -> bool:
    before, after = group.encoding(0), group.result_encoding
    if before is None or after is None or scalar(group.value(1)) != 1 or group.shape(1):
        return False
    return not saturates_within(before, after.interval)


def _is_computed_in_float(group: Group) -> bool:
    return not group.quantized and group.dtype() == _T.FLOAT and not group.value().is_graph_input()


def _reduces(*kinds: str) -> Test:
    return lambda g: g.attribute("reduction", "none") in kinds


_FORM, _WRONG, _LOAD = "unsupported-form", "miscomputed", "load-failure"
_STOP_AT_RANK_4 = (
    "ArgMax ArgMin Atan BatchNormalization Ceil Cos Elu Floor GlobalMaxPool HardSwish InstanceNormalization Log "
    "LogSoftmax LpNormalization Neg Round Sign Sin Softplus Sqrt Tan Tanh TopK"
)
_RESHAPED_FREELY = names("Concat Expand Gather Slice Softmax Split Tile")
_FLOATS, _INTS = (_T.FLOAT, _T.FLOAT16), (_T.INT32, _T.INT64)

# For one op, the first row that holds says what is done. Every row that holds gives its reason.
# fmt: off
RULES = (
    # Matrix products
    Rule("Gemm", _FORM, lambda g: g.attribute("alpha", 1) != 1 or g.attribute("beta", 1) != 1, detail="alpha or beta"),
    Rule("Gemm", _FORM, _odd_gemm_bias, detail="a bias that is not one row"),
    Rule("Gemm", "float-kernel", lambda g: g.port(2) and not g.is_constant(2), FLOAT, scope=QUANTIZED),
    Rule("Gemm MatMul Einsum", "unsupported-type", _is_integer, then=LEAVE),
    Rule("Einsum", "unsupported-op", lambda g: g.quantized or not _simple_einsum(g)),
    Rule("Einsum", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ConvTranspose", _FORM, _dilated, detail="dilations"),
    Rule("ConvTranspose", _WRONG, _at_rank_5(_is_grouped_or_uneven), WRONG, "as_convolution",
         detail="in 3-D, groups, or strides or pads that differ by axis"),
    Rule("Conv", _LOAD, _at_rank_5(_dilated), FAILS, detail="dilations in 3-D"),
    Rule("Conv", _LOAD, _is_depthwise_strided_and_dilated, FAILS, detail="it is depthwise, strided and dilated"),
    # Rounding and integers
    Rule("Floor Ceil Round", "float-only", on_request, then=DEGRADE, scope=QUANTIZED),
    Rule("Floor Ceil Round", "unsupported-op", on_request),
    Rule("Mod", "float-only", then=DEGRADE, scope=QUANTIZED),
    Rule("Mod", _FORM, _set("fmod"), detail="fmod=1"),
    Rule("Mod", _WRONG, stock=WRONG, detail="it divides in fp16"),
    Rule("Cast", _FORM, lambda g: g.result.dtype in _NARROW and _feeds_only_casts(g), detail="a type that it lacks"),
    Rule("Cast", "unsupported-type", _casts_odd_type, then=LEAVE),
    Rule("Cast", _WRONG, _truncates_into_cast, WRONG, detail="two casts in a row are merged, and no longer truncate"),
    Rule("Cast", _WRONG, _casts((_T.UINT8,), _FLOATS), WRONG, detail="uint8 is read as if it were quantized"),
    Rule("Cast", _WRONG, _may_wrap, WRONG, detail="uint8 saturates or rounds, where ONNX wraps and truncates"),
    Rule("Cast", _WRONG, _casts(_INTS, (_T.BOOL,)), WRONG, detail="only the low byte is tested"),
    Rule("Cast", _WRONG, _moves_ids_in_float, WRONG, detail="its input is moved about in fp16 first"),
    Rule("Cast", _FORM, _casts_to_int64, detail="a cast to int64"),
    Rule("Cast", _LOAD, _quantizes_picked_booleans, FAILS, "zero_or_one",
         detail="gathered or sliced booleans are quantized"),
    Rule("CastLike", "unsupported-op"),
    Rule("Neg Sign Pow Relu", _FORM, _is_integer, detail="integer input"),
    Rule("Transpose", _FORM, lambda g: g.dtype() == _T.INT64, detail="int64 input"),
    Rule("Equal", _FORM, lambda g: g.dtype() == _T.BOOL, detail="boolean input"),
    # Indexing
    Rule("ScatterND", _FORM, _reduces("min", "max"), detail="a min or max reduction"),
    Rule("ScatterND", "float-kernel", lambda g: g.is_constant(1), FLOAT, scope=QUANTIZED),
    Rule("ScatterND", "negative-indices", _may_be_negative, WRONG),
    Rule("ScatterND", "float-only", lambda g: not g.is_constant(1), FLOAT, DEGRADE, QUANTIZED),
    Rule("TopK Tan IsNaN RoiAlign", "float-only", stock=FLOAT, then=DEGRADE, scope=QUANTIZED),
    Rule("ScatterElements", _FORM, _set("reduction", "none"), detail="a reduction"),
    Rule("ScatterElements", _WRONG, stock=WRONG, scope=QUANTIZED, detail="updates keep their own encoding"),
    Rule("Gather GatherElements GatherND ScatterElements OneHot", "negative-indices", _may_be_negative, WRONG),
    Rule("GatherElements GatherND", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ArgMax ArgMin", _FORM, _set("select_last_index"), detail="select_last_index"),
    Rule("Trilu Hardmax ReverseSequence", "unsupported-op"),
    # Layout
    Rule("Pad", _WRONG, lambda g: g.attribute("mode") == "edge", WRONG, scope=UNQUANTIZED, detail="edge mode"),
    Rule("Pad", _WRONG, _pad_value_is_lost, WRONG, scope=QUANTIZED, detail="a value outside the input's range"),
    Rule("Pad", _FORM, lambda g: g.attribute("mode") == "wrap" or g.port(3), detail="wrap mode, or axes"),
    Rule("Split", "float-kernel", lambda g: None in g.outputs, FLOAT, scope=QUANTIZED),
    Rule("Concat", "empty-tensor", lambda g: any(0 in g.shape(slot) for slot, _ in g.data()), FAILS),
    Rule("Dropout BatchNormalization", _FORM, _is_training, then=LEAVE, detail="training mode"),
    Rule("Dropout", "unsupported-op", lambda g: not g.quantized),
    Rule("Dropout", "constant-folded", stock=INTEGER),
    # Sampling and pooling
    Rule("Resize", _FORM, _resize_is_refused, detail="antialiasing, cropping, or other axes than the spatial ones"),
    Rule("Resize", _WRONG, _resize_is_wrong, WRONG, detail="it picks other source pixels in this mode"),
    Rule("Resize", "float-kernel", lambda g: len(g.shape()) == 3 and g.attribute("mode") == "linear", FLOAT,
         scope=QUANTIZED),
    Rule("GridSample", _FORM, lambda g: g.attribute("mode") == "cubic", detail="cubic mode"),
    Rule("GridSample", _LOAD, lambda g: len(g.shape()) != 4, FAILS, detail="it is not 4-D"),
    Rule("MaxPool AveragePool LpPool", _FORM, _dilated, detail="dilations"),
    Rule("MaxPool LpPool", _WRONG, _drops_last_window, WRONG, detail="ceil_mode gives a window too many"),
    Rule("AveragePool", _WRONG, _has_partial_window, WRONG, detail="ceil_mode leaves a partial window"),
    Rule("AveragePool", _WRONG, _at_rank_5(_minds_padding), WRONG, detail="padding in 3-D"),
    Rule("MaxPool", _FORM, lambda g: g.has_output(1) or len(g.shape()) == 5, detail="indices, or three spatial axes"),
    Rule("LpPool", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("LpPool LpNormalization", _FORM, _set("p", 2), detail="p other than 2"),
    Rule("GlobalLpPool", "unsupported-op"),
    # Elementwise functions
    Rule("Erf", "spelled-out", lambda g: patterns.ends_in_gelu(g.node), FLOAT, DISSOLVE, detail="a Gelu"),
    Rule("Mul", "spelled-out", lambda g: patterns.gelu_input(g.result), FLOAT, "fuse_gelu", detail="a Gelu"),
    Rule("Erf", "false-fusion", _looks_like_gelu, WRONG, detail="what looks like a Gelu"),
    Rule("Erf", "unsupported-op", lambda g: not (_looks_like_gelu(g) or patterns.ends_in_gelu(g.node))),
    Rule("Acos Acosh Asinh Atanh Sinh Cosh Celu Softsign Shrink", "unsupported-op"),
    Rule("Asin", "unsupported-op", scope=UNQUANTIZED),
    Rule("Selu Sum Mean", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("Max Min", "float-kernel", lambda g: len(g.inputs) != 2, FLOAT),
    Rule("ThresholdedRelu", _WRONG, stock=WRONG, scope=QUANTIZED, detail="the threshold is applied in fp16"),
    Rule("Softplus", _WRONG, _is_16_bit, WRONG, detail="its approximation is off by 0.6% or more"),
    Rule("Tanh", _WRONG, _has_16_rows, WRONG, detail="in u16, a tensor of exactly 16 rows comes out as noise"),
    Rule("Sigmoid Tanh HardSigmoid", _WRONG, _hands_on_its_own_encoding, WRONG, "preferred_encoding",
         detail="in u16, its integers are handed on in another encoding than the model's"),
    Rule("Mish", _WRONG, stock=WRONG, detail="its approximation is off by 1%"),
    Rule("PRelu", _LOAD, lambda g: _is_16_bit(g) and math.prod(g.shape(1)) > 1, FAILS, scope=QUANTIZED,
         detail="a 16-bit slope per channel"),
    Rule("Clip", _FORM, lambda g: clamp_bounds(g.node) is None, detail="run-time bounds"),
    Rule("Clip", _WRONG, _clips_a_product, WRONG, detail="after a Conv or Gemm, its bounds are dropped"),
    Rule("Log", _WRONG, _log_is_narrow, WRONG, REENCODE, detail="u16 with an output range under 4 gives a constant"),
    Rule("Reciprocal", _WRONG, stock=WRONG, scope=QUANTIZED, detail="small inputs saturate"),
    Rule("Pow", _WRONG, _has_positive_base, WRONG, scope=QUANTIZED, detail="a constant base"),
    Rule("Pow", _WRONG, lambda g: g.precision == "u16" and scalar(g.value(1)) == 3, WRONG,
         detail="in u16, a cube is off by up to 10%"),
    Rule("Pow", _FORM, lambda g: not is_float(g.value(1)), detail="an integer exponent"),
    # Softmax
    Rule("Add Mul Where", "extreme-mask", lambda g: patterns.mask_slots(g.node), WRONG, "tame_mask", QUANTIZED),
    Rule("Add Mul Where", "extreme-mask", lambda g: patterns.mask_slots(g.node, -FP16_MAX), WRONG, "tame_mask"),
    Rule("Mul", "false-fusion", _scales_softmax_oddly, WRONG, "spread_factor", UNQUANTIZED,
         "a negative factor, or one before an inner axis, into Softmax"),
    Rule("Softmax", _WRONG, _softmax_is_narrow, WRONG, "wide_softmax", QUANTIZED,
         "a u16 input or a u8 output is encoded over less than 0.25"),
    Rule("LogSoftmax", "unsupported-op", on_request),
    # Reductions and norms
    Rule("ReduceSum ReduceMean ReduceMax ReduceMin", _FORM, _has_no_axes, then="identity", detail="no axes"),
    Rule("ReduceSum ReduceMean", _WRONG, _reduces_a_unit_axis, WRONG, detail="in u16, several axes with one of size 1"),
    Rule("ReduceMax ReduceMin", _WRONG, _reduces_a_unit_axis, WRONG, detail="in u8, several axes with one of size 1"),
    Rule("ReduceProd ReduceL1 ReduceSumSquare ReduceLogSum", "unsupported-op"),
    Rule("ReduceL2", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ReduceLogSumExp", "unsupported-op", scope=QUANTIZED),
    Rule("ReduceL2 ReduceLogSumExp", "fp16-overflow", stock=WRONG, scope=UNQUANTIZED, detail="The sum"),
    Rule("CumSum", _FORM, lambda g: g.attribute("reverse") or g.attribute("exclusive"), detail="reverse or exclusive"),
    Rule("CumSum", _WRONG, stock=WRONG, scope=QUANTIZED, detail="the zero point is summed too"),
    Rule("Div Mul", "fp16-overflow", lambda g: patterns.spelled_out_norm(g.node), WRONG, "fuse_norm",
         detail="The variance in a spelled-out norm"),
    Rule("LayerNormalization RMSNormalization", _FORM, _normalizes_inner_axes, detail="more than the last axis"),
    Rule("LayerNormalization", _FORM, lambda g: g.has_output(1) or g.has_output(2), detail="its extra outputs"),
    Rule("BatchNormalization", "spelled-out", lambda g: not g.quantized, FLOAT, scope=QUANTIZED,
         detail="a scale and shift"),
    Rule("BatchNormalization", _WRONG, lambda g: g.quantized, WRONG, detail="its parameters are encoded wrongly"),
    Rule("GroupNormalization", _LOAD, stock=FAILS, scope=QUANTIZED, detail="it is quantized"),
    Rule("GroupNormalization", _WRONG, lambda g: len(g.shape()) == 3 and g.shape()[0] > 1, WRONG, scope=UNQUANTIZED,
         detail="a batch at rank 3"),
    Rule("LRN", _LOAD, _is_16_bit, FAILS, scope=QUANTIZED, detail="it is 16-bit"),
    # Kernels that stop at rank 4
    Rule(_STOP_AT_RANK_4, _FORM, _at_rank_5(), then="lower_rank", detail="rank 5"),
    Rule("HardSigmoid Max Min", _FORM, _at_rank_5(), then="lower_rank", scope=UNQUANTIZED, detail="rank 5"),
    Rule("Gelu", _FORM, _at_rank_5(), then="lower_rank", scope=QUANTIZED, detail="rank 5"),
    Rule("MatMul", _FORM, _at_rank_5(lambda g: len(g.shape(1)) <= 2), then="lower_rank", detail="rank 5 by a matrix"),
    Rule("Gather", _LOAD, _at_rank_5(lambda g: g.attribute("axis", 0) in (0, -5)), FAILS, "lower_rank",
         detail="the first of 5 axes"),
    Rule("Pad", _LOAD, _at_rank_5(_set("mode", "constant")), FAILS, detail="rank 5, other than with a constant"),
    Rule("CumSum GatherElements GroupNormalization LayerNormalization LpPool RMSNormalization ScatterElements Selu",
         _FORM, _at_rank_5(), detail="rank 5"),
    # Defined by ONNX in other ops
    Rule(" ".join(sorted(BY_FUNCTION_BODY)), "unsupported-op", then="function_body"),
)
# fmt: on

# Faults that are too small to be found in one group, or too erratic for a rule. They are mended once a gate has failed.
REFINEMENTS = (
    Rule(" ".join(sorted(BROADCASTING | REDUCTIONS | _RESHAPED_FREELY)), "rank-5", _at_rank_5(), INTEGER, "lower_rank"),
    Rule(" ".join(sorted(PRODUCTS)), "weights-rounded-again", _rounds_weights_again, INTEGER, REENCODE),
    Rule("Mul", "lost-saturation", _is_saturating_rescale, INTEGER, "clamping_rescale"),
    Rule("Sigmoid Tanh", "coarse-activation", _is_computed_in_float, FLOAT, "through_u16"),
)

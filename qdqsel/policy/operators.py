"""What the provider does with each op, and our answer. docs/operators.md is generated from these tables."""

from __future__ import annotations

import math

import onnx_ir as ir

from qdqsel.graph.encodings import clamp_bounds
from qdqsel.graph.ops import BROADCASTING, PRODUCTS, REDUCTIONS, names
from qdqsel.graph.values import is_float
from qdqsel.htp.kernels import LACKED_TYPES, STOP_AT_RANK_4
from qdqsel.patterns import angles, formulas
from qdqsel.patterns.masks import mask_slots
from qdqsel.policy import conditions
from qdqsel.policy.decision import FAILS, FLOAT, INTEGER, WRONG
from qdqsel.policy.reasons import FASTER
from qdqsel.policy.rule import DEGRADE, DISSOLVE, LEAVE, REENCODE, Rule
from qdqsel.policy.settings import QUANTIZED, UNQUANTIZED

_T = ir.DataType

# ONNX defines these by a function body in ops that are supported or patched.
BY_FUNCTION_BODY = names(
    "Attention CausalConvWithState CenterCropPad MeanVarianceNormalization RotaryEmbedding SwiGLU Swish"
)

# Builders for one form of an op, which count as that op's own.
SPECIAL_CASES = names("cast_before_moving exp_of_log repeated_product")
_MAY_BE_NEGATIVE = "run-time indices that may be negative"
_FORM, _WRONG, _LOAD = "unsupported-form", "miscomputed", "load-failure"
_AT_ANY_RANK = BROADCASTING | REDUCTIONS | names("Concat Expand Gather Slice Softmax Split Tile")

# For one op, the first row that holds says what is done. Every row that holds gives its reason.
# fmt: off
RULES = (
    # Matrix products
    Rule("Conv ConvTranspose Gather Gemm MatMul", "weight-only", conditions.has_only_a_finely_scaled_weight,
         builder="with_float_weights", scope=UNQUANTIZED, detail="a float op whose weight has more than one scale"),
    Rule("Gemm", _FORM, lambda g: g.attribute("alpha", 1) != 1 or g.attribute("beta", 1) != 1, detail="alpha or beta"),
    Rule("Gemm", _FORM, conditions.has_odd_bias, detail="a bias that is not one row"),
    Rule("Gemm", "float-kernel", lambda g: g.port(2) and not g.is_constant(2), FLOAT, scope=QUANTIZED,
         detail="a run-time bias"),
    Rule("Gemm MatMul Einsum", "unsupported-type", conditions.is_integer, then=LEAVE, detail="integer input"),
    Rule("MatMul", _LOAD, conditions.is_reshaped_there_and_back, FAILS, "as_gemm", UNQUANTIZED,
         "several axes are merged for it, and its result gets the same ones back"),
    Rule("Einsum", "unsupported-op", lambda g: g.quantized or not conditions.is_batched_matmul(g),
         detail="unless it is a batched MatMul in float"),
    Rule("Einsum", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ConvTranspose", _FORM, conditions.is_dilated, detail="dilations"),
    Rule("ConvTranspose", _WRONG, conditions.at_rank_5(conditions.is_grouped_or_uneven), WRONG, "as_convolution",
         detail="in 3-D, groups, or strides or pads that differ by axis"),
    Rule("Conv", _LOAD, conditions.at_rank_5(conditions.is_dilated), FAILS, detail="dilations in 3-D"),
    Rule("Conv", _LOAD, conditions.is_depthwise_strided_and_dilated, FAILS,
         detail="it is depthwise, strided and dilated"),
    Rule("Conv", _WRONG, conditions.is_small_depthwise_at_stride_2, WRONG, "unstrided",
         detail="depthwise over up to 4 channels at stride 2, with a kernel of 8 or more, or in u8 of 1 or 2"),
    Rule("Conv", _WRONG, conditions.is_depthwise_off_zero_at_stride_2, WRONG, "unstrided",
         detail="in u16, depthwise at stride 2, on an input that can be negative"),
    Rule("Conv", _WRONG, conditions.is_short_beside_its_dilated_padding, WRONG, "padded_apart", UNQUANTIZED,
         "in 1-D, dilated, on a length of up to 8 times its padding that 32 does not divide"),
    Rule("ConvTranspose", _WRONG, conditions.is_depthwise_with_output_padding, WRONG, "without_output_padding",
         detail="depthwise, with output_padding"),
    Rule("Conv", _WRONG, conditions.only_scales_in_u16, WRONG, "as_scaling", scope=QUANTIZED,
         detail="in u16, depthwise and 1 by 1; with a stride and 16-bit weights, it fails to load"),
    Rule("Conv", _LOAD, conditions.leaks_after_stride_and_dilation, FAILS,
         detail="in u16, it is strided and dilated, and a LeakyRelu follows"),
    Rule("Conv ConvTranspose", _WRONG, conditions.has_spoilt_wide_weights, WRONG, then=DEGRADE, scope=QUANTIZED,
         detail="16-bit weights, with a dilation over 2 or a kernel that spans over 8"),
    # Rounding and integers
    Rule("Floor Ceil Round Mod", "float-only", then=DEGRADE, scope=QUANTIZED, on_request=True),
    Rule("Floor Ceil Round", "unsupported-op", on_request=True),
    Rule("Mod", "float-only", then=DEGRADE, scope=QUANTIZED),
    Rule("Mod", _FORM, conditions.sets("fmod"), detail="fmod=1"),
    Rule("Mod", _WRONG, stock=WRONG, detail="it divides in fp16"),
    Rule("Cast", _WRONG, conditions.movers_of_float_ids, WRONG, "cast_before_moving",
         detail="its input is moved about in fp16 first"),
    Rule("Cast", _FORM, lambda g: g.result.dtype in LACKED_TYPES and conditions.feeds_only_casts(g),
         detail="a type that it lacks"),
    Rule("Cast", "unsupported-type", conditions.casts_odd_type, then=LEAVE,
         detail="from or to a type that it lacks, other than between two casts"),
    Rule("Cast", _WRONG, conditions.truncates_into_cast, WRONG,
         detail="two casts in a row are merged, and no longer truncate"),
    Rule("Cast", _WRONG, conditions.casts((_T.UINT8,), conditions.FLOATS), WRONG,
         detail="uint8 is read as if it were quantized"),
    Rule("Cast", _WRONG, conditions.may_wrap, WRONG,
         detail="uint8 saturates or rounds, where ONNX wraps and truncates"),
    Rule("Cast", _WRONG, conditions.casts(conditions.INTS, (_T.BOOL,)), WRONG, detail="only the low byte is tested"),
    Rule("Cast", _FORM, conditions.casts_to_int64, detail="a cast to int64"),
    Rule("Cast", _LOAD, conditions.quantizes_picked_booleans, FAILS, "zero_or_one",
         detail="gathered or sliced booleans are quantized"),
    Rule("CastLike", "unsupported-op"),
    Rule("Neg Sign Relu", _FORM, conditions.is_integer, detail="integer input"),
    Rule("Transpose", _FORM, lambda g: g.dtype() == _T.INT64, detail="int64 input"),
    Rule("Equal", _FORM, lambda g: g.dtype() == _T.BOOL, detail="boolean input"),
    # Indexing
    Rule("ScatterND", _FORM, conditions.reduces("min", "max", "mean"), detail="a min, max or mean reduction"),
    Rule("ScatterND", FASTER, conditions.adds_into_few_rows, FLOAT,
         detail="it accumulates at run-time indices, which a product with a one-hot matrix does far sooner"),
    Rule("ScatterND", "float-kernel", lambda g: g.is_constant(1), FLOAT, scope=QUANTIZED, detail="constant indices"),
    Rule("ScatterND", "negative-indices", conditions.may_be_negative, WRONG, detail=_MAY_BE_NEGATIVE),
    Rule("ScatterND", "float-kernel", conditions.overwrites_few_rows, FLOAT, scope=QUANTIZED,
         detail="run-time indices with no reduction, as in a cache"),
    Rule("ScatterND", "float-only", lambda g: not (g.is_constant(1) or conditions.overwrites_few_rows(g)), FLOAT,
         then=DEGRADE, scope=QUANTIZED, detail="other run-time indices"),
    Rule("TopK Tan IsNaN RoiAlign", "float-only", stock=FLOAT, then=DEGRADE, scope=QUANTIZED),
    Rule("ScatterElements", _FORM, conditions.sets("reduction", "none"), detail="a reduction"),
    Rule("ScatterElements", _WRONG, stock=WRONG, scope=QUANTIZED, detail="updates keep their own encoding"),
    Rule("Gather GatherElements GatherND ScatterElements OneHot", "negative-indices", conditions.may_be_negative, WRONG,
         detail=_MAY_BE_NEGATIVE),
    Rule("GatherElements GatherND", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ArgMax ArgMin", _FORM, conditions.sets("select_last_index"), detail="select_last_index"),
    Rule("Trilu Hardmax ReverseSequence TensorScatter EyeLike MaxUnpool", "unsupported-op"),
    Rule("GatherND", _FORM, lambda g: g.dtype() == _T.BOOL, detail="boolean input"),
    # Layout
    Rule("Pad", _WRONG, lambda g: g.attribute("mode") == "edge", WRONG, scope=UNQUANTIZED, detail="edge mode"),
    Rule("Pad", _WRONG, conditions.pad_value_is_lost, WRONG, scope=QUANTIZED,
         detail="a value outside the input's range"),
    Rule("Pad", _FORM, lambda g: g.attribute("mode") == "wrap" or g.port(3), detail="wrap mode, or axes"),
    Rule("Split", "float-kernel", lambda g: None in g.outputs, FLOAT, scope=QUANTIZED, detail="an unused output"),
    Rule("Concat", "empty-tensor", lambda g: any(0 in g.shape(slot) for slot, _ in g.data()), FAILS,
         detail="an empty part"),
    Rule("Dropout BatchNormalization", _FORM, conditions.is_training, then=LEAVE, detail="training mode"),
    Rule("Dropout", "unsupported-op", lambda g: not g.quantized, detail="it has no Q/DQ nodes"),
    Rule("Dropout", "constant-folded", stock=INTEGER),
    # Sampling and pooling
    Rule("Resize", _FORM, conditions.resize_is_refused,
         detail="antialiasing, cropping, or other axes than the spatial ones"),
    Rule("Resize", _WRONG, conditions.at_rank_5(conditions.sets("mode", "nearest")), WRONG, detail="trilinear"),
    Rule("Resize", _WRONG, conditions.resize_is_wrong, WRONG, detail="it picks other source pixels in this mode"),
    Rule("Resize", "float-kernel", lambda g: len(g.shape()) == 3 and g.attribute("mode") == "linear", FLOAT,
         scope=QUANTIZED, detail="linear, in 1-D"),
    Rule("GridSample", _FORM, lambda g: g.attribute("mode") == "cubic", detail="cubic mode"),
    Rule("GridSample", _LOAD, lambda g: len(g.shape()) != 4, FAILS, detail="it is not 4-D"),
    Rule("MaxPool AveragePool LpPool", _FORM, conditions.is_dilated, detail="dilations"),
    Rule("MaxPool LpPool", _WRONG, conditions.drops_last_window, WRONG, detail="ceil_mode gives a window too many"),
    Rule("AveragePool", _WRONG, conditions.has_partial_window, WRONG, detail="ceil_mode leaves a partial window"),
    Rule("AveragePool", _WRONG, conditions.at_rank_5(conditions.minds_padding), WRONG, detail="padding in 3-D"),
    Rule("AveragePool", _WRONG, conditions.averages_padding_wrongly, WRONG, scope=UNQUANTIZED,
         detail="padding that counts, in 1-D or on one channel; or padding that does not, on fewer than 32"),
    Rule("AveragePool", _WRONG, conditions.has_window_wider_than_its_input, WRONG,
         detail="in u8, a window wider than its input"),
    Rule("MaxPool", _FORM, lambda g: g.has_output(1) or len(g.shape()) == 5, detail="indices, or three spatial axes"),
    Rule("LpPool", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("LpPool LpNormalization", _FORM, conditions.sets("p", 2), detail="p other than 2"),
    Rule("GlobalLpPool AffineGrid Col2Im DeformConv", "unsupported-op"),
    # Signals
    Rule("DFT", "unsupported-op"),
    Rule("STFT", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    # Elementwise functions
    Rule("Erf", "spelled-out", lambda g: formulas.ends_in_gelu(g.node), FLOAT, then=DISSOLVE, detail="a Gelu"),
    Rule("Mul", "spelled-out", lambda g: formulas.gelu_input(g.result), FLOAT, "fuse_gelu", detail="a Gelu"),
    Rule("Erf", "false-fusion", conditions.looks_like_gelu, WRONG, detail="what looks like a Gelu"),
    Rule("Erf", "unsupported-op", lambda g: not (conditions.looks_like_gelu(g) or formulas.ends_in_gelu(g.node)),
         detail="outside a Gelu"),
    Rule("Acos Acosh Asinh Atanh Sinh Cosh Celu Softsign Shrink IsInf", "unsupported-op"),
    Rule("Asin", "unsupported-op", scope=UNQUANTIZED),
    Rule("Selu Sum Mean", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("Max Min", "float-kernel", lambda g: len(g.inputs) != 2, FLOAT, detail="other than two inputs"),
    Rule("ThresholdedRelu", _WRONG, stock=WRONG, scope=QUANTIZED, detail="the threshold is applied in fp16"),
    Rule("Softplus", _WRONG, conditions.is_16_bit, WRONG, detail="its approximation is off by 0.6% or more"),
    Rule("Tanh", _WRONG, conditions.has_16_rows, WRONG,
         detail="in u16, a tensor of exactly 16 rows comes out as noise"),
    Rule("Sigmoid Tanh HardSigmoid", _WRONG, conditions.hands_on_its_own_encoding, WRONG, "preferred_encoding",
         detail="in u16, its integers are handed on in another encoding than the model's"),
    Rule("Mul", _WRONG, conditions.silu_in_short_tiles, WRONG, "silu_by_tanh",
         detail="in u16, a SiLU on a map of 9 to 20 rows, or a taller one of up to 8 columns; after a Conv, "
                "13 to 16 rows are right"),
    Rule("Sin Cos", "large-angle", lambda g: angles.counted_angle(g.value()), WRONG, "reduced_angle",
         detail="an angle that grows with a position or a timestep"),
    Rule("Exp", _WRONG, conditions.may_be_far_below_zero, WRONG, scope=UNQUANTIZED,
         detail="an input that may be -89 or less gives -131008"),
    Rule("Mish", _WRONG, stock=WRONG, detail="its approximation is off by 1%"),
    Rule("PRelu", _LOAD, lambda g: conditions.is_16_bit(g) and math.prod(g.shape(1)) > 1, FAILS, scope=QUANTIZED,
         detail="a 16-bit slope per channel"),
    Rule("Clip", _FORM, lambda g: clamp_bounds(g.node) is None, detail="run-time bounds"),
    Rule("Clip", _WRONG, conditions.clips_a_product, WRONG, detail="after a Conv or Gemm, its bounds are dropped"),
    Rule("Log", _WRONG, conditions.log_is_narrow, WRONG, then=REENCODE,
         detail="u16 with an output range under 4 gives a constant"),
    Rule("Log", _WRONG, conditions.vanishing_floor, WRONG, "log_above_floor", UNQUANTIZED,
         "its input's floor is 0 in fp16, and the log of 0 is -7.6"),
    Rule("Reciprocal", _WRONG, stock=WRONG, scope=QUANTIZED, detail="small inputs saturate"),
    Rule("Pow", _FORM, lambda g: conditions.is_integer(g) and conditions.factors(g), builder="repeated_product",
         detail="integer input"),
    Rule("Pow", _FORM, lambda g: conditions.is_integer(g) and not conditions.factors(g), then=LEAVE,
         detail="integer input, and no constant exponent from 1 to 31"),
    Rule("Pow", _WRONG, conditions.has_positive_base, WRONG, "exp_of_log", QUANTIZED, "a constant base"),
    Rule("Pow", _WRONG, lambda g: g.precision == "u16" and conditions.factors(g, among=[3]), WRONG, "repeated_product",
         detail="in u16, a cube is off by up to 10%"),
    Rule("Pow", _FORM, lambda g: not is_float(g.value(1)) and conditions.factors(g), builder="repeated_product",
         detail="an integer exponent"),
    Rule("Pow", _FORM, lambda g: not is_float(g.value(1)), detail="an integer exponent"),
    Rule("Pow", _WRONG, conditions.squares_negative_zero, WRONG, "repeated_product", UNQUANTIZED,
         "the square of -0, or of a negative number too small for fp16, is -4"),
    Rule("Pow", _WRONG, conditions.ignores_the_sign, WRONG, "power_of_magnitude", UNQUANTIZED,
         "any even or fractional power of -0 is far from 0"),
    Rule("Pow", "unsupported-op", conditions.factors, builder="repeated_product", on_request=True,
         detail="a small whole exponent"),
    # Softmax
    Rule("Add Mul Where", "extreme-mask", lambda g: mask_slots(g.node), FLOAT, "tame_mask", QUANTIZED,
         "a constant of -1000 or less on its way to a Softmax"),
    Rule("Add Mul Where", "extreme-mask", conditions.masks_beyond_fp16, WRONG, "tame_mask",
         detail="a constant beyond fp16 on its way to a Softmax"),
    Rule("Mul", "false-fusion", conditions.odd_softmax_factor, WRONG, "spread_factor", UNQUANTIZED,
         "a negative factor, or one before an inner axis, into Softmax"),
    Rule("Softmax", _WRONG, conditions.softmax_is_narrow, WRONG, "wide_softmax", QUANTIZED,
         "a u16 input or a u8 output is encoded over less than 0.25"),
    Rule("LogSoftmax", _WRONG, conditions.spans_less_than_one, WRONG,
         detail="a result beyond an encoding narrower than 1 wraps around"),
    Rule("LogSoftmax", _WRONG, conditions.may_spread_widely, WRONG, scope=UNQUANTIZED,
         detail="inputs that may lie 160 or more apart"),
    Rule("LogSoftmax", "unsupported-op", on_request=True),
    # Reductions and norms
    Rule("ReduceSum ReduceMean ReduceMax ReduceMin", _FORM, conditions.has_no_axes, builder="identity",
         detail="no axes"),
    Rule("ReduceSum ReduceMean", _WRONG, conditions.reduces_a_unit_axis, WRONG,
         detail="in u16, several axes with one of size 1"),
    Rule("ReduceMax ReduceMin", _WRONG, conditions.reduces_a_unit_axis, WRONG,
         detail="in u8, several axes with one of size 1"),
    Rule("ReduceProd ReduceL1 ReduceSumSquare ReduceLogSum CumProd", "unsupported-op"),
    Rule("ReduceL2", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ReduceLogSumExp", "unsupported-op", scope=QUANTIZED),
    Rule("ReduceL2 ReduceLogSumExp", "fp16-overflow", stock=WRONG, scope=UNQUANTIZED, detail="The sum"),
    Rule("CumSum", _FORM, lambda g: g.attribute("reverse") or g.attribute("exclusive"), detail="reverse or exclusive"),
    Rule("CumSum", _WRONG, stock=WRONG, scope=QUANTIZED, detail="the zero point is summed too"),
    Rule("Div Mul", "fp16-overflow", lambda g: formulas.spelled_out_norm(g.node), WRONG, "fuse_norm",
         detail="The variance in a spelled-out norm"),
    Rule("LayerNormalization RMSNormalization", _FORM, conditions.normalizes_inner_axes,
         detail="more than the last axis"),
    Rule("LayerNormalization", _FORM, lambda g: g.has_output(1) or g.has_output(2), detail="its extra outputs"),
    Rule("BatchNormalization", "spelled-out", conditions.scales_a_feature_map, FLOAT, "norm_as_depthwise", QUANTIZED,
         "a scale and shift, which one depthwise Conv does"),
    Rule("BatchNormalization", "spelled-out", lambda g: not g.quantized, FLOAT, scope=QUANTIZED,
         detail="a scale and shift"),
    Rule("BatchNormalization", _WRONG, lambda g: g.quantized, WRONG, detail="its parameters are encoded wrongly"),
    Rule("GroupNormalization", _LOAD, stock=FAILS, scope=QUANTIZED, detail="it is quantized"),
    Rule("GroupNormalization", _WRONG, lambda g: len(g.shape()) == 3 and g.shape()[0] > 1, WRONG, scope=UNQUANTIZED,
         detail="a batch at rank 3"),
    Rule("LpNormalization", _WRONG, lambda g: g.precision == "u16" and conditions.encoding_to_saturate_at(g), WRONG,
         "saturating", detail="in u16, a result beyond its encoding wraps around"),
    Rule("LRN", _LOAD, conditions.is_16_bit, FAILS, scope=QUANTIZED, detail="it is 16-bit"),
    # Kernels that stop at rank 4
    Rule(" ".join(sorted(STOP_AT_RANK_4)), _FORM, conditions.at_rank_5(), builder="lower_rank", detail="rank 5"),
    Rule("HardSigmoid Max Min", _FORM, conditions.at_rank_5(), builder="lower_rank", scope=UNQUANTIZED,
         detail="rank 5"),
    Rule("Gelu", _FORM, conditions.at_rank_5(), builder="lower_rank", scope=QUANTIZED, detail="rank 5"),
    Rule("MatMul", _FORM, conditions.at_rank_5(lambda g: len(g.shape(1)) <= 2), builder="lower_rank",
         detail="rank 5 by a matrix"),
    Rule("Gather", _LOAD, conditions.fills_first_of_5_axes, FAILS, "lower_rank", detail="the first of 5 axes"),
    Rule("Pad", _LOAD, conditions.at_rank_5(conditions.sets("mode", "constant")), FAILS,
         detail="rank 5, other than with a constant"),
    Rule("CumSum GatherElements GroupNormalization LayerNormalization LpPool RMSNormalization ScatterElements Selu",
         _FORM, conditions.at_rank_5(), detail="rank 5"),
    # Right only on the CPU
    Rule("RandomNormalLike RandomUniformLike Bernoulli", "repeated-randomness", stock=WRONG, then=LEAVE),
    Rule("NonMaxSuppression", "padded-output", stock=WRONG, then=LEAVE),
    # Defined by ONNX in other ops
    Rule("Attention", "unsupported-op", conditions.is_plain_attention, detail="in its usual forms"),
    Rule(" ".join(sorted(BY_FUNCTION_BODY)), "unsupported-op", builder="function_body"),
)

# Faults that are too small to be found in one group, or too erratic for a rule. They are mended once a gate has failed.
REFINEMENTS = (
    Rule(" ".join(sorted(_AT_ANY_RANK)), "rank-5", conditions.at_rank_5(), INTEGER, "lower_rank",
         detail="a tensor of rank 5"),
    Rule(" ".join(sorted(PRODUCTS)), "weights-rounded-again", conditions.rounds_weights_again, INTEGER,
         then=REENCODE, on=lambda chip: chip.wide_products, detail="off-centre 8-bit weights beside u16"),
    Rule("Mul", "lost-saturation", conditions.rescale_bounds, INTEGER, "clamping_rescale",
         detail="a Mul by 1 into a narrower encoding"),
    Rule("Concat", "lost-saturation", conditions.narrower_inputs, INTEGER, "clamping_inputs",
         scope=QUANTIZED, detail="an input in a narrower encoding than the result"),
    Rule("Sigmoid Tanh", "lost-saturation", lambda g: g.precision == "u16" and conditions.encoding_to_saturate_at(g),
         INTEGER, "saturating", detail="in u16, into an encoding narrower than the function"),
    Rule("Mul", "tiled-silu", conditions.u16_silu_input, INTEGER, "silu_by_tanh",
         detail="any u16 SiLU of 3 axes or more"),
    Rule("Sigmoid Tanh", "coarse-activation", conditions.is_computed_in_float, FLOAT, "through_u16",
         detail="in float, on a computed input"),
    Rule("Gelu", "fused-gelu", conditions.follows_float_conv, FLOAT, "unfused_gelu", detail="in float, after a Conv"),
)


# fmt: on

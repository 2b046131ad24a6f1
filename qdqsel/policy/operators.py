"""What the provider does with each op, and our answer. docs/operators.md is generated from these tables."""

from __future__ import annotations

import math

import onnx_ir as ir

from qdqsel.graph import patterns
from qdqsel.graph.encodings import clamp_bounds, scalar
from qdqsel.graph.ops import BROADCASTING, MOVERS, ORDERINGS, PRODUCTS, REDUCTIONS, names
from qdqsel.graph.values import is_float
from qdqsel.policy import forms
from qdqsel.policy.decision import FAILS, FLOAT, INTEGER, WRONG
from qdqsel.policy.rule import DEGRADE, DISSOLVE, LEAVE, QUANTIZED, REENCODE, UNQUANTIZED, Rule, on_request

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

_FORM, _WRONG, _LOAD = "unsupported-form", "miscomputed", "load-failure"
_STOP_AT_RANK_4 = (
    "ArgMax ArgMin Atan BatchNormalization Ceil Cos Elu Floor GlobalMaxPool HardSwish InstanceNormalization Log "
    "LogSoftmax LpNormalization Neg Round Sign Sin Softplus Sqrt Tan Tanh TopK"
)
_AT_ANY_RANK = BROADCASTING | REDUCTIONS | names("Concat Expand Gather Slice Softmax Split Tile")

# For one op, the first row that holds says what is done. Every row that holds gives its reason.
# fmt: off
RULES = (
    # Matrix products
    Rule("Gemm", _FORM, lambda g: g.attribute("alpha", 1) != 1 or g.attribute("beta", 1) != 1, detail="alpha or beta"),
    Rule("Gemm", _FORM, forms.has_odd_bias, detail="a bias that is not one row"),
    Rule("Gemm", "float-kernel", lambda g: g.port(2) and not g.is_constant(2), FLOAT, scope=QUANTIZED),
    Rule("Gemm MatMul Einsum", "unsupported-type", forms.is_integer, then=LEAVE),
    Rule("Einsum", "unsupported-op", lambda g: g.quantized or not forms.is_batched_matmul(g)),
    Rule("Einsum", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ConvTranspose", _FORM, forms.is_dilated, detail="dilations"),
    Rule("ConvTranspose", _WRONG, forms.at_rank_5(forms.is_grouped_or_uneven), WRONG, "as_convolution",
         detail="in 3-D, groups, or strides or pads that differ by axis"),
    Rule("Conv", _LOAD, forms.at_rank_5(forms.is_dilated), FAILS, detail="dilations in 3-D"),
    Rule("Conv", _LOAD, forms.is_depthwise_strided_and_dilated, FAILS, detail="it is depthwise, strided and dilated"),
    # Rounding and integers
    Rule("Floor Ceil Round", "float-only", on_request, then=DEGRADE, scope=QUANTIZED),
    Rule("Floor Ceil Round", "unsupported-op", on_request),
    Rule("Mod", "float-only", then=DEGRADE, scope=QUANTIZED),
    Rule("Mod", _FORM, forms.sets("fmod"), detail="fmod=1"),
    Rule("Mod", _WRONG, stock=WRONG, detail="it divides in fp16"),
    Rule("Cast", _FORM, lambda g: g.result.dtype in forms.LACKED and forms.feeds_only_casts(g),
         detail="a type that it lacks"),
    Rule("Cast", "unsupported-type", forms.casts_odd_type, then=LEAVE),
    Rule("Cast", _WRONG, forms.truncates_into_cast, WRONG,
         detail="two casts in a row are merged, and no longer truncate"),
    Rule("Cast", _WRONG, forms.casts((_T.UINT8,), forms.FLOATS), WRONG, detail="uint8 is read as if it were quantized"),
    Rule("Cast", _WRONG, forms.may_wrap, WRONG, detail="uint8 saturates or rounds, where ONNX wraps and truncates"),
    Rule("Cast", _WRONG, forms.casts(forms.INTS, (_T.BOOL,)), WRONG, detail="only the low byte is tested"),
    Rule("Cast", _WRONG, forms.moves_ids_in_float, WRONG, detail="its input is moved about in fp16 first"),
    Rule("Cast", _FORM, forms.casts_to_int64, detail="a cast to int64"),
    Rule("Cast", _LOAD, forms.quantizes_picked_booleans, FAILS, "zero_or_one",
         detail="gathered or sliced booleans are quantized"),
    Rule("CastLike", "unsupported-op"),
    Rule("Neg Sign Pow Relu", _FORM, forms.is_integer, detail="integer input"),
    Rule("Transpose", _FORM, lambda g: g.dtype() == _T.INT64, detail="int64 input"),
    Rule("Equal", _FORM, lambda g: g.dtype() == _T.BOOL, detail="boolean input"),
    # Indexing
    Rule("ScatterND", _FORM, forms.reduces("min", "max"), detail="a min or max reduction"),
    Rule("ScatterND", "float-kernel", lambda g: g.is_constant(1), FLOAT, scope=QUANTIZED),
    Rule("ScatterND", "negative-indices", forms.may_be_negative, WRONG),
    Rule("ScatterND", "float-only", lambda g: not g.is_constant(1), FLOAT, DEGRADE, QUANTIZED),
    Rule("TopK Tan IsNaN RoiAlign", "float-only", stock=FLOAT, then=DEGRADE, scope=QUANTIZED),
    Rule("ScatterElements", _FORM, forms.sets("reduction", "none"), detail="a reduction"),
    Rule("ScatterElements", _WRONG, stock=WRONG, scope=QUANTIZED, detail="updates keep their own encoding"),
    Rule("Gather GatherElements GatherND ScatterElements OneHot", "negative-indices", forms.may_be_negative, WRONG),
    Rule("GatherElements GatherND", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ArgMax ArgMin", _FORM, forms.sets("select_last_index"), detail="select_last_index"),
    Rule("Trilu Hardmax ReverseSequence", "unsupported-op"),
    # Layout
    Rule("Pad", _WRONG, lambda g: g.attribute("mode") == "edge", WRONG, scope=UNQUANTIZED, detail="edge mode"),
    Rule("Pad", _WRONG, forms.pad_value_is_lost, WRONG, scope=QUANTIZED, detail="a value outside the input's range"),
    Rule("Pad", _FORM, lambda g: g.attribute("mode") == "wrap" or g.port(3), detail="wrap mode, or axes"),
    Rule("Split", "float-kernel", lambda g: None in g.outputs, FLOAT, scope=QUANTIZED),
    Rule("Concat", "empty-tensor", lambda g: any(0 in g.shape(slot) for slot, _ in g.data()), FAILS),
    Rule("Dropout BatchNormalization", _FORM, forms.is_training, then=LEAVE, detail="training mode"),
    Rule("Dropout", "unsupported-op", lambda g: not g.quantized),
    Rule("Dropout", "constant-folded", stock=INTEGER),
    # Sampling and pooling
    Rule("Resize", _FORM, forms.resize_is_refused,
         detail="antialiasing, cropping, or other axes than the spatial ones"),
    Rule("Resize", _WRONG, forms.resize_is_wrong, WRONG, detail="it picks other source pixels in this mode"),
    Rule("Resize", "float-kernel", lambda g: len(g.shape()) == 3 and g.attribute("mode") == "linear", FLOAT,
         scope=QUANTIZED),
    Rule("GridSample", _FORM, lambda g: g.attribute("mode") == "cubic", detail="cubic mode"),
    Rule("GridSample", _LOAD, lambda g: len(g.shape()) != 4, FAILS, detail="it is not 4-D"),
    Rule("MaxPool AveragePool LpPool", _FORM, forms.is_dilated, detail="dilations"),
    Rule("MaxPool LpPool", _WRONG, forms.drops_last_window, WRONG, detail="ceil_mode gives a window too many"),
    Rule("AveragePool", _WRONG, forms.has_partial_window, WRONG, detail="ceil_mode leaves a partial window"),
    Rule("AveragePool", _WRONG, forms.at_rank_5(forms.minds_padding), WRONG, detail="padding in 3-D"),
    Rule("MaxPool", _FORM, lambda g: g.has_output(1) or len(g.shape()) == 5, detail="indices, or three spatial axes"),
    Rule("LpPool", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("LpPool LpNormalization", _FORM, forms.sets("p", 2), detail="p other than 2"),
    Rule("GlobalLpPool", "unsupported-op"),
    # Elementwise functions
    Rule("Erf", "spelled-out", lambda g: patterns.ends_in_gelu(g.node), FLOAT, DISSOLVE, detail="a Gelu"),
    Rule("Mul", "spelled-out", lambda g: patterns.gelu_input(g.result), FLOAT, "fuse_gelu", detail="a Gelu"),
    Rule("Erf", "false-fusion", forms.looks_like_gelu, WRONG, detail="what looks like a Gelu"),
    Rule("Erf", "unsupported-op", lambda g: not (forms.looks_like_gelu(g) or patterns.ends_in_gelu(g.node))),
    Rule("Acos Acosh Asinh Atanh Sinh Cosh Celu Softsign Shrink", "unsupported-op"),
    Rule("Asin", "unsupported-op", scope=UNQUANTIZED),
    Rule("Selu Sum Mean", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("Max Min", "float-kernel", lambda g: len(g.inputs) != 2, FLOAT),
    Rule("ThresholdedRelu", _WRONG, stock=WRONG, scope=QUANTIZED, detail="the threshold is applied in fp16"),
    Rule("Softplus", _WRONG, forms.is_16_bit, WRONG, detail="its approximation is off by 0.6% or more"),
    Rule("Tanh", _WRONG, forms.has_16_rows, WRONG, detail="in u16, a tensor of exactly 16 rows comes out as noise"),
    Rule("Sigmoid Tanh HardSigmoid", _WRONG, forms.hands_on_its_own_encoding, WRONG, "preferred_encoding",
         detail="in u16, its integers are handed on in another encoding than the model's"),
    Rule("Mish", _WRONG, stock=WRONG, detail="its approximation is off by 1%"),
    Rule("PRelu", _LOAD, lambda g: forms.is_16_bit(g) and math.prod(g.shape(1)) > 1, FAILS, scope=QUANTIZED,
         detail="a 16-bit slope per channel"),
    Rule("Clip", _FORM, lambda g: clamp_bounds(g.node) is None, detail="run-time bounds"),
    Rule("Clip", _WRONG, forms.clips_a_product, WRONG, detail="after a Conv or Gemm, its bounds are dropped"),
    Rule("Log", _WRONG, forms.log_is_narrow, WRONG, REENCODE,
         detail="u16 with an output range under 4 gives a constant"),
    Rule("Reciprocal", _WRONG, stock=WRONG, scope=QUANTIZED, detail="small inputs saturate"),
    Rule("Pow", _WRONG, forms.has_positive_base, WRONG, scope=QUANTIZED, detail="a constant base"),
    Rule("Pow", _WRONG, lambda g: g.precision == "u16" and scalar(g.value(1)) == 3, WRONG,
         detail="in u16, a cube is off by up to 10%"),
    Rule("Pow", _FORM, lambda g: not is_float(g.value(1)), detail="an integer exponent"),
    # Softmax
    Rule("Add Mul Where", "extreme-mask", lambda g: patterns.mask_slots(g.node), WRONG, "tame_mask", QUANTIZED),
    Rule("Add Mul Where", "extreme-mask", lambda g: patterns.mask_slots(g.node, -FP16_MAX), WRONG, "tame_mask"),
    Rule("Mul", "false-fusion", forms.scales_softmax_oddly, WRONG, "spread_factor", UNQUANTIZED,
         "a negative factor, or one before an inner axis, into Softmax"),
    Rule("Softmax", _WRONG, forms.softmax_is_narrow, WRONG, "wide_softmax", QUANTIZED,
         "a u16 input or a u8 output is encoded over less than 0.25"),
    Rule("LogSoftmax", "unsupported-op", on_request),
    # Reductions and norms
    Rule("ReduceSum ReduceMean ReduceMax ReduceMin", _FORM, forms.has_no_axes, then="identity", detail="no axes"),
    Rule("ReduceSum ReduceMean", _WRONG, forms.reduces_a_unit_axis, WRONG,
         detail="in u16, several axes with one of size 1"),
    Rule("ReduceMax ReduceMin", _WRONG, forms.reduces_a_unit_axis, WRONG,
         detail="in u8, several axes with one of size 1"),
    Rule("ReduceProd ReduceL1 ReduceSumSquare ReduceLogSum", "unsupported-op"),
    Rule("ReduceL2", "float-kernel", stock=FLOAT, scope=QUANTIZED),
    Rule("ReduceLogSumExp", "unsupported-op", scope=QUANTIZED),
    Rule("ReduceL2 ReduceLogSumExp", "fp16-overflow", stock=WRONG, scope=UNQUANTIZED, detail="The sum"),
    Rule("CumSum", _FORM, lambda g: g.attribute("reverse") or g.attribute("exclusive"), detail="reverse or exclusive"),
    Rule("CumSum", _WRONG, stock=WRONG, scope=QUANTIZED, detail="the zero point is summed too"),
    Rule("Div Mul", "fp16-overflow", lambda g: patterns.spelled_out_norm(g.node), WRONG, "fuse_norm",
         detail="The variance in a spelled-out norm"),
    Rule("LayerNormalization RMSNormalization", _FORM, forms.normalizes_inner_axes, detail="more than the last axis"),
    Rule("LayerNormalization", _FORM, lambda g: g.has_output(1) or g.has_output(2), detail="its extra outputs"),
    Rule("BatchNormalization", "spelled-out", lambda g: not g.quantized, FLOAT, scope=QUANTIZED,
         detail="a scale and shift"),
    Rule("BatchNormalization", _WRONG, lambda g: g.quantized, WRONG, detail="its parameters are encoded wrongly"),
    Rule("GroupNormalization", _LOAD, stock=FAILS, scope=QUANTIZED, detail="it is quantized"),
    Rule("GroupNormalization", _WRONG, lambda g: len(g.shape()) == 3 and g.shape()[0] > 1, WRONG, scope=UNQUANTIZED,
         detail="a batch at rank 3"),
    Rule("LRN", _LOAD, forms.is_16_bit, FAILS, scope=QUANTIZED, detail="it is 16-bit"),
    # Kernels that stop at rank 4
    Rule(_STOP_AT_RANK_4, _FORM, forms.at_rank_5(), then="lower_rank", detail="rank 5"),
    Rule("HardSigmoid Max Min", _FORM, forms.at_rank_5(), then="lower_rank", scope=UNQUANTIZED, detail="rank 5"),
    Rule("Gelu", _FORM, forms.at_rank_5(), then="lower_rank", scope=QUANTIZED, detail="rank 5"),
    Rule("MatMul", _FORM, forms.at_rank_5(lambda g: len(g.shape(1)) <= 2), then="lower_rank",
         detail="rank 5 by a matrix"),
    Rule("Gather", _LOAD, forms.fills_first_of_5_axes, FAILS, "lower_rank", detail="the first of 5 axes"),
    Rule("Pad", _LOAD, forms.at_rank_5(forms.sets("mode", "constant")), FAILS,
         detail="rank 5, other than with a constant"),
    Rule("CumSum GatherElements GroupNormalization LayerNormalization LpPool RMSNormalization ScatterElements Selu",
         _FORM, forms.at_rank_5(), detail="rank 5"),
    # Defined by ONNX in other ops
    Rule(" ".join(sorted(BY_FUNCTION_BODY)), "unsupported-op", then="function_body"),
)
# fmt: on

# Faults that are too small to be found in one group, or too erratic for a rule. They are mended once a gate has failed.
REFINEMENTS = (
    Rule(" ".join(sorted(_AT_ANY_RANK)), "rank-5", forms.at_rank_5(), INTEGER, "lower_rank"),
    Rule(" ".join(sorted(PRODUCTS)), "weights-rounded-again", forms.rounds_weights_again, INTEGER, REENCODE),
    Rule("Mul", "lost-saturation", forms.is_saturating_rescale, INTEGER, "clamping_rescale"),
    Rule("Sigmoid Tanh", "coarse-activation", forms.is_computed_in_float, FLOAT, "through_u16"),
)

"""What each operator's slots are for. These tables are structure: they hold on every target and for every type."""

from __future__ import annotations

from collections.abc import Container


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
QDQ = frozenset({QUANTIZE, DEQUANTIZE})
RECURRENT = names("GRU LSTM RNN")
CONTROL_FLOW = names("If Loop Scan")
CLAMPS = names("Relu Clip")
RESHAPES = names("Reshape Flatten Squeeze Unsqueeze Identity")
ORDERINGS = names("Greater GreaterOrEqual Less LessOrEqual")
POOLS = names("MaxPool AveragePool LpPool")
RANDOM = names("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
REDUCTIONS = names(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
)
# Each output element is a copy of an element of the first input (or, in Pad, zero).
MOVERS = RESHAPES | names(
    "Transpose Slice Split Gather GatherElements GatherND Expand Tile Pad DepthToSpace SpaceToDepth "
    "MaxPool GlobalMaxPool"
)
PLAIN_MOVERS = RESHAPES | {"Transpose", "Slice", "Split", "Gather", "Expand", "Tile"}
# Each output element is one of the inputs' values.
CHOOSERS = names("Concat Where Max Min ReduceMax ReduceMin")
NO_NEW_VALUES = MOVERS | CLAMPS | CHOOSERS
UNARY = CLAMPS | names(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu "
    "Log Mish Neg Not Reciprocal Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh "
    "ThresholdedRelu"
)
# These treat all spatial positions alike.
PER_CHANNEL = names("BatchNormalization InstanceNormalization GlobalAveragePool GlobalMaxPool")
BROADCASTING = ORDERINGS | names("Add Sub Mul Div Pow Mod Max Min Sum Mean Equal And Or Xor Where PRelu")

EVERY = range(1 << 30)

# The inputs that carry the op's data, where not all do. The rest are indices, conditions or parameters.
_DATA_INPUTS: dict[str, Container[int]] = {
    **dict.fromkeys(MOVERS | REDUCTIONS | QDQ, (0,)),
    **dict.fromkeys(names("Clip Resize TopK CumSum CumProd Trilu Dropout CastLike Compress CenterCropPad"), (0,)),
    **dict.fromkeys(names("ReverseSequence Col2Im AffineGrid MaxUnpool DFT"), (0,)),
    **dict.fromkeys(names("ScatterND ScatterElements"), (0, 2)),
    **dict.fromkeys(names("OneHot ConstantOfShape Range If"), ()),
    **dict.fromkeys(RECURRENT, (0, 1, 2, 3, 5, 6, 7)),
    "STFT": (0, 2),
    "TensorScatter": (0, 1),
    "Where": (1, 2),
    "RoiAlign": (0, 1),
    "RotaryEmbedding": (0, 1, 2),
    "BatchNormalization": (0, 1, 2),
    "Loop": EVERY[2:],
}
_DATA_OUTPUTS: dict[str, Container[int]] = {
    **dict.fromkeys(ORDERINGS | names("Equal ArgMax ArgMin IsNaN IsInf NonZero Shape Size Cast"), ()),
    **dict.fromkeys(names("TopK MaxPool Dropout"), (0,)),
}
INDEX_SLOTS = dict.fromkeys(names("Gather GatherElements GatherND ScatterND ScatterElements"), 1) | {"OneHot": 0}
# Inputs that are not data, and yet may vary from run to run.
_SELECTING_INPUTS = INDEX_SLOTS | dict.fromkeys(RECURRENT, 4) | {"Where": 0, "RoiAlign": 2, "RotaryEmbedding": 3}
_SELECTING_INPUTS |= {"TensorScatter": 2, "MaxUnpool": 1}

# Ops whose second input, if constant, is a weight and whose third is a bias.
PRODUCTS = names("Conv ConvTranspose Gemm MatMul")
NORMS = names("LayerNormalization InstanceNormalization BatchNormalization GroupNormalization RMSNormalization")
RMS_OPSET = 23  # the first with RMSNormalization
WEIGHTED = PRODUCTS | NORMS


def data_inputs(op: str) -> Container[int]:
    return _DATA_INPUTS.get(op, EVERY)


def data_outputs(op: str) -> Container[int]:
    return _DATA_OUTPUTS.get(op, EVERY)


def is_parameter(op: str, slot: int) -> bool:
    """Whether the slot is an attribute in all but name, like Reshape's shape or Clip's bounds."""
    return slot not in data_inputs(op) and slot != _SELECTING_INPUTS.get(op)

"""The limits of the HTP's kernels: which ops, types and ranks they take."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.group import REQUANTIZE
from qdqsel.graph.ops import MOVERS, ORDERINGS, PRODUCTS, names

_T = ir.DataType

MAX_RANK = 5  # of any tensor
FP16_MAX = 65504.0  # float ops run in fp16
EXP_FLOOR = -80.0  # float Exp goes wrong from -89 down, and is zero in fp16 long before
MOST_IN_MASK = 1 << 24  # elements: 32 MB in fp16, several times the HTP's own memory
MOST_COMPARISONS = 1 << 20  # of a scatter's rows with its indices: a cache of 4,096 tokens, and a chunk of 256
TENSOR_TYPES = frozenset({_T.FLOAT, _T.FLOAT16, _T.INT32, _T.INT64, _T.BOOL})
LACKED_TYPES = (_T.INT8, _T.INT16, _T.UINT16, _T.DOUBLE)  # as plain numbers, with no encoding

# The provider takes these, except where a rule says otherwise.
SUPPORTED = (MOVERS | ORDERINGS) | names(
    "Abs Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos "
    "CumSum Div Elu Equal Exp Floor Gelu Gemm GlobalAveragePool GridSample GroupNormalization HardSigmoid HardSwish "
    "InstanceNormalization IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul Max "
    "Mean Min Mish Mod Mul Neg Not OneHot Or PRelu Pow RMSNormalization Reciprocal ReduceL2 ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceSum Relu Resize RoiAlign Round ScatterElements ScatterND Selu Sigmoid Sign Sin Softmax "
    "Softplus Sqrt STFT Sub Sum Tan Tanh ThresholdedRelu TopK Where Xor"
)
STOP_AT_RANK_4 = names(
    "ArgMax ArgMin Atan BatchNormalization Ceil Cos Elu Floor GlobalMaxPool HardSwish InstanceNormalization Log "
    "LogSoftmax LpNormalization Neg Round Sign Sin Softplus Sqrt Tan Tanh TopK"
)
# How the stock provider runs the ops that are imported. The rest it leaves to the CPU.
TAKEN_AS_IT_IS = {
    **dict.fromkeys(names("QLinearConv QLinearMatMul"), "integer"),
    **dict.fromkeys(names("Mul SimplifiedLayerNormalization"), "float"),  # the Mul ends a dynamically quantized product
    "Where": "float",  # it ends a guard against NaN
    "Add": "float",  # it masks scores
    **{f"com.microsoft.{op}": "float" for op in names("FusedMatMul Gelu MatMulNBits QuickGelu")},
}
TAKE_SIGNED = MOVERS | PRODUCTS | names("Add Mul Relu Sigmoid Tanh ReduceMean") | {REQUANTIZE}

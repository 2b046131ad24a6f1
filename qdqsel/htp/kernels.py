"""The limits of the HTP's kernels: which ops, types and ranks they take."""

from __future__ import annotations

import onnx_ir as ir

from qdqsel.graph.encodings import Encoding, carried_encoding, encoding_of
from qdqsel.graph.group import REQUANTIZE
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, ORDERINGS, PRODUCTS, QUANTIZE, RESHAPES, names
from qdqsel.graph.values import made_by, operand, rank_of, static_shape

_T = ir.DataType

MAX_RANK = 5  # of any tensor
FP16_MAX = 65504.0  # float ops run in fp16
EXP_FLOOR = -80.0  # float Exp goes wrong from -89 down, and is zero in fp16 long before
TENSOR_TYPES = frozenset({_T.FLOAT, _T.FLOAT16, _T.INT32, _T.INT64, _T.BOOL})
LACKED_TYPES = (_T.INT8, _T.INT16, _T.UINT16, _T.DOUBLE)  # as plain numbers, with no encoding

# The provider takes these, except where a rule says otherwise.
SUPPORTED = (MOVERS | ORDERINGS) | names(
    "Abs Add And ArgMax ArgMin Asin Atan AveragePool BatchNormalization Cast Ceil Clip Concat Conv ConvTranspose Cos "
    "CumSum Div Elu Equal Exp Floor Gelu Gemm GlobalAveragePool GridSample GroupNormalization HardSigmoid HardSwish "
    "InstanceNormalization IsNaN LRN LayerNormalization LeakyRelu Log LogSoftmax LpNormalization LpPool MatMul Max "
    "Mean Min Mish Mod Mul Neg Not OneHot Or PRelu Pow RMSNormalization Reciprocal ReduceL2 ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceSum Relu Resize RoiAlign Round ScatterElements ScatterND Selu Sigmoid Sign Sin Softmax "
    "Softplus Sqrt Sub Sum Tan Tanh ThresholdedRelu TopK Where Xor"
)
STOP_AT_RANK_4 = names(
    "ArgMax ArgMin Atan BatchNormalization Ceil Cos Elu Floor GlobalMaxPool HardSwish InstanceNormalization Log "
    "LogSoftmax LpNormalization Neg Round Sign Sin Softplus Sqrt Tan Tanh TopK"
)
CONTRIB_SUPPORTED = {f"com.microsoft.{op}" for op in ("FusedMatMul", "MatMulNBits", "QuickGelu")}
TAKE_SIGNED = MOVERS | PRODUCTS | names("Add Mul Relu Sigmoid Tanh ReduceMean") | {REQUANTIZE}


def before_reshapes(value: ir.Value) -> tuple[ir.Value, list[Encoding]]:
    """The value that this one is a reshape of, and the encodings that it passes through above the rank limit."""
    encodings: list[Encoding] = []
    while True:
        reshape, dequantize = made_by(value, *RESHAPES), made_by(value, DEQUANTIZE)
        quantize = dequantize and rank_of(value) > MAX_RANK and made_by(dequantize.inputs[0], QUANTIZE)
        if reshape and static_shape(operand(reshape)) is not None:
            value = operand(reshape)
        elif (
            quantize
            and (carried := carried_encoding(value))
            and carried.per_tensor
            and carried == encoding_of(quantize)
        ):
            value, encodings = operand(quantize), [carried, *encodings]
        else:
            return value, encodings

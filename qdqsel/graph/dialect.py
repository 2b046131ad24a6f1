"""The forms other than standard float32 or QDQ ONNX in which models come."""

from __future__ import annotations

from enum import StrEnum


class Dialect(StrEnum):
    HALF = "fp16 or bf16"
    QOPERATOR = "QOperator"
    DYNAMIC = "dynamic quantization"
    BLOCKS = "MatMulNBits"
    FUSED = "ONNX Runtime's fused ops"
    CLASSICAL = "ai.onnx.ml"
    LATER_OPSET = "an opset later than ONNX Runtime's"
    IDIOM = "a data-dependent form"


# Their kernels round in ways of their own, or do not exist, so the imported model is what a result is judged against.
JUDGED_AS_IMPORTED = frozenset(Dialect) - {Dialect.FUSED, Dialect.CLASSICAL, Dialect.IDIOM}

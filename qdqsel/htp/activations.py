"""The provider's rules for the encodings of values that vary at run time."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import I8, I16, U8, U16, Encoding, Interval, encoding_of
from qdqsel.graph.ops import QUANTIZE
from qdqsel.graph.qdq import insert_qdq
from qdqsel.graph.values import op_of

I16_TOP = 0x7F7F  # the HTP multiplies by two signed bytes, and larger values do not split into them
LOG_SPAN = 4.0  # u16 Log returns a constant unless its output's encoding is at least this wide
SOFTMAX_SPAN = 0.25  # Softmax is wrong if its u16 input, or coarse if its u8 output, is encoded more narrowly
# Beyond these inputs, the function changes by less than a 16-bit step.
FLAT_BEYOND = {
    "Sigmoid": Interval(-12, 12),
    "Tanh": Interval(-6, 6),
    "Exp": Interval(-100, math.inf),
    "Gelu": Interval(-6, math.inf),
}
# What the u16 kernels write, whatever the model says.
PREFERRED = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), Encoding.of(2**-16, 0, U16)),
    "Tanh": Encoding.of(2**-15, 32768, U16),
}


def covering(span: Interval, dtype: np.dtype) -> Encoding:
    """The finest encoding of this type that the HTP can compute with."""
    return Encoding.covering(span, dtype, I16_TOP if dtype == I16 else None)


def is_symmetric(encoding: Encoding) -> bool:
    middle = {U8: 128, U16: 32768}.get(encoding.dtype, 0)
    return bool((encoding.zero_point.astype(np.float32) == middle).all())


def takes_activation(encoding: Encoding) -> bool:
    return encoding.per_tensor and encoding.dtype in (U8, U16, I8, I16)


def second_operand_type(op: str, carried: Encoding | None, wide_products: bool) -> np.dtype:
    """The type for the second of two run-time factors, of which the first is u16."""
    if not wide_products or (carried is not None and carried.dtype == U8):
        return U8
    return I16 if op in ("MatMul", "Gemm") else U16


def narrows_second_operand(first: Encoding, second: Encoding) -> bool:
    """Whether the provider cuts a product's 16-bit second operand to 8 bits, as it does unless that is symmetric."""
    return second.dtype.itemsize > 1 and not (
        first.dtype.itemsize == 2 and second.dtype == I16 and is_symmetric(second)
    )


def is_too_narrow_for_log(result: Encoding) -> bool:
    return result.dtype == U16 and result.step * np.iinfo(U16).max < LOG_SPAN


def wide_enough_for_log(result: Encoding) -> Encoding:
    low = result.interval.low
    return covering(Interval(low, low + LOG_SPAN * 1.01), U16)  # the 1% outlasts the rounding of its scale


def is_too_narrow_for_softmax(encoding: Encoding) -> bool:
    return encoding.interval.high - encoding.interval.low < SOFTMAX_SPAN


def wide_enough_for_softmax(span: Interval) -> Interval:
    return span.join(Interval(-SOFTMAX_SPAN, SOFTMAX_SPAN))


def with_finer_inputs(model: ir.Model) -> ir.Model | None:
    """A copy whose u8 inputs are quantized through u16, or None if it has none.

    The HTP rounds to u8 through fp16, which puts 2% of the values one step off. Through u16, it is 0.2%.
    """
    editor, changed = Editor(model.clone()), False
    for value in editor.model.graph.inputs:
        for reader in value.consumers():
            coarse = encoding_of(reader) if op_of(reader) == QUANTIZE else None
            if coarse and coarse.per_tensor and coarse.dtype == U8 and value.dtype == ir.DataType.FLOAT:
                fine = Encoding.of(coarse.step / 256, int(coarse.zero_point.item()) * 256, U16)
                reader.replace_input_with(0, insert_qdq(editor, reader, value, fine))
                changed = True
    return editor.model if changed else None

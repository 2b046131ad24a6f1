"""MatMulNBits, as a MatMul by a blockwise DQ of the same integers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.dialects.registry import contrib, imports, refuse
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.ops import DEQUANTIZE


def _unpacked(packed: np.ndarray, rows: int, bits: int) -> np.ndarray:
    """Unpack low-bit integers from bytes, lowest bits first."""
    fields = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return (fields & np.uint8((1 << bits) - 1)).reshape(rows, -1)


@imports(Dialect.BLOCKS, *contrib("MatMulNBits"))
def matmul_n_bits(
    e: Emitter,
    a: Term,
    b: Term,
    scales: Term,
    zero_points: Term | None = None,
    order: Term | None = None,
    bias: Term | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # only lets a kernel round the input
    weight_prepacked: int = 0,
) -> Term:
    blocks, dtype = -(-K // block_size), (ir.DataType.UINT8 if bits == 8 else ir.DataType.UINT4).numpy()
    refuse(g_idx=order, weight_prepacked=weight_prepacked, an_odd_number_of_bits=bits not in (2, 4, 8))
    refuse(
        sizes_that_do_not_match=min(N, block_size) < 1
        or b.size * 8 != N * blocks * block_size * bits
        or scales.size != N * blocks
    )
    integers, steps = _unpacked(b.array, N, bits)[:, :K].T, scales.array.reshape(N, blocks).T
    if zero_points is not None and zero_points.dtype != np.uint8:  # real ones, which no DQ has
        block = np.arange(K) // block_size
        return a @ ((integers - zero_points.array.reshape(N, blocks).T[block]) * steps[block]) + (bias or 0)
    zeros = _unpacked(zero_points.array, N, bits)[:, :blocks].T if zero_points else np.full((blocks, N), 1 << bits - 1)
    parts = (np.ascontiguousarray(each) for each in (integers.astype(dtype), steps, zeros.astype(dtype)))
    return a @ e.op(DEQUANTIZE, *map(e.const, parts), axis=0, block_size=block_size) + (bias or 0)


@imports(Dialect.BLOCKS, *contrib("GatherBlockQuantized"))
def gather_block_quantized(
    e: Emitter, data: Term, indices: Term, scales: Term, zero_points: Term | None = None, *,
    bits: int = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> Term:  # fmt: skip
    """A lookup in the dequantized table. The HTP takes only one encoding for a table."""
    refuse(a_float_type=not block_size or "int" not in data.dtype.name)
    is_packed = data.dtype == np.uint8

    def integers(x: Term) -> np.ndarray:
        array = _unpacked(x.array, x.size // x.shape[-1], bits).reshape(*x.shape[:-1], -1) if is_packed else x.array
        return array.astype(np.float32)

    table = integers(data)
    blocks = np.arange(table.shape[quantize_axis]) // block_size
    zeros = integers(zero_points).take(blocks, quantize_axis) if zero_points else is_packed << (bits - 1)
    return e.const((table - zeros) * scales.array.take(blocks, quantize_axis), np.float32).take(indices, gather_axis)

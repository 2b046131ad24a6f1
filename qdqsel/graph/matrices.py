"""A Conv, Gemm or MatMul as a plain product of matrices, one for each group: rows of inputs by a weight."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from qdqsel.graph.values import attribute, is_constant, operand, rank_of, shape_of
from qdqsel.graph.windows import windows


def is_plain_product(node: ir.Node) -> bool:
    matrix = node.op_type in ("Gemm", "MatMul") and rank_of(operand(node, 1)) == 2 and not attribute(node, "transA")
    return (matrix or node.op_type == "Conv") and is_constant(node.inputs[1]) and not is_constant(node.inputs[0])


def as_matrices(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """[groups, inputs, outputs]"""
    if node.op_type == "Conv":
        return weight.reshape(attribute(node, "group", 1), -1, weight[0].size).swapaxes(1, 2)
    return (weight.T if attribute(node, "transB") else weight)[None]


def as_weight(node: ir.Node, matrices: np.ndarray) -> np.ndarray:
    by_output = node.op_type == "Conv" or attribute(node, "transB")
    return np.ascontiguousarray(matrices.swapaxes(1, 2) if by_output else matrices).reshape(shape_of(operand(node, 1)))


def as_rows(node: ir.Node, x: np.ndarray, most: int) -> np.ndarray:
    """[groups, rows, inputs], with up to `most` rows, spread evenly."""
    if node.op_type != "Conv":
        rows = x.reshape(-1, x.shape[-1])
        return rows[None, _spread(len(rows), most)]
    axes = windows(node)
    padded = np.pad(x, [(0, 0), (0, 0), *((each.before, each.after) for each in axes)])
    places = (len(x), *(each.number for each in axes))
    sample, *starts = np.unravel_index(_spread(math.prod(places), most), places)
    taps = np.indices([each.kernel for each in axes]).reshape(len(axes), -1)
    at = [start[:, None] * each.stride + tap * each.dilation for each, start, tap in zip(axes, starts, taps)]
    patches = np.moveaxis(padded, 1, -1)[sample[:, None], *at].swapaxes(1, 2)  # [rows, channels, taps]
    return patches.reshape(len(sample), attribute(node, "group", 1), -1).swapaxes(0, 1)


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).astype(int)

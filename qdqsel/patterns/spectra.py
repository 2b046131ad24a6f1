"""The logarithm of a power spectrum, with which most models of sound begin."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from qdqsel.graph.ops import MOVERS, names

_SPECTRAL = MOVERS | names("Add Mul Pow Sqrt Clip Max Concat ReduceSum MatMul Gemm Conv")


def spectra(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Of these nodes, each Log of a power, and the ops that lead to it from the products that are squared."""
    found, given = set[ir.Node](), set(nodes)
    for log in (node for node in given if node.op_type == "Log"):
        queue = [log]
        for node in (node for node in queue if node.op_type != "Conv"):
            earlier = (each for each in node.predecessors() if each in given and each.op_type in _SPECTRAL)
            queue += [each for each in earlier if each not in queue]
        if any(node.op_type == "Pow" or (node.op_type == "Mul" and len(set(node.inputs)) == 1) for node in queue):
            found.update(queue)
    return found

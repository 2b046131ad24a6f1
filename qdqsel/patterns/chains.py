"""Runs of ops in which each feeds only the next, whether or not Q/DQ nodes stand between them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.graph.encodings import carried_encoding, encoding_of
from qdqsel.graph.ops import DEQUANTIZE, MOVERS, QDQ, QUANTIZE, RESHAPES
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import is_constant, made_by, only_consumer, op_of, operand, static_shape


class Link(NamedTuple):
    """An op of a chain."""

    node: ir.Node
    slot: int  # through which it reads the op before it
    result: ir.Value  # as the op after it reads it


def is_rounded(value: ir.Value) -> bool:
    return made_by(value, DEQUANTIZE) is not None


def before_rounding(value: ir.Value) -> ir.Value:
    """What a Q and DQ made the value from, if nothing else reads any of the three."""
    dequantize = made_by(value, DEQUANTIZE)
    quantize = dequantize and made_by(dequantize.inputs[0], QUANTIZE)
    alone = quantize and only_consumer(quantize.outputs[0]) and only_consumer(operand(quantize))
    return operand(quantize) if quantize and alone and encoding_of(quantize) == carried_encoding(value) else value


def after_rounding(value: ir.Value) -> ir.Value:
    """What the Q that alone reads the value, and a DQ after it, make of it."""
    quantize = only_consumer(value)
    readers = quantize.successors() if quantize and op_of(quantize) == QUANTIZE else ()
    return next((reader.outputs[0] for reader in readers if op_of(reader) == DEQUANTIZE), value)


def maker(value: ir.Value, *ops: str) -> ir.Node | None:
    """The op, among these, that makes the value for one reader alone, and is quantized exactly if the value is."""
    reader, node = only_consumer(value), made_by(before_rounding(value), *ops)
    if reader is None or node is None or node.graph is not reader.graph:
        return None
    varying = [each for _, each in real_inputs(node) if not is_constant(each)]
    return node if varying and all(is_rounded(each) == is_rounded(value) for each in varying) else None


def rearrangements(value: ir.Value) -> Iterator[Link]:
    """The reshapes and transposes that lead to the value and keep its encoding, last first."""
    while (node := maker(value, "Transpose", *RESHAPES)) and static_shape(operand(node)) is not None:
        if carried_encoding(operand(node)) != carried_encoding(value):
            return
        yield Link(node, 0, value)
        value = operand(node)


def moved_on(value: ir.Value) -> Iterator[ir.Node]:
    """The Q, DQ and moving nodes that the value passes through before anything computes with it."""
    queue = [value]
    while queue:
        for node, slot in queue.pop().uses():
            if slot == 0 and (op_of(node) in QDQ or op_of(node) in MOVERS):
                queue += node.outputs
                yield node

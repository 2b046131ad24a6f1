"""Values that are no data: NaN and infinities that a model tests for, and huge numbers that only lose a comparison."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import constant
from qdqsel.graph.ops import MOVERS, ORDERINGS, names
from qdqsel.graph.qdq import real_inputs
from qdqsel.graph.values import attribute, is_constant, is_float, op_of

_TESTS = names("IsNaN IsInf")
_COPYING = MOVERS | names("Concat Identity")
_SCATTERS = names("ScatterElements ScatterND")
_FLATTENING = names("Exp Sigmoid Tanh Clip")  # their result is the same for any number that is far enough out


def _is_test(node: ir.Node) -> bool:
    arrays = map(constant, node.inputs) if node.op_type in ORDERINGS | {"Equal"} else ()
    is_self_comparison = node.op_type == "Equal" and node.inputs[0] is node.inputs[1]
    with_infinity = any(each is not None and each.dtype.kind == "f" and np.isinf(each).any() for each in arrays)
    return op_of(node) in _TESTS or is_self_comparison or with_infinity


def tested_values(graph: ir.Graph) -> set[ir.Value]:
    """The values that the model tests for NaN or infinity, and their copies."""
    found = [value for node in graph if _is_test(node) for _, value in real_inputs(node) if not is_constant(value)]
    for value in found:
        node = value.producer()
        copies = [each for _, each in real_inputs(node)] if node and op_of(node) in _COPYING else []
        copies += [each for node in value.consumers() if op_of(node) in _COPYING for each in node.outputs]
        found += [
            each for each in dict.fromkeys(copies) if each not in found and is_float(each) and not is_constant(each)
        ]
    return set(found)


def nodes_around(values: Iterable[ir.Value]) -> set[ir.Node]:
    return {node for value in values for node in (value.producer(), *value.consumers()) if node}


def rivals(sentinel: ir.Value, is_low: bool) -> set[ir.Value] | None:
    """The values that a huge number meets, if all that it does is lose to them. None if it may reach an answer."""
    beats, holders, met = "Max" if is_low else "Min", [sentinel], set[ir.Value]()
    for value in holders:
        if value.is_graph_output():
            return None
        for node, slot in value.uses():
            op = str(attribute(node, "reduction", "")).title() if op_of(node) in _SCATTERS else op_of(node)
            met.update(each for _, each in real_inputs(node))
            passes = op in _COPYING | {"Where", "Add", "Max", "Min", "None", ""} or (op == "Sub" and slot == 0)
            if op in (beats, f"Reduce{beats}") or (op in _FLATTENING and (is_low or op != "Exp")):
                met.update(node.outputs)
            elif passes:
                holders += [each for each in node.outputs if each not in holders]
            else:
                return None
    return met

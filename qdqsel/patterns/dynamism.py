"""Shapes that are not static: where each begins, and what would end it."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from qdqsel.graph.ops import CONTROL_FLOW, RANDOM, is_parameter, names
from qdqsel.graph.values import fed_inputs, is_constant, is_float, is_used, made_by, reads, size_of, static_shape

Cause = ir.Node | ir.Value  # a node whose inputs are static and whose result is not, or an input of the model
_SHAPED_BY_VALUES = names("NonZero NonMaxSuppression Unique Compress")
_FEW_NUMBERS = 8  # in an input that is a setting, and not data


def descendants(graph: ir.Graph, values: Iterable[ir.Value]) -> list[ir.Node]:
    reached, found = set(values), []
    for node in graph:
        if not reached.isdisjoint(reads(node)):
            found.append(node)
            reached.update(node.outputs)
    return found


def is_static(node: ir.Node) -> bool:
    return all(static_shape(value) is not None for value in (*reads(node), *filter(is_used, node.outputs)))


def causes(graph: ir.Graph) -> dict[ir.Node, Cause]:
    """For each node at or after a dynamic shape, the first cause that it follows."""
    known: list[Cause] = [value for value in fed_inputs(graph) if static_shape(value) is None]
    first: dict[object, int] = {value: n for n, value in enumerate(known)}
    if not known and all(static_shape(value) is not None for node in graph for value in node.outputs):
        return {}
    for node in graph:
        earlier = [first[value] for value in reads(node) if value in first]
        if not earlier and not is_static(node):
            earlier.append(len(known))
            known.append(node)
        if earlier:
            first |= dict.fromkeys((node, *node.outputs), min(earlier))
    return {node: known[first[node]] for node in graph if node in first}


def depends_on_data(cause: Cause) -> bool:
    if not isinstance(cause, ir.Node) or cause.domain or cause.op_type in CONTROL_FLOW:
        return False
    return cause.op_type in _SHAPED_BY_VALUES or bool(_parameters(cause))


def _parameters(node: ir.Node) -> list[ir.Value]:
    slots = enumerate(node.inputs)
    return [value for slot, value in slots if value and is_parameter(node.op_type, slot) and not is_constant(value)]


def sets_scales(node: ir.Node, depth: int = 3) -> bool:
    """Whether the node works towards a Resize's scales, which must be exact."""
    uses = (
        use for value in node.outputs if is_float(value) and 0 < size_of(value) <= _FEW_NUMBERS for use in value.uses()
    )
    return any(
        slot == 2 if reader.op_type == "Resize" else depth and sets_scales(reader, depth - 1) for reader, slot in uses
    )


def inputs_to_freeze(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The inputs that decide these nodes' shapes, if they are all just settings."""
    queue = [v for node in nodes for v in (reads(node) if node.op_type in _SHAPED_BY_VALUES else _parameters(node))]
    seen = set(queue)
    for value in queue:
        earlier = [each for each in reads(maker) if each not in seen] if (maker := value.producer()) else []
        queue += earlier
        seen.update(earlier)
    inputs = [value for value in dict.fromkeys(queue) if value.is_graph_input()]
    drawn = any(made_by(value, *RANDOM) for value in queue)
    return inputs if not drawn and all(size_of(value) <= _FEW_NUMBERS for value in inputs) else []

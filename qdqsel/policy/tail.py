"""The tail of a model: what follows a shape that depends on data. It runs on the CPU, as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from qdqsel.graph.ops import ORDERINGS, QDQ, names
from qdqsel.graph.values import is_float, operand
from qdqsel.htp.costs import multiplications
from qdqsel.patterns.dynamism import causes, depends_on_data, descendants, sets_scales

_ROUNDING = names("Ceil Floor Round Cast")
_LIGHT = 0.25  # of the multiplications: the most that the CPU is given, though the HTP could take them


def tail_of(graph: ir.Graph) -> set[ir.Node]:
    """Empty if the model has none, or if it would take too much off the HTP."""
    following = causes(graph)
    roots = [node for node, cause in following.items() if cause is node]
    if not following or not all(map(depends_on_data, following.values())):
        return set()
    allowed = _LIGHT * sum(map(multiplications, graph))
    deciding = _decisions_behind(graph, roots) | set(filter(sets_scales, graph))
    tail = {*following, *deciding, *descendants(graph, (value for node in deciding for value in node.outputs))}
    lengths = {node for node in deciding if node.op_type in _ROUNDING}
    with_products = tail | _serving_only(graph, lengths, lambda _: True)
    if sum(map(multiplications, with_products)) <= allowed:
        tail = with_products
    tail |= _serving_only(graph, lengths, lambda node: not multiplications(node))
    if allowed:  # what only prepares an input for the tail is not worth a trip to the HTP
        computed = set(descendants(graph, (v for node in graph if multiplications(node) for v in node.outputs)))
        tail |= _serving_only(graph, tail, lambda node: node not in computed and not multiplications(node))
    tail = _at_whole_groups(graph, tail)
    has_head = any(node not in tail and node.op_type not in QDQ for node in graph)
    return tail if has_head and sum(map(multiplications, tail)) <= allowed else set()


def _decisions_behind(graph: ir.Graph, roots: Sequence[ir.Node]) -> set[ir.Node]:
    """The roundings and comparisons of reals on the way to the roots. A hair's error in them changes a length."""
    before_products: set[ir.Node] = set()
    for node in reversed(graph):
        if multiplications(node) or not before_products.isdisjoint(node.successors()):
            before_products.add(node)
    queue, seen = list(roots), set(roots)
    for node in queue:
        earlier = [each for each in node.predecessors() if each not in seen and each not in before_products]
        queue += earlier
        seen.update(earlier)
    deciding = (node for node in queue if node.op_type in _ROUNDING | ORDERINGS and is_float(node.inputs[0]))
    return {node for node in deciding if node.op_type != "Cast" or not is_float(node.outputs[0])}


def _serving_only(graph: ir.Graph, served: set[ir.Node], may_join: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """`served`, and the nodes whose results go nowhere else."""
    found = set(served)
    for node in reversed(graph):
        if (
            found.issuperset(node.successors())
            and not any(v.is_graph_output() for v in node.outputs)
            and may_join(node)
        ):
            found.add(node)
    return found


def _at_whole_groups(graph: ir.Graph, tail: set[ir.Node]) -> set[ir.Node]:
    """An op that stays on the HTP keeps its Q, and the DQ after that."""
    kept = set(tail)
    for node in graph:
        if node in kept and node.op_type in QDQ and (before := operand(node).producer()) and before not in kept:
            kept.remove(node)
    return kept

"""Where to cut a model whose shapes depend on data, so that the part after the cut holds the most work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.editing import Editor
from qdqsel.graph.inference import InvalidNode
from qdqsel.graph.ops import ORDERINGS, PRODUCTS, RANDOM, RECURRENT, names
from qdqsel.graph.simplify import simplify
from qdqsel.graph.values import is_constant, operand, reads, size_of
from qdqsel.htp.costs import multiplications
from qdqsel.patterns.dynamism import descendants

LENGTH = 32  # that the advice gives to whatever data decides
# A hair's error changes the results of these, or builds up in them. What leads to them is better left on the CPU.
_TOUCHY = RANDOM | RECURRENT | ORDERINGS | names("Floor Ceil Round Mod Equal CumSum Atan ArgMax ArgMin TopK")


class Cut(NamedTuple):
    starts: Mapping[str, Sequence[object]]  # each tensor's shape
    share: float  # of the model's multiplications


def best_cut(model: ir.Model, roots: Sequence[ir.Node]) -> Cut | None:
    """The tensors before the last stretch of products after these nodes, or None if no products follow them."""
    graph = _at_one_length(model, roots).graph
    given = [value for value in graph.inputs if value.name not in {each.name for each in model.graph.inputs}]
    later = descendants(graph, given)
    feeding = _with_ancestors(graph, {node for node in later if node.op_type in PRODUCTS})
    left = _with_ancestors(graph, {node for node in later if node in feeding and node.op_type in _TOUCHY})
    products = [node for node in later if node.op_type in PRODUCTS and node not in left and is_constant(node.inputs[1])]
    part = {*products, *descendants(graph, (value for node in products for value in node.outputs))}
    varying = {*given, *(value for node in later if node not in part for value in node.outputs)}
    starts = {
        value.name or "": list(value.shape or ())
        for node in later
        if node in part
        for value in reads(node)
        if value in varying
    }
    work = _work if all(map(multiplications, products)) else _weights  # like is compared with like
    return Cut(starts, sum(map(work, part)) / max(sum(map(work, graph)), 1)) if products else None


def _work(node: ir.Node) -> int:
    """Count multiplications. A product of unknown shape counts as one use of its weight."""
    return multiplications(node) or _weights(node)


def _weights(node: ir.Node) -> int:
    return size_of(operand(node, 1)) if node.op_type in PRODUCTS else 0


def _with_ancestors(graph: ir.Graph, nodes: set[ir.Node]) -> set[ir.Node]:
    for node in reversed(graph):
        if not nodes.isdisjoint(node.successors()):
            nodes.add(node)
    return nodes


def _at_one_length(model: ir.Model, roots: Sequence[ir.Node]) -> ir.Model:
    """A copy in which the roots' results are inputs, with static shapes if the rest of the model takes those."""

    def copy(length: int | None) -> Editor:
        editor, cut_off = Editor(model.clone()), {node.name for node in roots}
        for value in [value for node in editor.model.graph if node.name in cut_off for value in node.outputs]:
            sizes = [size if isinstance(size, int) else length for size in value.shape or ()]
            fed = ir.Value(type=value.type, shape=None if value.shape is None else ir.Shape(sizes))
            editor.take_name(value, fed)
            editor.model.graph.inputs.append(fed)
            value.replace_all_uses_with(fed, replace_graph_outputs=True)
        return editor

    try:
        simplify(sized := copy(LENGTH))
    except (QdqselError, InvalidNode):
        sized = copy(None)
    return sized.model

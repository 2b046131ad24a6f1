"""One module for each dialect. A node that cannot be imported exactly stays as it is, with the reason."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from qdqsel import limits
from qdqsel.errors import gist
from qdqsel.frontend.dialects import (  # noqa: F401
    attention,
    bags,
    blocks,
    classical,
    dynamic,
    experts,
    fused,
    idioms,
    later,
    linear_attention,
    masked_rows,
    qoperator,
)
from qdqsel.frontend.dialects.registry import IMPORTERS
from qdqsel.graph.annotations import DIALECTS, IMPORTED_FROM, NOT_IMPORTED
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.editing import Editor, detach
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.inference import InvalidNode
from qdqsel.graph.lineage import set_lineage
from qdqsel.graph.values import is_used, op_of

# Given a node, the nodes that would replace it, their results and its dialect. Raises `Unbuildable` if they differ.
ImportCheck = Callable[[ir.Node, Sequence[ir.Node], Sequence[ir.Value | None], Dialect], None]


def import_node(editor: Editor, node: ir.Node, check: ImportCheck | None = None) -> list[ir.Node] | None:
    """Put standard nodes in its place and return them, if the node is of a dialect."""
    for dialect, formula, when in IMPORTERS.get(op_of(node), ()):
        if not (matched := when is None or when(node)):
            continue
        e = Emitter(editor, node, limits.NODES)
        try:
            results = e.call(formula, e.terms(node.inputs), matched)
            if check and dialect not in (Dialect.IDIOM, Dialect.LATER_OPSET):  # these are ONNX's own ops
                check(node, list(e.nodes), [each.value if each else None for each in results], dialect)
        except (Unbuildable, InvalidNode) as refusal:  # ONNX has no rules by which such a node could be checked first
            e.discard()
            NOT_IMPORTED.set(node, gist(refusal))
            continue
        DIALECTS.set(editor.model, (DIALECTS.get(editor.model) or frozenset()) | {dialect})
        return _replace(e, results)
    return None


def _replace(e: Emitter, results: Sequence[Term | None]) -> list[ir.Node]:
    """The new nodes count as the user's own, so that each has its own paths to take."""
    e.commit()
    for node in e.nodes:
        set_lineage(node, None)
        IMPORTED_FROM.set(node, e.node.name)
    for old, new in zip(e.node.outputs, results):
        if new is not None and is_used(old):
            takes_name = new.value.producer() in e.nodes and not (old.is_graph_output() or new.value.is_graph_output())
            e.editor.replace(old, new.value)
            if takes_name:
                e.editor.take_name(old, new.value)
    detach(e.node)
    return list(e.nodes)

"""The adapter for a front: what comes before a bucketed tensor runs on the CPU, at whatever length it has."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.cuts import cut
from qdqsel.graph.excerpts import showing
from qdqsel.graph.joining import append
from qdqsel.graph.values import numpy_type, reads
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.wrapping import ADAPTER, Adapter, Values, Wrapper


def split_front(model: ir.Model, tensors: Sequence[str]) -> tuple[ir.Model, ir.Model]:
    """The front, which gives these tensors and any output that does not follow from their values, and the rest."""
    following: set[str | None] = set(tensors)
    for node in (node for node in model.graph if node.op_type not in ("Shape", "Size")):
        if any(value.name in following for value in reads(node)):
            following.update(value.name for value in node.outputs)
    outputs = [value.name or "" for value in model.graph.outputs]
    cut(
        rest := model.clone(),
        tensors,
        [name for name in outputs if name in following and name not in tensors],
        infer_foreign,
    )
    return showing(
        model, dict.fromkeys([*tensors, *(name for name in outputs if name not in following)]), only=True
    ), rest


def after_front(front: Run, rest: Run, feed: Feed) -> Feed:
    made = front(feed)
    return made | rest(feed | made)


@dataclass(frozen=True, eq=False)
class Front(Adapter):
    model: ir.Model  # in standard ONNX, at the working opset

    def enter(self, w: Wrapper, given: Values) -> Values:
        """Add the front's nodes, inside an If that is always taken, so that the provider takes none of them."""
        graph, outputs = w.editor.model.graph, self.model.graph.outputs
        always = w.op("Greater", w.length(w.op("Shape", w.op("Unsqueeze", next(iter(given.values())), 0)), 0), 0)

        def branch(before: int, values: Sequence[ir.Value]) -> ir.Graph:
            results = [w.op("Identity", value, dtype=like.dtype) for value, like in zip(values, outputs)]
            graph.remove(nodes := list(graph)[before:])
            return ir.Graph([], results, nodes=nodes, name=w.editor.name(ADAPTER))

        never = branch(len(graph), [w.editor.constant(np.zeros(0, numpy_type(like))) for like in outputs])
        before, made = len(graph), append(w.editor, self.model, given)
        taken = branch(before, list(made.values()))
        results = w.editor.append("If", [always], ADAPTER, len(outputs), then_branch=taken, else_branch=never)
        for result, like in zip(results, outputs):
            result.type = like.type
        return dict(zip(made, results))

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        return {value.name or "": entered[value.name or ""] for value in self.model.graph.outputs}

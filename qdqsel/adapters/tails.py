"""The adapter for a tail: what follows a shape that depends on data runs on the CPU, after the static head."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from qdqsel.graph.joining import append
from qdqsel.patterns.dynamism import is_static
from qdqsel.runtime.wrapping import Adapter, Values, Wrapper


@dataclass(frozen=True, eq=False)
class Tail(Adapter):
    model: ir.Model

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        graph = w.editor.model.graph
        before, outputs = len(graph), append(w.editor, self.model, given | results)
        w.on_cpu += filter(is_static, list(graph)[before:])
        return outputs

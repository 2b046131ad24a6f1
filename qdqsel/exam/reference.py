"""The user's own model, as the exam runs it, and what is compared of its answers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.merged import unmerged
from qdqsel.frontend.inputs import set_shapes
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.dialect import JUDGED_AS_IMPORTED
from qdqsel.graph.excerpts import showing
from qdqsel.graph.values import fed_inputs, is_constant, reads, static_shape
from qdqsel.policy.tail import tail_of
from qdqsel.runtime.cpu import CpuError, open_as_needed, open_on_cpu, run_on_cpu
from qdqsel.runtime.feeds import Feed, Run
from qdqsel.runtime.foreign import infer_foreign
from qdqsel.runtime.kernel_check import kernel_check

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
_IMPORTED = "your file as it was imported, since ONNX Runtime cannot run it on the CPU"


class Reference:
    """The user's model. `prepared` is the same in static form at some size, if that is at hand."""

    def __init__(self, model: ir.Model, samples: Iterable[Feed], prepared: ir.Model | None = None) -> None:
        self.model, first = model, next(iter(samples))
        if prepared is None:  # a short sample may hide a part of the model, as an empty past does
            decoder, largest = unmerged(model).decoder, max(samples, key=lambda feed: sum(map(np.size, feed.values())))
            prepared = _prepare(decoder, _shapes_of(decoder, largest))
        self.prepared, self._known = prepared, {_shapes(prepared): prepared}
        graph, dialects = self.prepared.graph, DIALECTS.get(self.prepared) or frozenset()
        self.stand_in = "" if not dialects & JUDGED_AS_IMPORTED or _can_run(model, first) else _IMPORTED
        self.unshaped = [value.name or "" for value in graph.outputs if static_shape(value) is None]
        self.names = own = made_names(self.prepared if self.stand_in else model)
        tail = tail_of(graph) if self.unshaped else set()
        handed = (value for node in graph if node in tail for value in reads(node) if value.producer() not in tail)
        self.handover = list(dict.fromkeys(v.name or "" for v in handed if v.name in own and not is_constant(v)))
        self.reorders_rows = any(node.op_type in ("NonMaxSuppression", "TopK", "Unique") for node in graph)
        self.from_tail = [value.name or "" for value in graph.outputs if value.producer() in tail]

    def _prepared_at(self, shapes: Shapes) -> ir.Model:
        return self._known.get(shapes) or _prepare(self.model, shapes)

    def prepared_for(self, feed: Feed) -> ir.Model:
        return self._prepared_at(_shapes_of(self.model, feed))

    @contextmanager
    def running(self, shown: Sequence[str] = ()) -> Iterator[Run]:
        """Give the right answers, and the values that are `shown`."""
        if self.stand_in:

            def model_at(shapes: Shapes) -> ir.Model:
                return showing(self._prepared_at(shapes), shown)

            with open_as_needed(model_at, 1) as session:
                yield lambda feed: session(_shapes_of(self.model, feed))(feed)
        else:
            with open_on_cpu(showing(self.model, shown) if shown else self.model) as run:
                yield run


def made_names(model: ir.Model) -> set[str | None]:
    return {value.name for node in model.graph for value in node.outputs}


def _prepare(model: ir.Model, shapes: Shapes) -> ir.Model:
    set_shapes(copy := model.clone(), dict(shapes))
    return prepare(copy, infer_foreign, kernel_check(copy)).model


def _shapes_of(model: ir.Model, feed: Feed) -> Shapes:
    return tuple((value.name or "", np.shape(feed[value.name or ""])) for value in fed_inputs(model.graph))


def _shapes(model: ir.Model) -> Shapes:
    return tuple((value.name or "", static_shape(value) or ()) for value in fed_inputs(model.graph))


def _can_run(model: ir.Model, feed: Feed) -> bool:
    try:
        return bool(run_on_cpu(model, [feed]))
    except CpuError:
        return False

"""A merged decoder: one If holds the first step, and the step that has a past."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.adapters.caches import Cache, Start
from qdqsel.adapters.fused_caches import with_plain_caches
from qdqsel.errors import GateError
from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.excerpts import showing
from qdqsel.graph.joining import append
from qdqsel.graph.values import attribute, behind, fed_inputs, is_used, numpy_type, operand, reads, stored
from qdqsel.patterns.caches import cache_switch, growing_caches
from qdqsel.runtime.cpu import watch
from qdqsel.runtime.feeds import Feed
from qdqsel.runtime.wrapping import ADAPTER, Adapter, Values, Wrapper


class Unmerged(NamedTuple):
    decoder: ir.Model  # the step that has a past
    start: Start | None = None
    first: ir.Model | None = None  # what only the first step computes, such as the keys of a cross-attention


def unmerged(model: ir.Model) -> Unmerged:
    """The decoder within a model. One that is not merged is that itself."""
    if (switch := cache_switch(model.graph)) is None:
        return Unmerged(with_plain_caches(model))
    later, first = (_with_branch(model, name) for name in ("then_branch", "else_branch"))
    blanks = {
        each.name or "": array.shape
        for each in later.graph.outputs
        if (array := stored(behind(each, {"Identity"}))) is not None
    }
    pasts, read_first = (
        {each.past.name for each in growing_caches(later.graph)},
        {each.name for each in first.graph.inputs if each.uses()},
    )
    handed = [
        each.name or "" for each in fed_inputs(later.graph) if each.uses() and each.name not in pasts | read_first
    ]
    if len(handed) != len(blanks):
        raise GateError(
            f"The branches of {switch.name!r} cannot be made one step: the first makes {len(blanks)} tensors for later "
            f"ones, and those take {len(handed)}. Export the decoder with its past apart, with --no-post-process."
        )
    start = Start(operand(switch).name or "", dict(zip(blanks, handed)), blanks)
    for name in blanks:
        later.graph.outputs.remove(next(each for each in later.graph.outputs if each.name == name))
    return Unmerged(_pruned(later), start, _pruned(showing(first, blanks, only=True)) if blanks else None)


def without_what_is_only_measured(first: ir.Model, feeds: Iterable[Feed]) -> ir.Model:
    """Make a constant of each size that no first step changes, of a tensor that is needed for nothing but its size.

    An exporter takes the batch size from the decoder's hidden state, which would keep the whole decoder alive.
    """
    needed = set(first.graph.outputs)
    for node in reversed(first.graph):
        if node.op_type != "Shape" and not needed.isdisjoint(node.outputs):
            needed.update(reads(node))
    shapes = (node for node in first.graph if node.op_type == "Shape" and operand(node) not in needed)
    sizes = [reader.outputs[0] for node in shapes if operand(node).producer() for reader in node.successors()]
    seen, editor = defaultdict[ir.Value, list[np.ndarray]](list), Editor(first)
    for values in watch(first, [each.name or "" for each in sizes], feeds, {}, only=True) if sizes else ():
        for size in sizes:
            seen[size].append(values[size.name or ""])
    for size, (one, *others) in seen.items():
        if one.dtype == np.int64 and all(np.array_equal(one, other) for other in others):
            editor.replace(size, editor.constant(one))
    return _pruned(first)


def _with_branch(model: ir.Model, name: str) -> ir.Model:
    editor = Editor(model.clone())
    graph, switch = editor.model.graph, cache_switch(editor.model.graph)
    assert switch is not None
    branch = attribute(switch, name)
    nodes, results, weights = list(branch), list(branch.outputs), list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for weight in weights:
        graph.register_initializer(weight)
    graph.insert_before(switch, nodes)
    for old, new in zip(switch.outputs, results):
        editor.replace(old, new)
    remove_dead(graph)
    return editor.model


def _pruned(model: ir.Model) -> ir.Model:
    remove_dead(model.graph)
    for value in [value for value in model.graph.inputs if not is_used(value)]:
        model.graph.inputs.remove(value)
    return model


@dataclass(frozen=True, eq=False)
class FirstStep(Adapter):
    """The adapter that makes a merged decoder's first step look like any other."""

    cache: Cache
    first: ir.Model | None  # in standard ONNX, at the working opset

    def enter(self, w: Wrapper, given: Values) -> Values:
        start = self.cache.start
        assert start is not None
        flag = given[start.flag]
        entered = {start.flag: w.op("Or", flag, np.array(True), dtype=flag.dtype)}
        for axis in self.cache.pasts:
            length = w.op("Where", flag, w.length(given[axis.input], axis.number), 0)
            entered[axis.input] = w.resized(given[axis.input], axis.number, length)
        return entered | (self._computed(w, given, start, flag) if self.first else {})

    def entered(self, feed: Feed) -> Feed:
        """A later step only lacks its placeholders, so the host spares it the If's copies."""
        start = self.cache.start
        assert start is not None
        if self.cache.is_first(feed):
            return super().entered(feed)
        return feed | {name: np.zeros(start.placeholders[name], feed[by].dtype) for name, by in start.computed.items()}

    def _computed(self, w: Wrapper, given: Values, start: Start, flag: ir.Value) -> Values:
        """An If that gives each computed tensor twice: for the step, and as the output that the caller gets."""
        assert self.first is not None
        graph, taken = w.editor.model.graph, [given[name] for name in start.computed.values()]

        def branch(before: int, values: Sequence[ir.Value]) -> ir.Graph:
            outputs = [w.op("Identity", value, dtype=like.dtype) for value, like in zip(values, taken * 2)]
            graph.remove(nodes := list(graph)[before:])
            return ir.Graph([], outputs, nodes=nodes, name=w.editor.name(ADAPTER))

        zeros = (np.zeros(start.placeholders[name], numpy_type(like)) for name, like in zip(start.computed, taken))
        later = branch(len(graph), [*taken, *map(w.editor.constant, zeros)])
        before, made = len(graph), append(w.editor, self.first, given)
        first = branch(before, [made[name] for name in start.computed] * 2)
        results = w.editor.append("If", [flag], ADAPTER, 2 * len(taken), then_branch=later, else_branch=first)
        for result, like in zip(results, taken * 2):
            result.type = like.type
        return dict(zip([*start.computed.values(), *start.computed], results))

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        assert self.cache.start is not None
        return {name: entered[name] for name in self.cache.start.computed}

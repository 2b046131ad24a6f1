"""Edits that make narrow weights more accurate. Each gives a plan to try, or None if it has nothing to change."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.emitter import Emitter
from qdqsel.graph.encodings import I4, I8, Encoding, carried_encoding, constant
from qdqsel.graph.matrices import as_matrices, as_rows, as_weight, is_plain_product
from qdqsel.graph.values import attribute, attributes, input_at, is_constant, operand, rank_of, shape_of, size_of
from qdqsel.htp.table import Entry
from qdqsel.htp.weights import FREE_TO_WIDEN
from qdqsel.patterns.chains import maker
from qdqsel.pipeline.job import Job
from qdqsel.quantization.calibration import calibrate
from qdqsel.quantization.plan import Edit, Plan
from qdqsel.quantization.rounding import compensated, sharing
from qdqsel.runtime.cpu import watch

_ROWS = 1024  # of each product's input, from each sample
_MOST_SAMPLES = 64
_MOST_MOMENTS = 1 << 27  # numbers held at once, which is 512 MB
# Weights in one product. With fewer, BLAS's threads mostly wait for each other: ten times as long, if a core is busy.
_WORTH_THREADS = 2_000_000
_Source = list[list[ir.Node]]  # for each of the weights that meet the same rows, its readers


def _narrow_products(plan: Plan) -> dict[ir.Node, Encoding]:
    """The products whose weights lose something to 8 bits or fewer."""
    table, found = plan.table(), {}
    for node in filter(is_plain_product, plan.nodes):
        weight = operand(node, 1)
        for encoding in table.get(weight.name or "", Entry()).readers.get((node.name or "", 1), ()):
            if encoding.dtype in (I4, I8) and carried_encoding(weight) != encoding:
                found[node] = encoding
    return found


def _inputs(job: Job, plan: Plan, nodes: Sequence[ir.Node]) -> Iterator[tuple[ir.Node, np.ndarray]]:
    feeds = job.for_ranges.pick(_MOST_SAMPLES, bool(job.state))
    for seen in watch(plan.flat, {operand(node).name or "" for node in nodes}, feeds, job.state):
        yield from ((node, as_rows(node, seen[operand(node).name or ""], _ROWS)) for node in nodes)


def _weight(node: ir.Node) -> np.ndarray:
    return np.asarray(constant(node.inputs[1]))


def _in_batches(sources: Sequence[_Source]) -> Iterator[list[_Source]]:
    """Split the nodes into batches that fit in memory."""
    batch, held = list[_Source](), 0
    for source in sources:
        node = source[0][0]
        groups, inputs, _ = as_matrices(node, _weight(node)).shape
        if (size := groups * inputs**2) > _MOST_MOMENTS:
            continue
        if held + size > _MOST_MOMENTS:
            yield batch
            batch, held = [], 0
        batch, held = [*batch, source], held + size
    yield batch


def _sources(nodes: Iterable[ir.Node]) -> list[_Source]:
    """Group the readers of each weight, such as the steps of a loop, and then the weights that meet the same rows."""
    readers, sources = defaultdict(list), defaultdict(list)
    for node in nodes:
        readers[operand(node, 1)].append(node)
    for weight, alike in readers.items():
        if len(forms := {repr(attributes(node)) for node in alike}) == 1:
            sources[*map(operand, alike), *forms, shape_of(weight)[2:]].append(alike)
    return list(sources.values())


class _Moments:
    """The sum of x·xᵀ over rows. A wide sum is added to seldom, since each addition passes over all of it."""

    def __init__(self) -> None:
        self.seen, self._waiting = 0, list[np.ndarray]()
        self._sum: Any = 0

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        self.seen += rows.shape[1]
        if 2 * sum(each.shape[1] for each in self._waiting) >= rows.shape[2]:
            self.total()

    def total(self) -> np.ndarray:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting, 1), []
            self._sum += rows.swapaxes(1, 2) @ rows
        return self._sum


def with_compensated_rounding(job: Job, plan: Plan) -> Plan | None:
    encodings, edits = _narrow_products(plan), dict[str | None, Edit]()
    largest = max((size_of(operand(node, 1)) for node in encodings), default=0)
    with threadpool_limits(None if largest > _WORTH_THREADS else 1, "blas"):
        for batch in filter(None, _in_batches(_sources(encodings))):
            sums = [_Moments() for _ in batch]
            sum_of = {node: moments for source, moments in zip(batch, sums) for node in source[0]}
            for node, rows in _inputs(job, plan, list(sum_of)):
                sum_of[node].add(rows)
            for source, moments in zip(batch, sums):
                edits |= _rounded(source, moments, encodings)
    return replace(plan, edits=edits) if edits else None


def _rounded(source: _Source, moments: _Moments, encodings: Mapping[ir.Node, Encoding]) -> dict[str | None, Edit]:
    if not np.isfinite(moments.total()).all():
        return {}
    among, edits = sharing(moments.total(), moments.seen), dict[str | None, Edit]()
    for readers in source:
        matrices, encoding = as_matrices(readers[0], _weight(readers[0])), encodings[readers[0]]
        scale = encoding.scale if encoding.per_tensor else encoding.scale.reshape(len(matrices), 1, -1)
        rounded = compensated(matrices, scale, (-8, 7) if encoding.dtype == I4 else (-127, 127), among)
        edits |= dict.fromkeys((each.name for each in readers), Edit(encoding, as_weight(readers[0], rounded)))
    return edits


def with_corrected_biases(job: Job, plan: Plan) -> Plan | None:
    """The bias takes over the mean of the error that rounding the weights makes."""
    encodings = {node: each for node, each in _narrow_products(plan).items() if is_constant(input_at(node, 2))}
    means, edits = defaultdict(list), dict(plan.edits)
    for node, rows in _inputs(job, plan, list(encodings)) if encodings else ():
        means[node].append(rows.mean(1, keepdims=True))
    for node, encoding in encodings.items():
        edit = edits.get(node.name) or Edit(encoding)
        rounded = encoding.dequantize(encoding.quantize(_weight(node))) if edit.weight is None else edit.weight
        shift = np.nan_to_num(np.mean(means[node], 0) @ as_matrices(node, _weight(node) - rounded))
        edits[node.name] = edit._replace(bias=np.asarray(constant(node.inputs[2])) + shift.ravel())
    return replace(plan, edits=edits) if encodings else None


def _conv_pairs(nodes: Sequence[ir.Node]) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Convolutions with at most a Relu or the like between them, through which a positive factor passes."""
    convs = dict.fromkeys(node for node in nodes if node.op_type == "Conv" and all(map(_is_own_float, node.inputs[1:])))
    for second in convs:
        between = maker(operand(second), "Relu", "LeakyRelu", "PRelu")
        first = maker(operand(between or second), "Conv")
        if first is not None and first in convs:
            yield first, second


def _is_own_float(value: ir.Value | None) -> bool:
    return value is None or (value.const_value is not None and carried_encoding(value) is None)


def equalized(job: Job, plan: Plan) -> Plan | None:
    """Cross-layer equalization: a channel is scaled down in one layer and up in the next, until both peaks are equal.

    The tensors between them change, so they are calibrated again.
    """
    if not any(_conv_pairs(plan.nodes)):
        return None
    editor = Editor(plan.flat.clone())
    copies = {node.name: node for node in editor.model.graph}
    nodes = [copies[node.name] for node in plan.nodes]

    def scale(node: ir.Node, slot: int, factors: np.ndarray) -> None:
        if (array := constant(input_at(node, slot))) is not None:
            editor.register(
                scaled := editor.constant(array * factors.reshape(*factors.shape, *[1] * (array.ndim - factors.ndim)))
            )
            node.replace_input_with(slot, scaled)

    for first, second in _conv_pairs(nodes):
        (outputs, inputs, *_), groups = _weight(second).shape, attribute(second, "group", 1)
        made = abs(_weight(first)).reshape(groups * inputs, -1).max(1)
        read = abs(_weight(second)).reshape(groups, outputs // groups, inputs, -1).max((1, 3)).ravel()
        factors = np.sqrt(np.divide(made, read, out=np.ones_like(made), where=made * read > 0))
        scale(first, 1, 1 / factors)
        scale(first, 2, 1 / factors)
        scale(second, 1, factors.reshape(groups, inputs).repeat(outputs // groups, 0))
    remove_dead(editor.model.graph)
    return _calibrated_again(job, plan, editor.model, {node.name for node in nodes})


def _is_large_lookup(node: ir.Node) -> bool:
    if node.op_type != "Gather" or attribute(node, "axis", 0) or not _is_own_float(table := operand(node)):
        return False
    return rank_of(table) == 2 and size_of(table) > FREE_TO_WIDEN and len(table.consumers()) == 1


def with_row_scales(job: Job, plan: Plan) -> Plan | None:
    """Give each row of an embedding table its own scale, which is looked up beside it.

    The HTP takes one encoding for a table, in which a few large rows would cost all the others their steps.
    """
    if not any(map(_is_large_lookup, plan.nodes)):
        return None
    editor, planned = Editor(plan.flat.clone()), {node.name for node in plan.nodes}
    for node in [node for node in editor.model.graph if node.name in planned and _is_large_lookup(node)]:
        e, table = Emitter(editor, node), np.asarray(constant(node.inputs[0]))
        peaks, ids = abs(table).max(1, keepdims=True), e.term(operand(node, 1))
        rows = e.const(table / np.where(peaks, peaks, 1)).take(ids) * e.const(peaks).take(ids)
        e.commit()
        editor.replace(node.outputs[0], rows.value)
        if not rows.value.is_graph_output():
            editor.take_name(node.outputs[0], rows.value)
        planned |= {each.name for each in e.nodes}
    remove_dead(editor.model.graph)
    return _calibrated_again(job, plan, editor.model, planned)


def _calibrated_again(job: Job, plan: Plan, model: ir.Model, planned: Container[str | None]) -> Plan:
    nodes = [node for node in model.graph if node.name in planned]
    return replace(plan, flat=model, nodes=nodes, ranges=calibrate(job, model, nodes, plan.method).ranges)


GRAPH_EDITS = {"cross-layer equalization": equalized, "a scale for each embedding row": with_row_scales}
# In the order in which they are tried.
WEIGHT_EDITS = {
    **GRAPH_EDITS,
    "error-compensating rounding": with_compensated_rounding,
    "bias correction": with_corrected_biases,
}

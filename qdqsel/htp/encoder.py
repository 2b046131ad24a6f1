"""`choose`: an encoding for every tensor of some float ops, by the provider's rules. It changes no graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import (
    I16,
    U8,
    U16,
    Encoding,
    Interval,
    carried_encoding,
    clamp_bounds,
    constant,
    saturates_within,
)
from qdqsel.graph.ops import CHOOSERS, CLAMPS, MOVERS, PRODUCTS, WEIGHTED, names
from qdqsel.graph.qdq import real_inputs, real_outputs
from qdqsel.graph.values import input_at, is_constant, op_of, operand, size_of
from qdqsel.htp import activations, weights
from qdqsel.htp.activations import SOFTMAX_SPAN
from qdqsel.htp.bounds import Bounds, Observed
from qdqsel.htp.precision import Precision
from qdqsel.htp.table import EncodingTable, Entry

_WHOLE = names("Floor Ceil Round Sign")  # their results are whole numbers


def choose(
    plan: Mapping[ir.Node, Precision], observed: Mapping[str, Observed] | None = None
) -> tuple[EncodingTable, list[ir.Node]]:
    """The table for the planned nodes, given in graph order; and those left in float because nothing bounds them."""
    chooser = _Chooser(Bounds(plan, observed or {}))
    unbounded = [node for node, precision in plan.items() if not chooser.visit(node, precision)]
    return dict(chooser.table), unbounded


class _Chooser:
    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.table: defaultdict[str, Entry] = defaultdict(Entry)
        self._results: dict[ir.Value, Encoding] = {}
        self._constants: dict[tuple[object, ...], Encoding] = {}  # all steps of a loop read the same ones

    def visit(self, node: ir.Node, precision: Precision) -> bool:
        inputs, outputs = real_inputs(node), real_outputs(node)
        if inputs or node.op_type == "Cast":
            self.bounds.follow(node)
        if not inputs or node.op_type == "Cast":  # it has no Q/DQ nodes of its own
            return True
        values = [*(value for _, value in inputs), *outputs]
        if not all(self.bounds.of(value).finite and value.dtype == ir.DataType.FLOAT for value in values):
            return False
        if node.op_type in MOVERS:
            precision = precision._replace(activations=self._moved_type(operand(node), precision))
        read: list[Encoding] = []
        for slot, value in inputs:
            steps = self._conversions(node, slot, read, precision)
            if steps:
                self.table[value.name or ""].readers[node.name or "", slot] = steps
            read.append(steps[-1] if steps else cast(Encoding, self._carried(value)))
        for value in outputs:
            self._result(node, value, read, precision.activations)
        return True

    def _carried(self, value: ir.Value) -> Encoding | None:
        """The encoding on whose steps the value lies, or will once the table is applied."""
        return self._results.get(value) or carried_encoding(value)

    def _once(self, key: tuple[object, ...], pick: Callable[[], Encoding]) -> Encoding:
        if key not in self._constants:
            self._constants[key] = pick()
        return self._constants[key]

    def _moved_type(self, source: ir.Value, precision: Precision) -> np.dtype:
        """Moving data needs no conversion. A table that is looked up is a weight, unless it is small."""
        carried = self._carried(source)
        if carried and carried.per_tensor and carried.dtype in (U8, U16):
            return carried.dtype
        is_weight = is_constant(source) and not carried and size_of(source) > weights.FREE_TO_WIDEN
        return U8 if is_weight and precision.weights.bits <= 8 else precision.activations

    def _conversions(
        self, node: ir.Node, slot: int, read: Sequence[Encoding], precision: Precision
    ) -> tuple[Encoding, ...]:
        """The encodings that an input passes through on its way in. `read` are those of the inputs before it."""
        op, value, dtype = node.op_type, operand(node, slot), precision.activations
        has_weight = op in WEIGHTED and is_constant(input_at(node, 1))
        if slot == 1 and has_weight:
            return (self._weight(node, read[0], precision),)
        if slot == 2 and is_constant(value) and op in PRODUCTS:
            return (weights.bias_encoding(*read),)
        if slot == 2 and is_constant(value) and has_weight:
            return (weights.norm_bias_encoding(read[0], read[1], _array(value)),)
        carried = self._carried(value)
        if op in PRODUCTS and slot == 1 and dtype == U16:
            dtype = activations.second_operand_type(op, carried, precision.wide_products)
        if is_constant(value):
            return (self._once((value, dtype), lambda: weights.operand_encoding(_array(value), carried, dtype)),)
        return self._in_type(value, carried, dtype)

    def _in_type(self, value: ir.Value, carried: Encoding | None, dtype: np.dtype) -> tuple[Encoding, ...]:
        if carried is None and dtype == I16:  # only a conversion between integer types can produce it
            return self._covering(value, U16), self._covering(value, I16)
        if carried and activations.takes_activation(carried):
            if carried.dtype == dtype and (dtype != I16 or activations.is_symmetric(carried)):
                return ()
            for exact in (carried.unsigned(), carried.widened()):
                if exact.dtype == dtype:
                    return (exact,)
        return (self._covering(value, dtype),)

    def _covering(self, value: ir.Value, dtype: np.dtype, whole: bool = False) -> Encoding:
        """Whole numbers stay exact if the type has a step for each."""
        seen, interval = self.bounds.observed.get(value.name or ""), self.bounds.of(value)
        whole = whole or (seen is not None and seen.whole)
        if whole and dtype.kind == "u" and (exact := Encoding.dyadic(interval, dtype)).step <= 1:
            return exact
        softmax = (value.producer(),) if dtype == U8 else value.consumers()  # where its kernel needs a wide encoding
        if any(op_of(node) == "Softmax" for node in softmax) and interval.high - interval.low < SOFTMAX_SPAN:
            interval = interval.join(Interval(0, 1.01 * SOFTMAX_SPAN))  # the 1% outlasts the rounding of its scale
        encoding = activations.covering(interval, dtype)
        feeds_short_sums = dtype == U16 and any(map(weights.is_depthwise, value.consumers()))
        return weights.with_round_zero_point(encoding) if feeds_short_sums else encoding

    def _weight(self, node: ir.Node, x: Encoding, precision: Precision) -> Encoding:
        weight, bias, dtype = operand(node, 1), constant(input_at(node, 2)), precision.activations
        least = np.zeros(1) if bias is None else weights.least_weight_scale(bias, x)
        # A norm has few weights, so 8 bits would save nothing.
        form = precision.weights if node.op_type in PRODUCTS else weights.INT16_WEIGHTS
        if form.bits == 16 and not (dtype == U16 and precision.wide_products and weights.gains_by_wide(node)):
            form = weights.INT8_WEIGHTS

        def pick() -> Encoding:
            array, kept = _array(weight), carried_encoding(weight)
            affordable = precision.exact_weights or array.size <= weights.FREE_TO_WIDEN
            if kept and form.bits == 16 and node.op_type in PRODUCTS and affordable:
                kept = weights.kept_exact(kept, dtype)
            if kept and weights.takes_weight(node, kept, dtype) and (kept.dtype.itemsize == 1 or form.bits == 16):
                fits = (np.abs(kept.scale).ravel() >= (least.max() if kept.per_tensor else least)).all()
                if fits and kept.holds(array):
                    return kept
            return weights.weight_encoding(node, array, form, least)

        return self._once((weight, weights.channel_axis(node), form, dtype, least.tobytes()), pick)

    def _result(self, node: ir.Node, value: ir.Value, read: Sequence[Encoding], dtype: np.dtype) -> None:
        entry, limits = self.table[value.name or ""], clamp_bounds(node) if node.op_type in CLAMPS else None
        if limits and saturates_within(read[0], limits):
            entry.saturated, self._results[value] = True, read[0]
        else:
            entry.result = self._results[value] = self._result_encoding(node.op_type, value, read, dtype)

    def _result_encoding(self, op: str, value: ir.Value, read: Sequence[Encoding], dtype: np.dtype) -> Encoding:
        awaited, shared = self.bounds.awaited.get(value), read[0] if len(set(read)) == 1 else None
        if shared and op in MOVERS:
            return shared
        encoding = awaited.unsigned() if awaited and awaited.dtype in (dtype, np.dtype(f"i{dtype.itemsize}")) else None
        if encoding is None and shared and op in CHOOSERS:
            return shared
        if encoding is None and dtype == U16:
            encoding = activations.PREFERRED.get(op)
        encoding = encoding or self._covering(value, dtype, whole=op in _WHOLE)
        if op == "Log" and activations.is_too_narrow_for_log(encoding):
            return activations.wide_enough_for_log(encoding)
        return encoding


def _array(value: ir.Value) -> np.ndarray:
    return np.asarray(constant(value))

"""Putting Q/DQ nodes around float ops. With `graph.weights`, this alone knows the provider's encoding rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph import weights
from qdqsel.graph.editing import Editor, detach
from qdqsel.graph.encodings import (
    ANYTHING,
    I8,
    I16,
    I32,
    U8,
    U16,
    Encoding,
    Interval,
    clamp_bounds,
    constant,
    encoding_of,
    grid_of,
    interval_of,
    saturates_within,
)
from qdqsel.graph.lineage import Lineage, lineage, set_lineage
from qdqsel.graph.ops import (
    CHOOSERS,
    CLAMPS,
    DEQUANTIZE,
    MOVERS,
    NO_NEW_VALUES,
    PRODUCTS,
    QUANTIZE,
    WEIGHTED,
    data_inputs,
    data_outputs,
    names,
)
from qdqsel.graph.ranges import bound, known_range
from qdqsel.graph.values import (
    constant_value,
    input_at,
    is_constant,
    is_float,
    is_used,
    made_by,
    only_consumer,
    op_of,
    operand,
)

LOG_SPAN = 4.0  # u16 Log returns a constant unless its output's encoding is at least this wide
SOFTMAX_SPAN = 0.25  # Softmax is wrong if its u16 input, or coarse if its u8 output, is encoded more narrowly
_FREE_TO_WIDEN = 200_000  # weights. Up to here, the compiler estimates 16 bits to be as fast as 8
_WHOLE = names("Floor Ceil Round Sign")
FLAT_BEYOND = {"Sigmoid": Interval(-12, 12), "Tanh": Interval(-6, 6), "Exp": Interval(-100, math.inf)}
PREFERRED = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), Encoding.of(2**-16, 0, U16)),
    "Tanh": Encoding.of(2**-15, 32768, U16),
}


class Precision(NamedTuple):
    activations: np.dtype
    weight_bits: int = 16  # for weights that are not on an 8-bit grid already
    wide_products: bool = True  # whether the target multiplies 16 bits by 16 bits
    exact_weights: bool = False  # widen off-centre 8-bit weights even where that costs time


class Observed(NamedTuple):
    """What calibration saw of a value, with headroom."""

    interval: Interval
    whole: bool = False  # only whole numbers


def qdq_nodes(editor: Editor, value: ir.Value, encoding: Encoding, parent: Lineage) -> list[ir.Node]:
    """The nodes that pass `value` through an encoding: Q and DQ, or for a constant its integers and a DQ."""
    parameters = [editor.constant(encoding.scale), editor.constant(encoding.zero_point)]
    layout = {} if encoding.per_tensor else {"axis": encoding.axis}
    nodes, array = [], constant(value)
    if array is None:
        nodes.append(editor.node(QUANTIZE, [value, *parameters], parent.origin, **layout))
        integers = nodes[0].outputs[0]
        integers.type, integers.shape = parameters[1].type, value.shape
    else:
        # Never shared: the provider gives an initializer one encoding, whichever DQ reads it.
        integers = constant_value(encoding.quantize(array))
    nodes.append(editor.node(DEQUANTIZE, [integers, *parameters], parent.origin, **layout))
    nodes[-1].outputs[0].type, nodes[-1].outputs[0].shape = value.type, value.shape
    for node in nodes:
        set_lineage(node, parent._replace(generated=True))
    return nodes


def with_finer_inputs(model: ir.Model) -> ir.Model | None:
    """A copy whose u8 inputs are quantized through u16, or None if it has none.

    The HTP rounds to u8 through fp16, which puts 2% of the values one step off. Through u16, it is 0.2%.
    """
    editor, changed = Editor(model.clone()), False
    for value in editor.model.graph.inputs:
        for reader in value.consumers():
            coarse = encoding_of(reader) if op_of(reader) == QUANTIZE else None
            if coarse and coarse.per_tensor and coarse.dtype == U8 and value.dtype == ir.DataType.FLOAT:
                fine = Encoding.of(coarse.step / 256, int(coarse.zero_point.item()) * 256, U16)
                nodes = qdq_nodes(editor, value, fine, lineage(reader))
                editor.insert(nodes, reader)
                reader.replace_input_with(0, nodes[-1].outputs[0])
                changed = True
    return editor.model if changed else None


def real_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    slots = data_inputs(node.op_type)
    return [(slot, value) for slot, value in enumerate(node.inputs) if value and slot in slots and is_float(value)]


def real_outputs(node: ir.Node) -> list[ir.Value]:
    slots = data_outputs(node.op_type)
    return [value for slot, value in enumerate(node.outputs) if slot in slots and is_float(value) and is_used(value)]


def encode(
    editor: Editor, plan: Mapping[ir.Node, Precision], observed: Mapping[str, Observed] | None = None
) -> list[ir.Node]:
    """Quantize the planned nodes, given in graph order. Return those left in float because nothing bounds them."""
    encoder = _Encoder(editor, plan, observed or {})
    return [node for node in plan if not encoder.encode(node)]


class _Encoder:
    def __init__(self, editor: Editor, plan: Mapping[ir.Node, Precision], observed: Mapping[str, Observed]) -> None:
        self.editor, self.plan, self.observed = editor, plan, dict(observed)
        self.ranges: dict[ir.Value, Interval] = {}  # tighter than the encodings, which must hold zero
        self.views: dict[tuple[object, ...], ir.Value] = {}
        self.needed: dict[ir.Value, Interval] = {}  # beyond this, no reader can tell values apart
        self.awaited: dict[ir.Value, Encoding] = {}  # the encoding that the value ends up in
        for node in reversed(list(plan)):
            for value in (*node.outputs, *(value for _, value in real_inputs(node))):
                self._look_ahead(value)

    def _look_ahead(self, value: ir.Value) -> None:
        readers = value.consumers()
        if value.is_graph_output() or not readers:
            return
        if all(op_of(reader) == QUANTIZE for reader in readers):
            encoding, *others = {encoding_of(reader) for reader in readers}
            if encoding and encoding.per_tensor and not others:
                self.awaited[value], self.needed[value] = encoding, encoding.interval
            return
        reader = only_consumer(value)
        if reader is None or reader not in self.plan or len(reader.outputs) > 1:
            return
        op, result = reader.op_type, reader.outputs[0]
        if op in FLAT_BEYOND:
            self.needed[value] = FLAT_BEYOND[op]
        elif op in NO_NEW_VALUES:
            limits = (clamp_bounds(reader) if op in CLAMPS else None) or ANYTHING
            self.needed[value] = self.needed.get(result, ANYTHING).clamp(limits)
            if result in self.awaited:  # rounding before such an op equals rounding after it
                self.awaited[value] = self.awaited[result]

    def _narrow(self, value: ir.Value, interval: Interval) -> Interval:
        interval = interval.clamp(value.meta.get("within", ANYTHING))
        if seen := self.observed.get(value.name or ""):
            interval = interval.clamp(seen.interval)
        return interval.clamp(self.needed.get(value, ANYTHING))

    def _range(self, value: ir.Value | None) -> Interval:
        if value is None:
            return ANYTHING
        if value not in self.ranges:
            interval = known_range(value)
            self.ranges[value] = interval if is_constant(value) or grid_of(value) else self._narrow(value, interval)
        return self.ranges[value]

    def encode(self, node: ir.Node) -> bool:
        inputs, outputs = real_inputs(node), real_outputs(node)
        if not inputs and node.op_type != "Cast":
            return True
        result = bound(node, [self._range(value) for value in node.inputs])
        self.ranges.update({value: self._narrow(value, result) for value in node.outputs})
        if node.op_type == "Cast":
            return True
        values = [*(value for _, value in inputs), *outputs]
        if not all(self._range(value).finite and value.dtype == ir.DataType.FLOAT for value in values):
            return False
        precision = self.plan[node]
        if node.op_type in MOVERS:
            precision = precision._replace(activations=self._moved_type(node, precision))
        weighted = node.op_type in WEIGHTED and is_constant(input_at(node, 1))
        for slot, value in inputs[: 1 if weighted else None]:
            node.replace_input_with(slot, self._operand(node, slot, value, precision))
        if weighted:
            self._weights(node, precision)
        elif node.op_type in PRODUCTS and is_constant(input_at(node, 2)):
            self._bias(node)
        for value in outputs:
            self._result(node, value, precision.activations)
        return True

    def _moved_type(self, node: ir.Node, precision: Precision) -> np.dtype:
        """Moving data needs no conversion. A table that is looked up is a weight."""
        source = operand(node)
        grid = grid_of(source)
        if grid and grid.per_tensor and grid.dtype in (U8, U16):
            return grid.dtype
        return U8 if is_constant(source) and precision.weight_bits == 8 and not grid else precision.activations

    def _operand(self, node: ir.Node, slot: int, value: ir.Value, precision: Precision) -> ir.Value:
        dtype, grid = precision.activations, grid_of(value)
        if node.op_type in PRODUCTS and slot == 1 and dtype == U16:
            # The provider would narrow an unsigned second operand to 8 bits. A symmetric signed one stays whole.
            narrow = not precision.wide_products or (grid is not None and grid.dtype == U8)
            dtype = U8 if narrow else I16 if node.op_type in ("MatMul", "Gemm") else U16
        usable = grid is not None and grid.per_tensor and grid.dtype == dtype
        usable = usable and not (dtype == I16 and grid and grid.zero_point.any())
        if usable and made_by(value, DEQUANTIZE) and not is_constant(value):
            return value
        if is_constant(value):
            return self._view(node, value, dtype, lambda: weights.operand_encoding(_array(value), grid, dtype))
        if grid is None and dtype == I16:  # only a conversion between integer types can produce it
            return self._operand(node, slot, self._operand(node, 0, value, precision), precision)
        if grid and grid.per_tensor and grid.dtype in (U8, I8, U16, I16):
            for exact in (grid.unsigned, grid.widened):
                if exact().dtype == dtype:
                    return self._view(node, value, dtype, exact)
        return self._view(node, value, dtype, lambda: self._covering(value, dtype))

    def _covering(self, value: ir.Value, dtype: np.dtype, whole: bool = False) -> Encoding:
        seen, interval = self.observed.get(value.name or ""), self._range(value)
        if (
            (whole or (seen and seen.whole))
            and dtype.kind == "u"
            and (exact := Encoding.dyadic(interval, dtype)).step <= 1
        ):
            return exact
        return Encoding.covering(interval, dtype)

    def _view(self, node: ir.Node, value: ir.Value, key: object, choose: Callable[[], Encoding]) -> ir.Value:
        """`value` in another encoding, made once for all its readers in a graph."""
        full_key = (value, node.graph, key)
        if full_key not in self.views:
            nodes = qdq_nodes(self.editor, value, choose(), lineage(node))
            self.editor.insert(nodes, node)
            self.views[full_key] = nodes[-1].outputs[0]
            self.ranges[nodes[-1].outputs[0]] = self._range(value)
        return self.views[full_key]

    def _weights(self, node: ir.Node, precision: Precision) -> None:
        weight, bias, dtype = operand(node, 1), constant(input_at(node, 2)), precision.activations
        activations = grid_of(operand(node))
        assert activations is not None
        least = np.zeros(1) if bias is None else weights.least_weight_scale(bias, activations)
        # A norm has few weights, so 8 bits would save nothing.
        wanted = precision.weight_bits if node.op_type in PRODUCTS else 16
        bits = wanted if dtype == U16 and precision.wide_products and weights.takes_wide(node) else 8

        def choose() -> Encoding:
            array, grid = _array(weight), grid_of(weight)
            affordable = precision.exact_weights or array.size <= _FREE_TO_WIDEN
            if grid and bits == 16 and node.op_type in PRODUCTS and affordable:
                grid = weights.kept_exact(grid, dtype)
            if grid and weights.takes_weight(node, grid, dtype) and (grid.dtype.itemsize == 1 or bits == 16):
                fits = (np.abs(grid.scale).ravel() >= (least.max() if grid.per_tensor else least)).all()
                if fits and grid.holds(array):
                    return grid
            return weights.weight_encoding(node, array, bits, least)

        key = (weights.channel_axis(node), bits, dtype, least.tobytes())
        if (weight, node.graph, key) not in self.views:  # readers that agree on the encoding share one copy
            encoding = choose()
            self.views[weight, node.graph, key] = self._view(node, weight, encoding, lambda: encoding)
        node.replace_input_with(1, self.views[weight, node.graph, key])
        if bias is not None:
            self._bias(node)
        elif (given := input_at(node, 2)) is not None:
            node.replace_input_with(2, self._operand(node, 2, given, precision))

    def _bias(self, node: ir.Node) -> None:
        bias, activations, weight = operand(node, 2), grid_of(operand(node)), grid_of(operand(node, 1))
        assert activations is not None and weight is not None
        encoding = weights.bias_encoding(activations, weight)
        if node.op_type not in PRODUCTS and (least := interval_of(_array(bias)).reach / 2**30) > encoding.step:
            encoding = Encoding.of(least, 0, I32)
        node.replace_input_with(2, self._view(node, bias, encoding, lambda: encoding))

    def _result(self, node: ir.Node, value: ir.Value, dtype: np.dtype) -> None:
        source = grid_of(real_inputs(node)[0][1])
        limits = clamp_bounds(node) if node.op_type in CLAMPS else None
        interval = self._range(value)
        if limits and source and saturates_within(source, limits):
            result = operand(node)
            self.editor.replace(value, result)
            detach(node)
        else:
            nodes = qdq_nodes(self.editor, value, self._result_encoding(node, value, dtype), lineage(node))
            self.editor.insert(nodes, node, after=True)
            result = nodes[-1].outputs[0]
            seen = self.observed.get(value.name or "")
            self.editor.replace(value, result, keep=nodes)
            if seen:
                self.observed[result.name or ""] = seen
        self.ranges[result] = interval

    def _result_encoding(self, node: ir.Node, value: ir.Value, dtype: np.dtype) -> Encoding:
        op, awaited = node.op_type, self.awaited.get(value)
        sources = {grid_of(each) for _, each in real_inputs(node)}
        shared = sources.pop() if len(sources) == 1 else None
        if shared and op in MOVERS:
            return shared
        encoding = awaited.unsigned() if awaited and awaited.dtype in (dtype, np.dtype(f"i{dtype.itemsize}")) else None
        if encoding is None and shared and op in CHOOSERS:
            return shared
        if encoding is None and dtype == U16:
            encoding = PREFERRED.get(op)
        encoding = encoding or self._covering(value, dtype, whole=op in _WHOLE)
        if op == "Log" and dtype == U16 and encoding.step * 65535 < LOG_SPAN:
            low = encoding.interval.low
            return Encoding.covering(Interval(low, low + LOG_SPAN * 1.01), dtype)
        return encoding


def _array(value: ir.Value) -> np.ndarray:
    return np.asarray(constant(value))

"""The language of builders and importers: plain arithmetic on real numbers, written out as ONNX nodes.

    def softsign(e, x):
        return x / (abs(x) + 1)

Every result has its shape at once, and is folded if it is constant. A builder never asks whether its group is
quantized: `htp.encoder` puts Q/DQ nodes around what was emitted, if it is.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel import limits
from qdqsel.graph.annotations import STATED_BOUND
from qdqsel.graph.constant_folding import fold
from qdqsel.graph.editing import Editor, detach
from qdqsel.graph.encodings import Encoding, Interval, carried_encoding, constant, scalar
from qdqsel.graph.inference import InvalidNode, infer
from qdqsel.graph.lineage import Lineage, lineage, set_lineage
from qdqsel.graph.ops import CONTROL_FLOW, DEQUANTIZE, data_inputs
from qdqsel.graph.qdq import before_reshapes, qdq_nodes
from qdqsel.graph.trips import outline
from qdqsel.graph.values import attributes, is_constant, is_used, made_by, numpy_type, op_of, static_shape

Operand = Any  # a Term, a number, a list, an array or None


class Unbuildable(Exception):
    """The one way for a builder to refuse. The driver takes the group's next path; anything else raised is a bug."""


class Term:
    """A value, and the emitter that computes with it."""

    __array_ufunc__ = None  # so that `array * term` reaches __rmul__

    def __init__(self, emitter: Emitter, value: ir.Value) -> None:
        self.e, self.value = emitter, value

    @property
    def shape(self) -> tuple[int, ...]:
        shape = static_shape(self.value)
        if shape is None:
            raise Unbuildable(f"the shape of {self.value.name!r} is not static")
        return shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return numpy_type(self.value)

    @property
    def is_constant(self) -> bool:
        return is_constant(self.value)

    @property
    def array(self) -> np.ndarray:
        array = constant(self.value)
        if array is None:
            raise Unbuildable(f"{self.value.name!r} is not a constant")
        return array

    def __add__(self, other: Operand) -> Term:
        return self if _is(other, 0) else self.e.op("Add", self, other)

    def __sub__(self, other: Operand) -> Term:
        return self if _is(other, 0) else self.e.op("Sub", self, other)

    def __rsub__(self, other: Operand) -> Term:
        return self.e.op("Sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return self if _is(other, 1) else self.e.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Term:
        """Divide. On integers this truncates, as ONNX's Div does."""
        if isinstance(other, int | float) and other and self.dtype.kind == "f":
            return self * (1 / other)
        return self if _is(other, 1) else self.e.op("Div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return self.e.op("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __matmul__(self, other: Operand) -> Term:
        return self.e.op("MatMul", self, other)

    def __neg__(self) -> Term:
        return self.e.op("Neg", self) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Term:
        return self.e.op("Abs", self)

    def __lt__(self, other: Operand) -> Term:
        return self.e.op("Less", self, other)

    def __gt__(self, other: Operand) -> Term:
        return self.e.op("Greater", self, other)

    def __ge__(self, other: Operand) -> Term:
        return self.e.op("GreaterOrEqual", self, other)

    def equals(self, other: Operand) -> Term:
        return self.e.op("Equal", self, other)

    def __and__(self, other: Term) -> Term:
        return self._logic("And", other, neutral=True)

    def __or__(self, other: Term) -> Term:
        return self._logic("Or", other, neutral=False)

    def _logic(self, op: str, other: Term, neutral: bool) -> Term:
        for a, b in ((self, other), (other, self)):
            if scalar(a.value) is neutral and a.rank <= b.rank:
                return b
        return self.e.op(op, self, other)

    def __invert__(self) -> Term:
        return self.e.op("Not", self)

    def apply(self, op: str, *others: Operand, **attributes: Any) -> Term:
        return self.e.op(op, self, *others, **attributes)

    def clip(self, low: float | None, high: float | None) -> Term:
        bounds = (None if bound is None else np.array(bound, self.dtype) for bound in (low, high))
        return self.e.op("Clip", self, *bounds)

    def cast(self, dtype: Any) -> Term:
        return self if self.dtype == dtype else self.e.op("Cast", self, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def reshape(self, *shape: int) -> Term:
        """Chains of reshapes collapse, which is how tensors above the rank limit disappear."""
        if -1 in shape:
            shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        source, encodings = before_reshapes(self.value, self.e.max_rank)
        if source is not self.value:
            return functools.reduce(Term.pinned, encodings, Term(self.e, source).reshape(*shape))
        return self.e.op("Reshape", self, np.array(shape, np.int64), allowzero=1 if 0 in shape else None)

    def transpose(self, *perm: int) -> Term:
        moved = [axis for axis in perm if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(*(self.shape[axis] for axis in perm))
        return self.e.op("Transpose", self, perm=perm)

    def move_axis(self, source: int, destination: int) -> Term:
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source % self.rank)
        return self.transpose(*order)

    @property
    def T(self) -> Term:
        return self.move_axis(-1, -2)

    def unsqueeze(self, axis: int) -> Term:
        axis %= self.rank + 1
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, axis: int) -> Term:
        return self.reshape(*(size for n, size in enumerate(self.shape) if n != axis % self.rank))

    def slice(self, axis: int, start: int, stop: int, step: int = 1) -> Term:
        if (start, step) == (0, 1) and stop >= self.shape[axis]:
            return self
        return self.e.op("Slice", self, [start], [stop], [axis % self.rank], [step])

    def at(self, index: int, axis: int = 0) -> Term:
        return self.slice(axis, index, index + 1).squeeze(axis)

    def take(self, indices: Operand, axis: int = 0) -> Term:
        if not isinstance(indices, Term):
            indices = np.asarray(indices, np.int32)
            if np.array_equal(indices, np.arange(self.shape[axis])):
                return self
        return self.e.op("Gather", self, indices, axis=axis % self.rank)

    def reduce(self, op: str, axes: Sequence[int], keepdims: int = 1) -> Term:
        return self.e.op(op, self, [axis % self.rank for axis in axes], keepdims=keepdims) if len(axes) else self

    def within(self, low: float, high: float) -> Term:
        """State a bound that interval arithmetic would not find. It matters only if the group is quantized."""
        if self.value.producer() in self.e.nodes:
            STATED_BOUND.set(self.value, Interval(low, high))
        return self

    def pinned(self, encoding: Encoding) -> Term:
        """Pass through exactly this encoding."""
        if made_by(self.value, DEQUANTIZE) and carried_encoding(self.value) == encoding:
            return self
        nodes = qdq_nodes(self.e.editor, self.value, encoding, self.e.parent)
        self.e.nodes.update(dict.fromkeys(nodes, False))
        return Term(self.e, nodes[-1].outputs[0])


Formula = Callable[..., Term | Sequence[Term | None]]  # takes an emitter, then an op's inputs and attributes


def _is(operand: Operand, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


class Emitter:
    """Collects the nodes that will replace one group's op. They join the graph on `commit`, or never."""

    def __init__(
        self, editor: Editor, node: ir.Node, budget: int = limits.UNROLLED_NODES, max_rank: float = math.inf
    ) -> None:
        self.max_rank = max_rank  # reshapes also collapse across the Q/DQ nodes of tensors above it
        self.editor, self.node, self.budget = editor, node, budget
        self.parent = lineage(node)
        self.nodes: dict[ir.Node, bool] = {}  # True for the builder's arithmetic, False for what stays as it is
        self.alarms: list[Term] = []  # booleans that are true when a loop was cut short
        self._ordinals: Counter[str] = Counter()

    def term(self, value: ir.Value) -> Term:
        return Term(self, value)

    def terms(self, values: Iterable[ir.Value | None]) -> list[Term | None]:
        return [None if value is None else Term(self, value) for value in values]

    def const(self, array: Any, dtype: Any = None) -> Term:
        return Term(self, self.editor.constant(np.asarray(array, dtype)))

    def op(self, op: str, *inputs: Operand, **attributes: Any) -> Term:
        return self.ops(op, inputs, 1, **attributes)[0]

    def ops(self, op: str, inputs: Sequence[Operand], count: int, **attributes: Any) -> list[Term]:
        slots = data_inputs(op)
        like = next((x.dtype for slot, x in enumerate(inputs) if isinstance(x, Term) and slot in slots), None)
        values = [
            x.value if isinstance(x, Term) else None if x is None else self.const(x, like if n in slots else None).value
            for n, x in enumerate(inputs)
        ]
        while values and values[-1] is None:
            values.pop()
        given = {name: value for name, value in attributes.items() if value is not None}
        node = self.editor.node(op, values, self.parent.origin, count, **given)
        self._ordinals[op] += 1
        role = (self.parent.role, op, self._ordinals[op])
        return self.add(node, self.parent._replace(role=role, generated=True), arithmetic=True)

    def add(self, node: ir.Node, origin: Lineage, arithmetic: bool) -> list[Term]:
        """Take in a new node, unless it folds to constants."""
        opset = self.editor.opset
        self.nodes[node] = arithmetic
        if len(self.nodes) > self.budget:
            raise Unbuildable(f"it takes more than {self.budget:,} nodes")
        try:
            if op_of(node) in CONTROL_FLOW:
                results = [(value.type, value.shape) for value in outline(node, opset, self.budget).results]
            else:
                results = infer(node, node.inputs, opset)
        except InvalidNode as error:
            if origin.generated:  # the builder's own arithmetic, and so its bug
                raise
            raise Unbuildable(f"its {node.op_type} is invalid: {error}") from None
        if node.op_type != DEQUANTIZE and (constants := fold(node, node.inputs, results, opset)):
            del self.nodes[node]
            detach(node)
            return [Term(self, value) for value in constants]
        for value, (kind, shape) in zip(node.outputs, results):
            value.type, value.shape = kind, shape
        set_lineage(node, origin)
        return [Term(self, value) for value in node.outputs]

    def call(
        self, formula: Formula, inputs: Sequence[Term | None], matched: Any = None, **options: Any
    ) -> list[Term | None]:
        """Call a formula, with the node's attributes by name. One that it does not know is never ignored."""
        parameters, given = inspect.signature(formula).parameters, attributes(self.node)
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not takes_any and (strange := given.keys() - parameters.keys()):
            raise Unbuildable(f"it has the attribute {min(strange)!r}")
        made = formula(self, *inputs, **given, **options, **({"matched": matched} if "matched" in parameters else {}))
        return [made] if isinstance(made, Term) else list(made)

    def again(self, *inputs: Operand, **changes: Any) -> list[Term]:
        """The group's own op, on other inputs."""
        return self.ops(self.node.op_type, inputs, len(self.node.outputs), **(attributes(self.node) | changes))

    def wants(self, slot: int) -> bool:
        """Whether anything reads this output of the group."""
        return slot < len(self.node.outputs) and is_used(self.node.outputs[slot])

    @property
    def result(self) -> Term:
        """The group's first output, for its shape and type."""
        return Term(self, self.node.outputs[0])

    def verbatim(self, terms: Sequence[Term]) -> None:
        """Keep the op that made these terms exactly as it was written, with no Q/DQ nodes added."""
        self.nodes.update({node: False for term in terms if (node := term.value.producer()) in self.nodes and node})

    def next_step(self) -> None:
        """Start another step of a repeated computation. Its tensors share calibrated ranges with the other steps'."""
        self._ordinals.clear()

    def where(self, condition: Operand, a: Operand, b: Operand) -> Term:
        if isinstance(condition, Term) and condition.is_constant:
            shape = np.broadcast_shapes(*(x.shape for x in (condition, a, b) if hasattr(x, "shape")))
            for chosen, always in ((a, condition.array.all()), (b, not condition.array.any())):
                if always and isinstance(chosen, Term) and chosen.shape == shape:
                    return chosen
        if isinstance(a, Term) and a.dtype == np.bool_:  # neither provider selects booleans
            return (condition & a) | (~condition & b)
        return self.op("Where", condition, a, b)

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        filled = [part for part in parts if part.size] or list(parts)
        return filled[0] if len(filled) == 1 else self.op("Concat", *filled, axis=axis)

    def stack(self, parts: Sequence[Term], axis: int = 0) -> Term:
        return self.concat([part.unsqueeze(axis) for part in parts], axis)

    def commit(self) -> None:
        self.editor.insert(list(self.nodes), self.node)

    def discard(self) -> None:
        for node in reversed(self.nodes):
            detach(node)

"""Adapters: the few CPU nodes between the user's calls and a static model.

An adapter is written once, as ONNX nodes. `wrap` puts those into the model, for plain ONNX Runtime. `around` runs the
same nodes on the host, beside a model that is open already.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from qdqsel.errors import QdqselError, gist
from qdqsel.graph.editing import Editor, remove_dead, return_constants_to_bodies
from qdqsel.graph.values import fed_inputs, is_used, numpy_type
from qdqsel.htp.pinning import pin
from qdqsel.runtime.cpu import CpuError, quiet_options
from qdqsel.runtime.feeds import Feed, Run

Values = dict[str, ir.Value]

ADAPTER = "qdqsel_adapter"  # the names of an adapter's nodes begin with this
_REFUSAL = re.compile(rf"{ADAPTER} says: (.*?) #")
_OPSET = 21
_TYPES = ir.DataType
_PADDED_AS = {_TYPES.INT16: _TYPES.INT32, _TYPES.UINT16: _TYPES.INT32, _TYPES.BFLOAT16: _TYPES.FLOAT}  # Pad lacks them


class Wrapper:
    """Adds an adapter's nodes to a model.

    The provider takes any node with static shapes, even as a partition of its own. So every length here has a shape
    that is not known in advance, and nodes that are static all the same are listed in `on_cpu`.
    """

    def __init__(self, model: ir.Model) -> None:
        self.editor, self.on_cpu = Editor(model), list[ir.Node]()

    def op(self, op: str, *inputs: Any, dtype: ir.DataType | None = None, **attributes: Any) -> ir.Value:
        """Add a node. A whole number stands for a list of one."""
        operands = [np.array([each], np.int64) if isinstance(each, int) else each for each in inputs]
        (result,) = self.editor.append(op, operands, ADAPTER, **attributes)
        result.type = None if dtype is None else ir.TensorType(dtype)
        return result

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.op("Cast", x, to=dtype, dtype=dtype)

    def length(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Compress", self.op("Shape", x), np.arange(axis + 1) == axis, axis=0)

    def resized(self, x: ir.Value, axis: int, length: ir.Value | int, fill: float = 0) -> ir.Value:
        """Pad or crop the end of an axis."""
        assert x.dtype is not None
        if x.dtype in _PADDED_AS:
            return self.cast(self.resized(self.cast(x, _PADDED_AS[x.dtype]), axis, length, fill), x.dtype)
        # Pads for every axis, since ONNX Runtime ignores a Pad's `axes` when it moves a Transpose through it.
        zeros = self.op("Add", self.length(self.op("Shape", x), 0), np.array([axis, -axis - 1], np.int64))
        pads = self.op("Pad", self.op("Sub", length, self.length(x, axis)), zeros)
        return self.op("Pad", x, pads, np.array(fill, numpy_type(x)), dtype=x.dtype)

    def cropped(self, x: ir.Value, axis: int, length: ir.Value) -> ir.Value:
        """Cut off the end of an axis. Were the axis a constant, ONNX Runtime would move a Transpose to the CPU."""
        return self.op("Slice", x, 0, length, self.op("Add", self.op("Mul", length, 0), axis), dtype=x.dtype)

    def check(self, holds: ir.Value, message: str) -> ir.Value:
        """Add a node that fails unless a condition holds, and return its result, which is zero.

        ONNX has no assertion. An index out of range fails, and ONNX Runtime's error quotes the node's name.
        """
        zero = self.op("Gather", 0, self.cast(self.op("Not", holds), _TYPES.INT64), dtype=_TYPES.INT64)
        self.editor.model.graph[-1].name = self.editor.name(f"{ADAPTER} says: {message} #")
        return zero

    def checked(self, number: ir.Value | int, holds: ir.Value, message: str) -> ir.Value:
        """A number that depends on a check, so that no optimizer can drop that."""
        return self.op("Add", number, self.check(holds, message))


def refusal(error: object) -> QdqselError | None:
    """The error for an adapter's failed check, if that is what ONNX Runtime reports."""
    found = _REFUSAL.search(str(error))
    return QdqselError(found[1]) if found else None


class Adapter:
    """Makes the user's calls fit a model. It never changes a value that it was not asked about."""

    def enter(self, w: Wrapper, given: Values) -> Values:
        """The inputs that it changes or adds."""
        return {}

    def leave(self, w: Wrapper, given: Values, entered: Values, results: Values) -> Values:
        """The outputs that it changes or adds. `entered` is what the model was fed."""
        return {}

    @functools.cached_property
    def _on_host(self) -> tuple[Callable[..., Feed], Callable[..., Feed]]:
        return _on_host(type(self).enter), _on_host(type(self).leave)

    def entered(self, feed: Feed) -> Feed:
        """Run `enter` on arrays, and return the whole feed."""
        return feed | self._on_host[0](self, feed)

    def left(self, feed: Feed, entered: Feed, results: Feed) -> Feed:
        """Run `leave` on arrays, and return all the results."""
        return results | self._on_host[1](self, feed, entered, results)


def around(adapters: Iterable[Adapter], run: Run) -> Run:
    """Give a model that is open already the user's ports. The first adapter is the outermost."""

    def call(adapter: Adapter, inner: Run, feed: Feed) -> Feed:
        entered = adapter.entered(feed)
        return adapter.left(feed, entered, inner(entered))

    for adapter in reversed(list(adapters)):
        run = functools.partial(call, adapter, run)
    return run


def wrap(model: ir.Model, adapters: Sequence[Adapter], inputs: Sequence[ir.Value], outputs: Sequence[str]) -> ir.Model:
    """A copy of a static model inside its adapters, with these inputs, and these outputs before any others."""
    w = Wrapper(model.clone())
    graph = w.editor.model.graph
    compiled = {node: _tensor_names(node) for node in graph if node.op_type == "EPContext"}
    own_inputs, own_outputs = fed_inputs(graph), {value.name or "": value for value in graph.outputs}
    given = {value.name or "": ir.Value(name=value.name, type=value.type, shape=value.shape) for value in inputs}
    graph.inputs.extend(given.values())
    graph.outputs.clear()
    levels = [given]
    for adapter in adapters:
        levels.append(levels[-1] | adapter.enter(w, levels[-1]))
    for old in own_inputs:
        new = levels[-1][old.name or ""]
        new.shape = old.shape if new.producer() else new.shape
        old.replace_all_uses_with(new)
        own_outputs |= {name: new for name, value in own_outputs.items() if value is old}
        graph.inputs.remove(old)
    results = own_outputs
    for adapter, outer, inner in reversed(list(zip(adapters, levels, levels[1:]))):
        results = results | adapter.leave(w, outer, inner, results)
    for name in outputs:
        graph.outputs.append(given.get(name) or _named(w, results[name], name, own_outputs.get(name)))
    remove_dead(graph)
    graph.sort()
    pin(w.editor, [node for node in w.on_cpu if node.graph])
    return_constants_to_bodies(w.editor)
    for node, names in compiled.items():  # or the provider pairs renamed tensors by a position that it may have changed
        renamed = "".join(f"{new}={old};" for new, old in zip(_tensor_names(node), names) if new != old)
        node.attributes.add(ir.AttrString("io_name_overrides", renamed))
    return w.editor.model


def _tensor_names(node: ir.Node) -> list[str | None]:
    return [value.name for value in (*node.inputs, *node.outputs) if value]


def _named(w: Wrapper, value: ir.Value, name: str, namesake: ir.Value | None) -> ir.Value:
    """The value, as an output of this name. The static model's output of that name gives it up."""
    if namesake is not None and namesake is not value:
        namesake.name = w.editor.name(f"{name}:static")
    if value.name != name and (value.producer() is None or value.is_graph_output()):
        value = w.op("Identity", value, dtype=value.dtype)
    value.name = name
    return value


def _on_host(half: Callable[..., Values]) -> Callable[..., Feed]:
    """Run one half of an adapter on the CPU. A small session is made for each set of names and types."""
    sessions: dict[object, Callable[[Sequence[Feed]], Feed]] = {}

    def run(adapter: Adapter, *feeds: Feed) -> Feed:
        types = tuple(tuple((name, getattr(x, "dtype", None)) for name, x in feed.items()) for feed in feeds)
        if types not in sessions:
            sessions[types] = _open(functools.partial(half, adapter), types)
        return sessions[types](feeds)

    return run


def _open(half: Callable[..., Values], types: Sequence[Sequence[tuple[str, Any]]]) -> Callable[[Sequence[Feed]], Feed]:
    graph = ir.Graph([], [], nodes=[], opset_imports={"": _OPSET}, name=ADAPTER)
    w, sides = Wrapper(ir.Model(graph, ir_version=10)), list[Values]()
    for side, named in enumerate(types):
        sides.append({name: _input(f"{side}/{name}", dtype) for name, dtype in named})
        graph.inputs.extend(sides[-1].values())
    made = half(w, *sides)
    if not made:
        return lambda _: {}
    graph.outputs.extend([w.op("Identity", value, dtype=value.dtype) for value in made.values()])
    remove_dead(graph)
    for value in [value for value in graph.inputs if not is_used(value)]:
        graph.inputs.remove(value)
    read = [(value.name, n, name) for n, side in enumerate(sides) for name, value in side.items() if is_used(value)]
    stored = ir.to_proto(ir.external_data.load_to_model(w.editor.model)).SerializeToString()
    session = ort.InferenceSession(stored, quiet_options(graph.opset_imports), ["CPUExecutionProvider"])
    names = list(made)

    def run(feeds: Sequence[Feed]) -> Feed:
        try:
            return dict(zip(names, session.run(None, {port: np.asarray(feeds[n][name]) for port, n, name in read})))
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise refusal(error) or CpuError(gist(error)) from None

    return run


def _input(name: str, dtype: np.dtype | None) -> ir.Value:
    return ir.Value(name=name, type=None if dtype is None else ir.TensorType(ir.DataType.from_numpy(dtype)))

"""An import is right, or the node stays as it is: each form of node is run beside ONNX Runtime's own kernel."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from qdqsel.errors import gist
from qdqsel.frontend.dialects import ImportCheck
from qdqsel.graph.constant_folding import bare_proto
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Unbuildable
from qdqsel.graph.encodings import constant
from qdqsel.graph.ops import QDQ, RESHAPES
from qdqsel.graph.values import (
    attributes,
    behind,
    is_constant,
    is_used,
    numpy_type,
    op_of,
    shape_of,
    size_of,
    static_shape,
)
from qdqsel.runtime.comparator import SILENCE, difference
from qdqsel.runtime.foreign import session_of

_LARGEST = 1 << 25  # elements of an operand. A larger node is left to the gates, since it would need its own gigabyte
_EXACT, _ROUNDING = 1e-3, 0.05  # of the answer's size. Some kernels round their activations to 8 bits
_STEP = 1 / 64


def kernel_check(model: ir.Model) -> ImportCheck:
    """The check for one model's imports. Its layers repeat, so it remembers each form."""
    faults: dict[str, str] = {}

    def check(node: ir.Node, made: Sequence[ir.Node], results: Sequence[ir.Value | None], dialect: Dialect) -> None:
        operands = [value and (value.dtype, static_shape(value), is_constant(value)) for value in node.inputs]
        form = repr([op_of(node), attributes(node), operands, list(map(is_used, node.outputs)), list(map(op_of, made))])
        if form not in faults:
            tolerance = _ROUNDING if dialect in (Dialect.DYNAMIC, Dialect.BLOCKS) else _EXACT
            faults[form] = _fault(node, made, results, model.opset_imports, tolerance)
        if faults[form]:
            raise Unbuildable(f"ONNX Runtime's kernel answers otherwise in this form ({faults[form]})")

    return check


def _fault(
    node: ir.Node,
    made: Sequence[ir.Node],
    results: Sequence[ir.Value | None],
    opsets: Mapping[str, int],
    tolerance: float,
) -> str:
    """How the two differ. Empty if they agree, or if the kernel cannot say."""
    pairs = [(old, new) for old, new in zip(node.outputs, results) if new is not None and is_used(old)]
    theirs = _with_rounding(node)
    inside = {*theirs, *made}
    read = (value for each in (*theirs, *made) for value in each.inputs if value and value.producer() not in inside)
    operands = list(dict.fromkeys([*read, *(new for _, new in pairs if new.producer() not in inside)]))
    if not pairs or any(static_shape(value) is None or size_of(value) > _LARGEST for value in operands):
        return ""
    rng = np.random.default_rng(0)
    feed, drawn = dict[ir.Value, np.ndarray](), dict[ir.Value, np.ndarray]()
    for value in operands:
        known, source = constant(value), behind(value, RESHAPES)  # an importer may read either side of a Reshape
        feed[value] = (
            drawn.setdefault(source, _drawn(rng, node, value)).reshape(shape_of(value)) if known is None else known
        )
    try:
        expected = _run(theirs, feed, [old for old, _ in pairs], opsets)
    except Exception:  # ONNX Runtime's errors share no narrower base. It has no such kernel, or refuses the sample
        return ""
    try:
        got = _run([*theirs[:-1], *made], feed, [new for _, new in pairs], opsets)
    except Exception as error:
        return gist(error, 120)
    return next(filter(None, map(functools.partial(_difference, tolerance=tolerance), expected, got)), "")


def _with_rounding(node: ir.Node) -> list[ir.Node]:
    """The node, after those that its importer looks through: a dynamic rounding, or a lookup in stored integers."""

    def path(each: ir.Node, depth: int) -> list[ir.Node]:
        if each.op_type == "DynamicQuantizeLinear" or (each.op_type == "Gather" and depth == 1 and op_of(node) in QDQ):
            return [each]
        passes = not depth or (op_of(node) == "Mul" and depth < 3)
        earlier = [found for before in each.predecessors() for found in path(before, depth + 1)] if passes else []
        return [*earlier, each] if earlier or not depth else []

    return list(dict.fromkeys(path(node, 0)))


def _drawn(rng: np.random.Generator, node: ir.Node, value: ir.Value) -> np.ndarray:
    """A sample that the kernel takes. Bytes stay under 128, since pairs of products saturate on a CPU without VNNI."""
    shape, dtype = shape_of(value), numpy_type(value)
    if dtype.kind == "f":
        steps = rng.integers(-64, 64, math.prod(shape)) if math.prod(shape) != 1 else np.array([3])
        steps[:2] = (191, -64) if steps.size > 1 else steps  # a dynamic rounding then holds them exactly
        return np.asarray((steps * _STEP).reshape(shape), dtype)
    if dtype.itemsize == 1 and dtype.kind in "iu":
        return np.asarray(rng.integers(96, 128, shape) if dtype.kind == "u" else rng.integers(-32, 32, shape), dtype)
    if node.op_type == "GroupQueryAttention" and value is node.inputs[5]:  # the last position in use
        return np.full(shape, np.asarray(constant(node.inputs[6])).item() - 1, dtype)
    return np.asarray(rng.integers(0, 2, shape), dtype)  # flags, lengths and positions alike


def _run(
    nodes: Sequence[ir.Node],
    feed: Mapping[ir.Value, np.ndarray],
    results: Sequence[ir.Value],
    opsets: Mapping[str, int],
) -> list[np.ndarray]:
    names: defaultdict[ir.Value | None, str] = defaultdict(lambda: f"v{len(names)}", {None: ""})
    protos = [bare_proto(node, [True] * len(node.inputs)) for node in nodes]
    for node, proto in zip(nodes, protos):
        proto.input[:], proto.output[:] = [names[each] for each in node.inputs], [names[each] for each in node.outputs]
    ends = [onnx.helper.make_node("Identity", [names[value]], [f"out{n}"]) for n, value in enumerate(results)]
    given = [onnx.numpy_helper.from_array(array, names[value]) for value, array in feed.items() if value in names]
    outputs = [onnx.ValueInfoProto(name=end.output[0]) for end in ends]
    session = session_of(onnx.helper.make_graph([*protos, *ends], "alone", [], outputs, given), opsets)
    return session.run(None, {})


def _difference(expected: np.ndarray, got: np.ndarray, tolerance: float) -> str:
    if (expected.shape, expected.dtype) != (got.shape, got.dtype):
        return f"{expected.dtype} {list(expected.shape)}, not {got.dtype} {list(got.shape)}"
    if expected.dtype.itemsize == 1:  # integer kernels round their multipliers, which can move a result by one step
        wrong = np.count_nonzero(abs(expected.astype(int) - got) > 1)
        return f"{wrong} of {got.size} values" if wrong > 0.01 * got.size else ""
    found = difference(expected, got)
    share = math.sqrt(found.noise / max(found.signal, found.noise, SILENCE)) if found.noise < math.inf else 1
    return "" if share <= tolerance else f"by {share:.1%}"

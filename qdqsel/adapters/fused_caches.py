"""A cache inside GroupQueryAttention, spelled out while its shapes are still open, so that a Concat grows it."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import GateError
from qdqsel.graph.editing import Editor, detach, remove_dead
from qdqsel.graph.values import attribute, attributes, input_at, made_by, numpy_type, operand
from qdqsel.patterns.caches import fused_caches

_CONTRIB = "com.microsoft"
_KNOWN = {"num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved"}


def with_plain_caches(model: ir.Model) -> ir.Model:
    """A copy whose caches grow by a Concat. It takes the past's length for the position, as it is without padding."""
    if not fused_caches(model.graph):
        return model
    editor = Editor(model.clone())
    for node in fused_caches(editor.model.graph):
        form = attributes(node)
        if any(node.inputs[10:]) or any(value for name, value in form.items() if name not in _KNOWN | {"causal"}):
            raise GateError(
                f"The cache grows inside GroupQueryAttention {node.name!r}, in a form that cannot be made static. "
                "Export the model without fused attention, or build it with `qdqsel llm build`."
            )
        for old, new in zip(
            node.outputs, _Spelling(editor, node).attention(**{key: form[key] for key in _KNOWN & form.keys()})
        ):
            editor.replace(old, new)
        detach(node)
    remove_dead(editor.model.graph)
    return editor.model


class _Spelling:
    """Writes standard ops in the place of one node. Plain whole numbers become int64 constants."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node

    def op(self, op: str, *inputs: Any, domain: str = "", **form: Any) -> ir.Value:
        arrays = (np.array(each, np.int64) if isinstance(each, int | list) else each for each in inputs)
        values = [each if isinstance(each, ir.Value) else self._editor.constant(each) for each in arrays]
        node = self._editor.node(op, values, self._node.name or "", **form)
        node.domain = domain
        self._editor.insert([node], self._node)
        return node.outputs[0]

    def _heads(self, x: ir.Value, heads: int) -> ir.Value:
        return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])

    def _operands(self, heads: int, shared: int) -> list[ir.Value]:
        node = self._node
        if input_at(node, 1):
            return [self._heads(operand(node, slot), count) for slot, count in enumerate((heads, shared, shared))]
        packed, edges = (
            self._heads(operand(node), heads + 2 * shared),
            [0, heads, heads + shared, heads + 2 * shared],
        )
        return [self.op("Slice", packed, edges[n : n + 1], edges[n + 1 : n + 2], [1]) for n in range(3)]

    def _size(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", x), list(axes) if len(axes) > 1 else axes[0])

    def attention(
        self, num_heads: int, kv_num_heads: int, scale: float = 0, softcap: float = 0, local_window_size: int = -1,
        do_rotary: int = 0, rotary_interleaved: int = 0,
    ) -> list[ir.Value]:  # fmt: skip
        op, node, (q, k, v) = self.op, self._node, self._operands(num_heads, kv_num_heads)
        cast = made_by(node.inputs[3], "Cast")
        dtype = ir.DataType(attribute(cast, "to")).numpy() if cast else numpy_type(operand(node, 3))
        start = self._size(operand(node, 3), 2)
        total = op("Add", start, self._size(q, 2))
        own, keys = (op("Range", first, total, 1) for first in (start, 0))
        if do_rotary:
            places = input_at(node, 9) or op("Expand", own, self._size(q, 0, 2))
            turning = (places, *node.inputs[7:9])
            q, k = (op("RotaryEmbedding", x, *turning, domain=_CONTRIB, interleaved=rotary_interleaved) for x in (q, k))
        k, v = (op("Concat", operand(node, slot), new, axis=2) for slot, new in ((3, k), (4, v)))

        def by_head(x: ir.Value, heads: int, like: ir.Value, axis: int) -> ir.Value:
            last = op("Unsqueeze", self._size(like, axis), [0])
            return op("Reshape", x, op("Concat", [0, heads, -1], last, axis=0))

        size = op("Cast", self._size(q, 3), to=ir.DataType.FLOAT)
        factor = (
            np.array(scale, dtype)
            if scale
            else op("Cast", op("Reciprocal", op("Sqrt", size)), to=ir.DataType.from_numpy(dtype))
        )
        scores = op("MatMul", by_head(op("Mul", q, factor), kv_num_heads, q, 3), op("Transpose", k, perm=[0, 1, 3, 2]))
        scores, cap = by_head(scores, num_heads, k, 2), np.array(softcap, dtype)
        scores = op("Mul", op("Tanh", op("Div", scores, cap)), cap) if softcap else scores
        age = op("Sub", op("Unsqueeze", own, [1]), keys)
        visible = op("GreaterOrEqual", age, 0)
        visible = op("And", visible, op("Less", age, local_window_size)) if local_window_size > 0 else visible
        weights = op("Softmax", op("Where", visible, scores, np.finfo(dtype).min), axis=-1)
        y = by_head(op("MatMul", by_head(weights, kv_num_heads, k, 2), v), num_heads, v, 3)
        return [op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]), k, v]

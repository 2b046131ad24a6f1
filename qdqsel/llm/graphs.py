"""A block as an ONNX graph with static shapes, for any number of tokens at a time.

    x_N [tokens, hidden], cos and sin [tokens, 1, head_dim], mask [tokens · queries of one KV head, past + tokens]
    past_key_N and past_value_N [1, kv_heads, past, head_dim]
    ->  x_N+1, and key_N and value_N [tokens, kv_heads, head_dim] for these tokens alone

The mask is 1 where a token is hidden. A layer with a window reads cos_windowed, sin_windowed and mask_windowed.
The past keys have that shape only in name, since onnxruntime-genai gives keys and values one shape. Each head's lie
in memory as [head_dim, past], which saves a fifth of a step at a long context.
Every size has the same nodes and names, so one calibration serves all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.frontend.prepare import prepare
from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import Encoding
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.llm.blocks import Block
from qdqsel.llm.config import GELU, Config

_OPSET = 23  # for RMSNormalization
_FLOAT_MASK = -1e9
FROM_HOST = ("cos", "sin", "mask")  # how the names begin of the inputs that the host computes


class Role(Enum):
    """The kind of a tensor whose range depends on the past's length, and so cannot be calibrated on a short one."""

    PAST = auto()
    SCORES = auto()
    MASKED = auto()
    SHARES = auto()
    MIXED_VALUES = auto()


class BlockGraph(NamedTuple):
    model: ir.Model
    roles: dict[str, Role]


def new_names(layer: int) -> tuple[str, str]:
    return f"key_{layer}", f"value_{layer}"


def past_names(layer: int) -> tuple[str, str]:
    return f"past_key_{layer}", f"past_value_{layer}"


class _Writer:
    def __init__(self, block: Block, config: Config, tokens: int, encodings: Mapping[str, Encoding]) -> None:
        self.block, self.config, self.tokens, self.encodings = block, config, tokens, encodings
        self.graph = ir.Graph([], [], nodes=[], name="decoder", opset_imports={"": _OPSET})
        self.editor = Editor(ir.Model(self.graph, ir_version=11, producer_name="qdqsel"))
        self.roles: dict[str, Role] = {}

    def ops(
        self, op: str, inputs: Sequence[Any], count: int = 1, role: Role | None = None, **attributes: Any
    ) -> Sequence[ir.Value]:
        results = self.editor.append(op, inputs, self.block.name, count, **attributes)
        self.roles |= {each.name or "": role for each in results if role}
        return results

    def op(self, op: str, *inputs: Any, **keywords: Any) -> ir.Value:
        return self.ops(op, inputs, **keywords)[0]

    def rounded(self, name: str, x: ir.Value) -> ir.Value:
        if (encoding := self.encodings.get(name)) is None:
            return x
        parameters = (encoding.scale, encoding.zero_point)
        return self.op(DEQUANTIZE, self.op(QUANTIZE, x, *parameters), *parameters)

    def input(self, name: str, *shape: int) -> ir.Value:
        self.graph.inputs.append(ir.val(name, ir.DataType.FLOAT, shape))
        return self.rounded(name, self.graph.inputs[-1])

    def output(self, name: str, x: ir.Value) -> ir.Value:
        self.graph.outputs.append(x := self.rounded(name, x))
        x.name = name
        return x

    def linear(self, x: ir.Value, name: str) -> ir.Value:
        weight, bias = self.block.weights[name], self.block.weights.get(f"{name}.bias")
        return self.op("MatMul", x, weight) if bias is None else self.op("Gemm", x, weight, bias)

    def norm(self, x: ir.Value, size: int) -> ir.Value:
        return self.op("RMSNormalization", x, np.ones(size, np.float32), epsilon=self.config.epsilon)

    def heads(self, x: ir.Value, name: str) -> ir.Value:
        y = self.op("Reshape", self.linear(x, name), [self.tokens, -1, self.config.head_dim])
        weight = self.block.weights.get(f"{name}.norm")
        return y if weight is None else self.op("Mul", self.norm(y, self.config.head_dim), weight)

    def rotated(self, x: ir.Value, cos: ir.Value, sin: ir.Value) -> ir.Value:
        swapped = self.op("Concat", *self.ops("Split", [x], 2, axis=2, num_outputs=2)[::-1], axis=2)
        return self.op("Add", self.op("Mul", x, cos), self.op("Mul", swapped, sin))

    def by_head(self, x: ir.Value, columns: int = 0, role: Role | None = None) -> list[ir.Value]:
        """Split by KV head. The queries that share a KV head are stacked as rows, so the cache is never repeated."""
        number = self.config.kv_heads
        parts = self.ops("Split", [x], number, role, axis=1, num_outputs=number) if number > 1 else [x]
        return [self.op("Reshape", each, [-1, columns or self.config.head_dim], role=role) for each in parts]

    def attend(self, query: ir.Value, keys: Sequence[ir.Value], values: Sequence[ir.Value], mask: ir.Value) -> ir.Value:
        """One head's attention.

        The past and the new tokens each have their own products, since joining them would copy the cache.
        """
        scores = self.op(
            "Concat", *(self.op("MatMul", query, each, role=Role.SCORES) for each in keys), axis=1, role=Role.SCORES
        )
        shares = self.op("Softmax", self.op("Add", scores, mask, role=Role.MASKED), role=Role.SHARES)
        ends = ((0, -self.tokens), (-self.tokens, 1 << 30))
        parts = (self.op("Slice", shares, [start], [end], [1], role=Role.SHARES) for start, end in ends)
        mixed = (self.op("MatMul", part, each, role=Role.MIXED_VALUES) for part, each in zip(parts, values))
        return self.op("Add", *mixed, role=Role.MIXED_VALUES)

    def attention(self, x: ir.Value, layer: int, past: int, mask_level: float) -> ir.Value:
        config, tokens, size, view = self.config, self.tokens, self.config.head_dim, self.config.view(layer).suffix
        queries, keys = (self.heads(x, name) for name in "qk")
        if layer not in config.layers_without_rope:
            angles = [self.input(name + view, tokens, 1, size) for name in ("cos", "sin")]
            queries, keys = self.rotated(queries, *angles), self.rotated(keys, *angles)
        hidden = self.input(f"mask{view}", tokens * config.heads // config.kv_heads, past + tokens)
        mask = self.op("Mul", hidden, np.float32(mask_level), role=Role.MASKED)
        new = list(map(self.output, new_names(layer), (keys, self.heads(x, "v"))))
        old_keys, old_values = (self.input(name, 1, config.kv_heads, past, size) for name in past_names(layer))
        old, results = (self.by_head(old_keys, past, Role.PAST), self.by_head(old_values, size, Role.PAST)), []
        for past_keys, past_values, query, key, value in zip(*old, *map(self.by_head, (queries, *new))):
            mixed = self.attend(query, (past_keys, self.op("Transpose", key, perm=[1, 0])), (past_values, value), mask)
            results.append(self.op("Reshape", mixed, [tokens, -1], role=Role.MIXED_VALUES))
        return self.residual(self.op("Concat", *results, axis=1, role=Role.MIXED_VALUES), "o")

    def feed_forward(self, x: ir.Value) -> ir.Value:
        gate, up = self.linear(x, "gate"), self.linear(x, "up")
        if self.config.activation == GELU:
            opened = self.op("Gelu", gate, approximate="tanh")
        else:
            opened = self.op("Mul", gate, self.op("Sigmoid", gate))
        return self.residual(self.op("Mul", opened, up), "down")

    def residual(self, x: ir.Value, name: str) -> ir.Value:
        """What a module adds to the residual stream: its last product, and any norm after that."""
        y, weights, size = self.linear(x, name), self.block.weights, self.config.hidden
        if f"{name}.norm" not in weights:
            return y
        normed, turn = self.op("Mul", self.norm(y, size), weights[f"{name}.norm"]), weights[f"{name}.turn"]
        return self.op("Reshape", self.op("MatMul", self.op("Reshape", normed, [-1, len(turn)]), turn), [-1, size])


def block_graph(
    block: Block,
    config: Config,
    tokens: int,
    past: int,
    encodings: Mapping[str, Encoding] | None = None,
    mask_level: float = _FLOAT_MASK,
) -> BlockGraph:
    """One block's graph: in float, but for the inputs and outputs that have `encodings`."""
    w, size = _Writer(block, config, tokens, encodings or {}), config.hidden
    x = w.input(block.reads, tokens, size)
    if block.layer is None:
        x = w.linear(w.norm(x, size), "head")
    else:
        x = w.op("Add", x, w.attention(w.norm(x, size), block.layer, past, mask_level))
        x = w.op("Add", x, w.feed_forward(w.norm(x, size)))
    w.output(block.writes, x)
    return BlockGraph(prepare(w.editor.model).model, w.roles)

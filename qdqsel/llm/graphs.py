"""A block as an ONNX graph with static shapes, for any number of tokens at a time.

    x_N [tokens, hidden], cos and sin [tokens, 1, head_dim], mask [tokens · queries of one KV head, past + tokens]
    past_key_N_H [head_dim, past] and past_value_N_H [past, head_dim], for each KV head H
    ->  x_N+1, and key_N and value_N [tokens, kv_heads, head_dim] for these tokens alone

The mask is 1 where a token is hidden. Every size has the same nodes and names, so one calibration serves all.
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
from qdqsel.llm.config import Config

_OPSET = 23  # for RMSNormalization
_FLOAT_MASK = -1e9


class Role(Enum):
    """The kind of a tensor whose range depends on the past's length, and so cannot be calibrated on a short one."""

    SCORES = auto()
    MASKED = auto()
    SHARES = auto()
    MIXED_VALUES = auto()


class BlockGraph(NamedTuple):
    model: ir.Model
    roles: dict[str, Role]


def new_names(layer: int) -> tuple[str, str]:
    return f"key_{layer}", f"value_{layer}"


def past_names(layer: int, head: int) -> tuple[str, str]:
    return f"past_key_{layer}_{head}", f"past_value_{layer}_{head}"


class _Writer:
    def __init__(self, block: Block, config: Config, tokens: int, encodings: Mapping[str, Encoding]) -> None:
        self.block, self.config, self.tokens, self.encodings = block, config, tokens, encodings
        self.graph = ir.Graph([], [], nodes=[], name="decoder", opset_imports={"": _OPSET})
        self.editor = Editor(ir.Model(self.graph, ir_version=11, producer_name="qdqsel"))
        self.roles: dict[str, Role] = {}

    def ops(self, op: str, inputs: Sequence[Any], count: int = 1, **attributes: Any) -> Sequence[ir.Value]:
        values = [x if isinstance(x, ir.Value) else self.editor.constant(x) for x in inputs]
        for value in values:
            self.editor.register(value, f"{self.block.name}/const")
        node = self.editor.node(op, values, self.block.name, count, **attributes)
        self.graph.append(node)
        return node.outputs

    def op(self, op: str, *inputs: Any, role: Role | None = None, **attributes: Any) -> ir.Value:
        (result,) = self.ops(op, inputs, **attributes)
        self.roles |= {result.name or "": role} if role else {}
        return result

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

    def by_head(self, x: ir.Value) -> list[ir.Value]:
        """Split by KV head. The queries that share a KV head are stacked as rows, so the cache is never repeated."""
        number = self.config.kv_heads
        parts = self.ops("Split", [x], number, axis=1, num_outputs=number) if number > 1 else [x]
        return [self.op("Reshape", each, [-1, self.config.head_dim]) for each in parts]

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
        config, tokens, size = self.config, self.tokens, self.config.head_dim
        angles = [self.input(name, tokens, 1, size) for name in ("cos", "sin")]
        hidden = self.input("mask", tokens * config.heads // config.kv_heads, past + tokens)
        mask = self.op("Mul", hidden, np.float32(mask_level), role=Role.MASKED)
        queries, keys = (self.rotated(self.heads(x, name), *angles) for name in "qk")
        new = list(map(self.output, new_names(layer), (keys, self.heads(x, "v"))))
        results = []
        for head, (query, key, value) in enumerate(zip(*map(self.by_head, (queries, *new)))):
            past_keys, past_values = map(self.input, past_names(layer, head), (size, past), (past, size))
            mixed = self.attend(query, (past_keys, self.op("Transpose", key, perm=[1, 0])), (past_values, value), mask)
            results.append(self.op("Reshape", mixed, [tokens, -1], role=Role.MIXED_VALUES))
        return self.linear(self.op("Concat", *results, axis=1, role=Role.MIXED_VALUES), "o")

    def feed_forward(self, x: ir.Value) -> ir.Value:
        gate, up = self.linear(x, "gate"), self.linear(x, "up")
        return self.linear(self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up), "down")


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

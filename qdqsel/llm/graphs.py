"""The decoder as an ONNX graph with static shapes, for any number of tokens at a time.

    x [tokens, hidden], cos and sin [tokens, head_dim], mask [tokens, context]
    past_key_N [kv_heads, head_dim, context - tokens], past_value_N [kv_heads, context - tokens, head_dim]
    ->  logits [tokens, vocabulary], and key_N and value_N for these tokens alone

Every length gives the same nodes under the same names, so one calibration serves all of them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.frontend.prepare import prepare
from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import Encoding
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.graph.values import constant_value
from qdqsel.llm.checkpoint import EMBEDDINGS, Checkpoint
from qdqsel.llm.config import Config

_OPSET = 23  # for RMSNormalization


class CacheNames(NamedTuple):
    """The tensors of one layer's keys or values, besides the output that holds the new ones."""

    past: str  # the input
    joined: str  # the past and the new ones together


def cache_names(name: str) -> CacheNames:
    return CacheNames(f"past_{name}", f"all_{name}")


def cache_shapes(config: Config, length: int) -> dict[str, tuple[int, ...]]:
    """Keys are stored transposed, as the product with the queries wants them."""
    shapes = {"key": (config.kv_heads, config.head_dim, length), "value": (config.kv_heads, length, config.head_dim)}
    return {f"{kind}_{layer}": shape for layer in range(config.layers) for kind, shape in shapes.items()}


def token_axis(name: str) -> int:
    return 2 if name.startswith("key") else 1


class _Writer:
    def __init__(self, checkpoint: Checkpoint, tokens: int, context: int, encodings: Mapping[str, Encoding]) -> None:
        self.checkpoint, self.config, self.encodings = checkpoint, checkpoint.config, encodings
        self.tokens, self.context, self.scope = tokens, context, "model"
        self.graph = ir.Graph([], [], nodes=[], name="decoder", opset_imports={"": _OPSET})
        self.editor = Editor(ir.Model(self.graph, ir_version=11, producer_name="qdqsel"))
        self.past_shapes = cache_shapes(self.config, context - tokens)
        self.x = self.input("x", tokens, self.config.hidden)
        self.cos, self.sin = (self.input(name, tokens, self.config.head_dim) for name in ("cos", "sin"))
        self.mask = self.input("mask", tokens, context)

    def input(self, name: str, *shape: int, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        self.graph.inputs.append(ir.val(name, dtype, shape))
        return self.graph.inputs[-1]

    def op(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self.editor.constant(x) for x in inputs]
        for value in values:
            self.editor.register(value)
        node = self.editor.node(op, values, self.scope, **attributes)
        self.graph.append(node)
        return node.outputs[0]

    def weight(self, name: str, factor: float = 1) -> ir.Value:
        """Transposed for MatMul, and read from the checkpoint only when it is needed."""

        def read() -> ir.Tensor:
            return ir.Tensor(np.ascontiguousarray(self.checkpoint[name].T) * np.float32(factor))

        shape = ir.Shape(self.checkpoint.shape(name)[::-1])
        return constant_value(ir.LazyTensor(read, ir.DataType.FLOAT, shape), self.editor.name(name))

    def linear(self, x: ir.Value, name: str, factor: float = 1) -> ir.Value:
        y = self.op("MatMul", x, self.weight(f"{name}.weight", factor))
        return self.op("Add", y, self.weight(f"{name}.bias", factor)) if f"{name}.bias" in self.checkpoint else y

    def norm(self, x: ir.Value, name: str, factor: float = 1) -> ir.Value:
        return self.op("RMSNormalization", x, self.weight(f"{name}.weight", factor), epsilon=self.config.epsilon)

    def heads(self, x: ir.Value, kind: str, factor: float = 1) -> ir.Value:
        """[heads, tokens, head_dim] of q, k or v."""
        name, normed = f"{self.scope}.self_attn.{kind}", self.config.qk_norm and kind != "v"
        y = self.op(
            "Reshape", self.linear(x, f"{name}_proj", 1 if normed else factor), [self.tokens, -1, self.config.head_dim]
        )
        return self.op("Transpose", self.norm(y, f"{name}_norm", factor) if normed else y, perm=[1, 0, 2])

    def rotated(self, x: ir.Value) -> ir.Value:
        half = self.config.head_dim // 2
        halves = (self.op("Slice", x, [start], [start + half], [2]) for start in (half, 0))
        return self.op("Add", self.op("Mul", x, self.cos), self.op("Mul", self.op("Concat", *halves, axis=2), self.sin))

    def cached(self, name: str, new: ir.Value) -> ir.Value:
        """The past and these tokens. With an encoding, the cache crosses the graph's boundary as integers."""
        encoding = self.encodings.get(name)
        dtype = ir.DataType.from_numpy(encoding.dtype) if encoding else ir.DataType.FLOAT
        past, axis = self.input(cache_names(name).past, *self.past_shapes[name], dtype=dtype), token_axis(name)
        if encoding:
            parameters = (encoding.scale, encoding.zero_point)
            past, new = (self.op(DEQUANTIZE, x, *parameters) for x in (past, self.op(QUANTIZE, new, *parameters)))
        joined = self.op("Concat", past, new, axis=axis)
        # Sliced back out, since ONNX Runtime strands a Transpose on the CPU if its Q is a graph output.
        kept = self.op("Slice", joined, [self.context - self.tokens], [self.context], [axis])
        kept = self.op(QUANTIZE, kept, *parameters) if encoding else kept
        joined.name, kept.name = cache_names(name).joined, name
        self.graph.outputs.append(kept)
        return joined

    def attention(self, x: ir.Value, layer: int) -> ir.Value:
        """The query heads that share a key head are stacked as rows, so the cache is never repeated."""
        config = self.config
        queries = self.rotated(self.heads(x, "q", config.head_dim**-0.5))
        keys = self.cached(f"key_{layer}", self.op("Transpose", self.rotated(self.heads(x, "k")), perm=[0, 2, 1]))
        values = self.cached(f"value_{layer}", self.heads(x, "v"))
        scores = self.op("MatMul", self.op("Reshape", queries, [config.kv_heads, -1, config.head_dim]), keys)
        weights = self.op(
            "Softmax", self.op("Add", self.op("Reshape", scores, [-1, self.tokens, self.context]), self.mask)
        )
        mixed = self.op("MatMul", self.op("Reshape", weights, [config.kv_heads, -1, self.context]), values)
        merged = self.op("Transpose", self.op("Reshape", mixed, [-1, self.tokens, config.head_dim]), perm=[1, 0, 2])
        return self.linear(self.op("Reshape", merged, [self.tokens, -1]), f"{self.scope}.self_attn.o_proj")

    def feed_forward(self, x: ir.Value) -> ir.Value:
        gate, up = (self.linear(x, f"{self.scope}.mlp.{part}_proj") for part in ("gate", "up"))
        activated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.linear(activated, f"{self.scope}.mlp.down_proj")

    def decoder(self) -> ir.Model:
        x = self.x
        for layer in range(self.config.layers):
            self.scope = f"model.layers.{layer}"
            x = self.op("Add", x, self.attention(self.norm(x, f"{self.scope}.input_layernorm"), layer))
            x = self.op("Add", x, self.feed_forward(self.norm(x, f"{self.scope}.post_attention_layernorm")))
        self.scope = "head"
        logits = self.op(
            "MatMul", self.norm(x, "model.norm"), self.weight(EMBEDDINGS if self.config.tied else "lm_head.weight")
        )
        logits.name = "logits"
        self.graph.outputs.insert(0, logits)
        return self.editor.model


def decoder(
    checkpoint: Checkpoint, tokens: int, context: int, encodings: Mapping[str, Encoding] | None = None
) -> ir.Model:
    if checkpoint.shape(EMBEDDINGS) != (checkpoint.config.vocabulary, checkpoint.config.hidden):
        raise QdqselError("The checkpoint's weights do not have the sizes in its config.json. Download it again.")
    return prepare(_Writer(checkpoint, tokens, context, encodings or {}).decoder()).model

"""The host's work, as three small graphs that run on the CPU around the compiled ones.

onnxruntime-genai gives a past and its present one buffer, so a scatter writes only the new slots. Its own count of the
past goes wrong after a second prompt, so a spare layer of the cache flags the slots that are in use.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.editing import Editor
from qdqsel.graph.encodings import Encoding
from qdqsel.graph.ops import DEQUANTIZE, QUANTIZE
from qdqsel.llm.blocks import head_slices
from qdqsel.llm.bundle import Bundle
from qdqsel.llm.graphs import new_names, past_names
from qdqsel.llm.rope import rotation
from qdqsel.runtime.feeds import Feed

PREPARE, APPEND, LOGITS = "prepare.onnx", "append.onnx", "logits.onnx"
Ports = Mapping[str, Encoding]
_OPSET, _NEVER = 21, -1e9
_INT64, _FLOAT = ir.DataType.INT64, ir.DataType.FLOAT


def pad_token(bundle: Bundle) -> int:
    """What fills a prompt's last chunk. It is added to the vocabulary, so that no prompt can hold it."""
    return bundle.config.vocabulary


class _Stage:
    def __init__(self, bundle: Bundle, ports: Ports) -> None:
        self.bundle, self.ports = bundle, ports
        self.graph = ir.Graph([], [], nodes=[], name="host", opset_imports={"": _OPSET})
        self.editor = Editor(ir.Model(self.graph, ir_version=11, producer_name="qdqsel"))
        self.cache_type = ports[past_names(0)[0]].dtype

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.editor.append(op, inputs, "host", **attributes)[0]

    def input(self, name: str, dtype: Any, *shape: int | str) -> ir.Value:
        self.graph.inputs.append(ir.val(name, ir.DataType.from_numpy(np.dtype(dtype)), shape))
        return self.graph.inputs[-1]

    def output(self, name: str, x: ir.Value, dtype: Any, *shape: int | str) -> None:
        x.name, x.dtype, x.shape = name, ir.DataType.from_numpy(np.dtype(dtype)), ir.Shape(shape)
        self.graph.outputs.append(x)

    def quantized_output(self, name: str, x: ir.Value, *shape: int | str) -> None:
        port = self.ports[name]
        self.output(name, self(QUANTIZE, self("Cast", x, to=_FLOAT), port.scale, port.zero_point), port.dtype, *shape)

    def write_cache(self, slots: Any, entries: Callable[[str], Any]) -> None:
        """Write tokens into these slots. `entries` gives each layer's keys or values, by their name."""
        config, context = self.bundle.config, self.bundle.context
        shape, heads = (1, config.kv_heads, context, config.head_dim), np.arange(config.kv_heads)
        slots = self("Reshape", slots, [-1, 1])
        channels = np.arange(heads.size * config.head_dim).reshape(heads.size, -1)  # each is a row of the keys
        keys = self("Add", self("Unsqueeze", slots, [2]), channels * context)
        places = self._unravel(keys, shape), self._unravel(self("Add", slots, heads * context), shape[:-1])
        for layer in range(config.layers):
            for new, past, indices in zip(new_names(layer), past_names(layer), places):
                written = self("ScatterND", self.input(past, self.cache_type, *shape), indices, entries(new))
                self.output(past.replace("past", "present"), written, self.cache_type, *shape)

    def _unravel(self, flat: ir.Value, shape: tuple[int, ...]) -> ir.Value:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return self("Mod", self("Div", self("Unsqueeze", flat, [-1]), strides), shape)


def prepare(bundle: Bundle, ports: Ports, embeddings: np.ndarray, first: Feed) -> ir.Model:
    """From tokens to all that the compiled graphs read, and the slots that those tokens will take."""
    op, config = _Stage(bundle, ports), bundle.config
    ids = op("Cast", op("Reshape", op.input("input_ids", np.int32, 1, "given"), [-1]), to=_INT64)
    flag_shape = (1, 1, bundle.context, 1)
    flags, spare = (op.input(name, op.cache_type, *flag_shape) for name in past_names(config.layers))
    used = op("ReduceSum", op("Cast", flags, to=_INT64), keepdims=0)
    given = op("ReduceSum", op("Cast", op("Less", ids, pad_token(bundle)), to=_INT64), keepdims=0)
    # A first token never runs: its keys and values are known. The spare layer remembers which one it was.
    is_new = op("Cast", op("Equal", used, 0), to=_INT64)
    matches = op("Mul", op("Cast", op("Equal", op("Gather", ids, 0), bundle.first_tokens), to=_INT64), is_new)
    skipped = op("ReduceSum", matches, keepdims=0)
    remembered = op("Mul", op("ReduceMax", op("Cast", spare, to=_INT64), keepdims=0), op("Sub", 1, is_new))
    which = op("Add", op("ArgMax", matches), remembered)
    end = op("Add", start := op("Max", used, 1), op("Sub", given, skipped))
    rows = np.arange(bundle.chunk) if bundle.one_graph else op("Range", 0, op("Size", ids), 1)
    tokens = op("Gather", ids, op("Min", op("Add", rows, skipped), op("Sub", given, 1)))
    op.quantized_output("x_0", op("Gather", embeddings, tokens), "tokens", config.hidden)
    _add_views(op, start, op("Add", rows, start))
    op.write_cache([0], lambda name: op("Gather", first[name], which))
    in_use = op("Less", np.arange(bundle.context).reshape(flag_shape), end)
    presents: Sequence[ir.Value] = (
        op("CastLike", in_use, flags),
        op("Expand", op("CastLike", which, spare), flag_shape),
    )
    for past, present in zip(past_names(config.layers), presents):
        op.output(past.replace("past", "present"), present, op.cache_type, *flag_shape)
    op.output("slots", op("Range", start, end, 1), np.int64, "count")
    return op.editor.model


def _add_views(op: _Stage, start: ir.Value, positions: ir.Value) -> None:
    """Add each view's cos, sin and mask. A slot holds the token of that position."""
    bundle, config = op.bundle, op.bundle.config
    slots, beyond = np.arange(bundle.context), bundle.context + bundle.chunk
    keys = op("Concat", op("Where", op("Less", slots, start), slots, beyond), positions, axis=0)
    queries = op("Expand", op("Unsqueeze", positions, [1]), [1, config.heads // config.kv_heads])
    ages = op("Sub", op("Reshape", queries, [-1, 1]), keys)
    for suffix, frequencies, window in config.views:
        for name, table in rotation(frequencies, np.arange(beyond)).items():
            if port := op.ports.get(name + suffix):
                angles = op("Gather", port.quantize(table[:, None]), positions)
                op.output(name + suffix, angles, port.dtype, "tokens", 1, config.head_dim)
        hidden = op("Less", ages, 0)
        if window < math.inf:
            hidden = op("Or", hidden, op("GreaterOrEqual", ages, window))
        op.quantized_output(f"mask{suffix}", hidden, "queries", "keys")


def append(bundle: Bundle, ports: Ports) -> ir.Model:
    """Write the new keys and values into the cache, without those of the padding."""
    op, config = _Stage(bundle, ports), bundle.config
    slots, shape = op.input("slots", np.int64, "count"), ("tokens", config.kv_heads, config.head_dim)
    count = op("Shape", slots)
    op.write_cache(slots, lambda name: op("Slice", op.input(name, op.cache_type, *shape), [0], count))
    return op.editor.model


def logits(bundle: Bundle, ports: Ports) -> ir.Model:
    """The last token's logits, as floats. The first token alone has none, and is answered by a stop."""
    op, vocabulary, slices = _Stage(bundle, ports), pad_token(bundle) + 1, []
    count = op("Shape", op.input("slots", np.int64, "count"))
    for number, columns in enumerate(head_slices(bundle.config)):
        port = ports[name := f"logits_{number}"]
        last = op("Gather", op.input(name, port.dtype, "tokens", columns.stop - columns.start), op("Sub", count, 1))
        slices.append(op(DEQUANTIZE, last, port.scale, port.zero_point))
    stop = np.where(np.isin(np.arange(vocabulary), bundle.stop_tokens), 0, _NEVER).astype(np.float32)
    chosen = op(
        "Where", op("Equal", count, 0), stop, op("Concat", *slices, np.full((1, 1), _NEVER, np.float32), axis=1)
    )
    op.output("logits", op("Unsqueeze", chosen, [0]), np.float32, 1, 1, vocabulary)
    return op.editor.model

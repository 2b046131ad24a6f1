"""The faster equals of the forms in `patterns.slow_forms` and `patterns.stems`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import onnx_ir as ir

from qdqsel.builders.registry import builds
from qdqsel.graph.annotations import CARRIED_ENCODING
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import carried_encoding, constant
from qdqsel.graph.ops import RESHAPES
from qdqsel.graph.values import attribute, attributes, input_at, operand, shape_of
from qdqsel.graph.windows import Windows
from qdqsel.patterns.attention import QueryRows
from qdqsel.patterns.chains import Link, is_rounded
from qdqsel.patterns.slow_forms import CHANNELS_FIRST, Affine, Shuffle, scaled_weight
from qdqsel.patterns.stems import BLOCK


def _again(link: Link, inputs: Sequence[Term | None]) -> Term:
    e = next(filter(None, inputs)).e
    if link.node.op_type in RESHAPES and inputs[0]:
        return inputs[0].reshape(*shape_of(link.result))
    return e.op(link.node.op_type, *inputs, **attributes(link.node))


def _through(links: Sequence[Link], y: Term) -> Term:
    for link in links:
        inputs = y.e.terms(link.node.inputs)
        inputs[link.slot] = y
        y = _again(link, inputs)
    return y


@builds("into_weights")
def into_weights(e: Emitter, *_: Term, matched: Affine) -> Term:
    """Fold a scale and a shift into a product's constants.

    A MatMul has no bias, so it becomes a Gemm between reshapes.
    """
    node, links, factor, shift = matched
    x, weight, bias = e.term(operand(node)), e.term(operand(node, 1)), constant(input_at(node, 2))
    if (factor != 1).any():
        scaled, encoding = scaled_weight(matched)
        weight = e.const(scaled)
        CARRIED_ENCODING.set(weight.value, encoding)
    shape = shape_of(node.outputs[0])
    row = (
        (0 if bias is None else bias * factor)
        + shift
        + np.zeros(shape[1 if node.op_type in CHANNELS_FIRST else -1], x.dtype)
    )
    if node.op_type != "MatMul":
        return _through(links, x.apply(node.op_type, weight, row, **attributes(node)))
    return _through(links, x.reshape(-1, x.shape[-1]).apply("Gemm", weight, row).reshape(*shape))


@builds("matched_operand")
def matched_operand(e: Emitter, *_: Term, matched: ir.Value) -> Term:
    return e.term(matched)


@builds("one_transpose")
def one_transpose(e: Emitter, *_: Term, matched: Shuffle, **__: object) -> Term:
    return e.term(matched.source).transpose(*matched.order).reshape(*e.result.shape)


@builds("part_then_transpose")
def part_then_transpose(e: Emitter, _: Term, index: Term, *, matched: ir.Node, **__: object) -> Term:
    (axis, *order), x = attribute(matched, "perm"), e.term(operand(matched))
    size, start = math.prod(x.shape[axis + 1 :]), index.array.item() % x.shape[axis]
    part = x.reshape(-1, x.shape[axis] * size).slice(1, start * size, (start + 1) * size)
    return part.reshape(*x.shape[:axis], *x.shape[axis + 1 :]).transpose(*(each - (each > axis) for each in order))


@builds("hard_swish")
def hard_swish(e: Emitter, *_: Term, matched: ir.Value) -> Term:
    return e.term(matched).apply("HardSwish")


@builds("tanh_gelu")
def tanh_gelu(e: Emitter, *_: Term, matched: ir.Value) -> Term:
    return e.term(matched).apply("Gelu", approximate="tanh")


@builds("on_blocks")
def on_blocks(_: Emitter, x: Term, weight: Term, *bias: Term | None, matched: list[Windows], **__: object) -> Term:
    """Each block of 2 by 2 pixels becomes channels, and the Conv steps from block to block."""
    zeros, before, after = [], [], []
    for each in matched:
        lead = each.before % BLOCK  # so that the first window begins where a block does
        before.append((each.before + lead) // BLOCK)
        unpadded = each.size // BLOCK + before[-1] - each.number + 1  # the taps with which no padding follows
        taps = max(math.ceil((lead + each.kernel) / BLOCK), unpadded)
        zeros.append((lead, taps * BLOCK - lead - each.kernel))
        after.append(taps - unpadded)
    filled = np.pad(weight.array, [(0, 0), (0, 0), *zeros])
    outputs, channels, height, width = filled.shape
    blocks = filled.reshape(outputs, channels, height // BLOCK, BLOCK, -1, BLOCK).transpose(0, 3, 5, 1, 2, 4)
    kernel = blocks.reshape(outputs, -1, height // BLOCK, width // BLOCK)
    return x.apply("SpaceToDepth", blocksize=BLOCK).apply("Conv", kernel, *bias, pads=[*before, *after])


@builds("by_head")
def by_head(e: Emitter, *_: Term, matched: list[Link]) -> Term:
    """The same ops with the same encodings, on one head at a time."""

    def like(y: Term, old: ir.Value) -> Term:
        return y.pinned(encoding) if is_rounded(old) and (encoding := carried_encoding(old)) else y

    def share(x: Term | None, head: int) -> Term | None:
        return like(x.slice(-3, head, head + 1), x.value) if x and x.rank >= 3 and x.shape[-3] > 1 else x

    def attention(head: int) -> Term:
        y = None
        for link in matched:
            inputs = enumerate(e.terms(link.node.inputs))
            y = like(
                _again(link, [y if y and slot == link.slot else share(x, head) for slot, x in inputs]), link.result
            )
        return cast(Term, y)

    joined = e.concat([attention(head) for head in range(e.result.shape[1])], 1)
    e.verbatim([e.term(node.outputs[0]) for node in e.nodes])
    return joined


@builds("queries_in_rows")
def queries_in_rows(e: Emitter, *_: Term, matched: QueryRows) -> Term:
    """The same attention with its heads as the batch, and each head's queries in rows that share its keys."""
    links, rows = matched
    queries = e.result.shape[2]

    def shared(x: Term) -> Term:
        return x.reshape(-1, 1, *x.shape[2:])

    def by_query(x: Term | None) -> Term | None:
        return x.reshape(-1, rows, queries // rows, x.shape[-1]) if x and x.shape[-2:-1] == (queries,) else x

    first, *between, last = links
    y = e.op("MatMul", by_query(e.term(operand(first.node))), shared(e.term(operand(first.node, 1))))
    for link in between:
        inputs = enumerate(e.terms(link.node.inputs))
        y = _again(link, [y if slot == link.slot else by_query(x) for slot, x in inputs])
    return (y @ shared(e.term(operand(last.node, 1)))).reshape(*e.result.shape)

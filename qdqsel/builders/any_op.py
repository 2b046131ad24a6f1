"""Builders that work for any op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.builders.inlining import copy_node
from qdqsel.builders.registry import builds
from qdqsel.graph.definitions import function_body
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.lineage import set_lineage
from qdqsel.graph.ops import DEQUANTIZE, RECURRENT
from qdqsel.graph.ranges import known_range
from qdqsel.graph.recurrent import put_sequence_first
from qdqsel.graph.values import is_float, made_by
from qdqsel.htp.pinning import PINNED, one_trip


@builds("identity")
def identity(_: Emitter, x: Term, *__: Term | None, **___: Any) -> Term:
    return x


def _with_float_constants(inputs: Sequence[Term | None]) -> list[Term | None]:
    return [x.e.const(x.array) if x and x.is_constant and made_by(x.value, DEQUANTIZE) else x for x in inputs]


@builds("degrade")
def degrade(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term]:
    """DQ → op → Q becomes DQ → Max → op → Q, with float constants.

    The Max changes no value. It keeps the provider from folding the group back into an integer kernel.
    """
    plain = _with_float_constants(inputs)
    for slot, x in enumerate(plain):
        if x is not None and is_float(x.value) and made_by(x.value, DEQUANTIZE):
            plain[slot] = x.apply("Max", max(known_range(x.value).low, float(np.finfo(x.dtype).min)))
            break
    return e.again(*plain)


@builds("pin_to_cpu")
def pin_to_cpu(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term | None]:
    editor, old = e.editor, e.node
    operands = [x.value if x else None for x in _with_float_constants(inputs)]
    for value in operands:
        editor.register(value)
    node = copy_node(editor, old, operands, {})
    set_lineage(node, e.parent._replace(generated=True))
    slots = [slot for slot in range(len(old.outputs)) if e.wants(slot)]
    for slot in slots:
        node.outputs[slot].type = old.outputs[slot].type
    initial, body = one_trip(editor, [node], [node.outputs[slot] for slot in slots], e.parent.origin)
    if old.op_type in RECURRENT:
        put_sequence_first(editor, node)
    results = e.ops("Loop", list(map(e.term, initial)), len(body.outputs) - 1, body=body)
    next(reversed(e.nodes)).metadata_props[PINNED] = "1"
    by_slot = dict(zip(slots, results[-len(slots) :]))
    return [by_slot.get(slot) for slot in range(len(old.outputs))]


builds("function_body")(function_body)


@builds("with_float_weights")
def with_float_weights(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term]:
    return e.again(*_with_float_constants(inputs))

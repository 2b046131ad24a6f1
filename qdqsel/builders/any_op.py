"""Builders that work for any op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.builders.inlining import copy_node
from qdqsel.builders.registry import builds
from qdqsel.graph.definitions import function_body
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.lineage import PINNED, set_lineage
from qdqsel.graph.ops import DEQUANTIZE, RECURRENT
from qdqsel.graph.ranges import known_range
from qdqsel.graph.recurrent import put_sequence_first
from qdqsel.graph.values import is_float, made_by, reads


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
    """The op inside a Loop of one trip. The provider takes neither a Loop nor its body.

    All that the op reads is also carried through the Loop. The provider does not see captured values, and
    would otherwise try to put what comes before and after in one partition, and then give up on the whole model.
    """
    editor, origin, old = e.editor, e.parent.origin, e.node
    operands = [x.value if x else None for x in _with_float_constants(inputs)]
    for value in operands:
        editor.register(value)
    node = copy_node(editor, old, operands, {})
    set_lineage(node, e.parent._replace(generated=True))
    slots = [slot for slot in range(len(old.outputs)) if e.wants(slot)]
    carried = [e.term(value) for value in dict.fromkeys(reads(node)) if value.producer()]
    initial = [e.const(1, np.int64), e.const(True), *carried]
    arguments = [ir.Value(name=editor.name(f"{origin}/in"), type=x.value.type, shape=x.value.shape) for x in initial]
    passed = [editor.node("Identity", [argument], origin) for argument in arguments[1:]]
    for identity, argument in zip(passed, arguments[1:]):
        identity.outputs[0].type, identity.outputs[0].shape = argument.type, argument.shape
    for slot in slots:
        initial.append(e.const(np.zeros((), e.term(old.outputs[slot]).dtype)))
        arguments.append(ir.Value(name=editor.name(f"{origin}/unused"), type=old.outputs[slot].type))
    outputs = [*(identity.outputs[0] for identity in passed), *(node.outputs[slot] for slot in slots)]
    body = ir.Graph(arguments, outputs, nodes=[*passed, node], name=editor.name(f"{origin}/on_cpu"))
    if old.op_type in RECURRENT:
        put_sequence_first(editor, node)
    results = e.ops("Loop", initial, len(outputs) - 1, body=body)
    next(reversed(e.nodes)).metadata_props[PINNED] = "1"
    by_slot = dict(zip(slots, results[len(carried) :]))
    return [by_slot.get(slot) for slot in range(len(old.outputs))]


builds("function_body")(function_body)


@builds("with_float_weights")
def with_float_weights(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term]:
    return e.again(*_with_float_constants(inputs))

"""Builders that keep an op and change the encodings around it. `htp` says which encodings those are."""

from __future__ import annotations

from typing import Any

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.encodings import U16, Interval
from qdqsel.graph.ranges import known_range
from qdqsel.htp.activations import FLAT_BEYOND, PREFERRED, covering, wide_enough_for_softmax

_GELU_IS_ZERO_BELOW = -8


@builds("reencode")
def reencode(e: Emitter, *inputs: Term | None, **_: Any) -> list[Term]:
    """The op as it is. Its Q/DQ nodes are then chosen anew, by the provider's rules."""
    return e.again(*inputs)


@builds("rescale")
def rescale(e: Emitter, x: Term, **_: Any) -> list[Term]:
    """DQ → Q becomes DQ → Mul by 1 → Q, which no optimiser merges away."""
    scaled = e.op("Mul", x, 1.0)
    quantized = e.again(scaled, *e.terms(e.node.inputs[1:]))
    e.verbatim(quantized)
    return quantized


@builds("clamping_rescale")
def clamping_rescale(_: Emitter, x: Term, __: Term, *, matched: Interval) -> Term:
    """Replace a Mul by 1 with a Max and a Min at the ends of the encoding that follows."""
    return x.apply("Max", matched.low).apply("Min", matched.high)


@builds("clamping_inputs")
def clamping_inputs(e: Emitter, *inputs: Term, matched: dict[int, Interval], **_: Any) -> list[Term]:
    """Clamp a Concat's inputs to their own ranges.

    The HTP lets the op before a Concat write in the Concat's encoding, and so skips that op's own saturation.
    """
    clamped = {slot: inputs[slot].apply("Max", low).apply("Min", high) for slot, (low, high) in matched.items()}
    return e.again(*(clamped.get(slot, x) for slot, x in enumerate(inputs)))


@builds("saturating")
def saturating(e: Emitter, x: Term, *, matched: Interval, **_: Any) -> Term:
    """Into an encoding that holds all its results, and then clamped to the model's own."""
    whole = PREFERRED.get(e.node.op_type) or covering(Interval(-1, 1), U16)
    return e.again(x)[0].pinned(whole).apply("Max", matched.low).apply("Min", matched.high)


@builds("preferred_encoding")
def preferred_encoding(e: Emitter, x: Term, **_: Any) -> Term:
    """The model's own encoding then follows as a rescale."""
    return e.again(x)[0].pinned(PREFERRED[e.node.op_type])


@builds("wide_softmax")
def wide_softmax(e: Emitter, x: Term, **_: Any) -> Term:
    """Run a Softmax in u16, from a wide enough encoding.

    The Max rescales, since the provider would fuse a Mul into the Softmax.
    """
    span = wide_enough_for_softmax(known_range(x.value))
    results = e.again(x.apply("Max", span.low).pinned(covering(span, U16)))
    e.verbatim(results)
    return results[0].pinned(covering(Interval(0, 1), U16))


@builds("through_u16")
def through_u16(e: Emitter, x: Term) -> Term:
    """Run a float op in u16.

    Sigmoid and Tanh are flat outside a fixed range, so their integer kernels need no calibration.
    """
    op, e.parent = e.node.op_type, e.parent._replace(kept="")  # it was kept in float for accuracy, and this has more
    return x.pinned(covering(FLAT_BEYOND[op], U16)).apply(op).pinned(PREFERRED[op])


@builds("unfused_gelu")
def unfused_gelu(e: Emitter, x: Term, **_: Any) -> Term:
    """Put a Clip before a Gelu, so that the HTP cannot fuse it into a Conv. It only cuts where the Gelu is zero."""
    return e.again(x.clip(_GELU_IS_ZERO_BELOW, None))[0]

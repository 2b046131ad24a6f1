"""What graph carries a decision out? A builder is plain arithmetic on an emitter, and decides nothing.

It takes the op's inputs by position and its attributes by name, and returns the op's outputs.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from qdqsel.builders import (  # noqa: F401  (each module registers its builders)
    angles,
    any_op,
    attention,
    control,
    einsum,
    elementwise,
    grid_sample,
    indexing,
    integers,
    layout,
    linear,
    norms,
    pooling,
    rank,
    recurrent,
    reductions,
    reencoding,
    resize,
    signals,
    speedups,
    unfolding,
)
from qdqsel.builders.registry import BUILDERS
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.group import Group


def build(e: Emitter, group: Group, name: str, options: Mapping[str, Any], matched: Any = None) -> list[Term | None]:
    """Emit the replacement of the group's op, and of its trailing activation."""
    builder = BUILDERS[name]
    inputs = [None if port is None else e.term(port.value) for port in group.inputs]
    results = e.call(builder, inputs, matched, **options)
    if (activation := group.activation) is not None:
        bounds = (None if value is None else e.term(value).array for value in activation.inputs[1:])
        results[0] = e.op(activation.op_type, results[0], *bounds)
    return results

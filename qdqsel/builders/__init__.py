"""What graph carries a decision out? A builder is plain arithmetic on an emitter, and decides nothing.

It takes the op's inputs by position and its attributes by name, and returns the op's outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from qdqsel.builders import (  # noqa: F401  (each module registers its builders)
    control,
    einsum,
    elementwise,
    generic,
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
    resize,
)
from qdqsel.builders.registry import BUILDERS
from qdqsel.graph.emitter import Emitter, Term, Unbuildable
from qdqsel.graph.group import Group
from qdqsel.graph.values import attributes


def build(e: Emitter, group: Group, name: str, options: Mapping[str, Any]) -> list[Term | None]:
    """Emit the replacement of the group's op, and of its trailing activation."""
    builder = BUILDERS[name]
    inputs = [None if port is None else e.term(port.value) for port in group.inputs]
    given = {**attributes(group.node), **options}
    try:
        inspect.signature(builder).bind(e, *inputs, **given)
    except TypeError as error:  # an attribute from a later opset must not be ignored
        raise Unbuildable(f"its builder does not know this form ({error})") from None
    made = builder(e, *inputs, **given)
    results: list[Term | None] = [made] if isinstance(made, Term) else list(made)
    if (activation := group.activation) is not None:
        bounds = (None if value is None else e.term(value).array for value in activation.inputs[1:])
        results[0] = e.op(activation.op_type, results[0], *bounds)
    return results

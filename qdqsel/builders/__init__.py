"""What graph carries a decision out? A builder is plain arithmetic on an emitter, and decides nothing.

It takes the op's inputs by position and its attributes by name, and returns the op's outputs.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from qdqsel.builders import (  # noqa: F401  (each module registers its builders)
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
)
from qdqsel.builders.emitter import Emitter, Term, Unbuildable
from qdqsel.builders.registry import BUILDERS
from qdqsel.graph.group import Group
from qdqsel.graph.values import attributes


def build(e: Emitter, group: Group, name: str, options: Mapping[str, Any], matched: Any = None) -> list[Term | None]:
    """Emit the replacement of the group's op, and of its trailing activation."""
    builder = BUILDERS[name]
    inputs = [None if port is None else e.term(port.value) for port in group.inputs]
    parameters, given = inspect.signature(builder).parameters, attributes(group.node)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (strange := given.keys() - parameters.keys()):  # from a later opset, and not to be ignored
        raise Unbuildable(f"its builder does not know the attribute {min(strange)!r}")
    made = builder(e, *inputs, **given, **options, **({"matched": matched} if "matched" in parameters else {}))
    results: list[Term | None] = [made] if isinstance(made, Term) else list(made)
    if (activation := group.activation) is not None:
        bounds = (None if value is None else e.term(value).array for value in activation.inputs[1:])
        results[0] = e.op(activation.op_type, results[0], *bounds)
    return results

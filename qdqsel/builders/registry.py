"""Builders by name: an op's name, or a lower-case name for one that serves many ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from qdqsel.graph.emitter import Formula

_B = TypeVar("_B", bound=Formula)
BUILDERS: dict[str, Formula] = {}


def builds(*names: str) -> Callable[[_B], _B]:
    def register(builder: _B) -> _B:
        BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register

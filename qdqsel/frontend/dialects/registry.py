"""Importers by op. Each is a formula, as a builder is, and gives the same op in standard, static ONNX."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Formula, Term, Unbuildable

_F = TypeVar("_F", bound=Formula)


class Importer(NamedTuple):
    dialect: Dialect
    formula: Formula
    when: Callable[[ir.Node], Any] | None  # what it returns reaches a formula that has a keyword `matched`


IMPORTERS: defaultdict[str, list[Importer]] = defaultdict(list)


def imports(dialect: Dialect, *ops: str, when: Callable[[ir.Node], Any] | None = None) -> Callable[[_F], _F]:
    def register(formula: _F) -> _F:
        for op in ops:
            IMPORTERS[op].append(Importer(dialect, formula, when))
        return formula

    return register


def contrib(*ops: str) -> list[str]:
    return [f"com.microsoft.{op}" for op in ops]


def refuse(**features: object) -> None:
    """Refuse the import if any is set. Each is an input, output or attribute that has no exact form here."""
    for name, given in features.items():
        if given:
            raise Unbuildable(f"it uses {name}")


def padded(inputs: Sequence[Term | None], count: int) -> list[Any]:
    """The inputs, with None for the optional ones that ONNX leaves out at the end."""
    return [*inputs, *[None] * count][:count]

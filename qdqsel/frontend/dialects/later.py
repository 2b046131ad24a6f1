"""What opsets after ONNX Runtime's last have brought, in the ops of that last one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.frontend.dialects.registry import imports
from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.definitions import function_body
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.editing import Editor
from qdqsel.graph.emitter import Emitter, Term
from qdqsel.graph.inference import InvalidNode, check_schema, schema
from qdqsel.graph.values import operand, rank_of, walk

NEWEST = 28  # that the tested ONNX Runtime loads
_NEWEST_IR = 13
_imports = functools.partial(imports, Dialect.LATER_OPSET)
_NEAR_ZERO = 1 / 16  # within it, five terms of a series are exact to float32


def _series(x: Term, coefficients: Sequence[float], otherwise: Term) -> Term:
    """c₁x + c₂x² + ... near zero, where adding or subtracting 1 would lose x."""
    small = x.clip(-_NEAR_ZERO, _NEAR_ZERO)
    total = functools.reduce(lambda total, c: (total + c) * small, coefficients[-2::-1], small * coefficients[-1])
    return x.e.where(abs(x) < _NEAR_ZERO, total, otherwise)


@_imports("Log1p")
def log1p(_: Emitter, x: Term) -> Term:
    return _series(x, [1, -1 / 2, 1 / 3, -1 / 4, 1 / 5], (x + 1).apply("Log"))


@_imports("Expm1")
def expm1(_: Emitter, x: Term) -> Term:
    return _series(x, [1, 1 / 2, 1 / 6, 1 / 24, 1 / 120], x.apply("Exp") - 1)


@_imports("Gemm", when=lambda node: operand(node).shape is not None and rank_of(operand(node)) != 2)
def gemm_of_any_rank(
    e: Emitter, a: Term, b: Term, c: Term | None = None, *, transA: int = 0, beta: float = 1.0, **form: Any
) -> Term:
    a = a.T if transA and a.rank > 1 else a
    product = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]).apply("Gemm", b, **form).reshape(*e.result.shape)
    return product + c * beta if c and beta else product


_imports("GeGLU", "GroupedMatMul", "LogCumSumExp")(function_body)


@_imports("SpaceToDepth", when=lambda node: "mode" in node.attributes)
def space_to_depth(_: Emitter, x: Term, *, blocksize: int, mode: str) -> Term:
    """The provider ignores the mode, so for CRD the channels are put in order afterwards."""
    y = x.apply("SpaceToDepth", blocksize=blocksize)
    return y.take(np.arange(y.shape[1]).reshape(-1, x.shape[1]).T.ravel(), 1) if mode == "CRD" else y


def step_down(editor: Editor) -> None:
    """Move a model to the newest opset that loads, if every node is valid there too."""
    if editor.opset <= NEWEST:
        return
    try:
        for node in walk(editor.model.graph):
            if not node.domain and schema(node.op_type, NEWEST) is None:
                return
            check_schema(node, NEWEST)
    except InvalidNode:
        return
    editor.model.opset_imports[""], editor.model.ir_version = NEWEST, min(editor.model.ir_version, _NEWEST_IR)
    DIALECTS.set(editor.model, (DIALECTS.get(editor.model) or frozenset()) | {Dialect.LATER_OPSET})

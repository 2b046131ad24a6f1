"""Attention as plain arithmetic, for its builder and for the importers of its fused forms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from qdqsel.graph.emitter import Term


def split_heads(x: Term, heads: int) -> Term:
    """Turn [batch, tokens, heads · size] into [batch, heads, tokens, size]."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def join_heads(x: Term) -> Term:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def attend(q: Term, k: Term, v: Term, scale: float, biases: Sequence[Term] = (), softcap: float = 0) -> Term:
    """softmax(q·kᵀ·scale + biases)·v. Query heads that share a key head are stacked as rows, so none is repeated."""
    batch, heads, tokens, size = q.shape
    scores = (q.reshape(batch, k.shape[1], -1, size) @ k.T).reshape(batch, heads, tokens, -1)
    scores = (scores * (scale / softcap)).apply("Tanh") * softcap if softcap else scores * scale
    weights = functools.reduce(operator.add, biases, scores).apply("Softmax", axis=-1)
    return (weights.reshape(batch, k.shape[1], -1, k.shape[2]) @ v).reshape(batch, heads, tokens, -1)


def hiding(visible: Term, level: Any) -> Term:
    """The bias that leaves only the visible scores."""
    return visible.e.where(visible, visible.e.const(0, np.float32), level)


def sees_any(visible: Term, axis: int = -1) -> Term:
    """For each row of flags, whether any is set."""
    return visible.e.where(visible, visible.e.const(1, np.float32), 0).reduce("ReduceMax", [axis]) > 0.5

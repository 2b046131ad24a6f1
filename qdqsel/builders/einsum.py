"""Einsum of any equation: diagonals by Gather, lone labels by ReduceSum, and each pair of operands by one MatMul."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qdqsel.builders.registry import builds
from qdqsel.graph.emitter import Emitter, Term


class Labelled(NamedTuple):
    x: Term
    labels: str

    def sizes(self, labels: Sequence[str]) -> list[int]:
        return [self.x.shape[self.labels.index(label)] for label in labels]

    def grouped(self, *groups: Sequence[str]) -> Term:
        """The operand, with one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        return self.x.transpose(*order).reshape(*(math.prod(self.sizes(group)) for group in groups))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Each operand's labels and the result's. An ellipsis becomes labels of its own, aligned from the right."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    dots = "".join(chr(0x3B1 + n) for n in range(max(hidden)))
    if not arrow:
        counts = Counter(left.replace("...", "").replace(",", ""))
        result = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    spelled = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden)]
    return spelled, result.replace("...", dots)


def _simplified(operand: Labelled) -> Labelled:
    """The operand without axes of size 1, which only broadcast, and with each repeated label's diagonal taken."""
    kept = [axis for axis, size in enumerate(operand.x.shape) if size != 1]
    x, labels = operand.x.reshape(*(operand.x.shape[axis] for axis in kept)), "".join(operand.labels[n] for n in kept)
    distinct = "".join(dict.fromkeys(labels))
    if distinct == labels:
        return Labelled(x, labels)
    positions = np.einsum(np.arange(x.size).reshape(x.shape), list(map(distinct.index, labels)), range(len(distinct)))
    return Labelled(x.reshape(-1).take(positions.ravel()).reshape(*positions.shape), distinct)


def _summed(operand: Labelled, needed: str) -> Labelled:
    axes = [axis for axis, label in enumerate(operand.labels) if label not in needed]
    return Labelled(operand.x.reduce("ReduceSum", axes, 0), "".join(each for each in operand.labels if each in needed))


def _contracted(a: Labelled, b: Labelled, needed: str) -> Labelled:
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [each for each in shared if each in needed], [each for each in shared if each not in needed]
    rows, columns = ([label for label in side.labels if label not in shared] for side in (a, b))
    outer = [batch] if batch else []
    left, right = a.grouped(*outer, rows, inner), b.grouped(*outer, inner, columns)
    product = left @ right if inner else left * right
    return Labelled(product.reshape(*a.sizes(batch + rows), *b.sizes(columns)), "".join(batch + rows + columns))


@builds("Einsum")
def einsum(e: Emitter, *inputs: Term, equation: str) -> Term:
    terms, result = _parse(equation, [x.rank for x in inputs])
    total, *rest = map(_simplified, map(Labelled, inputs, terms))
    while rest:
        operand = rest.pop(0)
        total = _contracted(total, operand, result + "".join(each.labels for each in rest))
    total = _summed(total, result)
    order = [total.labels.index(label) for label in result if label in total.labels]
    return total.x.transpose(*order).reshape(*e.result.shape)

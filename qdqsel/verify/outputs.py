"""What each output of a model is, read from the graph: reals, labels or an image, and the sections that it joins."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import Encoding, carried_encoding, encoding_of
from qdqsel.graph.ops import MOVERS, ORDERINGS, QDQ, QUANTIZE, RESHAPES, names
from qdqsel.graph.values import (
    attribute,
    behind,
    is_constant,
    is_float,
    made_by,
    op_of,
    rank_of,
    reads,
    shape_of,
    static_shape,
)
from qdqsel.patterns.caches import growing_caches
from qdqsel.patterns.indices import is_index_arithmetic

UNLIKE = 8  # a section this much smaller than the largest would have only 32 steps of a u8 encoding that they share
LEAST_PROBABILITY = 0.05  # smaller ones decide nothing, so their errors are measured against this
_DEEPEST = 16  # nodes between an output and the tensors that it joins
_KEEP_ELEMENTS = RESHAPES | QDQ | {"Cast"}
_DECIDING = ORDERINGS | names("ArgMax ArgMin TopK")
_NARROW = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16, ir.DataType.INT16)


class Kind(Enum):
    REAL = auto()
    LABELS = auto()  # integers or flags chosen by comparing computed reals: judged by agreement
    IMAGE = auto()  # computed reals cast to narrow integers, as pixels and sound are: judged by steps
    WHOLE = auto()  # made of integers alone, so every value must be right
    EXACT = auto()  # anything else


CHOICES = (Kind.LABELS, Kind.WHOLE, Kind.EXACT)  # the kinds that are right or wrong, and never near


class Section(NamedTuple):
    """Elements of like size, which are judged by their own range."""

    output: str
    name: str
    members: frozenset[int] = frozenset()  # its pieces; none for a whole output
    where: np.ndarray | None = None  # its elements, in one flattened sample
    is_sigmoid: bool = False

    def least_signal(self, size: float) -> float:
        """The energy that one answer is measured against, however small it is. At most that of one even chance."""
        return min(size * LEAST_PROBABILITY**2, 0.5**2) if self.is_sigmoid else 0

    def of(self, samples: np.ndarray) -> np.ndarray:
        """The section's elements, from the output of several samples end to end."""
        return samples if self.where is None else samples.reshape(-1, self.where.size)[:, self.where].ravel()


class Output:
    """What one output is. Its shapes must be inferred."""

    def __init__(self, value: ir.Value) -> None:
        self.name = value.name or ""
        self.kind, self.source = _kind(value)  # `source` is the real tensor behind labels or an image
        self.is_scores = self.kind is Kind.REAL and _looks_like_scores(value)
        self.encoding, self._squash = output_encoding(value), _squash(value)
        self.whole = Section(self.name, self.name, is_sigmoid=self._squash == "Sigmoid")
        self.pieces: list[ir.Value] = []  # the tensors that it joins
        self.joins: dict[ir.Node, range] = {}  # the nodes on the way, with the pieces that each holds
        joined = self.kind is Kind.REAL and made_by(behind(value, _KEEP_ELEMENTS | {"Transpose"}), "Concat")
        self._piece_of = (
            self._trace(value, _DEEPEST).ravel() if joined and static_shape(value) and not _is_cache(value) else None
        )

    def as_reals(self, array: np.ndarray) -> np.ndarray:
        """Quantized integers as the reals that they stand for."""
        return self.encoding.dequantize(array) if self.encoding and array.dtype.kind in "iu" else array

    def probabilities(self, shape: tuple[int, ...]) -> np.ndarray:
        """Which elements of an answer are probabilities."""
        if self._piece_of is None or self._piece_of.size != math.prod(shape):
            return np.broadcast_to(bool(self._squash), shape)
        return np.array([bool(_squash(piece)) for piece in self.pieces])[self._piece_of].reshape(shape)

    def section_like(self, section: Section) -> Section:
        """A section that was found at another size of the model."""
        if section.where is None or self._piece_of is None:
            return section._replace(where=None)
        return section._replace(where=np.isin(self._piece_of, list(section.members)))

    def _trace(self, value: ir.Value, depth: int) -> np.ndarray:
        """For each element, the number of the piece that it comes from."""
        node, first = value.producer(), len(self.pieces)
        sources = node.inputs[: None if node.op_type == "Concat" else 1] if node else ()
        follow = op_of(node) in {*_KEEP_ELEMENTS, "Transpose", "Concat"} and depth and not is_constant(value)
        if node is None or not follow or any(each is None or static_shape(each) is None for each in sources):
            self.pieces.append(value)
            return np.broadcast_to(np.int32(first), shape_of(value))
        traced = [self._trace(each, depth - 1) for each in sources if each]
        self.joins[node] = range(first, len(self.pieces))
        if node.op_type == "Concat":
            return np.concatenate(traced, attribute(node, "axis"))
        moved = traced[0].transpose(attribute(node, "perm")) if node.op_type == "Transpose" else traced[0]
        return moved.reshape(shape_of(value))

    def sections(self, truth: np.ndarray) -> list[Section]:
        """Its pieces, grouped by their size in `truth`, largest first."""
        if self._piece_of is None or not truth.size:
            return [self.whole]
        sizes = np.zeros(len(self.pieces))
        np.maximum.at(
            sizes, self._piece_of, np.where(np.isfinite(truth), abs(truth), 0).reshape(-1, self._piece_of.size).max(0)
        )
        sizes[(sizes == 0) | [is_constant(each) for each in self.pieces]] = sizes.max()  # no range of their own
        groups: list[list[int]] = []
        for piece in np.argsort(-sizes, kind="stable").tolist():
            if not groups or sizes[piece] * UNLIKE < sizes[groups[-1][0]]:
                groups.append([])
            groups[-1].append(piece)
        if len(groups) == 1:
            return [self.whole]
        return [
            Section(
                self.name,
                f"{self.name}, from {self.pieces[group[0]].name}",
                frozenset(group),
                np.isin(self._piece_of, group),
            )
            for group in groups
        ]

    def mixing_nodes(self, sections: Sequence[Section]) -> list[ir.Node]:
        """The nodes that hold sections of unlike size, which no one encoding suits."""
        return [
            node
            for node, held in self.joins.items()
            if sum(not section.members.isdisjoint(held) for section in sections) > 1
        ]


def _squash(value: ir.Value) -> str:
    """The op that makes probabilities of the value, if there is one."""
    node = made_by(behind(value, MOVERS | QDQ | {"Cast"}), "Sigmoid", "Softmax") if is_float(value) else None
    return node.op_type if node else ""


def _is_cache(output: ir.Value) -> bool:
    """Whether it joins a past to new entries, which are of one kind."""
    return output.graph is not None and any(each.present is output for each in growing_caches(output.graph))


def outputs_of(model: ir.Model) -> dict[str, Output]:
    return {value.name or "": Output(value) for value in model.graph.outputs}


def is_computed(value: ir.Value) -> bool:
    """Whether arithmetic made the value. If not, both providers see the very same numbers, and must decide alike."""
    source = behind(value, QDQ | MOVERS)
    return source.producer() is not None and not is_constant(source)


def _kind(output: ir.Value) -> tuple[Kind, str]:
    """Integers are traced back to the nearest op that makes them of computed reals."""
    if is_float(output) or made_by(output, QUANTIZE):
        return Kind.REAL, ""
    queue, seen = [output], {output}
    for value in queue:
        node = value.producer()
        reals = [each for each in node.inputs if each and is_float(each) and is_computed(each)] if node else []
        if node and reals and (node.op_type in _DECIDING or node.op_type == "Cast"):
            if node.op_type == "Cast" and is_index_arithmetic(reals[0]):
                break
            is_image = node.op_type == "Cast" and value.dtype in _NARROW
            return Kind.IMAGE if is_image else Kind.LABELS, reals[0].name or ""
        fresh = [each for each in node.inputs if each and each not in seen and not is_float(each)] if node else []
        queue += fresh
        seen.update(fresh)
    nodes = filter(None, (value.producer() for value in queue))
    return Kind.EXACT if any(map(is_float, itertools.chain(*map(reads, nodes)))) else Kind.WHOLE, ""


def _looks_like_scores(value: ir.Value) -> bool:
    """Whether users will take the largest along its last axis."""
    squash = made_by(behind(value, _KEEP_ELEMENTS), "Softmax", "LogSoftmax")
    over_last = squash is not None and attribute(squash, "axis", -1) in (-1, rank_of(squash.outputs[0]) - 1)
    return over_last or "logit" in (value.name or "").lower()


def output_encoding(output: ir.Value) -> Encoding | None:
    quantize = made_by(output, QUANTIZE)
    encoding = encoding_of(quantize) if quantize else carried_encoding(output)
    return encoding if encoding and encoding.per_tensor else None

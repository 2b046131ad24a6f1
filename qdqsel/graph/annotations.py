"""Every note that a pass leaves on a model, graph, node or value. None is saved with the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

import onnx_ir as ir

if TYPE_CHECKING:
    from pathlib import Path

    import numpy as np

    from qdqsel.graph.dialect import Dialect
    from qdqsel.graph.encodings import Encoding, Interval
    from qdqsel.graph.lineage import Lineage

_T = TypeVar("_T")
Holder = ir.Model | ir.Graph | ir.Node | ir.Value


class Annotation(Generic[_T]):
    def __init__(self, key: str) -> None:
        self._key = key

    def get(self, holder: Holder) -> _T | None:
        return holder.meta.get(self._key)

    def set(self, holder: Holder, note: _T | None) -> None:
        holder.meta[self._key] = note

    def remember(self, holder: Holder, compute: Callable[[], _T]) -> _T:
        """The note, worked out on first use."""
        if (note := self.get(holder)) is None:
            self.set(holder, note := compute())
        return note


# On a model: the files of external data that it was loaded with.
DATA_FILES: Annotation[list[Path]] = Annotation("data_files")
# On a graph: it is the body of an If, Loop or Scan.
IS_BODY: Annotation[bool] = Annotation("is_body")
# On a node: where it came from.
LINEAGE: Annotation[Lineage] = Annotation("lineage")
# On a node in a body: why it could not run. That is no error, since its branch may never be taken.
INVALID: Annotation[str] = Annotation("invalid")
# On a node that an importer made: the name of the user's node that it is a part of.
IMPORTED_FROM: Annotation[str] = Annotation("imported_from")
# On a node of a dialect: why it was left as it is.
NOT_IMPORTED: Annotation[str] = Annotation("not_imported")
# On a model: the dialects that it was imported from.
DIALECTS: Annotation[frozenset[Dialect]] = Annotation("dialects")
# On a folded constant: the encoding of the weight that it was made from, on whose steps it still lies.
CARRIED_ENCODING: Annotation[Encoding] = Annotation("carried_encoding")
# On a builder's result: a bound that the builder knows, and interval arithmetic would not find.
STATED_BOUND: Annotation[Interval] = Annotation("stated_bound")
# On a value: it has taken over the name of one of the user's, and keeps that.
HAS_USERS_NAME: Annotation[bool] = Annotation("has_users_name")

# The rest only save time. On a scale: the zero point that it was read with, and the encoding that they make.
READ_ENCODING: Annotation[tuple[ir.Value, Encoding | None]] = Annotation("read_encoding")
# On a constant: its least and greatest elements.
CONSTANT_RANGE: Annotation[Interval] = Annotation("constant_range")
# On a weight, by the axes summed: each channel's sums of positive and of negative weights.
CHANNEL_SUMS: Annotation[dict[object, tuple[np.ndarray, np.ndarray]]] = Annotation("channel_sums")
# On stored integers: how many readers they had when counted, and through how many encodings.
READER_COUNTS: Annotation[tuple[int, int]] = Annotation("reader_counts")

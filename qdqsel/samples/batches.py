"""Rows for a dynamic batch. People save them as one array, and mean one sample for each."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.errors import QdqselError
from qdqsel.graph.values import fed_inputs
from qdqsel.runtime.comparator import snr_db
from qdqsel.runtime.cpu import CpuError, run_on_cpu
from qdqsel.runtime.feeds import Feed
from qdqsel.samples.checked import Samples

_SAME_DB = 60
_LARGE, _CORNER = 1 << 20, 256


def one_for_each_row(source: Any, model: ir.Model, read: Callable[[ir.Model, Any], Samples]) -> Samples | None:
    """The samples with a batch of 1, if the model's first axis is open and its rows do not see each other.

    Feeds that are given one by one keep their batch, since those are the user's own calls.
    """
    batched = [value.name or "" for value in fed_inputs(model.graph) if _is_open(value)]
    has_rows = any(len(value.shape or ()) > 1 for value in fed_inputs(model.graph) if value.name in batched)
    if not (has_rows and isinstance(source, str | os.PathLike | Mapping)):
        return None
    single = model.clone()
    for value in (value for value in single.graph.inputs if value.name in batched and value.shape):
        value.shape = ir.Shape([1, *list(value.shape or ())[1:]])
    try:
        rows = read(single, source)
        first, second = rows.pick(2) * (1 if len(rows) > 1 else 2)
    except QdqselError:  # they are not rows, and reading them as they are will say what is wrong, if anything
        return None
    if any(first[name].shape != second[name].shape for name in batched):
        return None
    both = first | {name: np.concatenate([first[name], second[name]]) for name in batched}
    return rows if rows_are_independent(model, both, batched) else None


def rows_are_independent(model: ir.Model, feed: Feed, batched: Collection[str]) -> bool:
    """Whether a feed's first row gets the same answer without the others."""
    feed = _trimmed(model, feed)
    try:
        alone, together = run_on_cpu(model, [feed | {name: feed[name][:1] for name in batched}, feed])
    except CpuError:
        return False
    return all(_is_first_row(alone[name], together[name]) for name in alone)


def _trimmed(model: ir.Model, feed: Feed) -> Feed:
    """A corner of a large sample, along its open axes. It shows as well whether rows see each other."""
    corners = dict(feed)
    for value in (value for value in fed_inputs(model.graph) if feed[value.name or ""].size > _LARGE):
        ends = [None if isinstance(size, int) and size >= 0 else _CORNER for size in value.shape or ()]
        corners[value.name or ""] = feed[value.name or ""][tuple(map(slice, ends))]
    return corners


def _is_open(value: ir.Value) -> bool:
    first = next(iter(value.shape or ()), 1)
    return not isinstance(first, int) or first < 0


def _is_first_row(alone: np.ndarray, together: np.ndarray) -> bool:
    if isinstance(alone, list):  # as a classifier's maps are
        return len(together) > len(alone)
    return alone.ndim > 0 and len(together) > len(alone) > 0 and snr_db(alone, together[: len(alone)]) > _SAME_DB

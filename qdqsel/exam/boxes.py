"""Whether two detectors find the same objects, read from the layouts that their outputs commonly have."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qdqsel.errors import QdqselError

_FOUND, _STILL_FOUND = 0.25, 0.2  # scores. A box that crosses the first by a hair is not a miss
_SAME_OBJECT = 0.5  # of the union of two boxes
_MOST_BOXES = 300


class Detections(NamedTuple):
    corners: np.ndarray  # [boxes, 4]
    scores: np.ndarray  # [boxes, classes]

    def overlap(self, box: np.ndarray) -> np.ndarray:
        shared = (np.minimum(self.corners[:, 2:], box[2:]) - np.maximum(self.corners[:, :2], box[:2])).clip(0).prod(1)
        areas = (self.corners[:, 2:] - self.corners[:, :2]).prod(1) + (box[2:] - box[:2]).prod()
        return shared / np.maximum(areas - shared, 1e-12)

    def objects(self) -> Iterator[tuple[np.ndarray, int]]:
        """Each box that is left after suppressing those that overlap a better one, with its class."""
        best, classes = self.scores.max(1, initial=0), self.scores.argmax(1)
        for _ in range(_MOST_BOXES):
            if not best.size or best[top := best.argmax()] < _FOUND:
                return
            yield self.corners[top], classes[top]
            best[(self.overlap(self.corners[top]) > _SAME_OBJECT) & (classes == classes[top])] = best[top] = 0

    def has(self, box: np.ndarray, label: int) -> bool:
        known = label < self.scores.shape[1]
        return known and bool(((self.overlap(box) > _SAME_OBJECT) & (self.scores[:, label] >= _STILL_FOUND)).any())


def same_boxes(truth: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> np.ndarray:
    """For each object that the truth finds, whether `got` has it; and a miss for each that only `got` finds."""
    agree, used = [], outputs_with_boxes(truth)
    for right, mine in zip(*(_tables([np.asarray(side[n], float) for n in used]) for side in (truth, got))):
        expected, found = _read(right, right), _read(np.nan_to_num(mine), right)
        agree += [found.has(*each) for each in expected.objects()]
        agree += [False for each in found.objects() if not expected.has(*each)]
    return np.array(agree, bool)


def outputs_with_boxes(outputs: Sequence[np.ndarray]) -> list[int]:
    """The numbers of the outputs that hold the boxes, their scores and their classes, in that order."""
    arrays = dict(enumerate(np.asarray(each, float) for each in outputs))
    fours = (n for n, each in arrays.items() if each.ndim > 1 and each.shape[-1] == 4)
    if (boxes := max(fours, key=lambda n: arrays[n].min(initial=0), default=None)) is None:  # logits are negative
        return [0]
    rows = arrays[boxes].shape[:-1]
    others = [n for n, each in arrays.items() if n != boxes and each.shape[: len(rows)] == rows and each.ndim < 4]
    return [boxes, *sorted(others, key=lambda n: _are_whole(arrays[n]))] if others else [0]


def _are_whole(numbers: np.ndarray) -> bool:
    return np.array_equal(numbers, np.rint(numbers))


def _tables(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Reshape a detector's outputs to [images, boxes, columns]: the box, then scores, or a score and a class."""
    table, rows = arrays[0], arrays[0].shape[:-1]
    if len(arrays) > 1:
        table = np.concatenate([each.reshape(*rows, math.prod(each.shape[len(rows) :])) for each in arrays], -1)
    elif table.ndim == 3 and 4 < table.shape[1] < table.shape[2] != 6:
        table = table.swapaxes(1, 2)
    if table.ndim not in (2, 3) or table.shape[-1] < 5:
        raise QdqselError("The metric boxes finds no boxes and scores in the model's outputs. Give FILE.py:FUNCTION.")
    return table if table.ndim == 3 else table[None]


def _read(table: np.ndarray, truth: np.ndarray) -> Detections:
    """Read a table in the way that suits the truth's values."""
    box, are_corners = table[:, :4], (truth[:, 2:4] >= truth[:, :2]).all()
    corners = box if are_corners else np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2])
    return Detections(corners, _class_scores(table[:, 4:], truth[:, 4:]) if truth.size else table[:, 4:5])


def _class_scores(columns: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each box's probability of each class, from the columns that follow the box."""
    count = int(np.cumprod(((known >= 0) & (known <= 1)).all(0)).sum())  # masks or keypoints may follow the scores
    if not count and known.min() >= 0:
        raise QdqselError("The metric boxes finds no score in the column after the box. Give FILE.py:FUNCTION.")
    if not count:
        none = _background(known)
        if none is None or np.median(known[:, none]) < -1:  # it only wins among unlikely classes
            return 0.5 + np.tanh(columns / 2) / 2
        shares = np.exp(columns - columns.max(1, keepdims=True))
        return np.delete(shares / shares.sum(1, keepdims=True), none, 1)
    if count <= 2 <= known.shape[1] and _are_whole(known[:, 1]) and not _add_up_to_one(known[:, :2]):
        classes = np.rint(columns[:, 1:2]).clip(0, 9999)
        return columns[:, :1] * (classes == np.arange(classes.max(initial=0) + 1))
    scores, known = columns[:, :count], known[:, :count]
    if count > 1 and _add_up_to_one(known):
        return scores if (none := _background(known)) is None else np.delete(scores, none, 1)
    has_objectness = count > 1 and np.median(known[:, 1:].sum(1)) > 0.5
    return scores[:, :1] * scores[:, 1:] if has_objectness else scores


def _add_up_to_one(scores: np.ndarray) -> bool:
    return np.allclose(scores.sum(1), 1, atol=0.02)


def _background(scores: np.ndarray) -> int | None:
    """The class that stands for no object: the first or the last, if it mostly wins."""
    ends = (0, scores.shape[1] - 1) if scores.shape[1] > 1 else ()
    return next((end for end in ends if np.mean(scores.argmax(1) == end) > 0.5), None)

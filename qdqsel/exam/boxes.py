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
    agree = []
    for right, mine in zip(_tables(truth), _tables(got)):
        expected, found = _read(right, right), _read(np.nan_to_num(mine), right)
        agree += [found.has(*each) for each in expected.objects()]
        agree += [False for each in found.objects() if not expected.has(*each)]
    return np.array(agree, bool)


def _tables(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """As [images, boxes, columns]: four for the box, and then scores, or a score and a class."""
    arrays = [np.asarray(each, float) for each in outputs]
    fours = (each for each in arrays if each.ndim > 1 and each.shape[-1] == 4)
    boxes = max(fours, key=lambda each: each.min(initial=0), default=None)  # logits for four classes are negative
    others = [
        each
        for each in arrays
        if each is not boxes and boxes is not None and each.shape[: boxes.ndim - 1] == boxes.shape[:-1]
    ]
    if boxes is not None and others:
        others.sort(key=lambda each: np.array_equal(each, np.rint(each)))  # classes come after their scores
        table = np.concatenate(
            [each.reshape(*boxes.shape[:-1], math.prod(each.shape[boxes.ndim - 1 :])) for each in (boxes, *others)], -1
        )
    elif arrays[0].ndim == 3 and 4 < arrays[0].shape[1] < arrays[0].shape[2] != 6:
        table = arrays[0].swapaxes(1, 2)
    else:
        table = arrays[0]
    if table.ndim not in (2, 3) or table.shape[-1] < 5:
        raise QdqselError("The metric boxes finds no boxes and scores in the model's outputs. Give FILE.py:FUNCTION.")
    return table if table.ndim == 3 else table[None]


def _read(table: np.ndarray, truth: np.ndarray) -> Detections:
    """Read a table in the way that suits the truth's values."""
    box, scores, known = table[:, :4], table[:, 4:], truth[:, 4:]
    if known.shape[1] == 2 and np.array_equal(known[:, 1], np.rint(known[:, 1])):
        classes = np.rint(scores[:, 1:]).clip(0, 9999)
        scores = scores[:, :1] * (classes == np.arange(classes.max(initial=0) + 1))
    elif known.min(initial=0) < 0:  # logits, of which the last stands for no object if it mostly wins
        shares = np.exp(scores - scores.max(1, keepdims=True))
        has_none = np.mean(known.argmax(1) == known.shape[1] - 1) > 0.5
        scores = (shares / shares.sum(1, keepdims=True))[:, :-1] if has_none else 0.5 + np.tanh(scores / 2) / 2
    elif (
        known.shape[1] > 1 and known.size and np.median(known[:, 1:].sum(1)) > 0.5
    ):  # the first says if there is an object
        scores = scores[:, :1] * scores[:, 1:]
    are_corners = (truth[:, 2:4] >= truth[:, :2]).all()
    return Detections(
        box if are_corners else np.hstack([box[:, :2] - box[:, 2:] / 2, box[:, :2] + box[:, 2:] / 2]), scores
    )

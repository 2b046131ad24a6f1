"""Taming huge numbers that stand for "nothing yet", such as -1e30 as a running maximum's start."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from qdqsel.graph.annotations import DIALECTS
from qdqsel.graph.editing import Editor, remove_dead
from qdqsel.graph.values import fed_inputs, is_constant, stored
from qdqsel.patterns.masks import softmaxes_masked_by
from qdqsel.patterns.special_values import rivals
from qdqsel.pipeline.job import Job
from qdqsel.runtime.cpu import watch

_IN_FP16 = 2e4  # a sum of two such still fits
_HUGE = 1e20  # no data is as large
_ROOM, _MARGIN = 3, 20  # times the largest value that it meets, and then so much that an Exp of the difference is 0


def with_tamed_sentinels(job: Job, for_integers: bool = False) -> Job:
    """Bring each sentinel within fp16. For integers, bring it as near to the values that it must lose to as is safe."""
    if not any(_sentinels(job, job.prepared)):
        return job
    editor = Editor(job.prepared.clone())
    for value, sign, met in list(_sentinels(job, editor.model)):
        seen = watch(job.prepared, [each.name or "" for each in met], job.feeds(), job.state)
        arrays = (abs(values[each.name or ""]) for values in seen for each in met if not is_constant(each))
        least = _ROOM * max((float(x[x < _IN_FP16 / 2].max(initial=0)) for x in arrays), default=0) + _MARGIN
        if least < _IN_FP16 / 2:
            _clip(editor, value, np.float32(sign * (least if for_integers else _IN_FP16)))
    remove_dead(editor.model.graph)
    DIALECTS.set(editor.model, DIALECTS.get(job.prepared))  # a clone has no notes
    return job.varied(editor.model)


def _sentinels(job: Job, model: ir.Model) -> Iterator[tuple[ir.Value, int, set[ir.Value]]]:
    """Each constant or input that holds a huge number which only ever loses, with its sign and its rivals."""
    for value in (*model.graph.initializers.values(), *fed_inputs(model.graph)):
        for sign in (-1, 1) if value.dtype == ir.DataType.FLOAT else ():
            if (met := rivals(value, sign < 0)) and not softmaxes_masked_by(value) and _holds_one(job, value, sign):
                yield value, sign, met


def _holds_one(job: Job, value: ir.Value, sign: int) -> bool:
    if value.const_value is not None:
        return bool((sign * np.asarray(stored(value))).max(initial=0) > _HUGE)
    return any((sign * feed[value.name or ""]).max(initial=0) > _HUGE for feed in job.samples or ())


def _clip(editor: Editor, value: ir.Value, level: np.float32) -> None:
    ends = (level, None) if level < 0 else (None, level)
    if value.const_value is not None:
        editor.replace(value, editor.constant(np.clip(np.asarray(stored(value)), *ends)))
        return
    tamed = editor.add(
        "Clip", [value, *(None if each is None else editor.constant(each) for each in ends)], editor.model.graph[0]
    )
    editor.replace(value, tamed, keep=list(filter(None, [tamed.producer()])))

"""The measure that the user ships by: their own function, or agreement with their model's top class or boxes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import QdqselError, callers_code, gist, our_bugs, unknown
from qdqsel.exam.boxes import outputs_with_boxes, same_boxes
from qdqsel.exam.top_class import class_axis, same_top
from qdqsel.graph.values import fed_inputs
from qdqsel.options import MetricFunction, MetricOptions
from qdqsel.report.result import MetricRow
from qdqsel.runtime.feeds import Feed, Run, State, stream
from qdqsel.users_code import file_of, function_in_file

DEFAULT_DROP = 0.01
_OURS = ("top1", "boxes")
_OWN_DATA = "your function's own data"


class Score(NamedTuple):
    before: float
    after: float
    trials: int = 0  # the choices that it is a share of, if that is known

    @property
    def drop(self) -> float:
        return self.before - self.after


@dataclass
class Metric:
    """A metric for one model. `function` is the user's; without one, `name` is one of ours."""

    name: str
    function: MetricFunction | None
    max_drop: float
    inputs: Sequence[str]
    outputs: Sequence[str]
    class_axis: int | None = None  # of the first output, if the graph shows it
    outputs_read: set[str] = field(default_factory=set)  # known once it has seen the user's model answer
    calls: int = 0
    _before: float = math.nan

    def allows(self, score: Score) -> bool:
        return round(score.drop, 9) <= self.max_drop

    def start(self, right: Run, feed: Feed) -> None:
        """Let it see the user's model, to learn which outputs it reads."""
        if self.outputs_read:
            return
        if self.function:
            self._before = self._called(self.function, right, read := set[int]())
        else:
            read = {0} if self.name == "top1" else set(outputs_with_boxes(self._listed(right(feed))))
        self.outputs_read.update([self.outputs[n] for n in read] or self.outputs)

    def score(self, run: Run, right: Run, feeds: Iterable[Feed], state: State) -> Score:
        """Score a candidate beside the user's model. The user's own function brings its own feeds."""
        if self.function:
            return Score(self._before, self._called(self.function, run, set()))
        self.calls += 1
        sides = (map(self._listed, stream(each, copy, state)) for each, copy in zip((right, run), itertools.tee(feeds)))
        same = same_boxes if self.name == "boxes" else functools.partial(same_top, self.class_axis)
        agree = np.concatenate(list(map(same, *sides)))
        if not agree.size:
            raise QdqselError(f"The metric {self.name} finds nothing in your model's answers. Give other samples.")
        return Score(1.0, float(agree.mean()), agree.size)

    def row(self, score: Score, samples: str, place: str) -> MetricRow:
        data = f"{_OWN_DATA if self.function else samples}, on the {place}"
        return MetricRow(name=self.name, before=score.before, after=score.after, measured_on=data, calls=self.calls)

    def _listed(self, results: Feed) -> list[np.ndarray]:
        return [results[name] for name in self.outputs]

    def _called(self, function: MetricFunction, run: Run, read: set[int]) -> float:
        def run_for_user(feed: Mapping[str, Any]) -> list[np.ndarray]:
            if missing := [name for name in self.inputs if not isinstance(feed, Mapping) or name not in feed]:
                raise QdqselError(
                    f"Your metric called run() without {missing[0]!r}. Pass a dict of the model's inputs."
                )
            with our_bugs():
                return _Answers(self._listed(run({name: np.asarray(feed[name]) for name in self.inputs})), read)

        self.calls += 1
        with progress.step("Calling your metric"), callers_code():
            value = function(run_for_user)
        if not (np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiub" and not np.isnan(value)):
            raise QdqselError(f"Your metric returned {gist(repr(value), 60)}. Return one number; higher is better.")
        return float(value)


class _Answers(list[np.ndarray]):
    """The outputs of one run, which note those that the user's function takes."""

    def __init__(self, arrays: Sequence[np.ndarray], read: set[int]) -> None:
        super().__init__(arrays)
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        self._read.update(np.ravel(range(len(self))[index]).tolist())
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Unpacking takes them all, so here it is an array's first use that counts."""
        for number, array in enumerate(super().__iter__()):
            is_watched = len(self) > 1 and isinstance(array, np.ndarray)
            yield _noting_use(array, functools.partial(self._read.add, number)) if is_watched else array


def _noting_use(array: np.ndarray, note: Callable[[], None]) -> np.ndarray:
    class Watched(np.ndarray):
        def __getattribute__(self, name: str) -> Any:
            note()
            return super().__getattribute__(name)

        def __getitem__(self, index: Any) -> Any:
            note()
            return array[index]

    return array.view(Watched)


def read_metric(options: MetricOptions, model: ir.Model, carried: Container[str]) -> Metric | None:
    """The metric that is asked for. One of ours does not read the outputs that are `carried` to the next call."""
    given, drop = options.get("metric"), options.get("max_drop")
    if given is None:
        if drop is not None:
            raise QdqselError("--max-drop is for a metric. Add --metric, or leave it out.")
        return None
    if drop is not None and not (isinstance(drop, Real) and 0 <= drop < math.inf):
        raise QdqselError(f"--max-drop is in the metric's own units, such as 0.01, and cannot be {drop!r}.")
    name = getattr(given, "__name__", "metric") if callable(given) else str(given)
    function = given if callable(given) else None if name in _OURS else _from_file(name)
    inputs, outputs = ([value.name or "" for value in side] for side in (fed_inputs(model.graph), model.graph.outputs))
    outputs = [name for name in outputs if function or name not in carried]
    return Metric(
        name, function, DEFAULT_DROP if drop is None else drop, inputs, outputs, class_axis(model.graph.outputs[0])
    )


def metric_file(options: MetricOptions) -> str | None:
    """The file that the metric is in, which is an input like any other."""
    return file_of(options.get("metric"))


def _from_file(spelled: str) -> MetricFunction:
    if not file_of(spelled):
        raise unknown("metric", spelled, [*_OURS, "FILE.py:FUNCTION"])
    return function_in_file(spelled, "metric", "run")

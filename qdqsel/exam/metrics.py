"""The measure that the user ships by: their own function, or agreement with their model's top class or boxes."""

from __future__ import annotations

import importlib
import itertools
import math
import sys
import traceback
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel import progress
from qdqsel.errors import InternalError, QdqselError, callers_code, gist, our_bugs, unknown
from qdqsel.exam.boxes import same_boxes
from qdqsel.files import fingerprint
from qdqsel.graph.values import fed_inputs
from qdqsel.options import MetricFunction, MetricOptions
from qdqsel.report.result import MetricRow
from qdqsel.runtime.feeds import Feed, Run, State, stream

DEFAULT_DROP = 0.01
_OWN_DATA = "your function's own data"
Agreement = Callable[[Sequence[np.ndarray], Sequence[np.ndarray]], np.ndarray]  # whether each choice in a sample agrees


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
    calls: int = 0
    _before: float | None = None

    def allows(self, score: Score) -> bool:
        return round(score.drop, 9) <= self.max_drop

    def score(self, run: Run, right: Run, feeds: Iterable[Feed], state: State) -> Score:
        """Score a candidate beside the user's model. The user's own function brings its own feeds."""
        if self.function:
            self._before = self._called(self.function, right) if self._before is None else self._before
            return Score(self._before, self._called(self.function, run))
        self.calls += 1
        sides = (map(self._listed, stream(each, copy, state)) for each, copy in zip((right, run), itertools.tee(feeds)))
        agree = np.concatenate(list(map(_AGREEMENTS[self.name], *sides)))
        if not agree.size:
            raise QdqselError(f"The metric {self.name} finds nothing in your model's answers. Give other samples.")
        return Score(1.0, float(agree.mean()), agree.size)

    def row(self, score: Score, samples: str, place: str) -> MetricRow:
        data = f"{_OWN_DATA if self.function else samples}, on the {place}"
        return MetricRow(name=self.name, before=score.before, after=score.after, measured_on=data, calls=self.calls)

    def _listed(self, results: Feed) -> list[np.ndarray]:
        return [results[name] for name in self.outputs]

    def _called(self, function: MetricFunction, run: Run) -> float:
        def run_for_user(feed: Mapping[str, Any]) -> list[np.ndarray]:
            if missing := [name for name in self.inputs if not isinstance(feed, Mapping) or name not in feed]:
                raise QdqselError(
                    f"Your metric called run() without {missing[0]!r}. Pass a dict of the model's inputs."
                )
            with our_bugs():
                return self._listed(run({name: np.asarray(feed[name]) for name in self.inputs}))

        self.calls += 1
        with progress.step("Calling your metric"), callers_code():
            value = function(run_for_user)
        if not (np.ndim(value) == 0 and np.asarray(value).dtype.kind in "fiub" and not np.isnan(value)):
            raise QdqselError(f"Your metric returned {gist(repr(value), 60)}. Return one number; higher is better.")
        return float(value)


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
    function = given if callable(given) else None if name in _AGREEMENTS else _from_file(name)
    inputs, outputs = ([value.name or "" for value in side] for side in (fed_inputs(model.graph), model.graph.outputs))
    outputs = [name for name in outputs if function or name not in carried]
    return Metric(name, function, DEFAULT_DROP if drop is None else drop, inputs, outputs)


def _from_file(spelled: str) -> MetricFunction:
    file, _, name = spelled.rpartition(":")
    if not file.lower().endswith(".py"):
        raise unknown("metric", spelled, [*_AGREEMENTS, "FILE.py:FUNCTION"])
    if not (path := Path(file).absolute()).is_file():
        raise QdqselError(f"The metric's file {file} does not exist. Check the path.")
    loader = importlib.machinery.SourceFileLoader(f"qdqsel_metric_{fingerprint([str(path)])}", str(path))
    module = sys.modules[loader.name] = types.ModuleType(loader.name)
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # as for any script, its neighbours can be imported
    with _as_the_users(path):
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    if not callable(function := vars(module).get(name)):
        raise QdqselError(f"{file} has no function {name!r}. Define `def {name}(run): ...` in it.")
    return _as_the_users(path)(function)


@contextmanager
def _as_the_users(path: Path) -> Iterator[None]:
    """Show what the user's file raises as theirs, with its line. What it prints stays out of a report on stdout."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (QdqselError, InternalError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"line {lines[-1]} of {path.name}" if lines else path.name
        raise QdqselError(
            f"Your metric raised {type(error).__name__} in {where}: {gist(error)}. Correct it."
        ) from error


def _same_top(truth: Sequence[np.ndarray], got: Sequence[np.ndarray]) -> np.ndarray:
    """Whether the first output has the same top class. That is along its last axis, or an image's channels."""
    right, mine = truth[0], got[0]
    if np.shape(right) != np.shape(mine):
        return np.zeros(1, bool)
    if right.dtype.kind != "f":
        return np.ravel(right == mine)
    axis = 1 if right.ndim > 3 else -1
    if not right.ndim or right.shape[axis] < 2:
        raise QdqselError(
            "The metric top1 needs scores for several classes in the first output. Give FILE.py:FUNCTION."
        )
    return np.ravel(right.argmax(axis) == mine.argmax(axis))


_AGREEMENTS: dict[str, Agreement] = {"top1": _same_top, "boxes": same_boxes}

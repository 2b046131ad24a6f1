"""The ops of ai.onnx.ml that are plain arithmetic, as scikit-learn's pipelines are exported."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from qdqsel.frontend.dialects.registry import imports, refuse
from qdqsel.graph.dialect import Dialect
from qdqsel.graph.emitter import Emitter, Formula, Term

_TRANSFORMS: dict[str, Callable[[Term], Term]] = {
    "NONE": lambda x: x,
    "SOFTMAX": lambda x: x.apply("Softmax"),
    "LOGISTIC": lambda x: x.apply("Sigmoid"),
}


def _imports(op: str) -> Callable[[Formula], Formula]:
    return imports(Dialect.CLASSICAL, f"ai.onnx.ml.{op}")


@_imports("Scaler")
def scaler(_: Emitter, x: Term, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Term:
    return (x.cast(np.float32) - np.array(offset)) * np.array(scale)


@_imports("Binarizer")
def binarizer(e: Emitter, x: Term, *, threshold: float = 0.0) -> Term:
    return e.where(x > threshold, e.const(1, x.dtype), 0)


@_imports("Normalizer")
def normalizer(e: Emitter, x: Term, *, norm: str = "MAX") -> Term:
    x = x.cast(np.float32)
    length = x.reduce({"L1": "ReduceL1", "L2": "ReduceL2"}.get(norm, "ReduceMax"), [-1])
    return x / e.where(length.equals(0), 1, length)


def _linear(x: Term, coefficients: Sequence[float], intercepts: Sequence[float]) -> Term:
    rows = x.cast(np.float32).reshape(-1, x.shape[-1])
    return rows @ np.reshape(coefficients, (-1, x.shape[-1])).T + (np.array(intercepts) if intercepts else 0)


def _transformed(scores: Term, transform: str) -> Term:
    refuse(**{f"the transform {transform}": transform not in _TRANSFORMS})
    return _TRANSFORMS[transform](scores)


@_imports("LinearRegressor")
def linear_regressor(
    _: Emitter, x: Term, *, coefficients: Sequence[float], intercepts: Sequence[float] = (), targets: int = 1,
    post_transform: str = "NONE",
) -> Term:  # fmt: skip
    return _transformed(_linear(x, coefficients, intercepts), post_transform)


@_imports("LinearClassifier")
def linear_classifier(
    e: Emitter, x: Term, *, coefficients: Sequence[float], intercepts: Sequence[float] = (), multi_class: int = 0,
    classlabels_ints: Sequence[int] = (), classlabels_strings: Sequence[str] = (), post_transform: str = "NONE",
) -> list[Term]:  # fmt: skip
    scores = _linear(x, coefficients, intercepts)
    refuse(text_labels=classlabels_strings, one_score_for_two_classes=scores.shape[1] != len(classlabels_ints))
    best = scores.apply("ArgMax", axis=1, keepdims=0)
    return [e.const(classlabels_ints, np.int64).take(best), _transformed(scores, post_transform)]


@_imports("ArrayFeatureExtractor")
def features(_: Emitter, x: Term, indices: Term) -> Term:
    refuse(text=x.dtype.kind not in "fi")
    return x.take(indices.reshape(-1), -1).reshape(*(x.shape[:-1] or [1]), -1)

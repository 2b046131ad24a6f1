"""Is this the right answer? docs/tolerances.md explains the rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from qdqsel.graph.encodings import Encoding, carried_encoding, encoding_of
from qdqsel.graph.ops import QUANTIZE
from qdqsel.graph.values import made_by
from qdqsel.runtime.cpu import CpuError, run_on_cpu
from qdqsel.runtime.feeds import Feed, State
from qdqsel.verify import references
from qdqsel.verify.measures import cosine, joined, snr_db

NOISE_FACTOR = 2  # two runs that round apart differ by √2 times the noise of one
_LEAST_SPAN = 1e-4  # the provider's own tests take no range as narrower
_PEAK_FACTOR = 4  # on the worst element, so that a few wrong ones cannot hide in a mean
_FEWEST_STEPS = 8  # over an output's range, for one of them to count as rounding
_NUDGES = [(sign, seed) for seed in (None, 1, 2) for sign in (1, -1)]


@dataclass
class OutputError:
    """Errors are shares of the output's range."""

    name: str
    error: float  # the worst element's, beyond the QDQ model's own
    passed: bool
    note: str = ""
    error_vs_float: float = math.inf
    error_vs_qdq: float = math.inf
    differing: float = 1.0  # the share of elements that lie over the tolerance away from the QDQ model's
    snr_db: float | None = None
    cosine: float | None = None
    undefined: bool = False  # the original itself gives NaN or infinity
    excused: bool = False  # it is over the tolerance, and passes for the cause that `note` gives

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key not in ("undefined", "excused")}


def _shapes(results: Sequence[Feed], name: str) -> list[object]:
    values = (result[name] for result in results)
    return [len(each) if isinstance(each, list) else (np.shape(each), np.asarray(each).dtype) for each in values]


def _encoding(output: ir.Value) -> Encoding | None:
    quantize = made_by(output, QUANTIZE)
    encoding = encoding_of(quantize) if quantize else carried_encoding(output)
    return encoding if encoding and encoding.per_tensor else None


class Judge:
    """Holds a model's answers on some samples, and judges other answers by them."""

    def __init__(
        self,
        model: ir.Model,
        feeds: Sequence[Feed],
        state: State | None = None,
        *,
        float_model: ir.Model | None = None,
        flat_model: ir.Model | None = None,
    ) -> None:
        """`flat_model` is an equal model with known shapes, for noise and ties. `float_model` is the truth."""
        self._run = functools.partial(run_on_cpu, feeds=feeds, state=state)
        self._flat = flat_model or model
        self._encodings = {value.name: _encoding(value) for value in model.graph.outputs}
        self.expected = self._run(model)
        unrounded = float_model or references.without_rounding(model)
        self.truth = self._try(unrounded) or self.expected

    def _try(self, model: ir.Model | None) -> list[Feed] | None:
        """A copy may take another branch, and fail or give other shapes there. It then excuses nothing."""
        try:
            results = None if model is None else self._run(model)
        except CpuError:
            return None
        if results is None:
            return None
        results = [expected | result for expected, result in zip(self.expected, results)]  # it may lack an added output
        return (
            results
            if all(_shapes(results, name) == _shapes(self.expected, name) for name in self.expected[0])
            else None
        )

    @functools.cached_property
    def _fp16_pair(self) -> tuple[list[Feed], list[Feed]] | None:
        exact = references.without_rounding(self._flat) or self._flat
        pair = self._try(exact), self._try(references.in_fp16(exact))
        return (pair[0], pair[1]) if pair[0] and pair[1] else None

    @functools.cached_property
    def _nudged(self) -> list[list[Feed]]:
        return list(filter(None, (self._try(references.nudged(self._flat, sign, seed)) for sign, seed in _NUDGES)))

    def compare(self, got: Sequence[Feed], tolerance: float) -> list[OutputError]:
        with np.errstate(all="ignore"):
            return [self._compare(got, name, tolerance) for name in self.expected[0]]

    def _compare(self, results: Sequence[Feed], name: str, tolerance: float) -> OutputError:
        if _shapes(results, name) != _shapes(self.expected, name):
            return OutputError(name, math.inf, False, "its shape or type differs")
        got, expected, truth = (joined(side, name) for side in (results, self.expected, self.truth))
        if (
            carried := self._encodings.get(name)
        ) and expected.dtype.kind in "iu":  # judged as the numbers it stands for
            got, expected, truth = (carried.dequantize(side).astype(float) for side in (got, expected, truth))
        if expected.dtype.kind != "f":
            return self._compare_exactly(name, got, expected, truth)
        defined = np.isfinite(expected)
        if not defined.all() and (not defined.any() or np.isfinite(got[~defined]).any()):
            note = "the original gives NaN or infinity on these samples"
            return OutputError(name, math.inf, False, note, undefined=True)
        if not np.isfinite(got[defined]).all():
            return OutputError(name, math.inf, False, "it holds NaN or infinity")
        if not got.size:
            return OutputError(name, 0, True, "", 0, 0, 0)
        got, expected, truth = got[defined], expected[defined], np.where(np.isfinite(truth), truth, expected)[defined]
        span = max(max(truth.max(), 0) - min(truth.min(), 0), _LEAST_SPAN)
        off, own = abs(got - truth), abs(expected - truth)
        excess = np.maximum(off - own, 0)
        result = OutputError(name, excess.max() / span, True, "", off.max() / span, abs(got - expected).max() / span)
        result.differing = float(np.mean(abs(got - expected) > tolerance * span))
        result.snr_db, result.cosine = snr_db(truth, got), cosine(truth, got)
        # Made-up samples may fill only a part of the output's encoding. One step of it is rounding, never a fault.
        allowed = max(tolerance * span, 1.001 * carried.step if carried and carried.step < span / _FEWEST_STEPS else 0)
        if result.error <= tolerance:
            return result
        if excess.max() <= allowed:
            result.note = "within one step of its encoding"
        elif _within_noise(off, own):
            result.note = "within twice its own quantization noise"
        elif self._fp16_pair and _within_noise(off, own + self._fp16_noise(name)[defined]):
            result.note = "within twice its own fp16 noise"
        else:
            ties = self._ties(name, allowed)[defined]
            result.passed = bool(ties.any() and (excess[~ties] <= allowed).all())
            result.note = f"apart from {ties.mean():.0%} of it that hinges on a tie" if result.passed else ""
        result.excused = result.passed
        return result

    def _fp16_noise(self, name: str) -> np.ndarray:
        assert self._fp16_pair is not None
        exact, rounded = (joined(side, name) for side in self._fp16_pair)
        return np.nan_to_num(abs(exact - rounded), posinf=0) if exact.dtype.kind == "f" else np.zeros(exact.shape)

    def _ties(self, name: str, allowed: float) -> np.ndarray:
        """Elements that jump when a comparison's or rounding's input moves by a hair. At most half may be excused."""
        expected = joined(self.expected, name)
        ties = np.zeros(expected.shape, bool)
        for results in self._nudged:
            other = joined(results, name)
            ties |= abs(other - expected) > allowed / 2 if expected.dtype.kind == "f" else other != expected
        return ties if ties.mean() <= 0.5 else ties & False

    def _compare_exactly(self, name: str, got: np.ndarray, expected: np.ndarray, truth: np.ndarray) -> OutputError:
        wrong = (got != expected) & (got != truth)
        share = float(wrong.mean()) if wrong.size else 0.0
        result = OutputError(name, share, True, "", float(np.mean(got != truth) if got.size else 0), share, share)
        if not share:
            return result
        if wrong.sum() <= NOISE_FACTOR * (expected != truth).sum() and share < 0.5:
            result.note = "within twice its own quantization noise"
        else:
            result.passed = not (wrong & ~self._ties(name, 0)).any()
            result.note = "apart from ties" if result.passed else f"{wrong.sum()} of {wrong.size} values differ"
        result.excused = result.passed
        return result


def _within_noise(off: np.ndarray, noise: np.ndarray) -> bool:
    mean_fits = np.linalg.norm(off) <= NOISE_FACTOR * np.linalg.norm(noise)
    return bool(mean_fits and off.max() <= _PEAK_FACTOR * noise.max())

"""Is this the right answer? docs/tolerances.md explains the rule."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qdqsel.runtime.comparator import MOST_DB, difference, snr_db, span_of
from qdqsel.runtime.cpu import CpuError, run_on_cpu
from qdqsel.runtime.feeds import Feed, State, joined
from qdqsel.verify import references
from qdqsel.verify.outputs import Kind, Section, output_encoding, outputs_of
from qdqsel.verify.quality import FLOOR_DB
from qdqsel.verify.rows import aligned, row_sets

NOISE_FACTOR = 2  # two runs that round apart differ by √2 times the noise of one
CLEARLY_OFF = 5  # times the tolerance: for values inside the graph, whose steps can be coarse, and odd inputs
_PEAK_FACTOR = 4  # on the worst element, so that a few wrong ones cannot hide in a mean
_FEWEST_STEPS = 8  # over an output's range, for one of them to count as rounding
_FLIPS = 0.02  # the share of labels that rounding may flip in any case, since near ties are that common
_ROWS_FOUND = 0.8
_AS_GOOD_AS_INFINITE = 6e4  # the HTP has no infinity, and gives the end of its range for one
_MOST_IN_FP16 = 10_000  # nodes. The copy in fp16 has six times as many, and would take minutes to load
_NUDGES = [(sign, seed) for seed in (None, 1, 2) for sign in (1, -1)]


@dataclass
class OutputError:
    """Errors are shares of the range of the output, or of its worst section."""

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
    section: str = ""  # the one that the errors are of, if the output joins sections of unlike size
    own: tuple[float, str] = (MOST_DB, "")  # the original's poorest SNR against itself without rounding, and where
    excused: bool = False  # it is over the tolerance, and passes for the cause that `note` gives

    def to_json(self) -> dict[str, Any]:
        row = {key: value for key, value in asdict(self).items() if key not in ("undefined", "excused", "own")}
        return {"part" if key == "section" else key: value for key, value in row.items()}


def _shapes(results: Sequence[Feed], name: str) -> list[object]:
    values = (result[name] for result in results)
    return [len(each) if isinstance(each, list) else (np.shape(each), np.asarray(each).dtype) for each in values]


@dataclass
class Judge:
    """Holds a model's answers on some samples, and judges other answers by them."""

    model: ir.Model
    feeds: Sequence[Feed]
    state: State = field(default_factory=dict)
    _: KW_ONLY
    float_answers: Sequence[Feed] = ()  # the truth. By default, those of `model` without its rounding
    flat_model: ir.Model | None = None  # an equal model with known shapes, for sections, noise and ties
    neighbours: Sequence[Feed] = ()  # a feed very near each: what the model itself makes of that gap counts as noise
    fp16_excuses: bool = True
    answers: Sequence[Feed] = ()  # the model's, if they are known already

    def __post_init__(self) -> None:
        self._flat = self.flat_model or self.model
        self.encodings = {value.name: output_encoding(value) for value in self.model.graph.outputs}
        self.outputs, self._row_sets = outputs_of(self._flat), row_sets(self._flat.graph)
        self.expected = self.answers or run_on_cpu(self.model, self.feeds, self.state)

    def _try(self, model: ir.Model | None, feeds: Sequence[Feed] = ()) -> list[Feed] | None:
        """Run a copy of the model. It may take another branch and fail there, and then excuses nothing."""
        try:
            return self._if_alike(run_on_cpu(model, feeds or self.feeds, self.state)) if model else None
        except CpuError:
            return None

    def _if_alike(self, results: Sequence[Feed]) -> list[Feed] | None:
        results = [expected | result for expected, result in zip(self.expected, results)]  # it may lack an added output
        results = list(map(self._in_order, self.expected, results))
        alike = all(_shapes(results, name) == _shapes(self.expected, name) for name in self.expected[0])
        return results if alike else None

    def _in_order(self, expected: Feed, got: Feed) -> Feed:
        """An answer with the rows that a TopK chose in the expected order, if it has nearly all of them."""
        ordered, found = aligned(self._row_sets, expected, got)
        return ordered if all(each.mean() >= _ROWS_FOUND for each in found.values()) else got

    @functools.cached_property
    def truth(self) -> Sequence[Feed]:
        if self.float_answers:
            return self._if_alike(self.float_answers) or self.expected
        return self._try(references.without_rounding(self.model)) or self.expected

    @functools.cached_property
    def noise_pairs(self) -> list[tuple[Sequence[Feed], Sequence[Feed]]]:
        """Runs that differ only by noise which no backend can avoid."""
        pairs = []
        if self.fp16_excuses and len(self._flat.graph) <= _MOST_IN_FP16:
            exact = references.without_rounding(self._flat) or self._flat
            pairs.append((self._try(exact), self._try(references.in_fp16(exact))))
        pairs += [(list(self.expected), self._try(self.model, self.neighbours))] if self.neighbours else []
        return [(one, other) for one, other in pairs if one and other]

    @functools.cached_property
    def nudged(self) -> list[list[Feed]]:
        return list(filter(None, (self._try(references.nudged(self._flat, sign, seed)) for sign, seed in _NUDGES)))

    def numbers(self, results: Sequence[Feed], name: str) -> np.ndarray:
        """An output of these samples, end to end. Quantized integers count as the reals that they stand for."""
        array, encoding = joined(results, name), self.encodings.get(name)
        return encoding.dequantize(array).astype(float) if encoding and array.dtype.kind in "iu" else array

    def spans(self) -> dict[str, float]:
        """The range of each real output."""
        arrays = {name: self.numbers(self.expected, name) for name in self.expected[0]}
        return {name: span_of(array[np.isfinite(array)]) for name, array in arrays.items() if array.dtype.kind == "f"}

    def compare(
        self,
        got: Sequence[Feed],
        tolerance: float | Mapping[str, float],
        start: int = 0,
        least_spans: Mapping[str, float] | None = None,
    ) -> list[OutputError]:
        """Judge the answers to some of the samples, from `start` on. `tolerance` may differ by output."""
        rows, spans = slice(start, start + len(got)), least_spans or {}
        got = list(map(self._in_order, self.expected[rows], got))
        with np.errstate(all="ignore"):
            return [
                _Comparison(self, name, rows, tolerance[name] if isinstance(tolerance, Mapping) else tolerance).of(
                    got, spans.get(name, 0)
                )
                for name in self.expected[0]
            ]


class _Comparison(NamedTuple):
    """The comparison of one output, on some of a judge's samples."""

    judge: Judge
    name: str
    rows: slice
    tolerance: float

    def numbers(self, results: Sequence[Feed]) -> np.ndarray:
        return self.judge.numbers(results[self.rows], self.name)

    def of(self, results: Sequence[Feed], least_span: float) -> OutputError:
        judge, name = self.judge, self.name
        if _shapes(results, name) != _shapes(judge.expected[self.rows], name):
            return OutputError(name, math.inf, False, "its shape or type differs")
        got, expected, output = judge.numbers(results, name), self.numbers(judge.expected), judge.outputs[name]
        if expected.dtype.kind != "f":
            return self._integers(got, expected, output.kind)
        defined = np.isfinite(expected)
        matches = ~np.isfinite(got) | (np.isinf(expected) & (got * np.sign(expected) > _AS_GOOD_AS_INFINITE))
        if not defined.all() and not (defined.any() and matches[~defined].all()):
            note = "the original gives NaN or infinity on these samples"
            return OutputError(name, math.inf, False, note, undefined=True)
        if not np.isfinite(got[defined]).all():
            return OutputError(name, math.inf, False, "it holds NaN or infinity")
        if not got.size:
            return OutputError(name, 0, True, "", 0, 0, 0)
        truth = self.numbers(judge.truth)
        truth = np.where(np.isfinite(truth), truth, expected)
        sections = [Section(name, name)] if least_span else output.sections(truth)
        chosen = ((section, section.of(np.arange(got.size))[section.of(defined)]) for section in sections)
        errors = [
            self._reals(section, where, got, expected, truth, least_span) for section, where in chosen if where.size
        ]
        worst = max(errors, key=lambda each: (not each.passed, each.error))
        poorest = min(errors, key=lambda each: each.snr_db or 0)
        own = min(each.own for each in errors)
        return replace(worst, snr_db=poorest.snr_db, cosine=poorest.cosine, own=own)

    def _reals(
        self,
        section: Section,
        where: np.ndarray,
        got: np.ndarray,
        expected: np.ndarray,
        truth: np.ndarray,
        least_span: float,
    ) -> OutputError:
        got, expected, truth = got[where], expected[where], truth[where]
        span, off, own = max(span_of(truth), least_span), abs(got - truth), abs(expected - truth)
        excess = np.maximum(off - own, 0)
        result = OutputError(
            self.name, excess.max() / span, True, "", off.max() / span, abs(got - expected).max() / span
        )
        result.differing = float(np.mean(abs(got - expected) > self.tolerance * span))
        result.snr_db, result.cosine = (found := difference(truth, got)).snr_db, found.cosine
        result.own = snr_db(truth, expected), section.name
        result.section = "" if section.where is None else section.name
        if result.error <= self.tolerance:
            return result
        # Made-up samples may fill only some of the output's encoding. One step of it is rounding, never a fault.
        encoding = self.judge.encodings.get(self.name)
        step = encoding.step if encoding and encoding.step < span / _FEWEST_STEPS else 0
        allowed = max(self.tolerance * span, 1.001 * step)
        if excess.max() <= allowed:
            result.note = "within one step of its encoding"
        elif _within_noise(off, own):
            result.note = "within twice its own quantization noise"
        elif (result.snr_db >= FLOOR_DB or self.judge.neighbours) and _within_noise(
            off, own + self._other_noise()[where]
        ):
            result.note = "within twice its own fp16 noise"
        else:
            ties = self._ties(allowed)[where]
            result.passed = bool(ties.any() and (excess[~ties] <= allowed).all())
            result.note = f"apart from {ties.mean():.0%} of it that hinges on a tie" if result.passed else ""
        result.excused = result.passed
        return result

    def _other_noise(self) -> np.ndarray:
        """The noise that no backend can avoid. An overflow is a fault, and never counts."""
        noise = np.zeros(self.numbers(self.judge.expected).shape)
        for one, other in self.judge.noise_pairs:
            noise += np.nan_to_num(abs(self.numbers(one).astype(float) - self.numbers(other)), posinf=0)
        return noise

    def _ties(self, allowed: float) -> np.ndarray:
        """Elements that jump when a comparison's or rounding's input moves by a hair. At most half may be excused."""
        expected = self.numbers(self.judge.expected)
        ties = np.zeros(expected.shape, bool)
        for other in map(self.numbers, self.judge.nudged):
            ties |= abs(other - expected) > allowed / 2 if expected.dtype.kind == "f" else other != expected
        return ties if ties.mean() <= 0.5 else ties & False

    def _integers(self, got: np.ndarray, expected: np.ndarray, kind: Kind) -> OutputError:
        truth = self.numbers(self.judge.truth)
        wrong = (got != expected) & (got != truth)
        share = float(wrong.mean()) if wrong.size else 0.0
        result = OutputError(self.name, share, True, "", float(np.mean(got != truth) if got.size else 0), share, share)
        if not share:
            return result
        flipped = int((expected != truth).sum())
        if kind is Kind.IMAGE and self._within_steps(got, expected, truth):
            result.note = "within its rounding to whole numbers"
        elif wrong.sum() <= NOISE_FACTOR * flipped and share < 0.5:
            result.note = "within twice its own quantization noise"
        elif kind is Kind.LABELS and share < min(_FLIPS + NOISE_FACTOR * np.mean(self._other_noise() > 0), 0.5):
            result.note = f"{1 - share:.1%} agree"
        else:
            result.passed = not (wrong & ~self._ties(0)).any()
            result.note = "apart from ties" if result.passed else f"{wrong.sum()} of {wrong.size} values differ"
        result.excused = result.passed
        return result

    def _within_steps(self, got: np.ndarray, expected: np.ndarray, truth: np.ndarray) -> bool:
        """The rule for reals, and one step more for the cast."""
        off, own = (abs(each.astype(float) - truth) for each in (got, expected))
        beyond = np.maximum(off - 1, 0)
        return (beyond - own).max() <= self.tolerance * span_of(truth.astype(float)) or _within_noise(beyond, own)


def _within_noise(off: np.ndarray, noise: np.ndarray) -> bool:
    mean_fits = np.linalg.norm(off) <= NOISE_FACTOR * np.linalg.norm(noise)
    return bool(mean_fits and off.max() <= _PEAK_FACTOR * noise.max())

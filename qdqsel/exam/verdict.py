"""What refuses a result, and what warns. docs/verified.md has the table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qdqsel.exam.measuring import Measurements
from qdqsel.exam.metrics import Metric, Score
from qdqsel.exam.scoring import Scorer
from qdqsel.exam.standard import Standard
from qdqsel.report.wording import count
from qdqsel.verify.outputs import Kind, Section
from qdqsel.verify.quality import FLOOR_DB, Tally

_UNDER_TARGET = 3  # decibels that other samples may well lose
_LEAST_AGREEMENT, _GOOD_AGREEMENT = 0.8, 0.9
_CHANCE = 0.05  # a miss that luck explains less often than this is real
_HTP_LOSS = 6  # decibels, beyond which the CPU's score says nothing of the HTP's


class Remark(NamedTuple):
    text: str
    refuses: bool = False


def remarks(measured: Measurements, standard: Standard, noun: str) -> Iterator[Remark]:
    for section, tally in zip(measured.scorer.sections, measured.tallies):
        worst = f"{noun} {measured.numbers[int(tally.sample_db.argmin())]}"
        yield from _on_numbers(section, tally, standard, worst) if tally.size.any() else ()
        yield from _on_choices(measured.scorer, section, tally, standard)
    for section, (on_cpu, on_htp) in zip(
        measured.scorer.sections, measured.htp_costs if standard.floor is None else ()
    ):
        if on_htp < min(on_cpu - _HTP_LOSS, FLOOR_DB):
            figures = f"{on_cpu:.0f} dB on the CPU, where the metric was measured, and {on_htp:.0f} on the HTP"
            yield Remark(f"{section.name!r} has {figures}.", refuses=True)
    if measured.same_shapes < _LEAST_AGREEMENT:
        unjudged = not measured.scorer.shown and measured.same_shapes < 0.5
        text = f"The outputs are as long as your model's on only {measured.same_shapes:.0%} of the samples."
        yield Remark(
            text if unjudged else f"{text} Small errors change what it decides: check that this is fine.", unjudged
        )


def _on_numbers(section: Section, tally: Tally, standard: Standard, worst: str) -> Iterator[Remark]:
    name, target = repr(section.name), standard.target_for(section.output)
    if not math.isfinite(tally.worst_db):
        yield Remark(f"{name} has another shape than your model's, or is not finite, on {worst}.", refuses=True)
    elif standard.floor is not None and tally.worst_db < standard.floor:
        yield Remark(f"{name} has {tally.worst_db:.1f} dB on {worst}, under the floor of {standard.floor:g} dB.", True)
    elif target is not None and tally.snr_db < target - _UNDER_TARGET:
        yield Remark(
            f"{name} has only {tally.snr_db:.1f} dB in the exam, though the target of {target:g} dB was met in tuning. "
            "Add more samples, of every kind, to --data."
        )
    elif target is None and standard.warn_under is not None and tally.worst_db < standard.warn_under:
        yield Remark(f"{name} has only {tally.worst_db:.1f} dB on {worst}. Check that this is enough for your task.")


def _on_choices(scorer: Scorer, section: Section, tally: Tally, standard: Standard) -> Iterator[Remark]:
    output, share, total = scorer.outputs[section.output], tally.agreement, int(tally.choices.sum())
    if share is None or standard.floor is None:
        return
    text = f"Only {share:.0%} of the {count(total, 'choice')} in {section.name!r} are your model's."
    if scorer.must_agree(section) and is_beyond_chance(1 - share, total, 1 - _LEAST_AGREEMENT):
        yield Remark(text, refuses=True)
    elif scorer.must_agree(section) and share < (1 if output.kind is Kind.EXACT else _GOOD_AGREEMENT):
        yield Remark(f"{text} Check that this is enough for your task.")
    elif output.is_scores and share < _LEAST_AGREEMENT:
        yield Remark(f"{text} If that matters, pass --metric top1.")


def on_metric(metric: Metric, score: Score) -> Iterator[Remark]:
    text = f"{metric.name} drops from {score.before:.4g} to {score.after:.4g}, by more than {metric.max_drop:g}."
    if not metric.allows(score):
        if score.trials and not is_beyond_chance(score.drop, score.trials, metric.max_drop):
            yield Remark(f"{text} With only {count(score.trials, 'choice')} that may be chance. Examine more samples.")
        else:
            yield Remark(text, refuses=True)


def is_beyond_chance(missed: float, trials: int, allowed: float) -> bool:
    """Whether so large a share of misses would hardly come about, if the true share were the allowed one."""
    misses = np.arange(round(missed * trials), trials + 1)
    if missed <= allowed or not 0 < allowed < 1:
        return missed > allowed
    log_factorial = np.concatenate([[0], np.log(np.arange(1, trials + 1)).cumsum()])
    ways = log_factorial[trials] - log_factorial[misses] - log_factorial[trials - misses]
    return bool(np.exp(ways + misses * math.log(allowed) + (trials - misses) * math.log1p(-allowed)).sum() < _CHANCE)

"""What refuses a result, and what warns. docs/verified.md has the table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qdqsel.exam.measuring import Measurements
from qdqsel.exam.metrics import Metric, Score
from qdqsel.exam.scoring import Scorer, Scores
from qdqsel.exam.standard import WARN_DB, Standard
from qdqsel.report.wording import count
from qdqsel.verify.classes import is_beyond_chance
from qdqsel.verify.details import needed_db
from qdqsel.verify.outputs import Kind, Section
from qdqsel.verify.quality import FLOOR_DB, Tally

_UNDER_TARGET = 3  # decibels that other samples may well lose
_LEAST_AGREEMENT, _GOOD_AGREEMENT = 0.8, 0.9
_LEAST_AFTER_A_TAIL = 0.5  # of the rows. A small error changes which of two near ties a filter keeps
_HTP_LOSS = 6  # decibels, beyond which the CPU's score says nothing of the HTP's
_UNDER_OWN_NOISE = 6  # decibels: twice the error of the file's own rounding


class Remark(NamedTuple):
    text: str
    refuses: bool = False
    missed_by: float = math.inf  # decibels, if it is about a floor


def remarks(measured: Measurements, standard: Standard, noun: str) -> Iterator[Remark]:
    scorer, own, noisy = measured.scorer, measured.own, set[str]()
    for number, section in enumerate(scorer.sections):
        if own and (own.tallies[number].worst_db < WARN_DB + _UNDER_OWN_NOISE or _misses(own.tallies[number])):
            noisy.add(section.output)
            found = (_beside_own_noise(section, each.tallies[number], own.tallies[number]) for each in measured.places)
        else:
            found = (_on_section(scorer, number, each, standard, noun) for each in measured.places)
        yield from max(map(list, found), key=lambda each: (any(remark.refuses for remark in each), len(each)))
        yield from _on_places(measured, number, standard)
    for scores in measured.places:
        yield from _on_details(scores, standard, noisy)
    yield from _on_lengths(measured.places[-1].lengths, bool(scorer.shown))


def _misses(tally: Tally) -> bool:
    return tally.agreement is not None and tally.agreement < _GOOD_AGREEMENT


def _on_section(scorer: Scorer, number: int, scores: Scores, standard: Standard, noun: str) -> Iterator[Remark]:
    section, tally = scorer.sections[number], scores.tallies[number]
    if tally.size.any():
        yield from _on_numbers(section, tally, standard, f"{noun} {scores.numbers[int(tally.sample_db.argmin())]}")
    if tally.choices.any() and standard.floor_for(section.output) is not None:
        yield from _on_choices(scorer, section, tally)


def _on_numbers(section: Section, tally: Tally, standard: Standard, worst: str) -> Iterator[Remark]:
    name, output = repr(section.name), section.output
    floor, target, warns_under = standard.floor_for(output), standard.target_for(output), standard.warns_under(output)
    if not math.isfinite(tally.worst_db):
        yield Remark(f"{name} has another shape than your model's, or is not finite, on {worst}.", refuses=True)
    elif floor is not None and tally.worst_db < floor:
        text = f"{name} has {tally.worst_db:.1f} dB on {worst}, under the floor of {floor:g} dB."
        yield Remark(text, refuses=True, missed_by=floor - tally.worst_db)
    elif target is not None and tally.snr_db < target - _UNDER_TARGET:
        yield Remark(
            f"{name} has only {tally.snr_db:.1f} dB in the exam, where the target was {target:g} dB. "
            "Add more samples, of every kind, to --data."
        )
    elif target is None and warns_under is not None and tally.worst_db < warns_under:
        yield Remark(f"{name} has only {tally.worst_db:.1f} dB on {worst}. Check that this is enough for your task.")


def _on_choices(scorer: Scorer, section: Section, tally: Tally) -> Iterator[Remark]:
    output, share, total = scorer.outputs[section.output], tally.agreement or 0, int(tally.choices.sum())
    is_kept = section.output in scorer.row_axes
    counted = count(total, "row" if is_kept else "choice")
    text = f"Only {math.floor(100 * share)}% of the {counted} in {section.name!r} are your model's."
    if not scorer.must_agree(section):
        yield from [Remark(f"{text} If that matters, pass --metric top1.")] * (
            output.is_scores and share < _LEAST_AGREEMENT
        )
    elif (output.kind is Kind.WHOLE and share < 1) or is_beyond_chance(
        1 - share, total, 1 - (_LEAST_AFTER_A_TAIL if is_kept else _LEAST_AGREEMENT)
    ):
        yield Remark(text, refuses=True)
    elif share < (1 if output.kind is Kind.EXACT and not is_kept else _GOOD_AGREEMENT):
        yield Remark(f"{text} Check that this is enough for your task.")


def _on_details(scores: Scores, standard: Standard, noisy: set[str]) -> Iterator[Remark]:
    """Judge an output's features, which need less than the whole, and less again if the user lowered the floor."""
    for feature in scores.features:
        floor = None if feature.output in noisy else standard.floor_for(feature.output)
        if floor is not None and feature.snr_db < (least := needed_db(feature) + min(floor - FLOOR_DB, 0)):
            figures = f"{feature.snr_db:.1f} dB against how much it varies, under the floor of {least:g} dB"
            yield Remark(f"The feature {feature.name!r} has {figures}.", True, least - feature.snr_db)
            break
    for name, wrong in scores.details.wrong_classes().items():
        if name not in noisy and standard.floor_for(name) is not None:
            fault = "of the times that your model gives it, it is missed" if wrong.is_missed else "of it is false"
            yield Remark(f"In {name!r}, the class {wrong.label!r} is lost: {wrong.share:.0%} {fault}.", refuses=True)


def _on_places(measured: Measurements, number: int, standard: Standard) -> Iterator[Remark]:
    """What only shows at the end of a long stream, or between the CPU and the HTP."""
    section, cpu, htp = measured.scorer.sections[number], measured.on_cpu, measured.on_htp
    floor = standard.floor_for(section.output)
    if (late := measured.late) and floor is not None and (tally := late.tallies[number]).snr_db < floor:
        figures = f"{tally.snr_db:.1f} dB after {count(late.numbers[-1] + 1, 'frame')}"
        yield Remark(f"{section.name!r} has {figures}, since a state keeps growing.", refuses=True)
    if floor is None and cpu and htp:
        on_cpu, on_htp = Tally(*np.array(cpu.tallies[number])[:, htp.numbers]).snr_db, htp.tallies[number].snr_db
        if on_htp < min(on_cpu - _HTP_LOSS, FLOOR_DB):
            figures = f"{on_cpu:.0f} dB on the CPU, where the metric was measured, and {on_htp:.0f} on the HTP"
            yield Remark(f"{section.name!r} has {figures}.", refuses=True)


def _beside_own_noise(section: Section, tally: Tally, own: Tally) -> Iterator[Remark]:
    """Judge a result against a file that quantizes at run time, allowing for that file's own noise."""
    if tally.size.any() and not tally.snr_db >= min(own.snr_db - _UNDER_OWN_NOISE, FLOOR_DB):
        figures = f"{tally.snr_db:.1f} dB, where your file's own rounding leaves {own.snr_db:.1f}"
        yield Remark(f"{section.name!r} has {figures}.", refuses=True)
    elif not tally.size.any() and tally.agreement is not None:
        allowed = 1 - _LEAST_AGREEMENT * (own.agreement or 0)
        if is_beyond_chance(1 - tally.agreement, int(tally.choices.sum()), allowed):
            yield Remark(f"Only {tally.agreement:.0%} of the choices in {section.name!r} are your model's.", True)


def same_lengths(lengths: np.ndarray) -> float:
    return float(np.mean(lengths[:, 0] == 0))


def _on_lengths(lengths: np.ndarray, is_head_judged: bool) -> Iterator[Remark]:
    (apart, rows), share = lengths.sum(0), same_lengths(lengths)
    text = f"The outputs are as long as your model's on only {share:.0%} of the samples."
    if (rows and is_beyond_chance(apart / rows, int(rows), 1 - _LEAST_AGREEMENT)) or (
        share < 0.5 and not is_head_judged
    ):
        yield Remark(f"{text} Their lengths are off by {apart / rows:.0%}.", refuses=True)
    elif share < _LEAST_AGREEMENT:
        yield Remark(f"{text} Small errors change what it decides: check that this is fine.")


def on_metric(metric: Metric, score: Score) -> Iterator[Remark]:
    text = f"{metric.name} drops from {score.before:.4g} to {score.after:.4g}, by more than {metric.max_drop:g}."
    if not metric.allows(score):
        if score.trials and not is_beyond_chance(score.drop, score.trials, metric.max_drop):
            yield Remark(f"{text} With only {count(score.trials, 'choice')} that may be chance. Examine more samples.")
        else:
            yield Remark(text, refuses=True)

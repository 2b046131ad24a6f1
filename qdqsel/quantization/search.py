"""Mixed precision: promote the largest sources of error until the noise is low enough.

The number of trials is bounded, so the cost grows with the model's size and not with its square.
"""

from __future__ import annotations

import heapq
import itertools
import statistics
from collections.abc import Iterator, Mapping

from qdqsel.graph.encodings import U16
from qdqsel.quantization.plan import BYTE_WEIGHTS, IN_FLOAT, WEIGHTS, WIDE, WIDE_WEIGHTS, Plan, Unit
from qdqsel.quantization.simulation import Simulation
from qdqsel.verify.measures import decibels

_MOST_SPLITS = 48  # for one ranking. That singles out the worst few, and noise that is left is spread evenly
_MOST_WITHDRAWALS = 16
_EIGHT_BITS = 1 / 15  # of a 4-bit rounding error
_SIXTEEN_BITS = 1 / 257  # of an 8-bit rounding error
_LEFT_FOR_16_BITS = 0.5  # of the noise allowed, once floats are needed at all
_MOST_IN_FLOAT = 0.25  # of all units: past that, the model is no longer a quantized one


Setting = tuple[tuple[Unit, float], ...]


class Search:
    def __init__(self, plan: Plan, simulation: Simulation, fp16: bool) -> None:
        self.plan, self.simulation, self.fp16 = plan, simulation, fp16
        self._known: dict[Setting, float] = {}
        self._start = max(self._noise(self._dials(plan.promoted)), 1e-30)

    def _noise(self, dials: Mapping[Unit, float]) -> float:
        setting = tuple(item for item in dials.items() if item[1])
        if setting not in self._known:
            self._known[setting] = self.simulation.noise(dials)
        return self._known[setting]

    def _dials(self, promoted: Mapping[Unit, str]) -> dict[Unit, float]:
        dial = {None: 1.0, BYTE_WEIGHTS: _EIGHT_BITS, WIDE: _SIXTEEN_BITS, WIDE_WEIGHTS: 0.0, IN_FLOAT: 0.0}
        return {unit: dial[promoted.get(unit)] for unit in self.simulation.units}

    def _integer_promotions(self) -> dict[Unit, str]:
        plan = self.plan
        units = [unit for unit in self.simulation.units if plan.promoted.get(unit) in (None, BYTE_WEIGHTS)]
        weights = {unit: WIDE_WEIGHTS for unit in units if unit.kind == WEIGHTS and plan.takes_wide(unit)}
        return weights | {unit: WIDE for unit in units if unit.kind != WEIGHTS and plan.base.activations != U16}

    def ranked(
        self, dials: Mapping[Unit, float], costs: Mapping[Unit, float] | None = None
    ) -> Iterator[tuple[Unit, float]]:
        """The units and their own noise, by noise for the cost. Noise adds up, so a quiet set need never be split."""

        def worth(part: Setting, noise: float) -> float:
            return noise / statistics.harmonic_mean([costs[unit] for unit, _ in part]) if costs else noise

        heap: list[tuple[float, int, Setting]] = []
        order, parts, splits = itertools.count(), [tuple(item for item in dials.items() if item[1])], 0
        while splits < _MOST_SPLITS:
            for part in filter(None, parts):
                heapq.heappush(heap, (-worth(part, self._noise(dict(part))), next(order), part))
            if not heap:
                return
            part = heapq.heappop(heap)[-1]
            parts = [part[: len(part) // 2], part[len(part) // 2 :]] if len(part) > 1 else []
            splits += bool(parts)
            if not parts:
                yield part[0][0], self._noise(dict(part))
        sets = [*(part for _, _, part in heap), *parts]
        shared = [(unit, self._noise(dict(part)) / len(part)) for part in sets for unit, _ in part]
        yield from sorted(shared, key=lambda each: -worth((each,), each[1]))

    def _promote(self, offers: Mapping[Unit, str], assumed: Mapping[Unit, str], allowed: float, most: int) -> None:
        """Take offers until the noise is allowed, reckoning with the `assumed` promotions as if they were made."""
        promoted = self.plan.promoted
        dials = self._dials({**assumed, **promoted})
        # Floats are ranked by noise alone, since there should be as few as possible.
        costs = None if IN_FLOAT in offers.values() else {unit: self.plan.cost(unit) for unit in offers}
        ranked = self.ranked({unit: dials[unit] for unit in offers}, costs)
        least = allowed / (4 * max(len(offers), 1))  # all that are quieter would not matter together
        ranking = itertools.islice((each for each in ranked if each[1] >= least), most)
        while (left := self._noise(self._dials({**assumed, **promoted}))) > allowed:
            enough = max(left / 2, min(allowed, 0.95 * left))  # noises only roughly add up, so measure again by then
            while left > enough:
                unit, noise = next(ranking, (None, 0.0))
                if unit is None:
                    return
                promoted[unit], self.plan.shares[unit] = offers[unit], min(noise / self._start, 1.0)
                left -= noise

    def _withdraw_floats(self, assumed: Mapping[Unit, str], allowed: float) -> None:
        """An earlier float may have been made needless by a later one."""
        promoted = self.plan.promoted
        for unit in [unit for unit, level in promoted.items() if level == IN_FLOAT][-2::-1][:_MOST_WITHDRAWALS]:
            others = {each: level for each, level in promoted.items() if each != unit}
            if self._noise(self._dials({**assumed, **others})) <= allowed:
                del promoted[unit]

    def reach(self, margin_db: float) -> None:
        """Beat the goals by this much. Floats come last, and only as many as leave the rest to integers."""
        allowed, integer, promoted = 10 ** (-margin_db / 10), self._integer_promotions(), self.plan.promoted
        if self.fp16 and self._noise(self._dials({**integer, **promoted})) > allowed:
            left = (
                unit for unit in self.simulation.units if (integer | promoted).get(unit) not in (IN_FLOAT, WIDE_WEIGHTS)
            )
            offers = {unit: IN_FLOAT for unit in left if self.plan.fits_fp16(unit)}
            room = max(int(_MOST_IN_FLOAT * len(self.simulation.units)), 2) - list(promoted.values()).count(IN_FLOAT)
            self._promote(offers, integer, allowed * _LEFT_FOR_16_BITS, max(room, 0))
            self._withdraw_floats(integer, allowed * _LEFT_FOR_16_BITS)
        offers = self._integer_promotions()
        in_bytes = {unit: BYTE_WEIGHTS for unit in self.simulation.units if unit in self.simulation.in_4_bits}
        self._promote(offers, in_bytes, allowed * (_LEFT_FOR_16_BITS if in_bytes else 1), len(offers))
        self._promote({unit: BYTE_WEIGHTS for unit in in_bytes if unit not in promoted}, {}, allowed, len(in_bytes))

    @property
    def margin_db(self) -> float:
        return decibels(self._noise(self._dials(self.plan.promoted)))

    def largest_left(self) -> tuple[Unit, float] | None:
        return next(self.ranked(self._dials(self.plan.promoted)), None)

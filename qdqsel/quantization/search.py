"""Mixed precision: promote the largest sources of error, one at a time, until the noise is low enough."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping

from qdqsel.graph.encodings import U16
from qdqsel.quantization.plan import IN_FLOAT, WEIGHTS, WIDE, WIDE_WEIGHTS, Plan, Unit
from qdqsel.quantization.simulation import Simulation
from qdqsel.verify.measures import decibels

_SIXTEEN_BITS = 1 / 257  # of an 8-bit rounding error
_LEFT_FOR_16_BITS = 0.5  # of the noise allowed, once floats are needed at all
_MOST_IN_FLOAT = 0.25  # of all units: past that, the model is no longer a quantized one


class Search:
    def __init__(self, plan: Plan, simulation: Simulation, fp16: bool) -> None:
        self.plan, self.simulation, self.fp16 = plan, simulation, fp16
        self._start = max(simulation.noise(self._dials(plan.promoted)), 1e-30)
        self._known: dict[tuple[tuple[Unit, float], ...], float] = {}

    def _dials(self, promoted: Mapping[Unit, str]) -> dict[Unit, float]:
        dial = {None: 1.0, WIDE: _SIXTEEN_BITS, WIDE_WEIGHTS: 0.0, IN_FLOAT: 0.0}
        return {unit: dial[promoted.get(unit)] for unit in self.simulation.units}

    def _integer_promotions(self) -> dict[Unit, str]:
        base = self.plan.base
        levels = {unit: WIDE_WEIGHTS if unit.kind == WEIGHTS else WIDE for unit in self.simulation.units}
        offered = [WIDE_WEIGHTS] * base.wide_products + [WIDE] * (base.activations != U16)
        return {unit: level for unit, level in levels.items() if level in offered and unit not in self.plan.promoted}

    def ranked(self, dials: Mapping[Unit, float]) -> Iterator[tuple[Unit, float]]:
        """The units by their own noise, largest first. Noise adds up, so a quiet set need never be split."""
        heap: list[tuple[float, int, tuple[tuple[Unit, float], ...]]] = []
        order, parts = itertools.count(), [tuple(item for item in dials.items() if item[1])]
        while True:
            for part in filter(None, parts):
                if part not in self._known:
                    self._known[part] = self.simulation.noise(dict(part))
                heapq.heappush(heap, (-self._known[part], next(order), part))
            if not heap:
                return
            noise, _, part = heapq.heappop(heap)
            parts = [part[: len(part) // 2], part[len(part) // 2 :]] if len(part) > 1 else []
            if not parts:
                yield part[0][0], -noise

    def _promote(self, offers: Mapping[Unit, str], assumed: Mapping[Unit, str], allowed: float, most: int) -> None:
        """Take offers until the noise is allowed, reckoning with the `assumed` promotions as if they were made."""
        promoted = self.plan.promoted
        dials = self._dials({**assumed, **promoted})
        ranking = itertools.islice(self.ranked({unit: dials[unit] for unit in offers}), most)
        while self.simulation.noise(self._dials({**assumed, **promoted})) > allowed:
            unit, noise = next(ranking, (None, 0.0))
            if unit is None or noise < allowed / (4 * len(offers)):  # all the rest together would not matter
                return
            promoted[unit], self.plan.shares[unit] = offers[unit], min(noise / self._start, 1.0)

    def _withdraw_floats(self, assumed: Mapping[Unit, str], allowed: float) -> None:
        """An earlier float may have been made needless by a later one."""
        promoted = self.plan.promoted
        for unit in [unit for unit, level in promoted.items() if level == IN_FLOAT][-2::-1]:
            others = {each: level for each, level in promoted.items() if each != unit}
            if self.simulation.noise(self._dials({**assumed, **others})) <= allowed:
                del promoted[unit]

    def reach(self, snr_db: float) -> None:
        """Floats come last: only as many as it takes for the integer promotions to be able to do the rest."""
        allowed, integer, promoted = 10 ** (-snr_db / 10), self._integer_promotions(), self.plan.promoted
        if self.fp16 and self.simulation.noise(self._dials({**integer, **promoted})) > allowed:
            tensors = (
                unit for unit in self.simulation.units if unit.kind != WEIGHTS and promoted.get(unit) != IN_FLOAT
            )
            offers = {unit: IN_FLOAT for unit in tensors if self.plan.fits_fp16(unit)}
            room = max(int(_MOST_IN_FLOAT * len(self.simulation.units)), 2) - list(promoted.values()).count(IN_FLOAT)
            self._promote(offers, integer, allowed * _LEFT_FOR_16_BITS, max(room, 0))
            self._withdraw_floats(integer, allowed * _LEFT_FOR_16_BITS)
        offers = self._integer_promotions()
        self._promote(offers, {}, allowed, len(offers))

    @property
    def snr_db(self) -> float:
        return decibels(self.simulation.noise(self._dials(self.plan.promoted)))

    def largest_left(self) -> tuple[Unit, float] | None:
        return next(self.ranked(self._dials(self.plan.promoted)), None)

"""Mixed precision: promote the largest sources of error until the noise is low enough.

The runs grow only with the root of the number of units, so large models can be searched.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from qdqsel.graph.encodings import U16
from qdqsel.quantization import constants
from qdqsel.quantization.plan import BYTE_WEIGHTS, IN_FLOAT, WEIGHTS, WIDE, WIDE_WEIGHTS, Plan, Unit
from qdqsel.quantization.ranking import noise_of_each
from qdqsel.quantization.recipe import Promoted
from qdqsel.quantization.simulation import Simulation
from qdqsel.runtime.comparator import SILENCE, decibels

_EIGHT_BITS = 1 / 15  # of a 4-bit rounding error
_SIXTEEN_BITS = 1 / 257  # of an 8-bit rounding error


_DIAL = {None: 1.0, BYTE_WEIGHTS: _EIGHT_BITS, WIDE: _SIXTEEN_BITS, WIDE_WEIGHTS: 0.0, IN_FLOAT: 0.0}
Levels = Mapping[Unit, str]


class Search:
    """Adds to the promotions that a recipe has. `plan` and its simulation are without any."""

    def __init__(self, plan: Plan, simulation: Simulation, made: Sequence[Promoted], fp16: bool) -> None:
        self.plan, self._simulation, self._fp16 = plan, simulation, fp16
        self._made = {each.unit: each for each in made}
        self._known: dict[tuple[float, ...], float] = {}

    @property
    def _levels(self) -> dict[Unit, str]:
        return {unit: each.level for unit, each in self._made.items()}

    def _dials(self, levels: Levels) -> dict[Unit, float]:
        return {unit: _DIAL[levels.get(unit)] for unit in self._simulation.units}

    def _noise(self, levels: Levels) -> float:
        dials = self._dials(levels)
        if (key := tuple(dials.values())) not in self._known:
            self._known[key] = self._simulation.noise(dials)
        return self._known[key]

    def _noise_with(self, assumed: Levels) -> float:
        """The noise, with the `assumed` promotions as if they were made."""
        return self._noise({**assumed, **self._levels})

    def _integer_promotions(self, depthwise: bool = False) -> dict[Unit, str]:
        plan, levels = self.plan, self._levels
        units = [unit for unit in self._simulation.units if levels.get(unit) in (None, BYTE_WEIGHTS)]
        units = [unit for unit in units if plan.is_depthwise(unit) == depthwise]
        weights = {unit: WIDE_WEIGHTS for unit in units if unit.kind == WEIGHTS and plan.takes_wide(unit)}
        return weights | {unit: WIDE for unit in units if unit.kind != WEIGHTS and plan.base.activations != U16}

    def _ranked(self, offers: Levels, assumed: Levels, allowed: float) -> list[Promoted]:
        """The offers worth taking, by noise for the cost. Floats go by noise alone, to have as few as possible."""
        dials = self._dials({**assumed, **self._levels})
        noise = noise_of_each(self._simulation, {unit: dials[unit] for unit in offers})
        least = allowed / (4 * len(offers))  # all that are quieter would not matter together
        worth = {unit: noise[unit] / (1 if offers[unit] == IN_FLOAT else self.plan.cost(unit)) for unit in noise}
        units = sorted((unit for unit in noise if noise[unit] >= least), key=lambda unit: -worth[unit])
        return [Promoted(unit, offers[unit], noise[unit]) for unit in units]

    def _promote(self, offers: Levels, assumed: Levels, allowed: float, most: float = math.inf) -> None:
        """Take up to `most` of the offers, until the noise is allowed."""
        offers = dict(offers)
        while offers and most > 0 and (start := self._noise_with(assumed)) > allowed:
            ranking = self._ranked(offers, assumed, allowed)[: int(min(most, len(offers)))]
            taken = self._take(ranking, assumed, max(allowed, constants.TRUSTED * start))
            if not taken:
                return
            offers, most = {unit: level for unit, level in offers.items() if unit not in taken}, most - len(taken)

    def _take(self, ranking: Sequence[Promoted], assumed: Levels, allowed: float) -> set[Unit]:
        """Make promotions in order, until the noise is allowed. Noises only roughly add up, so it keeps measuring."""
        taken, left, enough = set[Unit](), 0.0, math.inf
        for unit, level, noise in ranking:
            if left <= enough:
                if (left := self._noise_with(assumed)) <= allowed:
                    break
                enough = max(left / 2, min(allowed, 0.95 * left))
            self._made[unit] = Promoted(unit, level, min(noise / max(self._noise({}), SILENCE), 1.0))
            taken.add(unit)
            left -= noise
        return taken

    def _withdraw_floats(self, assumed: Levels, allowed: float) -> None:
        """Take back any float that a later one has made needless."""
        for unit in [unit for unit, level in self._levels.items() if level == IN_FLOAT][-2::-1][
            : constants.MOST_WITHDRAWALS
        ]:
            others = {each: level for each, level in self._levels.items() if each != unit}
            if self._noise({**assumed, **others}) <= allowed:
                del self._made[unit]

    def reach(self, margin_db: float) -> tuple[Promoted, ...]:
        """The promotions that beat the goals by this much. Floats are only as many as leave the rest to integers."""
        allowed, integer, units = 10 ** (-margin_db / 10), self._integer_promotions(), self._simulation.units
        if self._fp16 and self._noise_with(integer) > allowed:
            left = (unit for unit in units if (integer | self._levels).get(unit) not in (IN_FLOAT, WIDE_WEIGHTS))
            room = max(int(constants.MOST_IN_FLOAT * len(units)), constants.FEW_IN_FLOAT) - list(
                self._levels.values()
            ).count(IN_FLOAT)
            offers = {unit: IN_FLOAT for unit in left if self.plan.fits_fp16(unit)}
            self._promote(offers, integer, allowed * constants.LEFT_FOR_16_BITS, room)
            self._withdraw_floats(integer, allowed * constants.LEFT_FOR_16_BITS)
        in_bytes = {unit: BYTE_WEIGHTS for unit in units if unit in self._simulation.in_4_bits}
        self._promote(self._integer_promotions(), in_bytes, allowed * (constants.LEFT_FOR_16_BITS if in_bytes else 1))
        self._promote({unit: BYTE_WEIGHTS for unit in in_bytes if unit not in self._made}, {}, allowed)
        # With 16-bit weights, a depthwise sum often loses more on the HTP than they gain. So those come last.
        self._promote(self._integer_promotions(depthwise=True), {}, allowed)
        return tuple(self._made.values())

    @property
    def margin_db(self) -> float:
        """By how much the simulation beats the goals."""
        return decibels(self._noise(self._levels))

    def largest_left(self) -> Unit | None:
        """The unit that now makes the most noise."""
        noise = noise_of_each(self._simulation, self._dials(self._levels))
        return max(noise, key=noise.__getitem__, default=None)

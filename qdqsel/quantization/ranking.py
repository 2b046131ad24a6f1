"""How much of the noise each unit makes, from far fewer runs than there are units.

Each run turns every unit's error down to a hair, with a random sign. So small an error passes through the model
linearly, and the errors of different units are nearly orthogonal. The product of two runs' output errors is then the
sum of the units' noises, each with the product of its two signs. K runs give K(K - 1)/2 such sums, which are solved
for.
"""

from __future__ import annotations

import math

import numpy as np

from qdqsel import progress
from qdqsel.quantization.plan import Unit
from qdqsel.quantization.simulation import Dials, Simulation

_HAIR = 1 / 128  # of a unit's error: too little to change how the tensors after it round
_ALONE_WORK = 3  # in the seconds of `Work`. Within this, each unit simply gets a run of its own
_IMPOSSIBLE = 2  # times the noise of all units together
_STEPS = 400


def noise_of_each(simulation: Simulation, dials: Dials) -> dict[Unit, float]:
    """The noise of each unit at its dial, were it alone, as a multiple of what the goals allow."""
    units = {unit: dial for unit, dial in dials.items() if dial}
    runs = math.ceil(2 * math.sqrt(len(units))) + 1
    if len(units) <= max(runs, _ALONE_WORK / simulation.work):
        return _each_alone(simulation, units)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (runs, len(units)))
    errors = [
        simulation.errors(dict(zip(units, _HAIR * row))) / _HAIR for row in progress.track(signs, "Ranking", runs)
    ]
    found = {unit: noise * dials[unit] ** 2 for unit, noise in zip(units, powers_of(signs, np.array(errors)).tolist())}
    # No unit makes more noise than all together. One that seems to is amplified only while its error is small, as by
    # a norm over silence, and it drowns the others. So it is measured alone, and they are ranked without it.
    together = np.square(simulation.errors(units)).sum()
    amplified = {unit: dial for unit, dial in units.items() if found[unit] > _IMPOSSIBLE * together}
    if not amplified:
        return found
    others = {unit: dial for unit, dial in units.items() if unit not in amplified}
    return _each_alone(simulation, amplified) | noise_of_each(simulation, others)


def _each_alone(simulation: Simulation, dials: Dials) -> dict[Unit, float]:
    return {unit: simulation.noise({unit: dials[unit]}) for unit in progress.track(dials, "Ranking", len(dials))}


def powers_of(signs: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The power of each source, given runs whose errors mix the sources with these signs. Least squares, at least 0."""
    signs = np.column_stack([signs, np.ones(len(signs))])  # a further source, for float rounding that all runs share
    products = errors @ errors.T
    np.fill_diagonal(products, 0)  # a run's own power also holds the noise that no other run has
    normal, wanted = (signs.T @ signs) ** 2 - len(signs), ((products @ signs) * signs).sum(0)
    step, powers = 1 / np.linalg.norm(normal, 2), np.zeros(len(normal))
    for _ in range(_STEPS):
        powers = np.maximum(powers + step * (wanted - normal @ powers), 0)
    return powers[:-1]

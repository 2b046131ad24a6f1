"""The comparator, against the textbook formulas."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qdqsel.runtime.comparator import difference


@given(st.integers(2, 50), st.floats(1e-3, 10))
def test_the_figures_are_the_usual_ones(size, noise):
    right, error = np.random.default_rng(size).normal(size=(2, size))
    got = right + noise * error
    found, norm = difference(right, got), np.linalg.norm
    assert found.snr_db == pytest.approx(20 * math.log10(norm(right) / norm(got - right)))
    assert found.cosine == pytest.approx(right @ got / norm(right) / norm(got))
    assert found.worst == pytest.approx(abs(got - right).max() / np.ptp([0, *right]))


@pytest.mark.parametrize(
    ("right", "got", "worst"),
    [
        ([1.0, 2.0], [1.0], math.inf),
        ([1.0, 2.0], [1.0, math.nan], math.inf),
        ([math.nan, 2.0], [7.0, 2.0], 0),
        ([-math.inf, 2.0], [-50.0, 2.0], 0),
        ([-math.inf, 2.0], [1.0, 2.0], 0.5),
        ([1, 2, 3, 4], [1, 2, 3, 9], 0.25),
        (["a", "b"], ["a", "c"], 0.5),
    ],
)
def test_shapes_special_values_and_labels(right, got, worst):
    assert difference(np.array(right), np.array(got)).worst == worst

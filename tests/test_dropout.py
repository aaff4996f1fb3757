"""The dropout pattern looks independent. The conformance suite shows that all backends use it."""

import itertools

import numpy as np
import pytest

from tests.support.calls import random_call

SIZE = 512
# In standard deviations. Chance exceeds it about twice in a billion draws.
LIMIT = 6


def pattern(rate, seed=0, queries=SIZE, keys=SIZE):
    return random_call(queries, keys, dim=1, dropout_rate=rate, seed=seed).dropout_pattern()


def standardised(rate, seed=0):
    """The pattern with mean 0 and variance 1, if it drops the right share."""
    return (pattern(rate, seed) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def deviations(values):
    return abs(values.sum()) / np.sqrt(values.size)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_share_is_right_and_varies_as_by_chance(rate):
    x = standardised(rate)
    assert deviations(x) < LIMIT
    for axis in (2, 3):
        sums = x.sum(axis) / np.sqrt(SIZE)
        assert deviations((sums**2 - 1) / np.sqrt(2)) < LIMIT


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_neighbours_are_uncorrelated(rate):
    x = standardised(rate)
    for shift in list(itertools.product([0, 1, 2, 8, 64], repeat=2))[1:]:
        assert deviations(x * np.roll(x, shift, (2, 3))) < LIMIT, shift
    assert deviations(np.triu(x * x.mT, 1)) < LIMIT


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_corners_of_rectangles_are_independent(rate):
    """The pattern is built from one hash a row and one a column, so this is where it would show."""
    for x in standardised(rate).reshape(-1, SIZE, SIZE):
        for overlaps in (x @ x.T, x.T @ x):
            pairs = overlaps[np.triu_indices(SIZE, 1)] / np.sqrt(SIZE)
            assert deviations((pairs**2 - 1) / np.sqrt(2)) < LIMIT
            assert abs(pairs).max() < np.sqrt(SIZE) / 2, "two rows or columns are nearly alike"


def test_heads_batch_rows_and_keys_are_uncorrelated():
    heads = np.concatenate([standardised(0.5, seed) for seed in (0, 1)]).reshape(-1, SIZE, SIZE)
    for a, b in itertools.combinations(heads, 2):
        assert deviations(a * b) < LIMIT


def test_the_pattern_depends_on_the_position_and_not_on_the_lengths():
    np.testing.assert_array_equal(pattern(0.3, queries=70, keys=33), pattern(0.3)[..., :70, :33])

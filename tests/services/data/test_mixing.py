from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.services.data.order import Mixture

weights = st.lists(st.floats(0.01, 100), min_size=2, max_size=5)


@given(weights, st.integers(0, 2**63 - 1), st.integers(0, 60))
def test_any_position_goes_on_as_an_unbroken_run_would(weights, seed, start):
    sizes = range(1, len(weights) + 1)
    assert (
        Mixture(sizes, weights).draws(seed, start, 9, 2)
        == Mixture(sizes, weights).draws(seed, 0, start + 9, 2)[start:]
    )


@given(weights, st.integers(0, 10**15))
def test_every_stretch_holds_the_sources_in_proportion(weights, start):
    counts = Counter(draw.row for draw in Mixture([1] * len(weights), weights).draws(0, start, 100, 0))
    for source, weight in enumerate(weights):
        assert counts[source] == pytest.approx(100 * weight / sum(weights), abs=len(weights))


def test_each_source_goes_through_epochs_of_its_own():
    drawn = Mixture([30, 5], [0.3, 0.1]).draws(0, 0, 40, 1)
    expected = [(0, row) for row in range(35)] + [(1, row) for row in range(30, 35)]
    assert sorted((draw.epoch, draw.row) for draw in drawn) == expected
    assert len({draw.seeds[0] for draw in drawn}) == 40


def test_the_seed_and_the_source_each_change_the_shuffle():
    first, other = ([draw.row for draw in Mixture([20, 20], [1, 1]).draws(seed, 0, 40, 0)] for seed in (0, 1))
    assert first != other
    assert [row for row in first if row < 20] != [row - 20 for row in first if row >= 20]

from hypothesis import given
from hypothesis import strategies as st

from paceline.services.data.order import draws

SEEDS, ROWS = st.integers(0, 2**63 - 1), st.integers(1, 30)


@given(SEEDS, ROWS)
def test_every_row_comes_once_per_epoch(seed, rows):
    taken = draws(seed, rows, 0, 3 * rows, 2)
    assert [draw.epoch for draw in taken] == [place // rows for place in range(3 * rows)]
    assert len({(draw.epoch, draw.row) for draw in taken}) == 3 * rows
    assert {draw.row for draw in taken} == set(range(rows))


@given(SEEDS, ROWS, st.integers(0, 50))
def test_the_order_resumes_from_any_position(seed, rows, position):
    assert draws(seed, rows, position, 10, 2) == draws(seed, rows, 0, position + 10, 2)[position:]


@given(SEEDS, ROWS)
def test_a_seed_depends_on_the_sample_and_not_on_its_place_or_group(seed, rows):
    larger = {draw.row: draw.seeds for draw in draws(seed, rows + 5, 0, rows + 5, 8)}
    assert all(draw.seeds == larger[draw.row][:3] for draw in draws(seed, rows, 0, rows, 3))


@given(st.integers(0, 2**63 - 2), ROWS)
def test_no_two_samples_share_a_seed_and_all_fit_a_signed_integer(seed, rows):
    seeds = [s for run in (seed, seed + 1) for draw in draws(run, rows, 0, 2 * rows, 4) for s in draw.seeds]
    assert len(set(seeds)) == 16 * rows
    assert all(0 <= s < 2**63 for s in seeds)


def test_each_epoch_and_each_seed_shuffles_anew():
    orders = {tuple(d.row for d in draws(seed, 20, start, 20, 2)) for seed in (0, 1) for start in (0, 20)}
    assert len(orders - {tuple(range(20))}) == 4


def test_the_order_stays_what_existing_checkpoints_expect():
    taken = draws(0, 8, 0, 8, 2)
    assert [draw.row for draw in taken] == [6, 3, 1, 4, 5, 2, 7, 0]
    assert taken[0].seeds == [7914368876431680422, 4436187612824852786]

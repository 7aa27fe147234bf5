import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.workers.engine.packing.rows import Packer
from tests.workers.batches import random_batch


def context(row, place):
    """Returns the ids that `place` attends to, in order."""
    start, _, parent = next(segment for segment in row.segments if segment.start <= place < segment.end)
    prefix = [] if parent is None else row.ids[slice(*row.segments[parent][:2])].tolist()
    return prefix + row.ids[start : place + 1].tolist()


@given(
    seed=st.integers(0, 1000),
    groups=st.integers(1, 6),
    budget=st.integers(20, 90),
    ranks=st.integers(1, 4),
    share_prompts=st.booleans(),
    kept=st.sampled_from([0.0, 0.3, 1.0]),
)
def test_every_trained_token_is_predicted_once_from_its_own_context(
    seed, groups, budget, ranks, share_prompts, kept
):
    batch = random_batch(seed, groups, size=4)
    mask = torch.rand(len(batch.tokens), generator=torch.Generator().manual_seed(seed)) < kept
    prompts = batch.prompt_ids.split(batch.prompt_lengths.tolist())
    expected = [
        (sample, prompts[group].tolist() + ids[:place], ids[place])
        for sample, (group, ids) in enumerate(
            zip(batch.group_of_samples(), batch.completion_ids(), strict=True)
        )
        for place in range(len(ids))
    ]
    packer = Packer(batch, mask)
    plan = packer.plan(budget, ranks, share_prompts=share_prompts)
    assert len(plan) == ranks
    assert len({len(rows) for rows in plan}) == 1
    seen = []
    for row in (packer.row(trees, multiple=8) for rows in plan for trees in rows):
        assert len(row.ids) % 8 == 0 < len(row.ids)
        assert len(row.ids) - row.padding <= budget
        for source, target, sample, index in zip(
            *(field.tolist() for field in (row.sources, row.targets, row.samples, row.token_indices)),
            strict=True,
        ):
            assert (sample, context(row, source), target) == expected[index]
            assert row.positions[source] == len(context(row, source)) - 1
            seen.append(index)
    assert sorted(seen) == mask.nonzero().flatten().tolist()


def test_ranks_get_like_numbers_of_tokens():
    batch = random_batch(groups=64, size=8, prompt=(20, 100), completion=(10, 200))
    plan = Packer(batch, batch.tokens.loss_mask).plan(4096, ranks=4)
    loads = [sum(tree.size for row in rows for tree in row) for rows in plan]
    assert max(loads) < 1.05 * min(loads)


def test_a_group_too_large_for_a_row_repeats_its_prompt_once_per_part():
    batch = random_batch(groups=1, size=6, prompt=(10, 10), completion=(6, 6))
    (rows,) = Packer(batch, batch.tokens.loss_mask).plan(25, ranks=1)
    assert [[(tree.samples, tree.size) for tree in row] for row in rows] == [
        [([0, 1, 2], 25)],
        [([3, 4, 5], 25)],
    ]


def test_a_sample_longer_than_the_budget_is_refused():
    batch = random_batch(groups=1, size=1, prompt=(10, 10), completion=(6, 6))
    with pytest.raises(ValueError, match="15 tokens exceeds the budget of 14"):
        Packer(batch, batch.tokens.loss_mask).plan(14, ranks=1)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.protocol.batch import Batch
from paceline.services.controller.rollout.group_batch import group_batch
from paceline.services.controller.rollout.trajectory import Episode, Trajectory
from paceline.workers.engine.packing.rows import Packer
from tests.workers.batches import random_batch
from tests.workers.episode_groups import branch_of, random_episodes


def context(row, place):
    """Returns the ids that `place` attends to, in order."""
    start, _, parent = next(segment for segment in row.segments if segment.start <= place < segment.end)
    prefix = [] if parent is None else context(row, row.segments[parent].end - 1)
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
    assert_packed(batch, mask, expected, budget, ranks, share_prompts)


@given(
    seed=st.integers(0, 10_000),
    spare=st.integers(0, 300),
    ranks=st.integers(1, 3),
    share_prompts=st.booleans(),
    kept=st.sampled_from([0.1, 1.0]),
)
def test_every_token_of_every_branch_is_predicted_once_from_the_context_that_it_was_sampled_in(
    seed, spare, ranks, share_prompts, kept
):
    batch, sampled = random_episodes(seed, calls=7)
    batch = Batch.joined([batch, Batch.from_token_ids([3], [[4, 5]])])
    tokens = [
        (sample, before + reply[:place], reply[place])
        for sample, before, reply in [*sampled, (6, [3], [4, 5])]
        for place in range(len(reply))
    ]
    expected = dict(zip(batch.tokens.loss_mask.nonzero().flatten().tolist(), tokens, strict=True))
    assert batch.longest == max(len(before) + 1 for _, before, _ in tokens)
    mask = torch.rand(len(batch.tokens), generator=torch.Generator().manual_seed(seed)) < kept
    assert_packed(
        batch, mask & batch.tokens.loss_mask, expected, batch.longest - 1 + spare, ranks, share_prompts
    )


def assert_packed(batch, mask, expected, budget, ranks, share_prompts):
    """`expected` holds each token's sample, context and id."""
    packer = Packer(batch, mask)
    plan = packer.plan(budget, ranks, share_prompts=share_prompts)
    assert len(plan) == ranks
    assert len({len(rows) for rows in plan}) == 1
    seen, sample_runs = [], []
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
        sample_runs += row.samples.unique_consecutive().tolist()
    assert sorted(seen) == mask.nonzero().flatten().tolist()
    if not packer.splits(budget, share_prompts=share_prompts):
        assert len(sample_runs) == len(set(sample_runs))


def test_openings_replies_and_the_contexts_of_branches_are_computed_once():
    prompt, opening, reply, other = ([token] * 20 for token in range(5, 9))

    def episode(*branches):
        return Trajectory(
            [branch_of(before + ids, [False] * len(before) + [True] * len(ids)) for before, ids in branches],
            episode=Episode(),
        )

    first = episode((prompt + opening, reply), (prompt + opening + reply[:17] + [9], other))
    batch = group_batch([first, episode((prompt + opening, [*reply, 10, 11])), episode((prompt, other))], 20)
    packer = Packer(batch, batch.tokens.loss_mask)
    ((trees,),) = packer.plan(1000, ranks=1)
    shared, fork, longer_reply, third = 3 * 20, 1 + 19, 1, 19
    assert len(packer.row(trees).ids) == shared + fork + longer_reply + third


def test_ranks_get_like_numbers_of_tokens():
    batch = random_batch(groups=64, size=8, prompt=(20, 100), completion=(10, 200))
    plan = Packer(batch, batch.tokens.loss_mask).plan(4096, ranks=4)
    loads = [sum(tree.size for row in rows for tree in row) for rows in plan]
    assert max(loads) < 1.05 * min(loads)


def test_a_group_too_large_for_a_row_repeats_its_prompt_once_per_part():
    batch = random_batch(groups=1, size=6, prompt=(10, 10), completion=(6, 6))
    (rows,) = Packer(batch, batch.tokens.loss_mask).plan(25, ranks=1)
    assert [[(tree.spans, tree.size) for tree in row] for row in rows] == [
        [([0, 1, 2], 25)],
        [([3, 4, 5], 25)],
    ]


def test_a_sample_longer_than_the_budget_is_refused():
    batch = random_batch(groups=1, size=1, prompt=(10, 10), completion=(6, 6))
    with pytest.raises(ValueError, match="15 tokens exceeds the budget of 14"):
        Packer(batch, batch.tokens.loss_mask).plan(14, ranks=1)

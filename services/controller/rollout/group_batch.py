"""A group's trajectories become one batch."""

from collections.abc import Sequence

import numpy as np
import torch

from paceline.protocol.batch import Batch, Tokens
from paceline.services.controller.rollout.trajectory import Branch, Trajectory
from paceline.services.data.tokenized_examples import shared_length


def group_batch(trajectories: Sequence[Trajectory], longest_prompt: int) -> Batch:
    """The batch's prompt is what all were given first, since an environment may open each differently."""
    branches = [branch for trajectory in trajectories for (branch,) in [trajectory.branches]]
    shared = min(shared_length([each.prompt_ids for each in branches]), longest_prompt)
    samples = []
    for branch in branches:
        sample = Branch.joined([], [Branch.of_given([], branch.prompt_ids[shared:]), branch])
        # A token that was not sampled takes the first sampled one's version, so it is never the stalest.
        sample.versions[~sample.loss_mask] = sample.versions[sample.loss_mask.argmax()]
        samples.append(sample)
    ids = torch.from_numpy(np.concatenate([each.ids for each in samples]))
    return Batch(
        prompt_ids=torch.from_numpy(np.array(branches[0].prompt_ids[:shared], np.int64)),
        prompt_lengths=torch.tensor([shared]),
        group_sizes=torch.tensor([len(samples)]),
        completion_lengths=torch.tensor([len(each.ids) for each in samples]),
        truncated=torch.tensor([each.truncated for each in trajectories]),
        tokens=Tokens(
            ids=ids,
            loss_mask=torch.from_numpy(np.concatenate([each.loss_mask for each in samples])),
            sampler_logprob=torch.from_numpy(np.concatenate([each.logprobs for each in samples])),
            policy_version=torch.from_numpy(np.concatenate([each.versions for each in samples])),
            batch_size=ids.shape,
        ),
    )

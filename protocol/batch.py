"""Samples as typed TensorDicts: flat and unpadded, with each group's prompt stored once.

Shapes: G groups, P prompt tokens, S samples, T completion tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorClass


class Completion(NamedTuple):
    """One sample as a sampler hands it over. The lists have one entry per token."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    truncated: bool


class Tokens(TensorClass):
    """[T] Every completion's tokens, end to end. The optional fields are filled on the way to the loss."""

    ids: torch.Tensor
    loss_mask: torch.Tensor
    sampler_logprob: torch.Tensor
    policy_version: torch.Tensor  # steps trained into the weights that sampled the token
    reference_logprob: torch.Tensor | None = None
    advantage: torch.Tensor | None = None
    old_logprob: torch.Tensor | None = None  # before the step's first update; unset if there is only one
    loss_weight: torch.Tensor | None = None  # the token's share of the update's loss


def filled(field: torch.Tensor | None) -> torch.Tensor:
    """An optional field of `Tokens` that must have been set by now."""
    if field is None:
        raise ValueError("the batch lacks a field that the loss needs")
    return field


class Scores(TensorClass):
    """[T] What a model makes of each token; 0 outside the loss mask."""

    logprob: torch.Tensor
    entropy: torch.Tensor


class Batch(TensorClass):
    prompt_ids: torch.Tensor  # [P]
    prompt_lengths: torch.Tensor  # [G]
    group_sizes: torch.Tensor  # [G]
    completion_lengths: torch.Tensor  # [S]
    truncated: torch.Tensor  # [S]
    tokens: Tokens

    @classmethod
    def of_group(cls, prompt: Sequence[int], completions: Sequence[Completion]) -> Self:
        def joined(lists: list, dtype: type) -> torch.Tensor:
            return torch.from_numpy(np.concatenate([np.array(values, dtype) for values in lists]))

        ids = joined([completion.ids for completion in completions], np.int64)
        return cls(
            prompt_ids=joined([prompt], np.int64),
            prompt_lengths=torch.tensor([len(prompt)]),
            group_sizes=torch.tensor([len(completions)]),
            completion_lengths=torch.tensor([len(completion.ids) for completion in completions]),
            truncated=torch.tensor([completion.truncated for completion in completions]),
            tokens=Tokens(
                ids=ids,
                loss_mask=torch.ones_like(ids, dtype=torch.bool),
                sampler_logprob=joined([completion.logprobs for completion in completions], np.float32),
                policy_version=joined([completion.versions for completion in completions], np.int32),
                batch_size=ids.shape,
            ),
        )

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        return cls(
            prompt_ids=torch.cat([batch.prompt_ids for batch in batches]),
            prompt_lengths=torch.cat([batch.prompt_lengths for batch in batches]),
            group_sizes=torch.cat([batch.group_sizes for batch in batches]),
            completion_lengths=torch.cat([batch.completion_lengths for batch in batches]),
            truncated=torch.cat([batch.truncated for batch in batches]),
            tokens=torch.cat([batch.tokens for batch in batches]),
        )

    def per_token(self, per_sample: torch.Tensor) -> torch.Tensor:
        """[S] -> [T]"""
        return per_sample.repeat_interleave(self.completion_lengths)

    def group_of_samples(self) -> torch.Tensor:
        """[S]"""
        return torch.repeat_interleave(self.group_sizes)

    def completion_ids(self) -> list[list[int]]:
        return [ids.tolist() for ids in self.tokens.ids.split(self.completion_lengths.tolist())]

"""Functions for own_loss.yaml. Each names the values that it wants; docs/algorithms.md lists them."""

import torch


def soft_gate(logprob: torch.Tensor, old_logprob: torch.Tensor, advantage: torch.Tensor) -> torch.Tensor:
    """One loss per token. Its gradient fades as the ratio leaves 1, where a clip would cut it off."""
    ratio = (logprob - old_logprob).exp()
    return -4 * torch.sigmoid(ratio - 1) * advantage


def over_median(rewards: torch.Tensor) -> torch.Tensor:
    """One advantage per scored sample of a group."""
    return rewards - rewards.quantile(0.5)

"""Advantages by token, from the rewards that follow each: REINFORCE++'s, and PPO's with a critic.

All tensors are [N], over trained tokens only, so that a masked token passes on neither reward nor value.
"""

import torch


def generalised_advantages(
    rewards: torch.Tensor, values: torch.Tensor, is_last: torch.Tensor, gamma: float, gae_lambda: float
) -> torch.Tensor:
    """With values of 0 and a lambda of 1, these are the discounted returns."""
    goes_on = (~is_last).to(rewards.dtype)
    totals = rewards + gamma * goes_on * values.roll(-1) - values
    # total[t] += decay[t] * total[t + 1], for all samples at once: each round doubles the reach.
    decay, reach = gamma * gae_lambda * goes_on, 1
    while decay.any():
        totals, decay = totals + decay * totals.roll(-reach), decay * decay.roll(-reach)
        reach *= 2
    return totals


def whitened(advantages: torch.Tensor) -> torch.Tensor:
    # Equal ones give exactly 0: the division would blow up the rounding in their mean.
    if (advantages == advantages[:1]).all():
        return torch.zeros_like(advantages)
    return (advantages - advantages.mean()) * (advantages.var() + 1e-8).rsqrt()

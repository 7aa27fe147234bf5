"""From rewards to advantages, in two steps: within a group as it finishes, then over a step's tokens."""

from collections.abc import Sequence

import torch

from paceline.protocol.batch import Batch, filled
from paceline.protocol.config.algorithms import PpoSpec, ReinforcePlusPlusSpec
from paceline.protocol.config.algorithms.online import CentredSpec, GroupSpec, PolicyGradientSpec, ReturnSpec
from paceline.workers.algorithms.online.dapo import overlong_penalties
from paceline.workers.algorithms.online.grpo import among_scored, centred, group_advantages
from paceline.workers.algorithms.online.kl import kl_estimate
from paceline.workers.algorithms.online.returns import generalised_advantages, whitened
from paceline.workers.algorithms.online.rloo import leave_one_out
from paceline.workers.algorithms.own_functions import own_advantages


def sample_advantages(
    rewards: Sequence[float | None], group: Batch, spec: PolicyGradientSpec, max_new_tokens: int
) -> list[float | None]:
    """None for an unscored sample. Where tokens are judged one by one, this is the last one's reward."""
    costs = overlong_penalties(group.completion_lengths, spec, max_new_tokens)
    if isinstance(spec, GroupSpec):
        costs += group.per_sample(_kl_costs(group, spec))
    net = [None if r is None else r - cost for r, cost in zip(rewards, costs.tolist(), strict=True)]
    if not isinstance(spec, GroupSpec):
        has_baseline = isinstance(spec, ReinforcePlusPlusSpec) and spec.group_baseline
        return among_scored(net, centred if has_baseline else list)
    if spec.advantage:
        lengths = among_scored(net, list), group.completion_lengths.tolist()
        scored_lengths = [length for reward, length in zip(*lengths, strict=True) if reward is not None]
        return among_scored(net, lambda scored: own_advantages(spec, scored, scored_lengths))
    return group_advantages(net, spec) if isinstance(spec, CentredSpec) else among_scored(net, leave_one_out)


def set_advantages(batch: Batch, of_samples: torch.Tensor, spec: PolicyGradientSpec) -> None:
    """`of_samples` [S] are from `sample_advantages`. The loss mask is final, and PPO's `old_value` is set."""
    tokens, mask = batch.tokens, batch.tokens.loss_mask
    if not isinstance(spec, ReturnSpec):
        tokens.advantage = batch.per_token(of_samples.float())
        return
    samples = batch.sample_of_tokens()[mask]
    is_last = samples.diff(append=samples[-1:] + 1) != 0
    rewards = is_last * of_samples.double()[samples] - _kl_costs(batch, spec)[mask]

    def spread(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(mask)).masked_scatter(mask, values.float())

    if isinstance(spec, PpoSpec):
        values = filled(tokens.old_value)[mask].double()
        advantages = generalised_advantages(rewards, values, is_last, spec.gamma, spec.gae_lambda)
        tokens.value_target = spread(advantages + values)
        tokens.advantage = spread(whitened(advantages) if spec.whiten else advantages)
    else:
        returns = generalised_advantages(rewards, torch.zeros_like(rewards), is_last, spec.gamma, 1.0)
        tokens.advantage = spread(whitened(returns))


def _kl_costs(batch: Batch, spec: PolicyGradientSpec) -> torch.Tensor:
    """[T] The sampler's log-probs stand for the policy's, which spares the trainer a pass."""
    tokens = batch.tokens
    if not spec.kl_coef or spec.kl_in != "reward":
        return torch.zeros(len(tokens), dtype=torch.float64)
    estimates = kl_estimate(tokens.sampler_logprob, filled(tokens.reference_logprob), spec.kl_estimator)
    return spec.kl_coef * estimates.double() * tokens.loss_mask

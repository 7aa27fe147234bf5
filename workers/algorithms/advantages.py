"""From rewards to advantages, in two steps: within a group as it finishes, then over a step's tokens."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from paceline.protocol.batch import Batch, filled
from paceline.protocol.config.algorithms import PpoSpec, ReinforcePlusPlusSpec
from paceline.protocol.config.algorithms.online import CentredSpec, GroupSpec, PolicyGradientSpec, ReturnSpec
from paceline.workers.algorithms.custom import own_advantages
from paceline.workers.algorithms.losses.policy_gradient import kl_estimate

STD_EPSILON = 1e-6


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


def group_advantages(rewards: Sequence[float | None], spec: CentredSpec) -> list[float | None]:
    def standard_scores(scored: list[float]) -> list[float]:
        offsets = centred(scored)
        if not spec.scale_rewards or not any(offsets):
            return offsets
        deviation = math.hypot(*offsets) / math.sqrt(len(offsets) - 1)
        return [offset / (deviation + STD_EPSILON) for offset in offsets]

    return among_scored(rewards, standard_scores)


def centred(rewards: list[float]) -> list[float]:
    # Equal rewards give exactly 0: a later division would blow up the rounding in their mean.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]


def among_scored(
    rewards: Sequence[float | None], judge: Callable[[list[float]], Sequence[float]]
) -> list[float | None]:
    """None for an unscored sample, which `judge` does not see."""
    scored = {place: r for place, r in enumerate(rewards) if r is not None and math.isfinite(r)}
    judged = dict(zip(scored, judge(list(scored.values())) if scored else (), strict=True))
    return [judged.get(place) for place in range(len(rewards))]


def leave_one_out(rewards: list[float]) -> list[float]:
    others = max(1, len(rewards) - 1)
    return [offset * len(rewards) / others for offset in centred(rewards)]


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


def overlong_penalties(lengths: torch.Tensor, spec: PolicyGradientSpec, max_new_tokens: int) -> torch.Tensor:
    """[S] Nothing up to the last `overlong_tokens`, then rising evenly to `overlong_penalty`."""
    ramp = spec.overlong_tokens or max(1, max_new_tokens // 5)
    return spec.overlong_penalty * (lengths.double() - (max_new_tokens - ramp)).clamp(min=0) / ramp


def has_signal(rewards: Iterable[float | None]) -> bool:
    """Of rewards as they were scored: penalties alone would make nearly every group differ."""
    return len({reward for reward in rewards if reward is not None and math.isfinite(reward)}) > 1

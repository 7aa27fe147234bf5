"""Rewards become advantages in two steps: within a group as it finishes, then over a step's tokens."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from paceline.protocol.batch import Batch, filled
from paceline.protocol.config.algorithms import PpoSpec, ReinforcePlusPlusSpec
from paceline.protocol.config.algorithms.online import CentredSpec, GroupSpec, PolicyGradientSpec, ReturnSpec
from paceline.workers.algorithms.custom import custom_advantages
from paceline.workers.algorithms.losses.policy_gradient import kl_estimate

STD_EPSILON = 1e-6


def sample_advantages(
    rewards: Sequence[float | None], group: Batch, spec: PolicyGradientSpec, max_new_tokens: int
) -> list[float | None]:
    """An unscored sample gets None. For PPO and REINFORCE++, the result is the last token's reward."""
    penalties = overlong_penalties(group.response_lengths(), spec, max_new_tokens)
    if isinstance(spec, GroupSpec):
        penalties += group.per_sample(_kl_penalties(group, spec))
    net = [None if r is None else r - penalty for r, penalty in zip(rewards, penalties.tolist(), strict=True)]
    if not isinstance(spec, GroupSpec):
        has_baseline = isinstance(spec, ReinforcePlusPlusSpec) and spec.group_baseline
        return among_scored(net, centred if has_baseline else list)
    if spec.advantage:
        with_lengths = zip(among_scored(net, list), group.response_lengths().tolist(), strict=True)
        scored_lengths = [length for reward, length in with_lengths if reward is not None]
        return among_scored(net, lambda scored: custom_advantages(spec, scored, scored_lengths))
    return group_advantages(net, spec) if isinstance(spec, CentredSpec) else among_scored(net, leave_one_out)


def set_advantages(batch: Batch, per_sample: torch.Tensor, spec: PolicyGradientSpec) -> None:
    """`per_sample` [S] are from `sample_advantages`. The loss mask is final, and PPO's `old_value` is set."""
    tokens, mask = batch.tokens, batch.tokens.loss_mask
    if not isinstance(spec, ReturnSpec):
        tokens.advantage = batch.per_token(per_sample.float())
        return
    samples = batch.sample_of_tokens()[mask]
    is_last = samples.diff(append=samples[-1:] + 1) != 0
    rewards = is_last * per_sample.double()[samples] - _kl_penalties(batch, spec)[mask]

    def spread(values: torch.Tensor) -> torch.Tensor:
        return torch.zeros(len(mask)).masked_scatter(mask, values.float())

    if isinstance(spec, PpoSpec):
        values = filled(tokens.old_value)[mask].double()
        advantages = gae(rewards, values, is_last, spec.gamma, spec.gae_lambda)
        tokens.value_target = spread(advantages + values)
        tokens.advantage = spread(whitened(advantages) if spec.whiten else advantages)
    else:
        returns = gae(rewards, torch.zeros_like(rewards), is_last, spec.gamma, 1.0)
        tokens.advantage = spread(whitened(returns))


def _kl_penalties(batch: Batch, spec: PolicyGradientSpec) -> torch.Tensor:
    """Returns [T]. The rollout's log-probs stand for the policy's, which spares the trainer a pass."""
    tokens = batch.tokens
    if not spec.kl_coef or spec.kl_in != "reward":
        return torch.zeros(len(tokens), dtype=torch.float64)
    estimates = kl_estimate(tokens.sampler_logprob, filled(tokens.reference_logprob), spec.kl_estimator)
    return spec.kl_coef * estimates.double() * tokens.loss_mask


def group_advantages(rewards: Sequence[float | None], spec: CentredSpec) -> list[float | None]:
    """GRPO, Dr. GRPO and DAPO compare each sample with its group's mean."""

    def normalized(scored: list[float]) -> list[float]:
        offsets = centred(scored)
        if not spec.scale_rewards or not any(offsets):
            return offsets
        deviation = math.hypot(*offsets) / math.sqrt(len(offsets) - 1)
        return [offset / (deviation + STD_EPSILON) for offset in offsets]

    return among_scored(rewards, normalized)


def centred(rewards: list[float]) -> list[float]:
    # Equal rewards give exactly 0: a later division would blow up the rounding in their mean.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]


def among_scored(
    rewards: Sequence[float | None], estimate: Callable[[list[float]], Sequence[float]]
) -> list[float | None]:
    """An unscored sample gets None, and `estimate` does not see it."""
    scored = {place: r for place, r in enumerate(rewards) if r is not None and math.isfinite(r)}
    advantages = dict(zip(scored, estimate(list(scored.values())) if scored else (), strict=True))
    return [advantages.get(place) for place in range(len(rewards))]


def leave_one_out(rewards: list[float]) -> list[float]:
    """RLOO compares each sample with the mean of the others in its group."""
    others = max(1, len(rewards) - 1)
    return [offset * len(rewards) / others for offset in centred(rewards)]


def gae(
    rewards: torch.Tensor, values: torch.Tensor, is_last: torch.Tensor, gamma: float, gae_lambda: float
) -> torch.Tensor:
    """Computes generalized advantage estimates. With values of 0 and a lambda of 1, they are the returns.

    All tensors are [N], over trained tokens only, so that a masked token passes on neither reward nor value.
    An episode's tokens are in the order of time, whichever branches they are in.
    """
    not_last = (~is_last).to(rewards.dtype)
    totals = rewards + gamma * not_last * values.roll(-1) - values
    # total[t] += decay[t] * total[t + 1], for all samples at once: each round doubles the reach.
    decay, reach = gamma * gae_lambda * not_last, 1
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
    """Returns DAPO's penalties [S], rising evenly to `overlong_penalty` over the last `overlong_tokens`."""
    ramp = spec.overlong_tokens or max(1, max_new_tokens // 5)
    return spec.overlong_penalty * (lengths.double() - (max_new_tokens - ramp)).clamp(min=0) / ramp


def has_signal(rewards: Iterable[float | None]) -> bool:
    """Says whether a group's raw rewards differ. With penalties, nearly every group would."""
    return len({reward for reward in rewards if reward is not None and math.isfinite(reward)}) > 1

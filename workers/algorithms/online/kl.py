"""Estimates of KL(policy, reference) from one sampled token."""

import torch

from paceline.protocol.config.algorithms.online import Estimator

MAX_LOG_RATIO = 20  # One freak token must not overflow the step.


def kl_estimate(logprob: torch.Tensor, reference_logprob: torch.Tensor, estimator: Estimator) -> torch.Tensor:
    log_ratio = reference_logprob - logprob
    if estimator == "k1":
        return -log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio

"""The `algorithm` section of a job, tagged by `name`."""

from typing import Literal

from pydantic import Field

from protocol.spec import Spec


class GrpoSpec(Spec):
    name: Literal["grpo"] = "grpo"
    """The algorithm."""
    group_size: int = Field(8, ge=2, le=4096)
    """Samples per prompt."""
    scale_rewards: bool = True
    """Divide a group's mean-centred rewards by their sample standard deviation plus 1e-6."""
    kl_coef: float = Field(0.0, ge=0)
    """Weight of the k3 estimate of the KL divergence from the step-0 policy. At 0, no reference starts."""
    entropy_coef: float = Field(0.0, ge=0)
    """Weight of the entropy bonus."""
    clip: float = Field(0.2, gt=0, lt=1)
    """How far a token's probability ratio may move from 1 within a step. It binds from a step's second
    update on, so with `epochs` or `minibatches` above 1."""
    epochs: int = Field(1, ge=1, le=100)
    """Passes over each step's samples."""
    minibatches: int = Field(1, ge=1)
    """Optimizer updates per pass. A group stays within one."""
    importance_cap: float = Field(2.0, ge=1)
    """The largest importance weight of a token that older weights sampled (see `rollout.max_staleness`)."""
    mask_truncated: bool = False
    """Leave samples that reached `rollout.max_new_tokens` out of the loss."""


AlgorithmSpec = GrpoSpec

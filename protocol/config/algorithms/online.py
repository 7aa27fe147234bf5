"""Policy gradients. They differ in an advantage, a loss and their defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from paceline.protocol.config.algorithms.base import Aggregation, Algorithm, ReferenceEvery, Weight
from paceline.protocol.config.functions import OwnFunction

Clip = Annotated[float, Field(gt=0, lt=1)]
ClipHigh = Annotated[float, Field(gt=0, le=1000)]
Estimator = Literal["k1", "k2", "k3"]
KlPlace = Literal["loss", "reward"]
Share = Annotated[float, Field(ge=0, le=1)]
GroupSize = Annotated[int, Field(ge=1, le=4096)]
Minibatches = Annotated[int, Field(ge=1)]
RefillTries = Annotated[int, Field(ge=0, le=100)]


class PolicyGradientSpec(Algorithm):
    group_size: GroupSize = 1
    """Samples per prompt."""
    aggregation: Aggregation = "token"
    """The mean over an update's tokens, the mean of its samples' means, or the sum divided by samples x
    `rollout.max_new_tokens`."""
    kl_coef: Weight = 0.0
    """Weight of the KL divergence from the reference, the step-0 policy. At 0, no reference starts."""
    kl_estimator: Estimator = "k3"
    """With `d` the reference's log-prob minus the policy's: `-d`, `d^2 / 2`, or `exp(d) - d - 1`."""
    kl_in: KlPlace = "loss"
    """Whether it is a term of the loss, or comes off the reward."""
    reference_every: ReferenceEvery = None
    entropy_coef: Weight = 0.0
    """Weight of the entropy bonus."""
    clip: Clip = 0.2
    """How far a probability ratio may fall below 1 within a step. It binds from a step's second update on,
    so with `epochs` or `minibatches` above 1."""
    clip_high: ClipHigh | None = None
    """How far it may rise. Unset, it is `clip`."""
    dual_clip: float | None = Field(None, gt=1)
    """The largest ratio that counts where the advantage is negative."""
    epochs: int = Field(1, ge=1, le=100)
    """Passes over each step's samples."""
    minibatches: Minibatches = 1
    """Optimizer updates per pass. A group stays within one."""
    sampler_correction: Literal["stale", "token", "sequence"] = "stale"
    """Truncated importance sampling: a token's probability at the start of the step over the rollout
    engine's. It applies to stale tokens only, to every token, or as the product over a sequence."""
    importance_cap: float = Field(2.0, ge=1)
    """The largest importance weight, `w`."""
    mask_truncated: bool = False
    """Leave samples that reached `rollout.max_new_tokens` out of the loss. Their rewards stay in their
    group's baseline."""
    overlong_penalty: Weight = 0.0
    """What a sample of `rollout.max_new_tokens` loses in reward."""
    overlong_tokens: int | None = Field(None, ge=1)
    """The penalty grows linearly over this many last tokens. Unset, over the last fifth."""
    loss: OwnFunction | None = None
    """Your own `file.py:function` in place of the clipped objective."""

    @model_validator(mode="before")
    @classmethod
    def _default_to_k3_in_loss(cls, given: Any) -> Any:
        """In the loss, k1's gradient is 0 on average, so it is no default there."""
        is_in_loss = isinstance(given, dict) and given.get("kl_in") == "loss" and "kl_coef" in given
        return {"kl_estimator": "k3"} | given if is_in_loss else given

    @property
    def samples_per_prompt(self) -> int:
        return self.group_size

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0

    @property
    def passes(self) -> tuple[int, int]:
        return self.epochs, self.minibatches

    @property
    def ratio_bounds(self) -> tuple[float, float]:
        return 1 - self.clip, 1 + (self.clip_high or self.clip)

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        clips = ("clip", "clip_high", "dual_clip")
        if self.epochs * self.minibatches == 1:
            self._refuse_idle("until algorithm.epochs or minibatches is above 1", *clips)
        if self.loss:
            self._refuse_idle("on your own algorithm.loss", *clips)
        if self.sampler_correction == "stale" and not has_stale_tokens:
            self._refuse_idle("while rollout.max_staleness is 0", "importance_cap")
        if not self.kl_coef:
            self._refuse_idle("while algorithm.kl_coef is 0", "kl_in", "kl_estimator", "reference_every")
        if has_stale_tokens and self.reference_every:
            raise ValueError(
                "algorithm.reference_every needs rollout.max_staleness: 0, "
                "as samples that run ahead would be scored by the former reference"
            )
        if not self.overlong_penalty:
            self._refuse_idle("while algorithm.overlong_penalty is 0", "overlong_tokens")


class GroupSpec(PolicyGradientSpec):
    """Each sample is judged against the others of its group."""

    group_size: int = Field(8, ge=2, le=4096)
    """Samples per prompt."""
    refill_tries: RefillTries = 0
    """Dynamic sampling. Above 0, groups whose rewards are all equal are left out, and up to this many more
    rollout batches of `prompts_per_step` prompts are generated to replace them."""
    advantage: OwnFunction | None = None
    """Your own `file.py:function` from a group's rewards to its advantages."""

    @property
    def refills(self) -> int:
        return self.refill_tries


class CentredSpec(GroupSpec):
    scale_rewards: bool = True
    """Divide a group's mean-centred rewards by their sample standard deviation plus 1e-6."""

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        super().check_effects(has_stale_tokens=has_stale_tokens)
        if self.advantage:
            self._refuse_idle("on your own algorithm.advantage", "scale_rewards")


class GrpoSpec(CentredSpec):
    name: Literal["grpo"] = "grpo"


class DrGrpoSpec(CentredSpec):
    name: Literal["dr_grpo"] = "dr_grpo"
    scale_rewards: bool = False
    aggregation: Aggregation = "constant"


class MultiUpdateSpec(CentredSpec):
    """These methods differ from GRPO in their ratio, which is 1 in a step's first update.

    Each one's default `minibatches` is its paper's number of updates per batch.
    """

    def for_batch(self, prompts_per_step: int) -> Self:
        given = self.model_fields_set
        if "minibatches" in given:
            return self
        epochs = self.epochs
        if "epochs" not in given:  # A single group cannot be split, so it is trained on twice.
            epochs = 2 if prompts_per_step == 1 else 1
        published = type(self).model_fields["minibatches"].default
        passes = {"epochs": epochs, "minibatches": min(published, prompts_per_step) if epochs == 1 else 1}
        # They stay unset, so that a resume can tell them from the user's own values.
        fitted = self.model_copy(update=passes)
        fitted.model_fields_set.intersection_update(given)
        return fitted


class DapoSpec(MultiUpdateSpec):
    name: Literal["dapo"] = "dapo"
    minibatches: Minibatches = 16
    clip_high: ClipHigh | None = 0.28
    refill_tries: RefillTries = 4
    overlong_penalty: Weight = 1.0


class GspoSpec(MultiUpdateSpec):
    name: Literal["gspo"] = "gspo"
    minibatches: Minibatches = 4
    aggregation: Aggregation = "sequence"
    clip: Clip = 3e-4
    clip_high: ClipHigh | None = 4e-4


class CispoSpec(MultiUpdateSpec):
    name: Literal["cispo"] = "cispo"
    minibatches: Minibatches = 16
    clip: float = Field(1.0, gt=0, le=1)
    clip_high: ClipHigh | None = 4.0

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        self._refuse_idle("in cispo, which bounds every ratio already", "dual_clip")
        super().check_effects(has_stale_tokens=has_stale_tokens)


class RlooSpec(GroupSpec):
    name: Literal["rloo"] = "rloo"
    aggregation: Aggregation = "constant"
    kl_estimator: Estimator = "k1"
    kl_in: KlPlace = "reward"


class ReturnSpec(PolicyGradientSpec):
    """Each token is judged by the rewards that follow it."""

    kl_estimator: Estimator = "k1"
    kl_in: KlPlace = "reward"
    gamma: Share = 1.0
    """The discount per token."""


class ReinforcePlusPlusSpec(ReturnSpec):
    name: Literal["reinforce_pp"] = "reinforce_pp"
    group_baseline: bool = False
    """Take the group's mean off each reward first."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.group_baseline and self.group_size == 1:
            raise ValueError("group_baseline needs a group_size above 1")
        return self


class PpoSpec(ReturnSpec):
    name: Literal["ppo"] = "ppo"
    gae_lambda: Share = 0.95
    """GAE's lambda. At 0, an advantage rests on the next token's value; at 1, on the rewards alone."""
    whiten: bool = True
    """Bring a step's advantages to mean 0 and deviation 1."""
    value_clip: float | None = Field(0.2, gt=0)
    """How far a value may move within a step. Like `clip`, it binds from the second update on. `null` turns
    it off."""
    critic_warmup: int = Field(0, ge=0)
    """First steps in which only the critic trains. The policy's schedule starts after them."""

    def check_effects(self, *, has_stale_tokens: bool) -> None:
        super().check_effects(has_stale_tokens=has_stale_tokens)
        if self.epochs * self.minibatches == 1 and self.value_clip:
            self._refuse_idle("until algorithm.epochs or minibatches is above 1", "value_clip")

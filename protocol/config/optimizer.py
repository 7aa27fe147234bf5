"""The `optimizer` section of a job."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from paceline.protocol.config.spec import Spec

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSpec(Spec):
    lr: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate. The default is ten times this for `sft`, `reward_model` and `distill`, and
    ten times more under `lora`."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay rates of the first and second moments."""
    eps: float = Field(1e-8, gt=0)
    """Added to the root of the second moment."""
    weight_decay: float = Field(0.0, ge=0)
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: float | None = Field(1.0, gt=0)
    """Gradients are scaled down to this norm. `null` turns clipping off."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises linearly to `lr`."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The warm-up as a share of `steps`, rounded up."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    min_lr_ratio: float = Field(0.0, ge=0, le=1)
    """The floor that the rate falls to, as a share of `lr`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("give warmup_steps or warmup_ratio, not both")
        if self.min_lr_ratio and self.schedule == "constant":
            raise ValueError("min_lr_ratio needs a linear or cosine schedule")
        return self


class CriticOptimizerSpec(OptimizerSpec):
    lr: float = Field(1e-5, ge=0)
    """AdamW's peak learning rate."""

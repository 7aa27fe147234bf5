"""The sections of a job that say how it is run: checkpoints, timeouts, recovery, logging and pools."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticKnownError

from paceline.protocol.config.engines import (
    Precision,
)
from paceline.protocol.config.evaluation import Figure
from paceline.protocol.config.spec import Spec, Text


class CheckpointSpec(Spec):
    every: int = Field(50, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    minutes: float | None = Field(30, gt=0, le=1e6)
    """Also save after the first step that ends this long after the last save. `null` turns that off."""
    keep: Annotated[int, Field(ge=1)] | Literal["all"] = 2
    """How many of the newest to keep, or `all`."""
    best: Figure | None = None
    """Also save and keep the evaluated step with the highest `reward_mean`, `rewards/NAME`, `accuracy`,
    `pass@K` or `reward_margin`, or with the lowest `loss`, `nll` or `divergence`."""
    background: bool = True
    """Write while training goes on. Each rank keeps a copy of its state in host memory, if that has room."""
    url: Annotated[str, Field(max_length=1024, pattern=r"^[a-z][a-z0-9]*://[^\x00@?#*\[]+$")] | None = None
    """Also copy each to this fsspec URL, such as `s3://bucket/run`. A job without a checkpoint of its own
    resumes from there."""
    export_precision: Literal["auto", Precision] = "auto"
    """The exported model's weights. `auto` takes `precision`, which gives the very policy that sampled."""

    @field_validator("keep", mode="wrap")
    @classmethod
    def _word_keep(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(given)
        except ValidationError:
            if given is None:  # An override of `null` restores the default.
                raise PydanticKnownError("int_type") from None
            raise ValueError(f"use a number from 1, or all, not {given!r:.80}") from None


class TimeoutSpec(Spec):
    start: float = Field(1800, gt=0, le=1e6)
    """Seconds to wait for resources, and for each actor to load its model."""
    call: float = Field(3600, gt=0, le=1e6)
    """Seconds to wait for any later call to an actor. A hang costs this long, so set it to a few times your
    slowest phase."""

    @property
    def collective(self) -> float:
        """Process groups time out after the actor calls do, because those give better messages."""
        return 2 * max(self.start, self.call)


class RecoverySpec(Spec):
    restarts: int = Field(3, ge=0, le=1000)
    """How often the roles, or one replica, may start again before the job reaches a new step."""
    backoff_seconds: float = Field(5, ge=0, le=300)
    """The first restart is at once; the next wait 1, 3, 7 and so on times this, up to 300 seconds."""


class LoggingSpec(Spec):
    tensorboard: bool = False
    """Also write the metrics to `tensorboard/` in the run folder."""
    wandb: bool = False
    """Also send them to Weights & Biases, under the job's id. The key comes from `WANDB_API_KEY` or
    `wandb login` on the controller's node. Steps that run again after a fault show twice there."""
    wandb_project: str = Field("paceline", pattern=r"^[\w .+-]{1,128}$")
    """The project that the run is filed under."""
    wandb_entity: Text | None = None
    """Unset, the key's default team."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.wandb and (self.wandb_entity or self.wandb_project != "paceline"):
            raise ValueError("wandb_project and wandb_entity have no effect without wandb: true")
        return self


class PoolSpec(Spec):
    trainer: Text | None = None
    """A custom Ray resource that marks the nodes for the trainer and the other engines."""
    rollout: Text | None = None
    """A custom Ray resource that marks the nodes for the rollout engines."""
    episodes: Text | None = None
    """A custom Ray resource that marks the nodes for agents, tools and environments. Rewards run on one."""

    @property
    def are_apart(self) -> bool:
        return self.rollout not in (None, self.trainer)

    @field_validator("trainer", "rollout", "episodes")
    @classmethod
    def _refuse_built_in(cls, name: str | None) -> str | None:
        if name in ("CPU", "GPU", "memory", "object_store_memory", "bundle"):
            raise ValueError(f"'{name}' is Ray's own resource; name one that `ray start --resources` gives")
        return name

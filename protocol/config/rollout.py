"""The `rollout` and `sync` sections of a job."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    model_validator,
)

from paceline.protocol.config.functions import OwnFunction
from paceline.protocol.config.spec import Options, Spec, Text, as_list
from paceline.protocol.config.vllm import VllmSpec

MAX_REPLICAS = 1024
RolloutEngineName = Literal["vllm", "transformers"]
Transport = Literal["nccl", "ipc", "gloo"]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
# Peers' recipes spell out these values, which truncate nothing.
_UNTRUNCATED = {"top_k": ("-1", "0"), "min_p": ("0", "0.0")}
MAX_TOP_K = 1024


class AgentSpec(Spec):
    function: OwnFunction | None = None
    """A `file.py:function`, plain or async. `agent: file.py:function` is short for this."""
    command: list[Text] | None = Field(None, min_length=1, max_length=256)
    """A program and its arguments. No shell reads them. A word that begins with `./` or `../` is a path from
    the job file's folder."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.function is None) == (self.command is None):
            raise ValueError("write it as file.py:function, or as {command: [program, argument, ...]}")
        return self

    @property
    def name(self) -> str:
        """It leaves out folders, and arguments that may hold a key."""
        return Path(self.function or (self.command or [""])[0]).name


class RolloutSpec(Spec):
    engine: Literal["auto", RolloutEngineName] = "auto"
    """`auto` takes vLLM on a GPU where it is installed, and transformers otherwise."""
    replicas: int = Field(1, ge=1, le=MAX_REPLICAS)
    """Data-parallel copies of the rollout engine. On GPUs, it is derived from `gpus` unless you set it."""
    tensor: int = Field(1, ge=1, le=64)
    """Tensor-parallel ranks of each vLLM replica. It is derived as `replicas` is."""
    max_new_tokens: int = Field(512, ge=1)
    """The longest completion. In an episode, all turns and observations together."""
    temperature: float = Field(1.0, ge=0.01, le=2)
    """Rollout engine, trainer and reference all divide their logits by it. The bounds are vLLM's."""
    top_k: int | None = Field(None, ge=2, le=MAX_TOP_K)
    """Draw only from this many of the likeliest tokens. -1 and 0 mean all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw only from the likeliest tokens whose probabilities reach this, among the top 1,024 or `top_k`."""
    routing_replay: bool | None = None
    """Train with [the experts that sampled](models.md#routing-replay). Unset, it is on wherever it can be."""
    stop: Annotated[list[StopString], BeforeValidator(as_list)] = Field(default_factory=list, max_length=16)
    """Strings that end a sample, or an episode's turn, as a stop token does. The sample keeps the string."""
    max_staleness: int = Field(0, ge=0, le=64)
    """How many steps older than the trained weights a token may be. Above 0, rollout overlaps training."""
    cache_gib: float | None = Field(None, gt=0)
    """vLLM's KV cache per rank. Unset, it is derived from the model and the GPU's memory."""
    vllm: VllmSpec = VllmSpec()
    tools: Annotated[list[OwnFunction], BeforeValidator(as_list)] = Field(
        default_factory=list, max_length=128
    )
    """Typed functions that the model may call, each named as `file.py:function`."""
    environment: OwnFunction | None = None
    """A `file.py:Class` with `reset`, and either `step` or methods that serve as tools."""
    agent: AgentSpec | None = None
    """A `file.py:function` or a `{command: [...]}` that plays each episode through an OpenAI API."""
    options: Options = Field(default_factory=dict)
    """Keyword arguments for the agent, the environment's constructor, and the tools that name them."""
    max_turns: int = Field(8, ge=1, le=1000)
    """The model's turns in one episode. Each reply to an agent is one."""
    max_turn_tokens: int | None = Field(None, ge=1)
    """The longest turn of the model's. Unset, one may take all that is left of `max_new_tokens`."""
    max_episodes: int = Field(256, ge=1, le=10**5)
    """Episodes in flight at once. The others wait, oldest first."""
    max_observation_tokens: int = Field(512, ge=1)
    """A longer tool result or observation is truncated, and marked so."""
    call_seconds: float = Field(30, gt=0, le=1e5)
    """For one call of a tool or of the environment."""
    episode_seconds: float = Field(600, gt=0, le=1e6)
    """Once its tools and environment have taken this long, an episode's next turn is its last. An agent is
    stopped after this long, not counting its waits for the model."""
    episode_memory_gib: float = Field(4, gt=0, le=1e5)
    """Memory of one episode's process with all that it starts, beyond what loading your code takes."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def kept_tokens(self) -> int:
        """This bounds each token's sampling mask. It is 0 where tokens are drawn from all."""
        return self.top_k or (MAX_TOP_K if self.top_p < 1 else 0)

    @property
    def rewards_itself(self) -> bool:
        return bool(self.environment or self.agent)

    @model_validator(mode="before")
    @classmethod
    def _drop_untruncated(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            key: value
            for key, value in given.items()
            if key not in _UNTRUNCATED or (value is not None and str(value) not in _UNTRUNCATED[key])
        }

    @model_validator(mode="after")
    def _check_episodes(self) -> Self:
        changed = self.model_dump(exclude_defaults=True)
        for key in (
            "max_turns",
            "max_turn_tokens",
            "max_episodes",
            "episode_seconds",
            "episode_memory_gib",
            "options",
        ):
            if key in changed and not self.has_episodes:
                raise ValueError(f"{key} has no effect without tools, an environment or an agent")
        for key in ("max_observation_tokens", "call_seconds"):
            if key in changed and not (self.tools or self.environment):
                raise ValueError(f"{key} has no effect without tools or an environment")
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent runs its own loop, so it takes neither 'tools' nor an 'environment'")
        if self.agent and self.agent.command and self.options:
            raise ValueError("options have no effect on a command; add arguments to it")
        most, default = self.max_observation_tokens, type(self).model_fields["max_observation_tokens"].default
        if most != default and most >= self.max_new_tokens:
            raise ValueError("max_observation_tokens has no effect unless it is below max_new_tokens")
        if (self.max_turn_tokens or 0) >= self.max_new_tokens:
            raise ValueError("max_turn_tokens has no effect unless it is below max_new_tokens")
        return self

    @property
    def needs_vllm(self) -> bool:
        return (
            self.engine == "vllm" or self.tensor > 1 or self.cache_gib is not None or self.vllm != VllmSpec()
        )

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in _UNTRUNCATED:
            return (
                f"'{key}' is not allowed, except as {_UNTRUNCATED[key][0]}: samples would come from another "
                "distribution than the one that the trainer scores, which biases the gradient; "
                "use 'top_p' or 'top_k' instead"
            )
        return super().explain_unknown(key)


class SyncSpec(Spec):
    transport: Literal["auto", Transport] = "auto"
    """`auto` takes NCCL between GPUs, CUDA IPC on shared ones and gloo on the CPU. There, `ipc` is shared
    memory, and needs room for two buckets in `/dev/shm`."""
    bucket_mib: float = Field(256, gt=0, le=8192)
    """Weights travel in buckets of this size, or of the largest tensor's. Each side holds two."""

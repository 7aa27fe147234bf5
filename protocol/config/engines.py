"""The `trainer`, `reference`, `critic`, `reward_model` and `lora` sections of a job."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from paceline.protocol.config.optimizer import CriticOptimizerSpec
from paceline.protocol.config.spec import Spec, Text, as_list

Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
MAX_RANKS = 4096
Checkpointing = Literal["none", "selective", "full"]
Offload = Literal["none", "optimizer", "all"]
ModuleNames = Annotated[list[Text], BeforeValidator(as_list)]


class ParallelSpec(Spec):
    fsdp: int = Field(1, ge=1)
    """Data-parallel ranks that shard parameters, gradients and optimizer state."""
    replicate: int = Field(1, ge=1)
    """Data-parallel copies of the sharded model (HSDP)."""
    tensor: int = Field(1, ge=1)
    """Tensor-parallel ranks. They split each layer's matrices, the vocabulary and the sequence."""
    context: int = Field(1, ge=1)
    """Context-parallel ranks, which split each packed sequence. They shard parameters as `fsdp` ranks do."""
    pipeline: int = Field(1, ge=1)
    """Pipeline stages, each with consecutive layers."""
    expert: int = Field(1, ge=1)
    """Expert-parallel ranks. They are taken from `fsdp` x `context` x `tensor`; where those are too few,
    `fsdp` grows."""

    @property
    def shards(self) -> int:
        """The FSDP degree is raised to what expert parallelism needs."""
        return max(self.fsdp, self.expert // (self.context * self.tensor))

    @property
    def data_ranks(self) -> int:
        return self.replicate * self.shards

    @property
    def ranks(self) -> int:
        return self.data_ranks * self.context * self.tensor * self.pipeline

    @property
    def expert_ranks(self) -> int:
        """Tensor-parallel ranks hold whole experts too: an expert's matrices are too small to split well."""
        return math.lcm(self.expert, self.tensor)

    def describe(self) -> str:
        return " x ".join(f"{axis} {degree}" for axis, degree in self if degree > 1) or "one rank"

    @model_validator(mode="after")
    def _check(self) -> Self:
        pool = self.fsdp * self.context * self.tensor
        if pool % self.expert and self.expert % pool:
            raise ValueError(
                f"expert: {self.expert} must divide fsdp x context x tensor = {pool}, or be a multiple of it"
            )
        if self.ranks > MAX_RANKS:
            raise ValueError(f"{self.describe()} makes {self.ranks:,} ranks; the limit is {MAX_RANKS:,}")
        return self


class EngineSpec(Spec):
    parallel: ParallelSpec = ParallelSpec()
    token_budget: int | None = Field(None, ge=2)
    """The most tokens in one micro-batch. It changes speed and memory, never the result. Unset, it is
    derived from the model and the GPU's memory."""
    share_prompts: bool = True
    """Compute a group's prompt once per micro-batch, not once per sample."""
    compile: bool | None = None
    """Run each block through torch.compile, and without `parallel.tensor` a student's divergence too. Unset,
    it is on for torchtitan's models on a GPU."""
    kernels: Literal["auto", "torch"] = "auto"
    """`auto` takes Paceline's Triton attention and head, and Liger's layers, on a GPU; `torch` takes plain
    PyTorch."""
    cpu_offload: bool = False
    """Keep parameters, gradients and optimizer state in host memory. Each block moves to the GPU to run."""


class LearnerSpec(EngineSpec):
    activation_checkpointing: Literal["auto", Checkpointing] = "auto"
    """What the backward pass recomputes: `selective` keeps matrix products and attention, `full` only
    each block's input. `auto` takes `selective` for compiled blocks, and `full` where memory needs it."""
    reshard_after_forward: bool | None = None
    """Whether FSDP frees a block's gathered weights until the backward pass. Unset, it does, except in a
    pipeline."""

    @model_validator(mode="after")
    def _check_resharding(self) -> Self:
        is_sharded = self.parallel.shards * self.parallel.context > 1 or self.cpu_offload
        if self.reshard_after_forward is not None and not is_sharded:
            raise ValueError("reshard_after_forward has no effect until parallel.fsdp is above 1")
        return self


class TrainerSpec(LearnerSpec):
    idle_offload: Literal["auto", Offload] = "auto"
    """What moves to host memory while a colocated rollout engine generates. `auto` moves the least needed."""
    profile_step: int | None = Field(None, ge=1)
    """Write a profiler trace of this step's update to `traces/` in the run folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cpu_offload and self.idle_offload not in ("auto", "none"):
            raise ValueError(f"idle_offload: {self.idle_offload} has nothing to move while cpu_offload is on")
        return self


class LoraSpec(Spec):
    rank: int | None = Field(None, ge=1, le=4096)
    """The rank of each adapter. Unset, it is 16."""
    alpha: float | None = Field(None, gt=0)
    """An update is scaled by `alpha / rank`. Unset, it is twice the rank."""
    rslora: bool | None = None
    """Scale by `alpha / sqrt(rank)` instead."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """On the adapters' inputs, in training passes. Unset, it is 0, or in an offline job the starting
    adapter's."""
    targets: ModuleNames | None = Field(None, min_length=1)
    """Linear layers to adapt, by the end of their Hugging Face names, or `experts` for the routed experts.
    Unset, it is `all-linear`: all linear layers in the blocks."""
    train_in_full: ModuleNames | None = None
    """Modules whose own weights are trained (PEFT's `modules_to_save`), named as `targets` are."""
    adapter: Text | None = None
    """A PEFT adapter to start from: a folder or a Hub id. Unset keys then take its values; `rank`,
    `alpha`, `rslora` and `targets` may not differ from them."""


class CriticSpec(LearnerSpec):
    model: Text | None = None
    """A language model or a reward model to start from, with the policy's tokenizer. Unset, the job's. A
    language model gets a new scalar head."""
    lora: LoraSpec | None = None
    """The keys of `lora`. The scalar head is always trained in full."""
    optimizer: CriticOptimizerSpec = Field(CriticOptimizerSpec(), validate_default=True)
    """The keys of `optimizer`, with a rate of 1e-5, or 1e-4 under the critic's `lora`. The policy's values do
    not carry over."""

    @field_validator("optimizer")
    @classmethod
    def _fill_rate(cls, optimizer: CriticOptimizerSpec, info: ValidationInfo) -> CriticOptimizerSpec:
        if "lr" in optimizer.model_fields_set or info.data.get("lora") is None:
            return optimizer
        return optimizer.model_copy(update={"lr": 1e-4})

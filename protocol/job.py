"""The job spec: everything that a user can say about a run."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from protocol.algorithms import AlgorithmSpec, GrpoSpec
from protocol.engines import EngineSpec, LoraSpec, TrainerSpec
from protocol.engines import ParallelSpec as ParallelSpec
from protocol.spec import Spec, Text, as_list

BUILTIN_DATA = "builtin:"
Beta = Annotated[float, Field(ge=0, lt=1)]
Device = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16"]
SamplerName = Literal["vllm", "transformers"]
Transport = Literal["nccl", "ipc", "gloo"]


Sources = Annotated[list[Text], BeforeValidator(as_list)]


class DataSpec(Spec):
    train: Sources = Field(min_length=1)
    """JSONL or parquet files, globs, or a built-in task such as `builtin:ages/train`."""
    eval: Sources = Field(default_factory=list)
    """Held-out rows, in the same forms."""
    chat: bool = False
    """Send a text prompt through the chat template, as one user turn. Conversations always go through it."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt. Unset, it is what the model's context leaves beside `rollout.max_new_tokens`."""
    overlong: Literal["refuse", "drop"] = "refuse"
    """What to do with a longer prompt. Dropped rows are counted. No prompt is ever cut."""


class RewardSpec(Spec):
    name: Text
    """A built-in reward, or `file.py:function`."""
    weight: float = 1.0
    """Its share of the summed reward."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class OptimizerSpec(Spec):
    lr: float = Field(1e-6, ge=0)
    """AdamW's peak learning rate."""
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
    """The same, as a share of `steps`, rounded up."""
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


class RolloutSpec(Spec):
    engine: Literal["auto", SamplerName] = "auto"
    """`auto` takes vLLM on a GPU where it is installed, and transformers otherwise."""
    replicas: int = Field(1, ge=1, le=1024)
    """Copies of the sampler."""
    tensor: int = Field(1, ge=1, le=64)
    """Tensor-parallel ranks of each vLLM replica."""
    max_new_tokens: int = Field(512, ge=1)
    """The longest completion."""
    temperature: float = Field(1.0, ge=0.01, le=2)
    """Sampler, trainer and reference all divide their logits by it. From 0.01 to 2, as in vLLM."""
    max_staleness: int = Field(0, ge=0, le=64)
    """How many steps older than the trained weights a token may be. Above 0, sampling overlaps training."""
    cache_gib: float | None = Field(None, gt=0)
    """vLLM's key-value cache per rank. Unset, it is derived from the model and the card."""

    @property
    def needs_vllm(self) -> bool:
        return self.engine == "vllm" or self.tensor > 1 or self.cache_gib is not None

    @classmethod
    def explain_unknown(cls, key: str) -> str:
        if key in ("top_k", "top_p", "min_p"):
            return (
                f"'{key}' is not allowed: samples would come from another distribution than the one "
                "that the trainer scores, which biases the gradient; lower 'temperature' instead"
            )
        return super().explain_unknown(key)


class SyncSpec(Spec):
    transport: Literal["auto", Transport] = "auto"
    """`auto` takes NCCL between GPUs, CUDA IPC on shared ones and gloo on the CPU. There, `ipc` is shared
    memory, and needs room for two buckets in `/dev/shm`."""
    bucket_mib: float = Field(256, gt=0, le=8192)
    """Weights travel in buckets of this size, or of the largest tensor's. Each side holds two."""


class EvalSpec(Spec):
    every: int = Field(20, ge=1)
    """Steps between evaluations on `data.eval`. One also runs before the first step and after the last."""
    prompts: int | None = Field(None, ge=1)
    """Use only this many held-out rows, from the top."""


class CheckpointSpec(Spec):
    every: int = Field(50, ge=1)
    """Steps between checkpoints. The last step is always saved."""
    keep: int = Field(2, ge=1)
    """How many of the newest to keep."""
    export_precision: Literal["auto", Precision] = "auto"
    """The exported model's weights. `auto` takes `precision`, which gives the very policy that sampled."""


class TimeoutSpec(Spec):
    start: float = Field(1800, gt=0, le=1e6)
    """Seconds to wait for resources, and for each actor to load its model."""
    call: float = Field(3600, gt=0, le=1e6)
    """Seconds to wait for any later call to an actor."""

    @property
    def collective(self) -> float:
        """For process groups: longer than the calls' deadlines, whose messages say more."""
        return 2 * max(self.start, self.call)


class JobSpec(Spec):
    name: str = Field("job", pattern=r"^\w[\w .+-]{0,99}$")
    """A label for the run. In a job file it defaults to the file's name."""
    model: Text
    """A Hugging Face Hub id or a folder, with safetensors weights."""
    data: DataSpec
    reward: Annotated[list[RewardSpec], BeforeValidator(as_list)] = Field(min_length=1, max_length=64)
    """`numeric`, `exact`, `file.py:function`, or a list of `{name, weight}`."""
    algorithm: AlgorithmSpec = GrpoSpec()
    steps: int | None = Field(None, ge=1, le=10**9)
    """Steps to train. Unset, enough for one pass over the rows."""
    prompts_per_step: int = Field(8, ge=1, le=10**6)
    """Rows per step."""
    optimizer: OptimizerSpec = OptimizerSpec()
    rollout: RolloutSpec = RolloutSpec()
    trainer: TrainerSpec = TrainerSpec()
    reference: EngineSpec = EngineSpec()
    lora: LoraSpec | None = None
    device: Literal["auto", Device] = "auto"
    """`auto` takes GPUs where the cluster has any."""
    precision: Literal["auto", Precision] = "auto"
    """What every role computes in. `auto` is bfloat16 on a GPU and float32 on the CPU. The trainer's
    master weights are float32 either way."""
    placement: Literal["auto", "colocated", "separate"] = "auto"
    """Whether roles share GPUs. `auto` separates them if sampling overlaps training and GPUs suffice."""
    sync: SyncSpec = SyncSpec()
    eval: EvalSpec = EvalSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    timeouts: TimeoutSpec = TimeoutSpec()
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the order of rows and every sample."""
    deterministic: bool = False
    """Give bit-identical runs. It needs the transformers sampler and `rollout.max_staleness: 0`."""
    output: Text | None = None
    """The run folder. Unset, it is `runs/NAME`."""

    @property
    def needs_reference(self) -> bool:
        return self.algorithm.kl_coef > 0

    @property
    def reference_ranks(self) -> int:
        """Under LoRA, the trainer's ranks serve as the reference."""
        return self.reference.parallel.ranks if self.needs_reference and not self.lora else 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.algorithm.minibatches > self.prompts_per_step:
            raise ValueError("algorithm.minibatches cannot exceed prompts_per_step")
        if self.deterministic and (self.rollout.engine == "vllm" or self.rollout.max_staleness):
            raise ValueError("deterministic needs the transformers sampler and rollout.max_staleness: 0")
        if self.rollout.needs_vllm and (self.rollout.engine == "transformers" or self.deterministic):
            raise ValueError("rollout.tensor and rollout.cache_gib need vLLM as the sampler")
        algorithm, usual = self.algorithm, GrpoSpec()
        if algorithm.clip != usual.clip and algorithm.epochs * algorithm.minibatches == 1:
            raise ValueError("algorithm.clip has no effect until algorithm.epochs or minibatches is above 1")
        if algorithm.importance_cap != usual.importance_cap and not self.rollout.max_staleness:
            raise ValueError("algorithm.importance_cap has no effect while rollout.max_staleness is 0")
        unusable = {
            "ipc": self.placement == "separate",
            "nccl": self.device == "cpu",
            "gloo": self.device == "cuda",
        }
        if unusable.get(transport := self.sync.transport):
            roles = "separate roles" if transport == "ipc" else f"roles on {self.device}"
            raise ValueError(f"sync.transport: {transport} cannot link {roles}")
        if self.eval != EvalSpec() and not self.data.eval:
            raise ValueError("'eval' is set, but data.eval names no held-out rows")
        if self.reference != EngineSpec() and not self.needs_reference:
            raise ValueError("'reference' is set, but no reference runs while algorithm.kl_coef is 0")
        if self.reference != EngineSpec() and self.lora:
            raise ValueError("'reference' is set, but under LoRA the trainer's own ranks are the reference")
        if (offload := self.trainer.offload) in ("optimizer", "all") and self.rollout.max_staleness:
            raise ValueError(
                f"trainer.offload: {offload} needs roles that take turns: rollout.max_staleness: 0"
            )
        if offload == "all" and self.lora and self.needs_reference:
            raise ValueError("trainer.offload: all would remove the weights that serve as LoRA's reference")
        return self

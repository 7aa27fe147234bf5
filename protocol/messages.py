"""The controller and its actors exchange these messages. Tensors travel beside them, as batches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, InstanceOf, SkipValidation, TypeAdapter

from paceline.protocol.config.algorithms import AlgorithmSpec
from paceline.protocol.config.engines import Checkpointing, Device, ParallelSpec, Precision
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.config.rewards import RewardSpec, ScoringSpec
from paceline.protocol.config.rollout import RolloutEngineName, Transport
from paceline.protocol.config.vllm import VllmSpec
from paceline.protocol.visuals import Kind, Visual

BAN = -100.0  # the strongest bias that vLLM puts on a logit


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


# Starting actors


class Hardware(Message):
    gpu_ids: list[str]
    gpu_bytes: int  # free on the fullest of them
    host_bytes: int
    gpu_name: str  # of the oldest, as is this:
    capability: tuple[int, int]
    driver_cuda: tuple[int, int]  # the newest version that the driver supports


class Address(Message):
    host: str
    port: int


class FileDigest(Message):
    digest: str  # XXH3-128
    stamp: str  # While a file has this size, inode and times, it need not be read again.


class ModelSource(Message):
    name: str  # a folder or a Hub id
    revision: str | None = None  # the Hub commit, so that every node and every resume reads the same weights
    files: dict[str, FileDigest] = {}  # as the job found them; every load checks them
    overrides: dict[str, Any] = {}  # of keys in its config.json


class Rendezvous(Message):
    address: Address
    device: Device
    rank: int
    ranks: int
    timeout: float


class LoraSetup(Message):
    """This is the job's `lora` section, resolved against the model and any starting adapter."""

    rank: int
    alpha: float
    rslora: bool = False
    dropout: float = 0.0
    targets: list[str]  # whole Hugging Face names of linear layers
    train_in_full: list[str] = []  # whole names of modules
    adapter: ModelSource | None = None

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.rslora else self.rank)


class DistillationSetup(Message):
    """A teacher and its student agree on these settings."""

    vocabulary: int  # the logits that teacher and student both have
    temperature: float
    top_k: int | None = None
    folder: Path | None = None  # through which the teacher's outputs pass, if the two are apart


class EngineSetup(Message):
    model: ModelSource
    parallel: ParallelSpec = ParallelSpec()
    device: Device
    precision: Precision
    token_budget: int
    stretches_budget: bool = False  # for a longer sample, as another tokenizer may make
    temperature: float = 1.0
    share_prompts: bool = True
    compile: bool = False
    kernels: Literal["triton", "torch"] = "torch"
    checkpointing: Checkpointing = "none"
    cpu_offload: bool = False
    reshard_after_forward: bool | None = None
    lora: LoraSetup | None = None
    scalar_head: bool = False
    distillation: DistillationSetup | None = None
    trains_vision_encoder: bool = True
    banned_ids: list[int] = []  # as the rollout engine has them
    replays_routes: bool = False  # of a batch that has them
    seed: int = 0
    deterministic: bool = False


class TrainerSetup(Message):
    engine: EngineSetup
    algorithm: AlgorithmSpec
    optimizer: OptimizerSpec
    max_new_tokens: int = 1  # the constant of `aggregation: constant`
    offloads_optimizer: bool = False


class RolloutSetup(Message):
    model: ModelSource
    engine: RolloutEngineName
    device: Device
    precision: Precision
    tensor: int = 1
    max_length: int  # prompt and completion together
    max_sequences: int  # sampled at once
    cache_bytes: int
    can_sleep: bool = False
    pauses: bool = False  # while the trainer works
    stop_ids: list[int]
    stop_strings: list[str] = []  # A sample ends, untruncated, with the token that completes one.
    banned_ids: list[int] = []  # their logits are lowered by `BAN`
    largest_visual: int = 0  # in placeholders
    returns_sampling_masks: bool = False  # Then every request that is not greedy has a `top_k`.
    returns_routes: bool = False  # to requests that want them
    vllm: VllmSpec = VllmSpec()


class RewardSetup(Message):
    rewards: list[RewardSpec]
    scoring: ScoringSpec = ScoringSpec()
    steps: int = 1
    max_new_tokens: int | None = None
    has_environment: bool = False
    start_seconds: float = 1800  # for a process to load the rewards


# Sampling and scoring


class GroupRequest(Message):
    key: int  # comes back with the group's samples
    prompt_ids: SkipValidation[Sequence[int]]  # A turn's are an `array`, which is copied and pickled at once.
    seeds: list[int]  # one per sample
    visuals: list[InstanceOf[Visual]] = []
    max_new_tokens: int | None = None  # if fewer than the request's
    stop: tuple[str, ...] = ()  # beside the job's stop strings
    routes_from: int = 0  # The caller has the routes of this many of the prompt's tokens.


class Sampling(Message):
    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # Above 0, each token comes with its sampling mask, which the trainer needs.
    wants_routes: bool = False  # for routing replay, if the job has it
    priority: int = 0  # vLLM runs the lowest first: evaluations, and then the oldest rollout batch.

    def request(self, groups: list[GroupRequest]) -> "SampleRequest":
        return SampleRequest(groups=groups, **dict(self))


class SampleRequest(Sampling):
    groups: list[GroupRequest]
    are_turns: bool = False  # Episodes send many small requests, which an engine should batch together.


class Media(NamedTuple):
    """A row names an image or a video in this form."""

    kind: Kind
    sources: tuple[str | bytes, ...]  # one file, or each frame's: a path, a URI or its content
    folder: str  # that relative paths lie in
    is_frames: bool = False
    fps: float | None = None  # of those frames


class Row(Message):
    """This is one row of a user's data."""

    prompt: str | list[dict[str, Any]]
    answer: str | None = None
    columns: dict[str, Any] = {}  # all the others
    as_written: dict[str, Any] = {}  # `question`, and an `answer` that was no text
    chat: bool = False  # A text prompt is sent as a user's turn.

    @property
    def is_raw_text(self) -> bool:
        return isinstance(self.prompt, str) and not self.chat

    def column(self, name: str) -> Any:
        """`extra_info.level` reaches into a column. The result is None if there is no such value."""
        value: Any = {"answer": self.answer} | self.columns
        for key in [name] if name in value else name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def column_names(self) -> list[str]:
        nested = (
            f"{name}.{key}"
            for name, value in self.columns.items()
            if isinstance(value, dict)
            for key in value
        )
        return ["answer", *self.columns, *nested]


class RewardRequest(Message):
    row: Row
    completions: list[str]
    completion_ids: list[list[int]]
    truncated: list[bool]
    # The answer part of each parsed reply; None where its reasoning never closed.
    answers: list[str | None] | None = None
    turns: list[list[dict[str, Any]]] | None = None  # all after the prompt, where episodes have several
    attributes: list[dict[str, Any] | None] | None = None  # of each episode's environment
    step: int = 0  # steps done by the weights that sampled


class Reward(Message):
    total: float | None  # None: unscored
    parts: dict[str, float | None]
    error: str | None = None
    is_at_fault: bool = False  # The sample made a weighted part raise, crash or pass a limit.
    partial_total: float = 0.0  # of the parts that gave a number
    abstains: bool = False  # Every part gave None, and none failed.
    unparsed: bool = False  # A built-in reward found no answer in the completion.
    traceback: str | None = None  # of `error`


# Training


class TrainRequest(Message):
    step: int
    lr: float
    trace_folder: Path | None = None


class TrainResult(Message):
    loss: float | None  # None, like the norm, where it was not finite or nothing was trained
    grad_norm: float | None
    updates: int  # that were applied
    skipped: Literal["no_tokens", "non_finite_gradient", "critic_warmup"] | None
    loss_metrics: dict[str, float]
    tokens_computed: int
    seconds: float
    mfu: float | None
    peak_memory_gib: float
    shrunk_budget: int | None = None  # the token budget, if running out of memory lowered it in this step


class WeightedMean(NamedTuple):
    """A mean in this form can be joined with others."""

    total: float
    weight: float


class EvalResult(Message):
    loss: WeightedMean
    loss_metrics: dict[str, WeightedMean]


# Weight sync


class TensorSpec(Message):
    name: str  # as in the Hugging Face checkpoint
    shape: tuple[int, ...]
    keeps_float32: bool = False  # whatever the transfer's precision


class WeightManifest(Message):
    """A manifest lists the tensors that a rollout engine receives, in their order."""

    tensors: list[TensorSpec]
    precision: Precision
    bucket_bytes: int
    probe_ids: list[int]


class UpdateGroupSetup(WeightManifest):
    """The trainer and its receivers agree on this before any weights move."""

    address: Address
    transport: Transport
    receivers: int  # tensor-parallel ranks of all replicas
    timeout: float


class FolderWeights(WeightManifest):
    """A rollout engine reads these weights from a model folder, without a trainer."""

    folder: Path


class SyncOffer(Message):
    address: Address
    tensors: list[TensorSpec]


class JoinSync(Message):
    source: UpdateGroupSetup | FolderWeights
    first_receiver: int  # the number of this replica's first rank among all receivers


class WeightUpdate(Message):
    version: int
    wake_cache: bool = True  # If not, a sleeping engine wakes its KV cache only when asked to verify.


class ShardChecksum(Message):
    name: str
    offset: tuple[int, int]  # of the shard's first row and column in the whole tensor
    value: int
    in_bfloat16: bool = False


SHARD_CHECKSUMS = TypeAdapter(list[ShardChecksum])  # vLLM's RPC carries them as JSON.


class WideChecksum(NamedTuple):
    """A tensor wider than the transfer's precision has two, as a rollout engine may keep or round it."""

    exact: int
    rounded: int


Checksum = int | WideChecksum  # of one whole tensor


class ExpectedWeights(Message):
    """Each replica's live model must match this account of one version."""

    version: int
    checksums: dict[str, Checksum]
    probe_logprobs: list[float]  # empty for a model folder, which has no trainer to score the probe
    probe_noise: float | None = None  # how far rounding alone moves them, where it can flip a token's experts


class Verification(Message):
    tensors: int
    probe_gap: float
    decoding: str | None = None  # how vLLM decodes, and why if not in bursts


# Storage


class StateRequest(Message):
    folder: Path


class UploadRequest(Message):
    folder: Path  # one role's part of a checkpoint
    url: str
    target: str  # the folder's path below the URL


class ExportRequest(Message):
    folder: Path
    precision: Precision
    adapter_folder: Path | None = None


# The inbox


CommandKind = Literal["checkpoint", "pause", "resume", "cancel", "force_cancel", "scale"]


class Command(Message):
    kind: CommandKind  # `force_cancel` cancels in the middle of a step, without saving.
    replicas: int | None = None  # for `scale`

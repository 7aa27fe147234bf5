"""What a run folder stores. Readers ignore keys that they do not know, so adding one needs no new format."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from paceline.protocol.config.engines import Precision
from paceline.protocol.config.job import Device
from paceline.protocol.messages import ModelSource

FORMAT_VERSION = 2
JobState = Literal[
    "queued", "starting", "running", "paused", "recovering", "succeeded", "failed", "cancelled"
]
EventKind = Literal[
    "layout", "started", "started_over", "resumed", "checkpoint", "upload", "paused", "unpaused", "scale",
    "replica_ready", "recovered", "succeeded", "failed", "cancelled",
    "plan", "waiting", "unpacked", "changed_setting", "damaged_checkpoint", "fetched", "upload_failed",
    "logging", "skipped_update", "repeated_skips", "truncation", "entropy_collapse", "growing_gap",
    "no_signal", "reward_error", "logprob_gap", "out_of_memory", "replica_lost", "recovering", "revived",
    "decoding", "stopping", "save_failed", "kept_export",
    "role_lost", "role_ready", "tool_failures",
]  # fmt: skip
# What a change decides: what is learnt, how it is trained, what it is measured on, or how the job is run.
Effect = Literal["objective", "training", "evaluation", "operation"]
FINAL_STATES = ("succeeded", "failed", "cancelled")
EVICTED = "the job got SIGTERM"  # the `error` of a job that is cancelled, though nobody asked


class Record(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Parent(Record):
    """Names the run and the checkpoint that a fork began from."""

    id: str
    name: str
    folder: str
    step: int


class RunInfo(Record):
    """`run.json` holds this."""

    format_version: int = FORMAT_VERSION
    id: str
    parent: Parent | None = None


class JobStatus(Record):
    """`status.json` holds this, and a running job serves it."""

    id: str
    name: str
    state: JobState
    step: int = 0
    steps: int | None = None
    error: str | None = None


class StepMetrics(Record):
    """Each line of `metrics.jsonl` holds one."""

    step: int
    """Counted from 1."""
    loss: float | None
    """Mean over the step's updates; null if it was not finite or nothing was trained."""
    grad_norm: float | None
    """Before clipping, mean over the step's updates; null as for `loss`."""
    lr: float
    """The learning rate of this step."""
    updates: int
    """Optimizer updates that were applied."""
    skipped: str | None
    """Why an update was skipped: `no_tokens`, `non_finite_gradient` or `critic_warmup`."""
    reward_mean: float | None
    """Over scored samples, failed ones at their `scoring.on_failure` value, before length and KL
    penalties."""
    reward_std: float | None
    """Standard deviation of the reward over scored samples."""
    rewards: dict[str, float | None]
    """The mean of each reward by name, before weighting."""
    eval_reward: float | None
    """Mean reward of the completions of held-out prompts, on steps that evaluate."""
    eval_loss: float | None = None
    """The loss on held-out rows, for offline algorithms and distillation."""
    eval_accuracy: float | None = None
    """`accuracy` on held-out rows."""
    samples: int | None = None
    """Samples that the step drew, those of filtered groups included."""
    unscored: int | None = None
    """Samples without a reward, which stay out of the loss."""
    failed: int | None = None
    """Samples on which a reward or an environment raised, crashed, passed a limit or gave NaN or infinity."""
    unparsed: int | None = None
    """Samples in which a built-in reward found no answer. They score as wrong ones do."""
    turns: float | None = None
    """The model's turns per episode."""
    tool_calls: float | None = None
    """Tool calls per episode."""
    tool_failure_share: float | None = None
    """Share of tool calls that were malformed, raised or ran out of time."""
    no_signal_share: float | None
    """Share of sampled groups whose rewards are all equal. Without a group baseline, a step is one group."""
    refills: int | None = None
    """Rollout batches that dynamic sampling added to the step's first."""
    truncated_share: float | None = None
    """Share of samples that reached `rollout.max_new_tokens`."""
    completion_length: float
    """Mean tokens per sample, without what tools and environments say."""
    entropy: float | None = None
    """Mean over trained tokens, in nats."""
    kl: float | None = None
    """Mean estimate against the reference, by `kl_estimator`. For KTO, its baseline."""
    clip_fraction: float | None = None
    """Share of trained tokens whose ratio was clipped."""
    logprob_gap: float | None = None
    """Mean absolute difference between the rollout engine's and the trainer's log-probs of trained tokens."""
    value_loss: float | None = None
    """The critic's `loss`."""
    value_grad_norm: float | None = None
    """The critic's `grad_norm`."""
    value_clip_fraction: float | None = None
    """Share of trained tokens whose value was clipped."""
    value_mean: float | None = None
    """Mean value over trained tokens, before the step's updates."""
    explained_variance: float | None = None
    """1 - variance(target - value) / variance(target), before the step's updates."""
    nll: float | None = None
    """Negative log-likelihood per trained token; of pairs, per chosen token."""
    divergence: float | None = None
    """Divergence from the teacher, per trained token."""
    chosen_reward: float | None = None
    """Mean implicit reward or score of chosen or desirable answers."""
    rejected_reward: float | None = None
    """Mean implicit reward or score of rejected or undesirable answers."""
    reward_margin: float | None = None
    """`chosen_reward` minus `rejected_reward`."""
    accuracy: float | None = None
    """Share of pairs whose chosen answer has the higher reward. For KTO, of rows whose reward has the sign
    of their label. A tie counts half."""
    probe_gap: float | None
    """As `logprob_gap`, on the fixed tokens of this step's weight verification, for the worst replica."""
    staleness: int | None = None
    """Age in steps of the oldest token."""
    tokens_sampled: int
    """Completion tokens; offline, those of the rows."""
    tokens_computed: int
    """Tokens in the trainer's forward and backward passes; a shared prompt counts once per micro-batch."""
    tokens_per_second: float
    """`tokens_sampled` over `step_seconds`."""
    train_tokens_per_second: float
    """`tokens_computed` over the trainer's own time."""
    mfu: float | None
    """Arithmetic needed for `tokens_computed`, over the trainer's own time, as a share of its GPUs' dense
    bfloat16 peak; null on the CPU."""
    peak_memory_gib: float
    """The most that a trainer rank allocated on its GPU in this step; on the CPU, its resident memory."""
    step_seconds: float
    """Wall time of the step, without evaluation and saving."""
    phase_seconds: dict[str, float]
    """Time that the loop spent waiting on `sample`, `score`, `train`, `sync` and `eval`."""
    trainer_seconds: float
    """The part of `train` that the trainer spent in forward, backward and optimizer."""


class CallRecord(Record):
    """It holds one reply of the model in an episode, and what the model was asked."""

    parent: int | None  # the call that it extends
    messages: list[dict[str, Any]]  # that follow the parent's reply; without a parent, the whole prompt
    reply: dict[str, Any]
    prompt_tokens: int
    sampled_tokens: int
    finish_reason: str
    branch: int | None  # None if it was not trained, as the agent never got the reply


class SampleRecord(Record):
    """Each line of `samples.jsonl` and `eval_samples.jsonl` holds one."""

    step: int
    epoch: int
    row: int
    index: int
    prompt: str | list[dict[str, Any]]
    completion: str
    answer: str | None
    reward: float | None
    advantage: float | None
    tokens: int
    truncated: bool
    policy_version: int  # of its oldest token
    filtered: bool = False  # Dynamic sampling left its group out of the step.
    rewards: dict[str, float | None] = {}  # by name, before weighting
    unparsed: bool = False
    error: str | None = None  # why its reward, environment or agent failed
    turns: list[dict[str, Any]] | None = None  # of an episode, whose last reply is the `completion`
    calls: list[CallRecord] | None = None  # of an episode, in the order of time
    branches: int = 1
    columns: dict[str, Any] = {}  # those in `show_columns`
    pictures: list[str] = []  # the thumbnails of its prompt's images and videos, by name
    slice: str | None = None  # of a held-out sample: its key in `EvalRecord.slices`


class EvalFigures(Record):
    """Sums up held-out rows: all of them, or one slice."""

    prompts: int
    reward_mean: float | None = None
    reward_stderr: float | None = None  # clustered by prompt, as one prompt's samples are not independent
    rewards: dict[str, float | None] = {}  # the mean of each by name, before weighting
    pass_at: dict[int, float] = {}  # by k; pass@1 is the accuracy
    accuracy_stderr: float | None = None  # of pass@1
    completion_length: float | None = None
    truncated_share: float | None = None
    unparsed: int | None = None
    unscored: int | None = None
    failed: int | None = None
    loss: float | None = None
    metrics: dict[str, float] = {}  # the loss's own, named as in `StepMetrics`

    def by_name(self) -> dict[str, float]:
        """Returns each figure that has a value, under a name such as `rewards/exact` or `pass@4`."""
        named = self.model_dump(include=set(EvalFigures.model_fields) - {"rewards", "pass_at", "metrics"})
        named |= {f"rewards/{name}": mean for name, mean in self.rewards.items()}
        named |= {"accuracy" if k == 1 else f"pass@{k}": share for k, share in self.pass_at.items()}
        return {name: value for name, value in (named | self.metrics).items() if value is not None}


class EvalRecord(EvalFigures):
    """Each line of `evals.jsonl` holds one. Step 0 is the untrained model."""

    step: int
    samples: int = 1  # of each prompt
    temperature: float = 0.0
    held_out: bool = True  # False where `data.eval` names rows that are trained on
    by: str | None = None  # the column whose values name the slices; without one, the sources do
    slices: dict[str, EvalFigures] = {}  # empty for one source and no `by`
    fingerprint: str = ""  # of the rows, rewards and settings; only records with the same one compare


class Event(Record):
    """Each line of `events.jsonl` holds one."""

    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    step: int
    level: Literal["info", "warning", "error"]
    kind: str  # an `EventKind`, or one of a later release
    message: str


class PinnedModel(Record):
    source: ModelSource
    fingerprint: str
    adapter: ModelSource | None = None
    adapter_fingerprint: str | None = None


class Change(Record):
    """Describes one difference between a job and the checkpoint that it resumed from."""

    step: int  # the first under it
    effect: Effect
    message: str
    summary: str | None = None  # for the model card, where the message is not for publishing
    fingerprint: str = ""  # of new contents, which the message does not tell apart


class History(Record):
    """`.history.json` holds what a run hands on from checkpoint to checkpoint."""

    changes: list[Change] = []
    kept_defaults: dict[str, Any] = {}  # by dotted key: its values of keys whose defaults have changed since
    datasets: dict[str, str] = {}  # the Hub's commits, by the name and revision that were asked for
    precision: Precision | None = None  # that the run last computed in
    device: Device | None = None  # that the run last started on


class CheckpointManifest(Record):
    """Writing `manifest.json` commits a checkpoint."""

    format_version: int = FORMAT_VERSION
    step: int
    prompts_taken: int  # the position in the seeded order of rows
    seed: int
    model: ModelSource
    model_fingerprint: str
    data_fingerprint: str  # of the prompts' tokens
    answers_fingerprint: str  # of all else in their rows
    adapter: ModelSource | None = None  # that LoRA started from
    adapter_fingerprint: str | None = None  # of LoRA's structure and starting adapter
    others: dict[str, PinnedModel] = {}  # teacher, critic and reward model, by role
    file_sizes: dict[str, int]
    file_digests: dict[str, str]  # XXH3-128
    # Format 1 lacks the rest.
    job: dict[str, Any] = {}  # its settings, with secrets masked
    steps: int = 0  # that the learning rate's schedule spans
    rows: int | None = None  # of data.train
    media_fingerprint: str = ""  # of the contents of data.train's images and videos
    held_out_fingerprint: str = ""
    template_fingerprint: str | None = None  # of the job's own `chat_template`
    code: dict[str, str] = {}  # the digests of the user's modules, by path
    history: History = History()
    layout_keys: dict[str, Any] = {}  # as they were set or derived, with the device and the placement

    @property
    def policy(self) -> PinnedModel:
        return PinnedModel(
            source=self.model,
            fingerprint=self.model_fingerprint,
            adapter=self.adapter,
            adapter_fingerprint=self.adapter_fingerprint,
        )


class ExportRecord(Record):
    """`.export.json` lists the files of `model/` and `adapter/` that Paceline wrote."""

    step: int
    file_sizes: dict[str, int]  # by path within the run folder

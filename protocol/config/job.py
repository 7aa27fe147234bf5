"""The job spec: everything that a user can say about a run."""

from functools import reduce
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)
from pydantic_core import PydanticKnownError

from paceline.protocol.config.algorithms import AlgorithmSpec, DistillSpec, GrpoSpec, KtoSpec, PpoSpec
from paceline.protocol.config.algorithms.online import PolicyGradientSpec
from paceline.protocol.config.data import DataSpec, VisionSpec
from paceline.protocol.config.engines import (
    MAX_RANKS,
    CriticSpec,
    Device,
    EngineSpec,
    LoraSpec,
    ParallelSpec,
    Precision,
    TrainerSpec,
)
from paceline.protocol.config.evaluation import LOWER_IS_BETTER, EvalSpec
from paceline.protocol.config.operations import (
    CheckpointSpec,
    LoggingSpec,
    PoolSpec,
    RecoverySpec,
    TimeoutSpec,
)
from paceline.protocol.config.optimizer import OptimizerSpec
from paceline.protocol.config.rewards import RewardSpec, ScoringSpec
from paceline.protocol.config.rollout import RolloutSpec, SyncSpec
from paceline.protocol.config.spec import Options, Spec, Text, as_list
from paceline.protocol.errors import suggestion

MODEL_REWARD = "reward_model"  # the name that a reward model's scores are logged under
ENVIRONMENT_REWARD = "environment"
AGENT_REWARD = "agent"
EngineRole = Literal["trainer", "reference", "critic", "reward_model"]
_LAYOUT_KEYS = (
    *(f"{role}.parallel.{axis}" for role in get_args(EngineRole) for axis in ParallelSpec.model_fields),
    *("rollout.replicas", "rollout.tensor"),
)


class JobSpec(Spec):
    name: str = Field("job", pattern=r"^\w[\w .+-]{0,99}$")
    """A label for the run. In a job file it defaults to the file's name."""
    model: Text
    """A Hugging Face Hub id or a folder, with safetensors weights."""
    model_revision: Text | None = None
    """The branch, tag or commit of a Hub model. Unset, `main`. A run keeps the commit that it began with."""
    model_overrides: Options = Field(default_factory=dict)
    """Values in place of those in the model's `config.json`, for every role and for the export."""
    chat_template: Text | None = None
    """A Jinja file to use in place of the model's chat template. The export carries it."""
    data: DataSpec
    steps: int | None = Field(None, ge=1, le=10**9)
    """Steps to train. Unset, enough for `data.epochs` passes over the rows, or for one."""
    prompts_per_step: int = Field(8, ge=1, le=10**6)
    """Rows per step."""
    algorithm: AlgorithmSpec = GrpoSpec()
    rollout: RolloutSpec = RolloutSpec()
    reward: Annotated[list[RewardSpec], BeforeValidator(as_list)] = Field(
        default_factory=list, max_length=64, validate_default=True
    )
    """A built-in name, `file.py:function`, a reward model, or a list of `{name, weight}`. Policy gradients
    require it, unless an environment or an agent rewards them."""
    scoring: ScoringSpec = ScoringSpec()
    lora: LoraSpec | None = None
    optimizer: OptimizerSpec = Field(OptimizerSpec(), validate_default=True)
    trainer: TrainerSpec = TrainerSpec()
    reference: EngineSpec = EngineSpec()
    critic: CriticSpec = CriticSpec()
    reward_model: EngineSpec = EngineSpec()
    vision: VisionSpec = VisionSpec()
    gpus: Literal["auto", "all"] | Annotated[int, Field(ge=1, le=MAX_RANKS)] = "auto"
    """How many GPUs to use. The [layout](parallelism.md) follows from it. `auto` takes all that are visible,
    but on a cluster that the job joins, the fewest that fit."""
    device: Literal["auto", Device] = "auto"
    """`auto` takes GPUs where the cluster has any."""
    precision: Literal["auto", Precision] = "auto"
    """What every role computes in. `auto` is bfloat16 on a GPU and float32 on the CPU. The trainer's
    master weights are float32 either way."""
    placement: Literal["auto", "colocated", "separate"] = "auto"
    """Whether roles share GPUs. `auto` separates them if rollout overlaps training, or if only that fits."""
    pools: PoolSpec = PoolSpec()
    sync: SyncSpec = SyncSpec()
    eval: EvalSpec = EvalSpec()
    checkpoint: CheckpointSpec = CheckpointSpec()
    timeouts: TimeoutSpec = TimeoutSpec()
    recovery: RecoverySpec = RecoverySpec()
    logging: LoggingSpec = LoggingSpec()
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the order of rows and every sample."""
    deterministic: bool = False
    """Give bit-identical runs. It needs the transformers rollout engine and `rollout.max_staleness: 0`."""
    show_columns: Annotated[list[Text], BeforeValidator(as_list)] = Field(default_factory=list, max_length=8)
    """Up to 8 columns of the data to show in the terminal's sample table, and to keep in `samples.jsonl`."""
    output: Text | None = None
    """The run folder. Unset, it is `runs/NAME`."""

    @property
    def needs_reference(self) -> bool:
        return self.algorithm.needs_reference

    @property
    def is_own_reference(self) -> bool:
        """Under LoRA, the trainer's ranks serve as the reference, unless that is a teacher."""
        return self.needs_reference and self.lora is not None and not self.teacher

    @property
    def reference_every(self) -> int | None:
        return getattr(self.algorithm, "reference_every", None)

    def refreshes_reference_after(self, step: int) -> bool:
        return self.reference_every is not None and step > 0 and step % self.reference_every == 0

    @property
    def trainer_scores_during_rollout(self) -> bool:
        """The trainer may serve as the reference, or compare held-out samples with a teacher's."""
        return self.algorithm.is_online and (self.is_own_reference or bool(self.teacher and self.data.eval))

    @property
    def reference_ranks(self) -> int:
        return self.reference.parallel.ranks if self.needs_reference and not self.is_own_reference else 0

    @property
    def has_critic(self) -> bool:
        return isinstance(self.algorithm, PpoSpec)

    @property
    def teacher(self) -> str | None:
        return self.algorithm.teacher if isinstance(self.algorithm, DistillSpec) else None

    @property
    def model_reward(self) -> RewardSpec | None:
        return next((part for part in self.reward if part.is_model), None)

    @property
    def is_rewarded(self) -> bool:
        return bool(self.reward or self.rollout.rewards_itself)

    @property
    def reward_names(self) -> list[str]:
        """Lists the names that the rewards are logged under."""
        names = [MODEL_REWARD if part.is_model else part.logged_as for part in self.reward]
        own = AGENT_REWARD if self.rollout.agent else ENVIRONMENT_REWARD
        return [*names, own] if self.rollout.rewards_itself or not names else names

    @property
    def right_reward(self) -> str:
        return self.eval.right or self.reward_names[0]

    @property
    def eval_temperature(self) -> float:
        return 0.0 if self.eval.is_greedy else self.eval.temperature or self.rollout.temperature

    @property
    def eval_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    def unknown_reward(self, name: str) -> str | None:
        """Says what is wrong if `name` is no reward's, nor that of a figure that one may log below it."""
        if any(f"{name}/".startswith(f"{known}/") for known in self.reward_names):
            return None
        return f"no reward is logged as '{name}'; {suggestion(name, self.reward_names)}"

    @property
    def function_rewards(self) -> list[RewardSpec]:
        return [part for part in self.reward if not part.is_model]

    def engines(self) -> dict[EngineRole, EngineSpec]:
        """Returns the settings of each role that gets an engine of its own."""
        wanted: list[tuple[EngineRole, EngineSpec, object]] = [
            ("trainer", self.trainer, True),
            ("reference", self.reference, self.reference_ranks),
            ("critic", self.critic, self.has_critic),
            ("reward_model", self.reward_model, self.model_reward),
        ]
        return {role: spec for role, spec, runs in wanted if runs}

    @property
    def groups_in_flight(self) -> int:
        return self.prompts_per_step * (self.rollout.max_staleness + 1)

    def value_of(self, key: str) -> Any:
        return reduce(getattr, key.split("."), self)

    def is_set(self, key: str) -> bool:
        """Tells whether the user gave this key of a section."""
        section, _, name = key.rpartition(".")
        return name in self.value_of(section).model_fields_set

    def layout_keys(self) -> dict[str, int]:
        """Returns the keys of this job's roles that are derived from `gpus`, unless they are set."""
        roles = [*self.engines(), *(["rollout"] if self.algorithm.is_online else [])]
        return {key: self.value_of(key) for key in _LAYOUT_KEYS if key.partition(".")[0] in roles}

    @model_serializer(mode="wrap")
    def _without_derived_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """In a stored or submitted job, their defaults would read as the user's choice."""
        settings = serialize(self)
        for key in _LAYOUT_KEYS:
            if not self.is_set(key):
                *sections, name = key.split(".")
                reduce(lambda section, inner: section.get(inner, {}), sections, settings).pop(name, None)
        return settings

    @field_validator("gpus", mode="wrap")
    @classmethod
    def _explain_gpus(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(given)
        except ValidationError:
            raise ValueError(
                f"use all, auto or a number from 1 to {MAX_RANKS:,}, not {given!r:.80}"
            ) from None

    @field_validator("algorithm")
    @classmethod
    def _fit_updates(cls, algorithm: AlgorithmSpec, info: ValidationInfo) -> AlgorithmSpec:
        if "prompts_per_step" not in info.data:  # It has an error of its own.
            return algorithm
        return algorithm.for_batch(info.data["prompts_per_step"])

    @field_validator("reward")
    @classmethod
    def _require_reward(cls, reward: list[RewardSpec], info: ValidationInfo) -> list[RewardSpec]:
        may_reward_itself = getattr(info.data.get("rollout"), "rewards_itself", True)
        if (
            not reward
            and not may_reward_itself
            and isinstance(info.data.get("algorithm"), PolicyGradientSpec)
        ):
            raise PydanticKnownError("missing")
        if sum(part.is_model for part in reward) > 1:
            raise ValueError("a job takes one reward model at most")
        if any(part.is_model for part in reward) and any(p.name.endswith(f":{MODEL_REWARD}") for p in reward):
            raise ValueError(f"the reward model is logged as '{MODEL_REWARD}', so rename that function")
        return reward

    @field_validator("optimizer")
    @classmethod
    def _fill_rate(cls, optimizer: OptimizerSpec, info: ValidationInfo) -> OptimizerSpec:
        if "lr" in optimizer.model_fields_set or "algorithm" not in info.data:
            return optimizer
        is_supervised = info.data["algorithm"].name in ("sft", "reward_model", "distill")
        has_lora = info.data.get("lora") is not None
        if is_supervised and has_lora:
            return optimizer.model_copy(update={"lr": 1e-4})
        return optimizer.model_copy(update={"lr": 1e-5 if is_supervised or has_lora else optimizer.lr})

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps and self.data.epochs:
            raise ValueError("give steps or data.epochs, not both; null removes one")
        self._refuse_idle_sections()
        self._check_algorithm()
        self._check_rollout()
        self._check_evaluation()
        return self

    def _refuse_idle_sections(self) -> None:
        name, runs = self.algorithm.name, self.engines()
        no_reference = f"{name} needs no reference"
        if self.is_own_reference:
            no_reference = "under LoRA the trainer's own ranks are the reference"
        elif isinstance(self.algorithm, PolicyGradientSpec):
            no_reference = "no reference runs while algorithm.kl_coef is 0"
        is_offline, no_rollout = not self.algorithm.is_online, f"{name} on a dataset samples nothing"
        idle = [
            ("gpus", self.gpus != "auto" and self.device == "cpu", "device is cpu"),
            ("eval", self.eval != EvalSpec() and not self.data.eval, "data.eval names no held-out rows"),
            ("reference", self.reference != EngineSpec() and "reference" not in runs, no_reference),
            ("critic", self.critic != CriticSpec() and "critic" not in runs, "only ppo has a critic"),
            (
                "reward_model",
                self.reward_model != EngineSpec() and "reward_model" not in runs,
                "'reward' names no reward model; this section only lays one out",
            ),
            ("reward", is_offline and self.reward, no_rollout),
            ("scoring", self.scoring != ScoringSpec() and not self.is_rewarded, "the job has no reward"),
            ("rollout", is_offline and self.rollout != RolloutSpec(), no_rollout),
            ("pools.rollout", is_offline and self.pools.rollout, no_rollout),
            (
                "pools.episodes",
                self.pools.episodes and not self.rollout.has_episodes,
                "the job has no episodes",
            ),
            ("show_columns", is_offline and self.show_columns, no_rollout),
            (
                "recovery.backoff_seconds",
                not self.recovery.restarts
                and self.recovery.backoff_seconds != RecoverySpec().backoff_seconds,
                "recovery.restarts is 0",
            ),
            ("sync", is_offline and self.sync != SyncSpec(), no_rollout),
            (
                "trainer.idle_offload",
                is_offline and self.trainer.idle_offload in ("optimizer", "all"),
                no_rollout,
            ),
            (
                "data.max_tokens",
                not is_offline and self.data.max_tokens,
                "the limits of an online job are data.max_prompt_tokens and rollout.max_new_tokens",
            ),
        ]
        for key, is_idle, reason in idle:
            if is_idle:
                raise ValueError(f"'{key}' is set, but {reason}")

    def _check_algorithm(self) -> None:
        algorithm = self.algorithm
        algorithm.check_effects(has_stale_tokens=self.rollout.max_staleness > 0)
        is_weightless = not self.rollout.rewards_itself and not any(part.weight for part in self.reward)
        if isinstance(algorithm, PolicyGradientSpec) and is_weightless:
            raise ValueError("every reward has weight 0, so there is nothing to learn")
        if algorithm.name == "reinforce_pp" and self.prompts_per_step * algorithm.samples_per_prompt == 1:
            raise ValueError("reinforce_pp compares a step's samples, so it needs more than one")
        if algorithm.passes[1] > self.prompts_per_step:
            raise ValueError("algorithm.minibatches cannot exceed prompts_per_step")
        if isinstance(algorithm, KtoSpec) and self.prompts_per_step == 1:
            raise ValueError(
                "kto needs prompts_per_step above 1: its baseline swaps completions between rows"
            )
        if self.teacher and self.rollout.kept_tokens:
            raise ValueError("distill compares whole distributions, so it takes no rollout.top_k or top_p")
        ramp = algorithm.overlong_tokens if isinstance(algorithm, PolicyGradientSpec) else None
        if ramp and ramp > self.rollout.max_new_tokens:
            raise ValueError("algorithm.overlong_tokens cannot exceed rollout.max_new_tokens")

    def _check_evaluation(self) -> None:
        for key in self.eval.model_dump(exclude_defaults=True, exclude={"every", "prompts"}):
            if not self.algorithm.is_online:
                raise ValueError(f"'eval.{key}' is set, but a job on a dataset samples nothing")
            if key in ("right", "threshold") and not self.is_rewarded:
                raise ValueError(f"'eval.{key}' is set, but the job has no reward")
        if self.eval.right and (problem := self.unknown_reward(self.eval.right)):
            raise ValueError(f"eval.right: {problem}")
        if self.checkpoint.best and (problem := self._missing_figure(self.checkpoint.best)):
            raise ValueError(f"checkpoint.best: {problem}")

    def _missing_figure(self, name: str) -> str | None:
        is_online = self.algorithm.is_online
        if not self.data.eval:
            return "data.eval names no held-out rows"
        if self.reference_every and not is_online and name != "nll":
            return f"under algorithm.reference_every, each {name} is measured against another reference"
        if name in (*LOWER_IS_BETTER, "reward_margin") or (name == "accuracy" and not is_online):
            has_loss = not is_online or self.teacher
            return None if has_loss else f"{self.algorithm.name} has no held-out {name}; try reward_mean"
        if not self.is_rewarded:
            return f"a job without a reward has no {name}; try loss"
        if name.startswith("pass@") and name not in (f"pass@{k}" for k in self.eval.ks):
            return f"eval.samples: {self.eval.samples} gives no {name}"
        return self.unknown_reward(name.removeprefix("rewards/")) if name.startswith("rewards/") else None

    def _check_rollout(self) -> None:
        if self.deterministic and (self.rollout.engine == "vllm" or self.rollout.max_staleness):
            raise ValueError(
                "deterministic needs the transformers rollout engine and rollout.max_staleness: 0"
            )
        if self.rollout.needs_vllm and (self.rollout.engine == "transformers" or self.deterministic):
            raise ValueError(
                "rollout.vllm, rollout.tensor and rollout.cache_gib need vLLM as the rollout engine"
            )
        if self.pools.are_apart and self.placement == "colocated":
            raise ValueError("placement: colocated cannot put the rollout engines in a pool of their own")
        unusable = {
            "ipc": self.placement == "separate" or self.pools.are_apart,
            "nccl": self.device == "cpu",
            "gloo": self.device == "cuda",
        }
        if unusable.get(transport := self.sync.transport):
            roles = "separate roles" if transport == "ipc" else f"roles on {self.device}"
            raise ValueError(f"sync.transport: {transport} cannot link {roles}")
        if (offload := self.trainer.idle_offload) in ("optimizer", "all") and self.rollout.max_staleness:
            raise ValueError(
                f"trainer.idle_offload: {offload} needs roles that take turns: rollout.max_staleness: 0"
            )
        if offload == "all" and self.trainer_scores_during_rollout:
            use = "evaluate the student" if self.teacher else "serve as LoRA's reference"
            raise ValueError(f"trainer.idle_offload: all would remove the weights that {use}")

"""What the routes take and give."""

from datetime import datetime
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.rollout import MAX_REPLICAS
from paceline.protocol.messages import CommandKind
from paceline.protocol.records import EvalRecord, Event, JobStatus, Parent, SampleRecord, StepMetrics

DIGEST = r"^[0-9a-f]{64}$"
MAX_FILES = 1500
Origin = Literal["api", "cluster"]
SampleFlag = Literal["failed", "unscored", "unparsed", "truncated", "filtered", "no_signal"]
SampleOrder = Literal["reward", "-reward", "advantage", "-advantage", "tokens", "-tokens"]
_EXAMPLE: dict[str, Any] = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "data": {"train": "builtin:ages/train"},
    "reward": "numeric",
    "rollout": {"max_new_tokens": 4},
    "steps": 30,
}
LOCAL_SERVER = "http://127.0.0.1:8700"  # where clients look unless told otherwise


def _check_names(files: dict[str, str]) -> dict[str, str]:
    for name in files:
        parts = name.encode().split(b"/")
        if "\0" in name or any(part in (b"", b".", b"..") for part in parts):
            raise ValueError(f"{name!r:.80} is no plain relative path, such as data/train.jsonl")
        if len(parts) > 32 or sum(map(len, parts)) > 1024 or max(map(len, parts)) > 255:
            raise ValueError(f"{name!r:.80} is past 32 levels, 1,024 bytes, or 255 bytes in one name")
        if folder := next((str(each) for each in PurePosixPath(name).parents if str(each) in files), None):
            raise ValueError(f"{folder!r:.80} cannot be both a file and a folder")
    return files


Files = Annotated[
    dict[str, Annotated[str, Field(pattern=DIGEST)]],
    Field(max_length=MAX_FILES),
    AfterValidator(_check_names),
]
StepChoice = Annotated[int, Field(ge=0, le=10**10)] | Literal["best"] | None


class JobRequest(JobSpec):
    """A submitted job has the keys of a job file, except `output`."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    output: SkipJsonSchema[None] = None
    files: Files = Field(default_factory=dict)
    """The SHA-256 of uploaded files, by the relative path that each gets. With any, the job's relative paths
    lead among them; with none, they start at the server's working folder."""

    def spec(self, output: str) -> JobSpec:
        return JobSpec(**{key: getattr(self, key) for key in JobSpec.model_fields} | {"output": output})

    @field_validator("output", mode="before")
    @classmethod
    def _refuse_output(cls, given: Any) -> None:
        if given is not None:
            raise ValueError("the server chooses the run folder; leave this key out")


class ForkRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    step: StepChoice = None
    """Of a kept checkpoint. Unset, the newest."""
    overrides: list[str] = Field(default_factory=list, max_length=256)
    """Each is `key=value`, as on the command line."""
    files: Files = Field(default_factory=dict)
    """Uploaded files, which add to those of the job or replace them."""


class Scale(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    replicas: int = Field(ge=1, le=MAX_REPLICAS)


class ResponseBody(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class Job(JobStatus):
    """Describes a job as the control plane knows it."""

    origin: Origin = "api"
    """`cluster` for one that was started without this server, and found."""
    reward_mean: float | None = None
    """Of the newest step, as is `loss`."""
    loss: float | None = None
    eval_reward: float | None = None
    """Of the newest evaluation, as is `eval_loss`."""
    eval_loss: float | None = None
    folder: str
    parent: Parent | None = None
    """The run that it was forked from."""
    submitted_at: datetime
    finished_at: datetime | None = None
    running_since: datetime | None = None
    """When it last left the queue; null while it waits there, and once it has ended."""
    run_seconds: float = 0.0
    """The time that it has run, without the queue and without the time since `running_since`."""
    was_refused: bool = False
    """It failed in the checks before its latest start, as a resume does that needs `apply_changes`."""
    ray_job: str | None = None
    """The submission id of the Ray job that this server last started for it."""
    pending: list[CommandKind] = Field(default_factory=list)
    """Commands that were accepted, and wait for the end of a step."""
    saved_step: int | None = None
    """That of its newest checkpoint, or 0. A job that is queued again goes on after it."""
    unsaved_steps: int = 0
    """Finished steps after that one. Queuing the job again drops their records, and trains them anew."""


class JobList(ResponseBody):
    jobs: list[Job]
    """Newest first."""
    total: int
    """Of all pages."""
    next: int | None
    """The `cursor` of the next page, if there is one."""


class Validation(ResponseBody):
    valid: Literal[True] = True
    plan: str | None = None
    """With `full`, what `paceline check` printed."""


class StoredFile(ResponseBody):
    sha256: str
    bytes: int


class MetricsList(ResponseBody):
    metrics: list[StepMetrics]
    """One for each finished step, in order."""
    next: int | None
    """The `after` of the next page, if there is one."""


class EvalList(ResponseBody):
    evals: list[EvalRecord]
    next: int | None
    """The `after` of the next page, if there is one."""


class SampleGroup(ResponseBody):
    samples: list[SampleRecord]
    """Of one prompt."""
    size: int = 0
    """Its samples, with those that a search or a flag leaves out."""
    no_signal: bool = False
    """All its rewards are equal."""


class SampleList(ResponseBody):
    step: int | None
    """Null while there are no samples."""
    last_step: int | None
    previous_step: int | None = None
    """The nearest earlier step that has samples, as `next_step` is the nearest later one."""
    next_step: int | None = None
    groups: list[SampleGroup]
    total: int
    """The step's groups that have a match."""
    next: int | None
    """The `offset` of the next page, if there is one."""
    samples: int = 0
    """All of the step's, of which `matches` pass the search and the flag."""
    matches: int = 0
    flagged: dict[str, int] = {}
    """How many of all the step's samples have each flag."""


class EventList(ResponseBody):
    events: list[Event]
    """Oldest first."""
    next: int
    """The `cursor` of the events after these, now or later."""
    more: bool


ExportKind = Literal["model", "adapter"]


class ExportedFile(ResponseBody):
    name: str
    """Its path within the export."""
    bytes: int
    modified_at: datetime


class Export(ResponseBody):
    files: list[ExportedFile] = Field(min_length=1)


class ExportProgress(ResponseBody):
    step: int
    is_ready: bool


class LogFile(ResponseBody):
    name: str
    bytes: int


class LogList(ResponseBody):
    logs: list[LogFile]


class LogText(ResponseBody):
    text: str
    next: int
    """The `offset` of what follows, now or later."""
    more: bool


class Checkpoint(ResponseBody):
    step: int
    path: str
    bytes: int
    saved_at: datetime
    is_best: bool = False
    """By the job's `checkpoint.best`."""


class CheckpointList(ResponseBody):
    checkpoints: list[Checkpoint]
    """Oldest first."""


class ActorState(ResponseBody):
    rank: int
    state: Literal["starting", "alive", "dead"]
    node: str | None
    """Its address."""
    node_id: str | None
    pid: int | None
    call: str | None
    """The oldest call that the controller waits for; null while the actor is idle."""
    call_seconds: float | None


class ActorGroupState(ResponseBody):
    role: str
    actors: list[ActorState]


class ActorGroupList(ResponseBody):
    groups: list[ActorGroupState]
    """Empty unless the job holds resources."""
    controller_silent_seconds: float | None
    """Since the controller last reported, which it does twice a second; null if none runs."""


class Health(ResponseBody):
    status: Literal["ok"] = "ok"


class Problem(ResponseBody):
    """Every refusal has this body."""

    detail: str

"""What the routes take and give. Lists sit inside objects, so that paging can join them without a break."""

from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from protocol.job import JobSpec
from protocol.records import JobStatus, StepMetrics


class JobRequest(JobSpec):
    """A job, with the keys of a job file but for `output`. Paths are relative to the server's folder."""

    output: SkipJsonSchema[None] = None

    @field_validator("output", mode="before")
    @classmethod
    def _refuse_output(cls, given: Any) -> None:
        if given is not None:
            raise ValueError("the server chooses the run folder; leave this key out")


class JobList(BaseModel):
    jobs: list[JobStatus] = Field(description="Newest first.")


class MetricsList(BaseModel):
    metrics: list[StepMetrics] = Field(description="One for each finished step, in order.")


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Problem(BaseModel):
    """The body of every refusal."""

    detail: str

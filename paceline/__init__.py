"""Paceline's public Python names. Each is imported on first use, so that a client needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.protocol.config.job import JobSpec
    from paceline.protocol.config.job_file import load_job
    from paceline.protocol.errors import BadInput, JobFailed
    from paceline.protocol.records import EvalRecord, Event, JobStatus, SampleRecord, StepMetrics
    from paceline.services.client import Client, Unreachable
    from paceline.services.jobs import Observer, ProgressBar, plan_job, run_job

__all__ = [
    "BadInput",
    "Client",
    "EvalRecord",
    "Event",
    "JobFailed",
    "JobSpec",
    "JobStatus",
    "Observer",
    "ProgressBar",
    "SampleRecord",
    "StepMetrics",
    "Unreachable",
    "load_job",
    "plan_job",
    "run_job",
]
# The lightest come first.
_MODULES = (
    "protocol.errors",
    "protocol.records",
    "protocol.config.job_file",
    "services.client",
    "services.jobs",
)


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'paceline' has no attribute '{name}'")
    modules = (import_module(f"paceline.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))

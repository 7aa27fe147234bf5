"""Paceline's public Python names. Each is imported on first use, so that a client needs no torch."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from protocol.errors import BadInput, JobFailed
    from protocol.job import JobSpec
    from protocol.job_file import load_job
    from protocol.records import EvalRecord, Event, JobStatus, SampleRecord, StepMetrics
    from services.client import Client, Unreachable
    from services.jobs import Observer, plan_job, run_job

__all__ = [
    "BadInput",
    "Client",
    "EvalRecord",
    "Event",
    "JobFailed",
    "JobSpec",
    "JobStatus",
    "Observer",
    "SampleRecord",
    "StepMetrics",
    "Unreachable",
    "load_job",
    "plan_job",
    "run_job",
]
# The lightest come first.
_MODULES = ("protocol.errors", "protocol.records", "protocol.job_file", "services.client", "services.jobs")


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'paceline' has no attribute '{name}'")
    for package in ("protocol", "workers", "services"):
        found = find_spec(package)
        if found and found.origin and Path(found.origin).parent.parent != Path(__file__).parent.parent:
            raise ImportError(f"{found.origin} shadows Paceline's own package '{package}'; rename or move it")
    return next(getattr(module, name) for module in map(import_module, _MODULES) if hasattr(module, name))

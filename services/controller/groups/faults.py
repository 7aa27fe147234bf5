"""A call to an actor can fail in several ways, and a budget limits the restarts."""

from collections.abc import Awaitable, Callable
from typing import Literal

from paceline.protocol.config.operations import RecoverySpec
from paceline.protocol.errors import JobFailed
from paceline.protocol.records import EventKind

EventReporter = Callable[[Literal["info", "warning", "error"], EventKind, str], None]
_LONGEST_BACKOFF_SECONDS = 300


class CallFailed(JobFailed):
    def __init__(self, message: str, role: str, rank: int = 0, actor_id: str = "") -> None:
        super().__init__(message)
        self.role, self.rank, self.actor_id = role, rank, actor_id


class ActorError(CallFailed):
    """The call raised an error. It would do so again, unless a peer's fault caused it."""

    is_out_of_memory = False


class OutOfHostMemory(ActorError):
    """A model on the CPU was denied memory, or killed for it. Only smaller work can cure that."""


class ActorDied(CallFailed):
    """A process is lost, and starting another may cure that."""


class ActorTimeout(ActorDied):
    """A deadline was missed. The actor may only be waiting for the one that hangs."""

    reply: Awaitable[object] | None = None  # which may still come


class RestartBudget:
    """It counts restarts since the job last reached a new step, so that a long run never uses it up."""

    def __init__(self, spec: RecoverySpec) -> None:
        self._spec, self._furthest = spec, -1
        self._causes: dict[str, list[str]] = {}

    def reach(self, step: int) -> None:
        if step > self._furthest:
            self._furthest, self._causes = step, {}

    def spend(self, what: str, cause: JobFailed) -> float:
        """Return the seconds to wait before starting `what` again."""
        (causes := self._causes.setdefault(what, [])).append(str(cause))
        if len(causes) <= self._spec.restarts:
            return min(self._spec.backoff_seconds * (2 ** (len(causes) - 1) - 1), _LONGEST_BACKOFF_SECONDS)
        if not self._spec.restarts:
            raise JobFailed(causes[0]) from cause
        raise JobFailed(
            f"{causes[0]}\nThat was the first cause. {what.capitalize()} started again {self._spec.restarts} "
            f"times (recovery.restarts) without reaching a new step, and the last time {causes[-1]}"
        ) from cause

"""A pod's `preStop` hook: `python -m services.eviction` returns once every running job has saved.

Kubernetes sends its SIGTERM to `ray start`, so no controller hears of an eviction. The pod's grace period is
the deadline.
"""

import time
from pathlib import Path

from protocol.messages import Command
from protocol.presence import Presence
from services.api.inboxes import Inboxes
from services.cluster import ray_cluster
from services.run.checkpoints import saved_steps
from services.run.folder import RunFolder

_POLL_SECONDS = 0.5


def save_running_jobs() -> None:
    inboxes = Inboxes()
    wanted: dict[str, int] = {}  # the step that each job had done when it was asked

    def is_safe(job_id: str, presence: Presence | None) -> bool:
        if presence is None:  # Its inbox is slow to answer.
            return False
        step, folder = wanted.get(job_id, presence.status.step), RunFolder(Path(presence.folder))
        if presence.status.state != "running" or max(saved_steps(folder), default=0) >= step:
            return True
        if job_id not in wanted and inboxes.send(job_id, Command(kind="checkpoint")):
            wanted[job_id] = step
        return False

    while [job_id for job_id, presence in inboxes.read().items() if not is_safe(job_id, presence)]:
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    with ray_cluster():
        save_running_jobs()

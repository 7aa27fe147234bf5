"""`paceline pre-stop`, a pod's `preStop` hook.

Kubernetes sends its SIGTERM to `ray start`, so no controller hears of an eviction. The pod's grace period is
the deadline.
"""

import time
from pathlib import Path

_POLL_SECONDS = 0.5


def pre_stop() -> None:
    """Have every running job on this Ray cluster save, and wait until each has saved and uploaded."""
    from paceline.protocol.live_state import LiveState
    from paceline.protocol.messages import Command
    from paceline.protocol.records import Event
    from paceline.services.cluster.connection import ray_cluster
    from paceline.services.cluster.inboxes import Inboxes
    from paceline.services.run.checkpoints import saved_steps
    from paceline.services.run.files import read_lines
    from paceline.services.run.folder import RunFolder

    wanted: dict[str, int] = {}  # the step that each job had done when it was asked

    def uploaded_steps(folder: RunFolder) -> list[int]:
        """An upload that has failed is not worth waiting for."""
        ends = ("info", "upload"), ("warning", "upload_failed")
        return [each.step for each, _ in read_lines(folder.events, Event) if (each.level, each.kind) in ends]

    def is_safe(job_id: str, live_state: LiveState | None) -> bool:
        if live_state is None:  # Its inbox is slow to answer.
            return False
        step, folder = wanted.get(job_id, live_state.status.step), RunFolder(Path(live_state.folder))
        steps = uploaded_steps(folder) if live_state.uploads else saved_steps(folder)
        if live_state.status.state != "running" or max(steps, default=0) >= step:
            return True
        if job_id not in wanted and inboxes.send(job_id, Command(kind="checkpoint")):
            wanted[job_id] = step
        return False

    with ray_cluster():
        inboxes = Inboxes()
        while [job_id for job_id, live_state in inboxes.read().items() if not is_safe(job_id, live_state)]:
            time.sleep(_POLL_SECONDS)

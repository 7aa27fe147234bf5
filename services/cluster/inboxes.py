"""The control plane reaches every job on the cluster through its inbox, however it was started."""

from contextlib import suppress
from itertools import groupby
from typing import Any, Literal

import ray
from ray.exceptions import RayError

from paceline.protocol.live_state import Activity, LiveState
from paceline.protocol.messages import Command
from paceline.protocol.rest import ActorGroupState, ActorState
from paceline.workers.actors.inbox_actor import INBOX_PREFIX, NAMESPACE, inbox_name

_ANSWER_SECONDS = 2
_STATES: dict[str, Literal["alive", "dead", "starting"]] = {"ALIVE": "alive", "DEAD": "dead"}


def ids_on_cluster() -> list[str]:
    return [n.removeprefix(INBOX_PREFIX) for n in ray.util.list_named_actors() if n.startswith(INBOX_PREFIX)]


class Inboxes:
    def __init__(self) -> None:
        self._asked: dict[str, Any] = {}  # An inbox that is slow to answer is not asked twice.

    def read(self) -> dict[str, LiveState | None]:
        """A job maps to None if its inbox exists, but has not answered yet."""
        found: dict[str, LiveState | None] = dict.fromkeys(ids_on_cluster())
        self._asked = {job_id: reply for job_id, reply in self._asked.items() if job_id in found}
        for job_id in found.keys() - self._asked.keys():
            with suppress(ValueError, AttributeError):  # It has just ended, or is somebody else's actor.
                self._asked[job_id] = _actor(job_id).live_state.remote()
        replies = list(self._asked.values())
        ready = ray.wait(replies, num_returns=len(replies), timeout=_ANSWER_SECONDS)[0] if replies else []
        for job_id in [job_id for job_id, reply in self._asked.items() if reply in ready]:
            with suppress(RayError):
                found[job_id] = ray.get(self._asked.pop(job_id))
        return found

    def send(self, job_id: str, command: Command) -> bool:
        with suppress(ValueError, RayError):
            ray.get(_actor(job_id).send.remote(command), timeout=_ANSWER_SECONDS)
            return True
        return False


def actor_groups(live_state: LiveState) -> list[ActorGroupState]:
    return [
        ActorGroupState(role=role, actors=list(map(_actor_state, members)))
        for role, members in groupby(live_state.actors, key=lambda actor: actor.role)
    ]


def _actor_state(activity: Activity) -> ActorState:
    known = ray._private.state.actors(activity.actor_id)
    address = known.get("Address", {}) if known.get("Pid") else {}
    return ActorState(
        rank=activity.rank,
        state=_STATES.get(known.get("State"), "starting"),
        node=address.get("IPAddress"),
        node_id=address.get("NodeID"),
        pid=known.get("Pid") or None,
        call=activity.call,
        call_seconds=activity.seconds,
    )


def _actor(job_id: str) -> Any:
    return ray.get_actor(inbox_name(job_id), namespace=NAMESPACE)

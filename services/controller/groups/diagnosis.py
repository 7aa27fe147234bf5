"""Tasks on an actor's node find the process behind a failed call, and end what is left of it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import ray

from paceline.services.cluster.nodes import on_node
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.groups.faults import (
    ActorDied,
    ActorError,
    ActorTimeout,
    CallFailed,
    OutOfHostMemory,
)
from paceline.workers.runtime import processes
from paceline.workers.runtime.processes import ProcessReport

_MOST_STACKS = 16  # in a message; the logs have all
_STATES = {"stopped": "is stopped", "gone": "has died", "unreachable": "is on a node that does not answer"}


class Member(NamedTuple):
    role: str
    rank: int
    actor_id: str
    group: ActorGroup


def members(group: ActorGroup, ranks: Iterable[int] | None = None) -> list[Member]:
    ids = group.actor_ids()
    return [Member(group.role, r, ids[r], group) for r in (ids if ranks is None else ranks) if r in ids]


async def examine(suspects: list[Member]) -> dict[Member, ProcessReport]:
    """Actors that never had a process are left out."""

    async def on(node: str, pids: dict[Member, int]) -> list[tuple[Member, ProcessReport]]:
        found = await on_node(
            node,
            processes.examine,
            [(pid, each.actor_id, each.group.log(each.rank)) for each, pid in pids.items()],
        )
        return list(zip(pids, found or [ProcessReport("unreachable")] * len(pids), strict=True))

    by_node = await asyncio.gather(*(on(node, pids) for node, pids in _by_node(suspects).items()))
    return dict(sorted(pair for pairs in by_node for pair in pairs))


async def end_processes(actors: list[Member]) -> None:
    """Ray's kill asks an actor to exit, leaves its children, and returns before its GPU is free."""
    ends = (
        on_node(node, processes.end, [(pid, each.actor_id) for each, pid in own.items()])
        for node, own in _by_node(actors).items()
    )
    await asyncio.gather(*ends)


def explained(error: CallFailed, findings: dict[Member, ProcessReport]) -> CallFailed:
    """A dead peer makes collectives raise and a stopped one makes them hang, so that one is named first."""
    lost = [(each, found) for each, found in findings.items() if found.state in _STATES]
    if not lost and isinstance(error, ActorError):
        return error
    causes = [f"{each.role} rank {each.rank} {_STATES[found.state]}, and " for each, found in lost[:3]]
    stacks = [
        f"\n  {each.role} rank {each.rank} is in {found.stack}"
        for each, found in findings.items()
        if found.stack and isinstance(error, ActorTimeout) and each.role == error.role
    ]
    message = "".join([*causes, str(error), *stacks[:_MOST_STACKS]])
    return ActorDied(message, *(lost[0][0][:3] if lost else (error.role, error.rank, error.actor_id)))


async def diagnosed(error: CallFailed, suspects: list[Member]) -> CallFailed:
    may_be_an_echo = isinstance(error, ActorError) and len(suspects) > 1
    if isinstance(error, OutOfHostMemory) or not (may_be_an_echo or isinstance(error, ActorTimeout)):
        return error
    findings = await examine(suspects)
    for each, found in findings.items():
        if found.state == "gone" and (cause := await each.group.lack_of_memory(each.rank)):
            return cause
    return explained(error, findings)


def _by_node(actors: list[Member]) -> dict[str, dict[Member, int]]:
    nodes: dict[str, dict[Member, int]] = defaultdict(dict)
    for each in actors:
        if (known := ray._private.state.actors(each.actor_id)).get("Pid"):
            nodes[known["Address"]["NodeID"]][each] = known["Pid"]
    return nodes

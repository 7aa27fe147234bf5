"""The controller's side of the gateway: it starts each agent with a key, and has its turns sampled."""

import asyncio
import secrets
import time
import uuid
from collections.abc import Coroutine
from functools import partial
from typing import Any

from paceline.protocol.batch import Completion
from paceline.protocol.episodes import AgentResult, AgentStart
from paceline.protocol.errors import JobFailed
from paceline.protocol.messages import GroupRequest
from paceline.services.controller.rollout.episodes.hosts import Actors, EpisodeTask
from paceline.services.controller.rollout.gateway.recorder import SampleTurn
from paceline.services.controller.rollout.gateway.server import Gateway
from paceline.services.controller.rollout.gateway.session import MAX_UNSAMPLED_REQUESTS, SessionStart
from paceline.services.controller.rollout.trajectory import Trajectory
from paceline.services.data.rows.turns import template_options
from paceline.workers.actors.environment_actor import EnvironmentActor

_FLOODED = AgentResult(
    error=f"the agent flooded the gateway with over {MAX_UNSAMPLED_REQUESTS} requests that got no sample"
)
_NO_REPLY = (
    "the agent never called the gateway, or got no reply, so its episode trains nothing; check its base URL"
)


class _Agent:
    """It adds up the time in which the agent waits for any turn."""

    def __init__(self, sample: SampleTurn) -> None:
        self.has_flooded: asyncio.Future[None] = asyncio.Future()
        self._sample, self._open_turns = sample, 0
        self._waited, self._counted_at = 0.0, 0.0

    async def sample(self, turn: GroupRequest) -> list[Completion]:
        self._count(1)
        try:
            return await self._sample(turn)
        finally:
            self._count(-1)

    def take_waited_seconds(self) -> float:
        self._count(0)
        seconds, self._waited = self._waited, 0.0
        return seconds

    def _count(self, change: int) -> None:
        now = time.monotonic()
        if self._open_turns:
            self._waited += now - self._counted_at
        self._open_turns, self._counted_at = self._open_turns + change, now


class AgentRunner:
    def __init__(self, gateway: Actors, model: str, episode_seconds: float) -> None:
        self._call, self._model, self._name = partial(gateway.call_one, 0), model, uuid.uuid4().hex
        self._report_seconds = episode_seconds / 10  # Most episodes end before their first report of waits.
        self._agents: dict[str, _Agent] = {}  # by key
        self._node_ips: dict[tuple[Actors, int], str] = {}
        self._samples: dict[int, list[Completion] | None] = {}  # that are yet to be sent
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_fetching = False
        self._failure: asyncio.Future[BaseException] = asyncio.Future()

    async def play(self, task: EpisodeTask) -> Trajectory:
        key = f"sk-{secrets.token_hex(24)}"
        options = template_options(task.prompt.row.columns)
        start = SessionStart(key, self._name, task.limits, task.seed, options, await self._node_ip(task))
        url = await self._call(Gateway.open, start)
        self._agents[key] = agent = _Agent(task.sample)
        if not self._is_fetching:
            self._is_fetching = True
            self._spawn(self._fetch_turns())
        agent_start = AgentStart(**dict(task.start), base_url=url, api_key=key, model=self._model)
        playing = asyncio.create_task(task.call(EnvironmentActor.play, agent_start))
        try:
            ends: list[asyncio.Future[Any]] = [playing, agent.has_flooded, self._failure]
            # An agent must not be penalized for a queue, a lost replica, or a round that another holds up.
            while not any(end.done() for end in ends):
                if waited := agent.take_waited_seconds():
                    await task.call(EnvironmentActor.extend, task.start.episode, waited)
                await asyncio.wait(ends, timeout=self._report_seconds, return_when=asyncio.FIRST_COMPLETED)
            result = playing.result() if playing.done() else _FLOODED
        finally:
            playing.cancel()
            trajectory = await self._close(key)
        if result.changed_file:
            raise JobFailed(
                f"the agent's file {result.changed_file} has changed since the job started, and nothing was "
                "trained on the change; restore it and resume, or resume with --apply-changes"
            )
        assert trajectory.episode
        if agent.has_flooded.done():  # This is a failure, also if it began at a limit.
            result = _FLOODED
        if not (trajectory.episode.calls or result.error):
            trajectory.episode.warnings.add(_NO_REPLY)
        trajectory.episode.set_agent_result(result, is_truncated=trajectory.truncated)
        return trajectory

    async def _close(self, key: str) -> Trajectory:
        try:
            if self._failure.done():
                raise self._failure.result()
            return await self._call(Gateway.close, key)
        finally:
            del self._agents[key]

    async def _node_ip(self, task: EpisodeTask) -> str:
        if (task.environment, task.rank) not in self._node_ips:
            self._node_ips[task.environment, task.rank] = await task.call(EnvironmentActor.node_ip)
        return self._node_ips[task.environment, task.rank]

    async def _fetch_turns(self) -> None:
        while self._agents:
            for key, number, turn in await self._call(Gateway.fetch, self._name):
                agent = self._agents.get(key)
                if turn:
                    self._spawn(self._sample(agent, number, turn))
                elif agent:
                    agent.has_flooded.set_result(None)
        self._is_fetching = False

    async def _sample(self, agent: _Agent | None, number: int, turn: GroupRequest) -> None:
        completions = None
        try:
            completions = await agent.sample(turn) if agent else None
        finally:
            if not self._samples:  # Those that a replica returned with this one go in the same call.
                self._spawn(self._send_samples())
            self._samples[number] = completions

    async def _send_samples(self) -> None:
        samples, self._samples = self._samples, {}
        await self._call(Gateway.answer, samples)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        """Every episode must learn of a failure here, or its agent would get the blame."""
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_result(error)

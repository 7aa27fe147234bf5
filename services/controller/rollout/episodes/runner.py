"""Episodes run side by side, each on one rank of the role `environment`, and none waits for another."""

import asyncio
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from paceline.protocol.config.job import JobSpec
from paceline.protocol.episodes import EpisodeStart
from paceline.protocol.messages import Sampling
from paceline.services.controller.rollout.episodes.agent_runner import AgentRunner
from paceline.services.controller.rollout.episodes.hosts import (
    Actors,
    EpisodeTask,
    NonRestartingHandle,
    RoleHandle,
)
from paceline.services.controller.rollout.episodes.tool_loop import ToolLoop
from paceline.services.controller.rollout.episodes.turn_queue import TurnQueue, TurnSource
from paceline.services.controller.rollout.gateway.recorder import Limits
from paceline.services.controller.rollout.trajectory import Branch, Trajectory
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.workers.actors.environment_actor import EnvironmentActor

Player = Callable[[EpisodeTask], Awaitable[Trajectory]]
OnEpisodes = Callable[[int, list[Trajectory]], None]  # gets a group's place among the draws


class EpisodeRunner:
    def __init__(
        self,
        job: JobSpec,
        encoder: ObservationEncoder,
        environment: RoleHandle,
        gateway: RoleHandle,
        rollout: TurnSource,
    ) -> None:
        self._spec, self._is_deterministic, self._encoder = job.rollout, job.deterministic, encoder
        self._environment, self._gateway = environment, gateway
        self._rollout, self._model = rollout, job.model
        self._agent_runners: dict[Actors, AgentRunner] = {}  # A gateway that is started again gets a new one.
        self._slots = asyncio.Semaphore(job.rollout.max_episodes)
        self._in_flight = Counter[int]()  # by rank

    async def generate(
        self, prompts: Sequence[Prompt], draws: Sequence[Draw], sampling: Sampling, on_group: OnEpisodes
    ) -> None:
        """There is one prompt for each draw. After a loss, a deterministic job gets every group again."""
        play_all = partial(self._play_all, prompts, draws, sampling, on_group)
        if not self._is_deterministic:
            await play_all(self._environment, self._gateway)
            return
        # Its turns must be sampled in the same rounds as without the loss, so all episodes start again.
        await self._gateway.run(
            lambda gateway: self._environment.run(
                lambda environment: play_all(NonRestartingHandle(environment), NonRestartingHandle(gateway))
            )
        )

    async def _play_all(
        self,
        prompts: Sequence[Prompt],
        draws: Sequence[Draw],
        sampling: Sampling,
        on_group: OnEpisodes,
        environment: RoleHandle,
        gateway: RoleHandle,
    ) -> None:
        size = len(draws[0].seeds)
        lockstep = self._spec.max_episodes if self._is_deterministic else None
        queue = TurnQueue(self._rollout, sampling, size, size * len(draws), lockstep)
        episodes = [
            asyncio.create_task(
                self._episode(environment, gateway, queue, key * size + index, prompt, draw, index)
            )
            for key, (prompt, draw) in enumerate(zip(prompts, draws, strict=True))
            for index in range(size)
        ]

        async def group(key: int) -> None:
            on_group(key, await asyncio.gather(*episodes[key * size : (key + 1) * size]))

        groups = asyncio.gather(*map(group, range(len(draws))))
        try:
            ends: list[asyncio.Future[Any]] = [groups, queue.failure]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if queue.failure.done():
                raise queue.failure.result()
            groups.result()
        finally:
            queue.cancel()
            for task in episodes:
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(groups, *episodes, return_exceptions=True)  # Each ends its processes.

    async def _episode(
        self,
        environment: RoleHandle,
        gateway: RoleHandle,
        queue: TurnQueue,
        number: int,
        prompt: Prompt,
        draw: Draw,
        index: int,
    ) -> Trajectory:
        """If the gateway or an environment actor is lost, the episode is played again with the same seeds."""
        spec = self._spec
        limits = Limits(len(prompt.ids) + queue.sampling.max_new_tokens, spec.max_turns, spec.max_turn_tokens)

        def on_a_rank(player: Player, actors: Actors) -> Awaitable[Trajectory]:
            start = EpisodeStart(episode=uuid.uuid4().hex, row=prompt.row, seed=draw.seeds[0] % 2**32)
            rank = min(range(len(actors)), key=self._in_flight.__getitem__)
            sample = partial(queue.sample, number)
            return self._play(
                player, EpisodeTask(prompt, start, limits, draw.seeds[index], sample, actors, rank)
            )

        def through_gateway(actors: Actors) -> Awaitable[Trajectory]:
            if actors not in self._agent_runners:
                self._agent_runners[actors] = AgentRunner(actors, self._model, spec.episode_seconds)
            return environment.run(partial(on_a_rank, self._agent_runners[actors].play))

        async with self._slots:
            if spec.agent:
                trajectory = await gateway.run(through_gateway)
            else:
                trajectory = await environment.run(partial(on_a_rank, self._play_with_tools))
        queue.end_episode()
        if not trajectory.branches:  # A sample has at least one token.
            trajectory.branches = [Branch.untrained(prompt.ids.tolist(), prompt.ids[-1:].tolist())]
        return trajectory

    async def _play(self, player: Player, task: EpisodeTask) -> Trajectory:
        self._in_flight[task.rank] += 1
        try:
            trajectory = await player(task)
        finally:
            self._in_flight[task.rank] -= 1
            ending = await task.call(EnvironmentActor.end, task.start.episode)
        assert trajectory.episode
        trajectory.episode.add(ending)
        return trajectory

    async def _play_with_tools(self, task: EpisodeTask) -> Trajectory:
        return await ToolLoop(self._spec, self._encoder, task).play()

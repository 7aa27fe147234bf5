"""Playing episodes, all at once: sample a turn, let the world react, and append what it says."""

import asyncio
import uuid
from collections.abc import Callable, Sequence

import numpy as np

from paceline.protocol.batch import Batch
from paceline.protocol.episodes import Action, EpisodeStart, StepResult, ToolCall
from paceline.protocol.messages import GroupRequest, Row
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.rollout.episode import Episode, episode_group
from paceline.services.controller.rollout.router import Homes, RolloutPool
from paceline.services.controller.rollout.turn_queue import TurnQueue
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.data.rows.turns import template_options
from paceline.services.plan.plan import Plan
from paceline.workers.actors.environment_actor import EnvironmentActor


class EpisodeRunner:
    def __init__(self, plan: Plan, roles: Roles, pool: RolloutPool) -> None:
        assert plan.observations is not None
        self._spec, self._chat, self._observations = plan.job.rollout, plan.chat, plan.observations
        self._world, self._pool, self._in_step = roles.world, pool, roles.sampler == "transformers"

    async def play(
        self,
        prompts: Sequence[Prompt],
        draws: Sequence[Draw],
        temperature: float,
        on_group: Callable[[int, Batch, list[Episode]], None],
    ) -> None:
        """One prompt for each draw."""
        size = len(draws[0].seeds)
        queue = TurnQueue(self._pool, temperature, Homes(size), size * len(draws), in_step=self._in_step)

        async def group(key: int, prompt: Prompt, draw: Draw) -> None:
            episodes = await asyncio.gather(
                *(self._episode(queue, key * size + i, prompt, draw, i) for i in range(size))
            )
            on_group(key, episode_group(episodes, len(prompt.ids)), episodes)

        groups = [
            asyncio.create_task(group(key, *each))
            for key, each in enumerate(zip(prompts, draws, strict=True))
        ]
        try:
            await asyncio.gather(*groups)
        finally:
            queue.cancel()
            for task in groups:
                task.cancel()

    async def _episode(self, queue: TurnQueue, key: int, prompt: Prompt, draw: Draw, index: int) -> Episode:
        spec, name = self._spec, uuid.uuid4().hex
        end = len(prompt.ids) + spec.max_new_tokens
        episode = await self._begin(name, prompt, draw.seeds[0], end)
        for number in range(0 if episode.failure else spec.max_turns):
            seeds, room = [_turn_seed(draw.seeds[index], number)], end - len(episode.ids)
            sampled = await queue.sample(
                GroupRequest(key=key, prompt_ids=episode.ids, seeds=seeds, max_new_tokens=room)
            )
            episode.is_cut = bool(sampled.truncated)
            tools = None if episode.is_cut else self._observations.tools  # A turn that was cut calls nothing.
            # Only the first turn continues one that the row has begun.
            row = prompt.row.model_copy(update={"prompt": episode.turns}) if number else prompt.row
            reply = self._chat.parse(sampled.tokens.ids.tolist(), episode.ids, row, tools)
            turn, calls = reply.as_turn(), reply.calls
            episode.add_sampled(sampled)
            episode.turns.append(turn)
            if not (calls or spec.environment):
                break
            is_last = episode.is_cut or number + 1 == spec.max_turns or episode.seconds > spec.episode_seconds
            # A tool's result would go unread after the last turn. An environment's reward still counts.
            step_result = (
                StepResult() if calls and is_last else await self._step(episode, name, turn["content"], calls)
            )
            if step_result.is_over:
                break
            episode.is_cut = is_last or not self._observe(episode, prompt.row, step_result, end)
            if episode.is_cut:
                break
        queue.leave()
        if spec.environment:
            await self._world.call_one(0, EnvironmentActor.end, name)
        return episode

    async def _begin(self, name: str, prompt: Prompt, seed: int, end: int) -> Episode:
        ids, step_result = prompt.ids.tolist(), StepResult()
        if self._spec.environment:
            start = EpisodeStart(episode=name, row=prompt.row, seed=seed % 2**32)
            step_result = await self._world.call_one(0, EnvironmentActor.begin, start)
        if step_result.turns:
            longer = self._observations.prompt_ids(prompt.row, step_result.turns[0]["content"])
            if len(longer) >= end:
                step_result = StepResult(
                    error="the environment's first observation takes all of rollout.max_new_tokens"
                )
            else:
                ids = longer
        episode = Episode.after(ids)
        if step_result.error:
            episode.failure = step_result
            episode.add_given(ids[-1:])  # A sample has at least one token.
        else:
            episode.opening = "".join(turn["content"] for turn in step_result.turns)
        return episode

    async def _step(self, episode: Episode, name: str, text: str, calls: list[ToolCall]) -> StepResult:
        step_result = await self._world.call_one(
            0, EnvironmentActor.step, Action(episode=name, text=text, calls=calls)
        )
        episode.seconds += step_result.seconds
        episode.reward += step_result.reward
        episode.calls += len(step_result.turns) if calls else 0
        episode.failed_calls += step_result.failed_calls
        if step_result.error:
            episode.failure = step_result
        return step_result

    def _observe(self, episode: Episode, row: Row, step_result: StepResult, end: int) -> bool:
        """False if it would leave no room for a reply."""
        most = self._spec.max_observation_tokens
        turns = [
            turn | {"content": self._observations.shortened(turn["content"], most)}
            for turn in step_result.turns
        ]
        is_closed = episode.ids[-1] in self._chat.stop_ids
        ids = self._observations.observation_ids(turns, template_options(row.columns), is_closed=is_closed)
        if len(episode.ids) + len(ids) >= end:
            return False
        episode.add_given(ids)
        episode.turns += turns
        return True


def _turn_seed(seed: int, turn: int) -> int:
    return int(
        np.random.SeedSequence(seed, spawn_key=(turn,)).generate_state(1, np.uint64)[0] >> np.uint64(1)
    )

"""All episodes run at once: each samples a turn, steps its tools or environment, and appends the result."""

import asyncio
import uuid
from collections.abc import Sequence

import numpy as np

from paceline.protocol.config.job import RolloutSpec
from paceline.protocol.episodes import Action, EpisodeStart, StepResult, ToolCall
from paceline.protocol.messages import GroupRequest, Row, Sampling
from paceline.services.controller.groups.actor_group import ActorGroup
from paceline.services.controller.rollout.service import Affinity, OnGroup, RolloutService
from paceline.services.controller.rollout.trajectory import Branch, Episode, Trajectory
from paceline.services.data.chat.format import ChatFormat
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.data.rows.turns import template_options
from paceline.workers.actors.environment_actor import EnvironmentActor

_GATHERING_SECONDS = 0.002


class TurnQueue:
    """It gathers the episodes' next turns into requests.

    An engine without continuous batching needs `in_lockstep`, which waits for every live episode's turn.
    """

    def __init__(
        self,
        rollout: RolloutService,
        sampling: Sampling,
        affinity: Affinity,
        episodes: int,
        *,
        in_lockstep: bool,
    ) -> None:
        self._rollout, self.sampling, self._affinity = rollout, sampling, affinity
        self._live, self._in_lockstep = episodes, in_lockstep
        self._waiting: list[GroupRequest] = []
        self._replies: dict[int, asyncio.Future[Trajectory]] = {}
        self._requests: set[asyncio.Task[None]] = set()

    async def sample(self, turn: GroupRequest) -> Trajectory:
        self._replies[turn.key] = reply = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._send_if_due()
        return await reply

    def end_episode(self) -> None:
        self._live -= 1
        if self._in_lockstep:
            self._send_if_due()

    def cancel(self) -> None:
        for request in self._requests:
            request.cancel()

    def _send_if_due(self) -> None:
        if self._waiting and len(self._waiting) == (self._live if self._in_lockstep else 1):
            self._requests.add(request := asyncio.create_task(self._send()))
            request.add_done_callback(self._requests.discard)

    async def _send(self) -> None:
        await asyncio.sleep(_GATHERING_SECONDS)
        turns, self._waiting = sorted(self._waiting, key=lambda turn: turn.key), []
        replies = {turn.key: self._replies.pop(turn.key) for turn in turns}
        most = max(turn.max_new_tokens or 1 for turn in turns)
        request = self.sampling.model_copy(update={"max_new_tokens": most}).request(turns)
        try:
            await self._rollout.generate(
                request, lambda key, group: replies.pop(key).set_result(group[0]), self._affinity
            )
        except Exception as error:
            for reply in replies.values():
                if not reply.done():
                    reply.set_exception(error)


class EpisodeRunner:
    def __init__(
        self,
        spec: RolloutSpec,
        chat: ChatFormat,
        observations: ObservationEncoder,
        environment: ActorGroup,
        rollout: RolloutService,
        *,
        in_lockstep: bool,
    ) -> None:
        self._spec, self._chat, self._observations = spec, chat, observations
        self._environment, self._rollout, self._in_lockstep = environment, rollout, in_lockstep

    async def generate(
        self, prompts: Sequence[Prompt], draws: Sequence[Draw], sampling: Sampling, on_group: OnGroup
    ) -> None:
        """There is one prompt for each draw."""
        size = len(draws[0].seeds)
        queue = TurnQueue(
            self._rollout, sampling, Affinity(size), size * len(draws), in_lockstep=self._in_lockstep
        )

        async def group(key: int, prompt: Prompt, draw: Draw) -> None:
            episodes = (self._episode(queue, key * size + i, prompt, draw, i) for i in range(size))
            on_group(key, await asyncio.gather(*episodes))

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

    async def _episode(
        self, queue: TurnQueue, key: int, prompt: Prompt, draw: Draw, index: int
    ) -> Trajectory:
        spec, name, episode = self._spec, uuid.uuid4().hex, Episode()
        end = len(prompt.ids) + queue.sampling.max_new_tokens
        trajectory = await self._reset(episode, name, prompt, draw.seeds[0], end)
        for number in range(0 if episode.failure else spec.max_turns):
            seeds, context = [_turn_seed(draw.seeds[index], number)], _all_ids(trajectory)
            sampled = await queue.sample(
                GroupRequest(key=key, prompt_ids=context, seeds=seeds, max_new_tokens=end - len(context))
            )
            trajectory.truncated = sampled.truncated
            tools = None if sampled.truncated else self._observations.tools  # A truncated turn calls nothing.
            # Only the first turn continues one that the row has begun.
            row = prompt.row.model_copy(update={"prompt": episode.turns}) if number else prompt.row
            reply = self._chat.parse(sampled.branches[0].ids.tolist(), context, row, tools)
            turn, calls = reply.as_turn(), reply.calls
            _append(trajectory, sampled.branches[0])
            episode.turns.append(turn)
            episode.answer = reply.answer
            if not (calls or spec.environment):
                break
            is_last = (
                sampled.truncated or number + 1 == spec.max_turns or episode.seconds > spec.episode_seconds
            )
            # A tool's result would go unread after the last turn. An environment's reward still counts.
            step_result = (
                StepResult() if calls and is_last else await self._step(episode, name, turn["content"], calls)
            )
            if step_result.is_over:
                break
            if is_last or not self._observe(trajectory, episode, prompt.row, step_result, end):
                trajectory.truncated = True
                break
        queue.end_episode()
        ending = await self._environment.call_one(0, EnvironmentActor.end, name)
        episode.reward += ending.reward
        episode.failure = episode.failure or (ending if ending.error else None)
        return trajectory

    async def _reset(self, episode: Episode, name: str, prompt: Prompt, seed: int, end: int) -> Trajectory:
        ids, start = prompt.ids.tolist(), EpisodeStart(episode=name, row=prompt.row, seed=seed % 2**32)
        step_result = await self._environment.call_one(0, EnvironmentActor.begin, start)
        if step_result.turns:
            longer = self._observations.prompt_ids(prompt.row, step_result.turns[0]["content"])
            if len(longer) >= end:
                step_result = StepResult(
                    error="the environment's first observation takes all of rollout.max_new_tokens"
                )
            else:
                ids = longer
        trajectory = Trajectory([Branch.of_given(ids, [])], episode=episode)
        if step_result.error:
            episode.failure = step_result
            _append(trajectory, Branch.of_given([], ids[-1:]))  # A sample has at least one token.
        else:
            episode.opening = "".join(turn["content"] for turn in step_result.turns)
        return trajectory

    async def _step(self, episode: Episode, name: str, text: str, calls: list[ToolCall]) -> StepResult:
        step_result = await self._environment.call_one(
            0, EnvironmentActor.step, Action(episode=name, text=text, calls=calls)
        )
        episode.seconds += step_result.seconds
        episode.reward += step_result.reward
        episode.tool_calls += len(step_result.turns) if calls else 0
        episode.failed_tool_calls += step_result.failed_calls
        if step_result.error:
            episode.failure = step_result
        return step_result

    def _observe(
        self, trajectory: Trajectory, episode: Episode, row: Row, step_result: StepResult, end: int
    ) -> bool:
        """Return false if the observation would leave no room for a reply."""
        most = self._spec.max_observation_tokens
        turns = [
            turn | {"content": self._observations.shortened(turn["content"], most)}
            for turn in step_result.turns
        ]
        is_closed = _all_ids(trajectory)[-1] in self._chat.stop_ids
        ids = self._observations.observation_ids(turns, template_options(row.columns), is_closed=is_closed)
        if len(_all_ids(trajectory)) + len(ids) >= end:
            return False
        _append(trajectory, Branch.of_given([], ids))
        episode.turns += turns
        return True


def _all_ids(trajectory: Trajectory) -> list[int]:
    (branch,) = trajectory.branches
    return branch.prompt_ids + branch.ids.tolist()


def _append(trajectory: Trajectory, part: Branch) -> None:
    (branch,) = trajectory.branches
    trajectory.branches = [Branch.joined(branch.prompt_ids, [branch, part])]


def _turn_seed(seed: int, turn: int) -> int:
    return int(
        np.random.SeedSequence(seed, spawn_key=(turn,)).generate_state(1, np.uint64)[0] >> np.uint64(1)
    )

"""From a sampled group to a scored one: rewards, the passes of the other models, and advantages."""

import asyncio
from collections.abc import Sequence

from paceline.protocol.batch import Batch
from paceline.protocol.messages import RewardRequest, Row
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.rollout.episode import Episode, as_opened
from paceline.services.controller.rollout.experience import ScoredGroup, with_advantages
from paceline.services.controller.scoring.reference_queue import ReferenceQueue
from paceline.services.controller.scoring.reward_failures import penalized
from paceline.services.controller.scoring.reward_manager import RewardManager
from paceline.services.controller.scoring.scoring_queue import ScoringQueue
from paceline.services.data.order import Draw
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import TrainerActor
from paceline.workers.rewards.scorer import summed


class GroupScorer:
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._job, self._chat = plan.job, plan.chat
        self._rewards = RewardManager(plan, roles)
        self._reference = ReferenceQueue(plan, roles)
        self._critic = ScoringQueue(roles.critic, TrainerActor.values)

    async def score(
        self, draw: Draw, row: Row, batch: Batch, episodes: Sequence[Episode], *, trains: bool
    ) -> ScoredGroup:
        job, request = self._job, self._reward_request(row, batch, episodes)
        passes = []
        if job.teacher or (trains and job.needs_reference):
            passes.append(self._reference.score(batch))
        if trains and not job.rollout.max_staleness:
            passes.append(self._add_values(batch))
        rewards, _ = await asyncio.gather(self._rewards.score(request), asyncio.gather(*passes))
        if job.rollout.environment:
            rewards = [
                summed(r, each.environment_reward()) for r, each in zip(rewards, episodes, strict=True)
            ]
        rewards, unset = penalized(rewards, job.scoring.on_failure), [None] * len(rewards)
        group = ScoredGroup(draw, request.row, batch, request.completions, rewards, unset, episodes=episodes)
        return with_advantages(group, job) if trains else group

    async def add_late_values(self, groups: list[ScoredGroup]) -> None:
        """Groups that were sampled ahead wait for this: the critic has changed since they finished."""
        if self._job.rollout.max_staleness:
            await asyncio.gather(*(self._add_values(group.batch) for group in groups))

    def _reward_request(self, row: Row, batch: Batch, episodes: Sequence[Episode]) -> RewardRequest:
        ids, turns, answers = batch.completion_ids(), None, None
        if episodes:  # The last reply alone: a tool's output must not pass for the model's answer.
            row = as_opened(row, episodes)
            texts = ["".join(each.replies[-1:]) for each in episodes]
            turns = [each.turns for each in episodes]
        else:
            prompt = batch.prompt_ids.tolist()
            replies = [self._chat.parse(own, prompt, row) for own in ids]
            texts, answers = [reply.text for reply in replies], [reply.answer for reply in replies]
        return RewardRequest(
            row=row,
            completions=texts,
            completion_ids=ids,
            truncated=batch.truncated.tolist(),
            answers=answers,
            turns=turns,
            step=int(batch.tokens.policy_version.max()),
        )

    async def _add_values(self, batch: Batch) -> None:
        if self._job.has_critic:
            batch.tokens.old_value = (await self._critic.result(batch)).value

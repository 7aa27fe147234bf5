"""From rows to samples. Each group is scored as it finishes, while the others still sample."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.protocol.batch import Batch
from paceline.protocol.messages import GroupRequest, SampleRequest
from paceline.protocol.visuals import Visual
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.rollout.episode import Episode
from paceline.services.controller.rollout.episode_runner import EpisodeRunner
from paceline.services.controller.rollout.experience import ScoredGroup
from paceline.services.controller.rollout.image_loading import load_visuals
from paceline.services.controller.rollout.router import RolloutPool
from paceline.services.controller.rollout.weight_sync import WeightSync
from paceline.services.controller.scoring.group_scorer import GroupScorer
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.plan.plan import Plan

_PICTURED_ROWS = 128  # held-out ones whose pixels are in memory at once


@dataclass
class Rollout:
    """Groups under way. Await `sampled`, then `groups()`."""

    sampled: asyncio.Task[None]
    scoring: dict[int, asyncio.Task[ScoredGroup]]

    async def groups(self) -> list[ScoredGroup]:
        """In the order drawn, however they finished."""
        await self.sampled
        return await asyncio.gather(*(self.scoring[key] for key in sorted(self.scoring)))

    def cancel(self) -> None:
        for task in (self.sampled, *self.scoring.values()):
            task.cancel()


class Rollouts:
    def __init__(self, plan: Plan, roles: Roles, sync: WeightSync, scorer: GroupScorer) -> None:
        self._plan, self._job, self._scorer = plan, plan.job, scorer
        self._pool = RolloutPool(roles.replicas, sync, is_deterministic=plan.job.deterministic)
        self._episodes = EpisodeRunner(plan, roles, self._pool) if plan.observations else None

    def start_training(self, draws: list[Draw]) -> Rollout:
        return self._start(self._plan.train.prompts, draws, self._job.rollout.temperature, trains=True)

    async def held_out_groups(self) -> list[ScoredGroup]:
        prompts, groups = self._plan.held_out.prompts, []
        size = _PICTURED_ROWS if self._plan.multimodal else len(prompts)
        for first in range(0, len(prompts), size):
            drawn = [Draw(0, row, [row]) for row in range(len(prompts))[first : first + size]]
            groups += await self.start_evaluation(prompts, drawn, 0.0).groups()
        return groups

    def start_evaluation(self, prompts: Sequence[Prompt], draws: list[Draw], temperature: float) -> Rollout:
        return self._start(prompts, draws, temperature, trains=False)

    def _start(
        self, rows: Sequence[Prompt], draws: list[Draw], temperature: float, *, trains: bool
    ) -> Rollout:
        prompts = [rows[draw.row] for draw in draws]
        scoring: dict[int, asyncio.Task[ScoredGroup]] = {}
        held_back: dict[int, tuple[Batch, Sequence[Episode]]] = {}
        visuals: list[list[Visual]] = []

        def score(key: int, batch: Batch, episodes: Sequence[Episode]) -> None:
            scoring[key] = asyncio.create_task(
                self._scorer.score(draws[key], prompts[key].row, batch, episodes, trains=trains)
            )

        def on_group(key: int, batch: Batch, episodes: Sequence[Episode] = ()) -> None:
            if visuals and (trains or self._job.teacher):
                batch.show(visuals[key])
            # Which groups share a reference pass changes its last bits, so timing must not decide that.
            if self._job.deterministic:
                held_back[key] = batch, episodes
            else:
                score(key, batch, episodes)

        async def sample() -> None:
            if self._episodes:
                await self._episodes.play(prompts, draws, temperature, on_group)
            else:
                visuals.extend(await load_visuals(self._plan.multimodal, prompts))
                await self._pool.sample(self._request(prompts, visuals, draws, temperature), on_group)
            for key in sorted(held_back):
                score(key, *held_back[key])

        return Rollout(asyncio.create_task(sample()), scoring)

    def _request(
        self, prompts: list[Prompt], visuals: list[list[Visual]], draws: list[Draw], temperature: float
    ) -> SampleRequest:
        groups = [
            GroupRequest(
                key=key, prompt_ids=prompts[key].ids.tolist(), seeds=draw.seeds, visuals=visuals[key]
            )
            for key, draw in enumerate(draws)
        ]
        return SampleRequest(
            groups=groups, max_new_tokens=self._job.rollout.max_new_tokens, temperature=temperature
        )

"""This actor runs the job's tools and environments, for all episodes at once."""

from paceline.protocol.episodes import Action, EnvironmentSetup, EpisodeStart, StepResult
from paceline.workers.actors.logging_actor import UserCodeActor
from paceline.workers.episodes.isolation import IsolatedWorker


class EnvironmentActor(UserCodeActor):
    async def start(self, setup: EnvironmentSetup) -> None:
        self._cap_output()
        self._worker = IsolatedWorker(setup)
        await self._worker.start()

    async def begin(self, start: EpisodeStart) -> StepResult:
        return await self._worker.begin(start)

    async def step(self, action: Action) -> StepResult:
        return await self._worker.step(action)

    async def end(self, episode: str) -> None:
        await self._worker.end(episode)

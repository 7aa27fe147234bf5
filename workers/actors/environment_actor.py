"""Runs the job's tools and environments, for all episodes at once."""

from paceline.protocol.episodes import Action, EpisodeStart, Reaction, WorldSetup
from paceline.workers.actors.logging_actor import UserCodeActor
from paceline.workers.episodes.isolation import IsolatedWorld


class WorldActor(UserCodeActor):
    async def start(self, setup: WorldSetup) -> None:
        self._cap_output()
        self._world = IsolatedWorld(setup)
        await self._world.start()

    async def begin(self, start: EpisodeStart) -> Reaction:
        return await self._world.begin(start)

    async def react(self, action: Action) -> Reaction:
        return await self._world.react(action)

    async def end(self, episode: str) -> None:
        await self._world.end(episode)

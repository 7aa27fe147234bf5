"""With `algorithm.reference_every`, the reference takes the policy's weights every so many steps.

They travel through the run folder, where a reference that starts again finds them too. Each checkpoint links
to the files of its reference, so a resume needs nothing but that checkpoint.
"""

import asyncio
import os
import shutil
from pathlib import Path

from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import StateRequest
from paceline.services.controller.groups.roles import Roles
from paceline.services.run.checkpoints import path_of
from paceline.services.run.folder import RunFolder
from paceline.workers.actors.model_actors import RankActor, TrainerActor

_IN_CHECKPOINT = "reference"


class ReferenceWeights:
    def __init__(self, job: JobSpec, roles: Roles, folder: RunFolder) -> None:
        self._job, self._roles, self._folder = job, roles, folder
        self._current: Path | None = None  # None while the reference is the step-0 policy

    async def restore(self, step: int) -> None:
        """Give a new reference the weights that the checkpoint of this step was trained against."""
        self.discard()
        saved = path_of(self._folder.checkpoints, step) / _IN_CHECKPOINT
        if saved.is_dir() and self._job.needs_reference and not self._job.teacher:
            # The checkpoint may be pruned long before the next refresh.
            await asyncio.to_thread(_link_files, saved, weights := self._folder.reference / "resumed")
            await self._load(weights)

    async def refresh(self, step: int) -> None:
        """Copy the policy as it is after this step."""
        weights = path_of(self._folder.reference, step)
        await self._roles.trainer.call(TrainerActor.save_weights, StateRequest(folder=weights))
        await self._load(weights)

    async def add_to(self, checkpoint: Path) -> None:
        if self._current:
            await asyncio.to_thread(_link_files, self._current, checkpoint / _IN_CHECKPOINT)

    def discard(self) -> None:
        shutil.rmtree(self._folder.reference, ignore_errors=True)

    async def _load(self, weights: Path) -> None:
        request = StateRequest(folder=weights)
        if self._job.is_own_reference:
            await self._roles.trainer.call(RankActor.load_reference, request)
        else:
            await self._roles.reference.call_and_replay(RankActor.load_reference, request)
        former, self._current = self._current, weights
        if former:
            shutil.rmtree(former)


def _link_files(source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for file in source.iterdir():
        try:
            os.link(file, target / file.name)
        except OSError:  # A mounted bucket has no hard links, and `checkpoints` may be on another disk.
            shutil.copyfile(file, target / file.name)

"""Episodes can be played without a cluster or weights, against a scripted model. `paceline check` does so."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from paceline.protocol.batch import Completion
from paceline.protocol.config.job import JobSpec
from paceline.protocol.messages import GroupRequest, SampleRequest, Sampling
from paceline.services.controller.rollout.episodes.hosts import InProcess
from paceline.services.controller.rollout.episodes.runner import EpisodeRunner
from paceline.services.controller.rollout.episodes.turn_queue import TurnSource
from paceline.services.controller.rollout.gateway.app import GatewaySetup
from paceline.services.controller.rollout.gateway.server import LOOPBACK, Gateway
from paceline.services.controller.rollout.service import Affinity, OnGroup
from paceline.services.controller.rollout.trajectory import Episode, Trajectory
from paceline.services.data.chat.observations import ObservationEncoder
from paceline.services.data.order import Draw
from paceline.services.data.prompt_set import Prompt
from paceline.services.plan.episodes import environment_setup
from paceline.workers.episodes.pool import EpisodePool


class ScriptedModel:
    def __init__(self, reply: Callable[[GroupRequest], list[int]]) -> None:
        """`reply` gives the ids that answer a turn, with their stop token."""
        self._reply = reply

    async def generate(self, request: SampleRequest, on_group: OnGroup, affinity: Affinity) -> None:
        for turn in request.groups:
            whole = self._reply(turn)
            ids = whole[: turn.max_new_tokens]
            completion = Completion(ids, [-1.0] * len(ids), [0] * len(ids), truncated=ids != whole)
            on_group(turn.key, [completion] * len(turn.seeds))


class _LocalPool(EpisodePool):
    async def node_ip(self) -> str:
        return LOOPBACK


@asynccontextmanager
async def local_runner(
    job: JobSpec, encoder: ObservationEncoder, vocabulary: int, model: TurnSource
) -> AsyncIterator[EpisodeRunner]:
    """The gateway runs on this event loop. The user's code has processes of its own, as in a job."""
    pool, gateway = _LocalPool(environment_setup(job)), Gateway()
    await gateway.start(GatewaySetup(encoder.chat, job.model, vocabulary))
    try:
        await pool.start()
        yield EpisodeRunner(job, encoder, InProcess(pool), InProcess(gateway), model)
    finally:
        await pool.close()
        await gateway.stop()


async def trial_episode(
    job: JobSpec, encoder: ObservationEncoder, vocabulary: int, prompt: Prompt, reply: str
) -> Episode:
    """Play one episode, in which the model says `reply` at every turn."""
    ids = encoder.chat.encode(reply)[0] + encoder.chat.stop_ids[:1]
    sampling = Sampling(max_new_tokens=job.rollout.max_new_tokens, temperature=job.rollout.temperature)
    played: list[Trajectory] = []
    async with local_runner(job, encoder, vocabulary, ScriptedModel(lambda turn: ids)) as runner:
        await runner.generate([prompt], [Draw(0, 0, [0])], sampling, lambda key, group: played.extend(group))
    assert played[0].episode
    return played[0].episode

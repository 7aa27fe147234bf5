"""Runs the job's reward functions, so that a user's code is outside the controller and under a deadline."""

from protocol.messages import Reward, RewardRequest, RewardSetup
from workers.actors.logging_actor import LoggingActor
from workers.rewards.scorer import Scorer


class RewardActor(LoggingActor):
    def start(self, setup: RewardSetup) -> None:
        self._scorer = Scorer(setup.rewards)

    def score(self, request: RewardRequest) -> list[Reward]:
        return self._scorer.score(request)

"""What a loss needs of the reference, or of the teacher."""

from paceline.protocol.batch import Batch
from paceline.services.controller.groups.roles import Roles
from paceline.services.controller.scoring.scoring_queue import ScoringQueue
from paceline.services.plan.plan import Plan
from paceline.workers.actors.model_actors import RankActor, ReferenceActor


class ReferenceQueue(ScoringQueue):
    def __init__(self, plan: Plan, roles: Roles) -> None:
        self._is_teacher = bool(plan.job.teacher)
        ranks = roles.reference or roles.trainer  # Under LoRA, the trainer's answer the reference's call too.
        super().__init__(ranks, ReferenceActor.score_as_teacher if self._is_teacher else RankActor.score)

    async def score(self, group: Batch, *, alone: bool = False) -> None:
        """Fills in its `teacher_outputs` or its `reference_logprob`."""
        result = await (self.result_alone(group) if alone else self.result(group))
        if self._is_teacher:
            group.teacher_outputs = result
        else:
            group.tokens.reference_logprob = result.logprob

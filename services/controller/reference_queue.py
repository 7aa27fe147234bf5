"""What a loss needs of the reference, or of the teacher."""

from protocol.batch import Batch
from services.controller.actor_group import ActorGroup
from services.controller.scoring_queue import ScoringQueue
from workers.actors.model_actors import RankActor, ReferenceActor


class ReferenceQueue(ScoringQueue):
    """Under LoRA, `ranks` are the trainer's, which answer the reference's call too."""

    def __init__(self, ranks: ActorGroup, *, is_teacher: bool = False) -> None:
        super().__init__(ranks, ReferenceActor.teach if is_teacher else RankActor.score)
        self._is_teacher = is_teacher

    async def score(self, group: Batch, *, alone: bool = False) -> None:
        """Fills in its `lesson` or its `reference_logprob`."""
        result = await (self.result_alone(group) if alone else self.result(group))
        if self._is_teacher:
            group.lesson = result
        else:
            group.tokens.reference_logprob = result.logprob

"""Each actor is one rank of a model, trained (policy, critic) or not (reference, teacher, reward model).

Every rank of a group gets every call. Tensors come back from the first rank only.
"""

from typing import TypeVar

import torch
import torch.distributed as dist
from ray.util import get_node_ip_address

from paceline.protocol.batch import Batch, TeacherHead, TeacherOutputs, TokenScores
from paceline.protocol.messages import (
    Address,
    EngineSetup,
    EvalResult,
    ExpectedWeights,
    ExportRequest,
    Rendezvous,
    StateRequest,
    SyncOffer,
    TensorSpec,
    TrainerSetup,
    TrainRequest,
    TrainResult,
    UpdateGroupSetup,
    WeightUpdate,
)
from paceline.workers.actors.logging_actor import LoggingActor
from paceline.workers.engine.engine import Engine
from paceline.workers.runtime.rendezvous import join_process_group, open_store
from paceline.workers.sync.source import WeightSource
from paceline.workers.trainer import Trainer

Result = TypeVar("Result")


def _from_first_rank(result: Result) -> Result | None:
    return result if dist.get_rank() == 0 else None


class RankActor(LoggingActor):
    def open_store(self) -> Address:
        self._store, address = open_store(get_node_ip_address())
        return address

    def join_ranks(self, rendezvous: Rendezvous) -> None:
        join_process_group(rendezvous)

    def score(self, batch: Batch) -> TokenScores | None:
        return _from_first_rank(self._reference_scores(batch))

    def _reference_scores(self, batch: Batch) -> TokenScores:
        raise NotImplementedError

    def release_memory(self) -> None:
        """Hand the allocator's spare blocks to the other roles on this GPU."""
        torch.cuda.empty_cache()


class ReferenceActor(RankActor):
    def start(self, setup: EngineSetup) -> None:
        self._engine = Engine(setup, trainable=False)

    def _reference_scores(self, batch: Batch) -> TokenScores:
        return self._engine.score(batch)

    def score_as_teacher(self, batch: Batch) -> TeacherOutputs | None:
        return self._engine.score_as_teacher(batch)

    def teacher_head(self) -> TeacherHead | None:
        return _from_first_rank(self._engine.teacher_head())


class TrainerActor(RankActor):
    def start(self, setup: TrainerSetup) -> None:
        self._trainer = Trainer(setup)
        self._source: WeightSource | None = None

    def why_unpacked(self) -> str | None:
        return self._trainer.engine.why_unpacked

    def _reference_scores(self, batch: Batch) -> TokenScores:
        """Under LoRA, these ranks stand in for the reference's."""
        return self._trainer.score_as_reference(batch)

    def train(self, request: TrainRequest, batch: Batch) -> TrainResult:
        return self._trainer.train(request, batch)

    def evaluate(self, batch: Batch) -> EvalResult:
        return self._trainer.evaluate(batch)

    def values(self, batch: Batch) -> TokenScores | None:
        return _from_first_rank(self._trainer.engine.score(batch))

    def learn_from(self, head: TeacherHead) -> None:
        self._trainer.engine.learn_from(head)

    def offload_optimizer(self) -> None:
        self._trainer.offload_optimizer()

    def offload_weights(self) -> None:
        self._trainer.offload_weights()

    def offer_sync(self) -> SyncOffer:
        stored = self._trainer.engine.stored
        tensors = [
            TensorSpec(name=each.name, shape=each.shape, keeps_float32=each.keeps_float32) for each in stored
        ]
        self._update_group_store, address = open_store(get_node_ip_address())
        return SyncOffer(address=address, tensors=tensors)

    def join_sync(self, setup: UpdateGroupSetup) -> None:
        if self._source:
            self._source.close()
        self._source = None  # Its buckets go before new ones come.
        self._source = WeightSource(self._trainer.engine, setup, dist.get_rank())

    def send_weights(self, update: WeightUpdate) -> ExpectedWeights:
        self._trainer.restore_weights()
        assert self._source, "join_sync comes first"
        return self._source.publish(update.version)

    def save(self, request: StateRequest) -> None:
        self._trainer.save(request.folder)

    def begin_save(self, request: StateRequest) -> None:
        self._trainer.begin_save(request.folder)

    def is_saved(self) -> bool:
        return self._trainer.background.is_done()

    def load(self, request: StateRequest) -> None:
        self._trainer.load(request.folder)

    def export(self, request: ExportRequest) -> None:
        self._trainer.export(request)

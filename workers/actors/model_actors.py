"""Each actor is one rank of a model, trained (policy, critic) or not (reference, teacher, reward model).

Every rank of a group gets every call. Tensors come back from the first rank only.

The controller imports these classes too, so the engine, which takes seconds more, is imported in the actors.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist
from ray.util import get_node_ip_address

from paceline.protocol.batch import Batch, TeacherOutputs, TokenScores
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
    UploadRequest,
    WeightUpdate,
)
from paceline.workers.actors.logging_actor import LoggingActor, Variables
from paceline.workers.engine.packing import teacher_files
from paceline.workers.engine.state.shard_upload import ShardUpload
from paceline.workers.runtime.cpu_matmul import multiply_with_onednn
from paceline.workers.runtime.importing import collection_paused
from paceline.workers.runtime.rendezvous import join_process_group, open_store

if TYPE_CHECKING:
    from paceline.workers.engine.engine import Engine
    from paceline.workers.sync.source import WeightSource

Result = TypeVar("Result")


def _from_first_rank(result: Result) -> Result | None:
    return result if dist.get_rank() == 0 else None


def _teacher_folder(engine: "Engine") -> Path:
    assert engine.setup.distillation and engine.setup.distillation.folder
    return engine.setup.distillation.folder


class RankActor(LoggingActor):
    def __init__(self, log: Path, variables: Variables | None = None) -> None:
        super().__init__(log, variables)
        with collection_paused():  # Its start may have to wait for another role's.
            import_module("paceline.workers.trainer")

    def open_store(self) -> Address:
        self._store, address = open_store(get_node_ip_address())
        return address

    def join_ranks(self, rendezvous: Rendezvous) -> None:
        join_process_group(rendezvous)
        if rendezvous.device == "cpu":
            multiply_with_onednn()

    def warm_up(self, ids: list[int]) -> None:
        self._reference_engine().warm_up(ids)

    def score(self, batch: Batch) -> TokenScores | None:
        return _from_first_rank(self._reference_scores(batch))

    def _reference_scores(self, batch: Batch) -> TokenScores:
        raise NotImplementedError

    def load_reference(self, request: StateRequest) -> None:
        self._reference_engine().store.load_reference(request.folder)

    def _reference_engine(self) -> "Engine":
        raise NotImplementedError

    def release_memory(self) -> None:
        """Hand the allocator's spare blocks to the other roles on this GPU."""
        torch.cuda.empty_cache()


class ReferenceActor(RankActor):
    def start(self, setup: EngineSetup) -> None:
        from paceline.workers.engine.engine import Engine

        self._engine = Engine(setup, trainable=False)

    def _reference_scores(self, batch: Batch) -> TokenScores:
        return self._engine.score(batch)

    def _reference_engine(self) -> "Engine":
        return self._engine

    def score_as_teacher(self, batch: Batch) -> TeacherOutputs | None:
        if (outputs := self._engine.score_as_teacher(batch)) is None:
            return None
        return teacher_files.write_outputs(outputs, batch, _teacher_folder(self._engine))

    def write_teacher_head(self) -> None:
        if head := _from_first_rank(self._engine.teacher_head()):
            teacher_files.write_head(head, _teacher_folder(self._engine))


class TrainerActor(RankActor):
    def start(self, setup: TrainerSetup) -> None:
        from paceline.workers.trainer import Trainer

        self._trainer = Trainer(setup)
        self._source: WeightSource | None = None

    def why_unpacked(self) -> str | None:
        return self._trainer.engine.why_unpacked

    def _reference_scores(self, batch: Batch) -> TokenScores:
        """Under LoRA, these ranks stand in for the reference's."""
        return self._trainer.score_as_reference(batch)

    def _reference_engine(self) -> "Engine":
        return self._trainer.engine

    def train(self, request: TrainRequest, batch: Batch) -> TrainResult:
        result = self._trainer.train(request, batch)
        self._remove_teacher_outputs(batch)
        return result

    def evaluate(self, batch: Batch) -> EvalResult:
        result = self._trainer.evaluate(batch)
        self._remove_teacher_outputs(batch)
        return result

    def values(self, batch: Batch) -> TokenScores | None:
        return _from_first_rank(self._trainer.engine.score(batch))

    def read_teacher_head(self) -> None:
        engine = self._trainer.engine
        engine.learn_from(teacher_files.read_head(_teacher_folder(engine)))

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
        from paceline.workers.sync.source import WeightSource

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

    def save_weights(self, request: StateRequest) -> None:
        self._trainer.save_weights(request.folder)

    def begin_save(self, request: StateRequest) -> None:
        self._trainer.begin_save(request.folder)

    def saved_files(self) -> dict[str, str] | None:
        """Returns the digests of this rank's files by name, or None until the save is done."""
        background = self._trainer.background
        return background.digests if background.is_done() else None

    def begin_upload(self, request: UploadRequest) -> None:
        self._upload = ShardUpload(request, self._trainer.background.digests)

    def uploaded_files(self) -> list[str] | None:
        return self._upload.result()

    def load(self, request: StateRequest) -> None:
        self._trainer.load(request.folder)

    def export(self, request: ExportRequest) -> None:
        self._trainer.export(request)

    def _remove_teacher_outputs(self, batch: Batch) -> None:
        """Each pass ends in a collective, so every rank has read them by now."""
        if batch.teacher_outputs is not None and dist.get_rank() == 0:
            teacher_files.remove_outputs(batch.teacher_outputs, _teacher_folder(self._trainer.engine))

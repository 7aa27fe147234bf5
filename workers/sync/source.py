"""The trainer's side of a sync: its weights, and its account of them."""

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.messages import ExpectedWeights, UpdateGroupSetup
from paceline.workers.engine.engine import Engine
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.transfer import WeightSender


class WeightSource:
    def __init__(self, engine: Engine, link: UpdateGroupSetup, rank: int) -> None:
        self._engine = engine
        self._sender = WeightSender(link, engine.device, rank)
        first, *rest = link.probe_ids
        self._probe = Batch.of_group([first], [Completion(rest, [0.0] * len(rest), [0] * len(rest), False)])

    def close(self) -> None:
        self._sender.close()

    def publish(self, version: int) -> ExpectedWeights:
        try:
            checksums = self._sender.send(self._engine.weights(self._sender.plan.dtype))
        except SyncAborted:
            self._engine.score(self._probe, temperature=1.0)  # with the other ranks, which know of no cut
            raise
        if (shape := self._engine.shape).tied:  # Sent once, but the sampler must show it in both places.
            embedding = next(part.name for part in self._engine.stored if part.tensor == shape.embedding)
            checksums[shape.head] = checksums[embedding]
        probe = self._engine.score(self._probe, temperature=1.0).logprob
        return ExpectedWeights(version=version, checksums=checksums, probe_logprobs=probe.tolist())

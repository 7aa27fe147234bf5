"""The trainer sends its weights, and returns the checksums and log-probs that will verify them."""

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.messages import ExpectedWeights, UpdateGroupSetup
from paceline.workers.engine.engine import Engine
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.transfer import WeightSender


class WeightSource:
    def __init__(self, engine: Engine, setup: UpdateGroupSetup, rank: int) -> None:
        self._engine = engine
        self._sender = WeightSender(setup, engine.device, rank)
        first, *rest = setup.probe_ids
        self._probe = Batch.of_group([first], [Completion(rest, [0.0] * len(rest), [0] * len(rest), False)])

    def close(self) -> None:
        self._sender.close()

    def publish(self, version: int) -> ExpectedWeights:
        try:
            checksums = self._sender.send(self._engine.weights(self._sender.plan.dtype))
        except SyncAborted:
            self._engine.score(self._probe, temperature=1.0)  # The other ranks know of no abort, and run it.
            raise
        if (shape := self._engine.shape).tied:  # It is sent once, but is verified in both places.
            embedding = next(part.name for part in self._engine.stored if part.tensor == shape.embedding)
            checksums[shape.head] = checksums[embedding]
        probe = self._engine.score(self._probe, temperature=1.0).logprob
        return ExpectedWeights(version=version, checksums=checksums, probe_logprobs=probe.tolist())

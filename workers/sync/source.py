"""The trainer sends its weights, and returns the checksums and log-probs that will verify them."""

from statistics import fmean

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.messages import ExpectedWeights, UpdateGroupSetup
from paceline.workers.engine.engine import Engine
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.transfer import WeightSender
from paceline.workers.sync.verification import trimmed_gap

_NOISE_PASSES = 3
_NOISE_EVERY = 20  # versions; the noise changes slowly, and each pass gathers the whole model


class WeightSource:
    def __init__(self, engine: Engine, setup: UpdateGroupSetup, rank: int) -> None:
        self._engine = engine
        self._sender = WeightSender(setup, engine.device, rank)
        self._noise: float | None = None
        first, *rest = setup.probe_ids
        self._probe = Batch.of_group([first], [Completion(rest, [0.0] * len(rest), [0] * len(rest), False)])

    def close(self) -> None:
        self._sender.close()

    def publish(self, version: int) -> ExpectedWeights:
        try:
            checksums = self._sender.send(self._engine.weights(self._sender.plan.dtype))
        except SyncAborted:
            self._score_probe(version)  # The other ranks know of no abort, and run it.
            raise
        if (shape := self._engine.shape).tied:  # It is sent once, but is verified in both places.
            embedding = next(part.name for part in self._engine.stored if part.tensor == shape.embedding)
            checksums[shape.head] = checksums[embedding]
        probe = self._score_probe(version)
        return ExpectedWeights(
            version=version, checksums=checksums, probe_logprobs=probe, probe_noise=self._noise
        )

    def _score_probe(self, version: int) -> list[float]:
        engine = self._engine
        probe = engine.score(self._probe, temperature=1.0).logprob.tolist()
        may_flip = engine.shape.experts and engine.setup.precision == "bfloat16"
        if may_flip and (self._noise is None or version % _NOISE_EVERY == 0):
            others = (engine.score_with_other_rounding(self._probe, seed) for seed in range(_NOISE_PASSES))
            self._noise = fmean(trimmed_gap(probe, other.logprob.tolist()) for other in others)
        return probe

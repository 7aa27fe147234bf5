"""One training step on the engine: a batch in, updated weights and a report out."""

import math
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch

from protocol.batch import Batch
from protocol.messages import TrainerSetup, TrainRequest, TrainResult
from workers.algorithms.grpo import GrpoLoss
from workers.engine import meters, storage
from workers.engine.engine import Engine, Pass
from workers.engine.optimizer import Optimizer


class Trainer:
    def __init__(self, setup: TrainerSetup) -> None:
        self.engine = Engine(setup.engine, trainable=True)
        self.optimizer = Optimizer(self.engine.parameters, setup.optimizer)
        self._algorithm = setup.algorithm
        self._offloaded = False

    def train(self, request: TrainRequest, batch: Batch) -> TrainResult:
        if self._offloaded:
            self.optimizer.move(self.engine.device)
            self._offloaded = False
        meters.reset_peak_memory(self.engine.device)
        loss = GrpoLoss(self._algorithm, version=request.step - 1)
        passes: list[Pass] = []
        norms: list[float] = []
        metrics: dict[str, list[torch.Tensor]] = defaultdict(list)
        tokens, masks = batch.tokens, self._minibatch_masks(batch)
        with meters.trace(request.trace_folder, self.engine.device):
            started = time.perf_counter()
            # Only tokens that are trained after the weights have moved need a pass for their old log-probs.
            later = self.engine.score(batch, tokens.loss_mask & ~masks[0]).logprob if masks[1:] else 0
            for mask in masks * self._algorithm.epochs:
                tokens.loss_weight = mask / mask.sum()
                passes.append(self.engine.backward(batch, loss))
                norms.append(self.optimizer.step(request.lr))
                scores = passes[-1].scores
                for name, values in loss.metrics(scores.logprob, scores.entropy, tokens).items():
                    metrics[name].append(values[mask])
                if tokens.old_logprob is None:
                    tokens.old_logprob = scores.logprob + later
            meters.wait_for(self.engine.device)
            seconds = time.perf_counter() - started
        means = {name: torch.cat(values).mean().item() for name, values in metrics.items()}
        non_finite = None if all(map(math.isfinite, norms)) else "non_finite_gradient"
        flops_per_card = sum(done.flops for done in passes) / self.engine.setup.parallel.ranks
        return TrainResult(
            loss=_finite_mean([done.loss for done in passes]),
            grad_norm=_finite_mean(norms),
            updates=sum(map(math.isfinite, norms)),
            skipped=non_finite if masks else "no_tokens",
            loss_metrics={name: mean for name, mean in means.items() if math.isfinite(mean)},
            tokens_computed=sum(done.tokens for done in passes),
            seconds=seconds,
            mfu=meters.utilization(flops_per_card / seconds, self.engine.device),
            peak_memory_gib=meters.peak_memory(self.engine.device) / 2**30,
        )

    def offload(self) -> None:
        """Until the next step."""
        self.optimizer.move(torch.device("cpu"))
        self._offloaded = True

    def save(self, folder: Path) -> None:
        storage.save_state(self._state(), folder)

    def load(self, folder: Path) -> None:
        storage.load_state(self._state(), folder)

    def _state(self) -> dict[str, torch.Tensor]:
        weights = {f"weight/{name}": parameter.detach() for name, parameter in self.engine.parameters.items()}
        return weights | self.optimizer.state()

    def _minibatch_masks(self, batch: Batch) -> list[torch.Tensor]:
        """[T] each, without empty ones. Groups are dealt out in turn; their order is already random."""
        count = self._algorithm.minibatches
        minibatch = batch.per_token(batch.group_of_samples() % count)
        masks = (batch.tokens.loss_mask & (minibatch == index) for index in range(count))
        return [mask for mask in masks if mask.any()]


def _finite_mean(values: list[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None

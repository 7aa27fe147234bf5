"""One training step on the engine: a batch in, updated weights and a report out."""

import math
import time
from collections import defaultdict, deque
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist

from protocol.batch import Batch, Scores
from protocol.messages import ExportRequest, TrainerSetup, TrainRequest, TrainResult
from workers.algorithms.grpo import GrpoLoss
from workers.engine import meters, storage
from workers.engine.engine import Engine, Pass
from workers.engine.offload import Offload
from workers.engine.optimizer import Optimizer
from workers.model_files import ADAPTER_WEIGHTS


class Trainer:
    def __init__(self, setup: TrainerSetup) -> None:
        self.engine = Engine(setup.engine, trainable=True)
        self.optimizer = Optimizer(self.engine.parameters, setup.optimizer, setup.engine.parallel.pipeline)
        self._algorithm = setup.algorithm
        self._moments_away, self._weights_away = Offload(), Offload()

    def train(self, request: TrainRequest, batch: Batch) -> TrainResult:
        self._move_back()
        # For LoRA's dropout. Seeded by the step, so that a resumed run draws the same.
        torch.manual_seed(hash((self.engine.setup.seed, request.step, dist.get_rank())))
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

    def score_as_reference(self, batch: Batch) -> Scores:
        with self.engine.store.as_at_step_0():
            return self.engine.score(batch)

    def offload_optimizer(self) -> None:
        """Until the next step."""
        self._moments_away.move_out(self.optimizer.moments())

    offload = offload_optimizer

    def offload_weights(self) -> None:
        """Until the next step, or `restore_weights`."""
        self._weights_away.move_out(self.engine.store.tensors())

    def restore_weights(self) -> None:
        self._weights_away.move_back()

    def save(self, folder: Path) -> None:
        storage.save_state(self._state(), folder)

    def load(self, folder: Path) -> None:
        storage.load_state(self._state(), folder)

    def export(self, request: ExportRequest) -> None:
        self.restore_weights()
        weights = self.engine.weights(getattr(torch, request.precision))
        adapter = self.engine.store.adapter() if request.adapter_folder else iter(())
        if dist.get_rank() > 0:
            deque(chain(weights, adapter), maxlen=0)  # Gathering needs every rank.
            return
        storage.write_safetensors(weights, request.folder)
        if request.adapter_folder:
            storage.write_file(adapter, request.adapter_folder / ADAPTER_WEIGHTS)

    def _move_back(self) -> None:
        self._weights_away.move_back()
        self._moments_away.move_back()

    def _state(self) -> dict[str, torch.Tensor]:
        """Where they are now: the sampler may have the memory that offloaded ones came from."""
        weights = {f"weight/{name}": self._weights_away.view(p) for name, p in self.engine.parameters.items()}
        return weights | {
            name: self._moments_away.view(tensor) for name, tensor in self.optimizer.state().items()
        }

    def _minibatch_masks(self, batch: Batch) -> list[torch.Tensor]:
        """[T] each, without empty ones. Groups are dealt out in turn; their order is already random."""
        count = self._algorithm.minibatches
        minibatch = batch.per_token(batch.group_of_samples() % count)
        masks = (batch.tokens.loss_mask & (minibatch == index) for index in range(count))
        return [mask for mask in masks if mask.any()]


def _finite_mean(values: list[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None

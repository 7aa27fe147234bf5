"""The trainer joins the engine, a loss and the optimizer: it takes a batch and updates the weights."""

import math
import time
from collections import defaultdict, deque
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
import torch.distributed as dist

from paceline.protocol.batch import Batch, Tokens, TokenScores, filled
from paceline.protocol.messages import (
    EvalResult,
    ExportRequest,
    TrainerSetup,
    TrainRequest,
    TrainResult,
    WeightedMean,
)
from paceline.workers.algorithms.losses.base import LossMetrics, Objective
from paceline.workers.algorithms.registry import make_objective
from paceline.workers.engine import meters
from paceline.workers.engine.engine import BackwardResult, Engine
from paceline.workers.engine.state import storage
from paceline.workers.engine.state.background_save import BackgroundSave
from paceline.workers.engine.state.offload import Offload
from paceline.workers.engine.state.optimizer import Optimizer
from paceline.workers.hf.files import ADAPTER_WEIGHTS
from paceline.workers.hf.stored_tensors import unused_parts
from paceline.workers.runtime.device import synchronize


class _Update(NamedTuple):
    backward: BackwardResult
    grad_norm: float
    metrics: LossMetrics


class Trainer:
    def __init__(self, setup: TrainerSetup) -> None:
        self.engine = Engine(setup.engine, trainable=True)
        self.optimizer = Optimizer(
            self.engine.parameters,
            setup.optimizer,
            setup.engine.parallel.pipeline,
            starts_offloaded=setup.offloads_optimizer,
        )
        self.background = BackgroundSave(self.engine.device)
        self._setup, self._reported_budget = setup, setup.engine.token_budget
        self._offloaded_weights = Offload()

    def train(self, request: TrainRequest, batch: Batch) -> TrainResult:
        self._move_back()
        # LoRA's dropout is seeded by the step, so that a resumed run draws the same masks.
        torch.manual_seed(hash((self.engine.setup.seed, request.step, dist.get_rank())))
        meters.reset_peak_memory(self.engine.device)
        objective = self._objective(version=request.step - 1)
        with meters.trace(request.trace_folder, self.engine.device):
            started = time.perf_counter()
            updates = self._run_updates(batch, objective, request.lr)
            synchronize(self.engine.device)
            seconds = time.perf_counter() - started
        return self._result(updates, seconds)

    def evaluate(self, batch: Batch) -> EvalResult:
        """Computes the loss and its metrics as if `batch` were one update."""
        objective, mask = self._objective(version=0), batch.tokens.loss_mask
        if not mask.any():
            return EvalResult(loss=WeightedMean(0.0, 0.0), loss_metrics={})
        loss = objective.for_update(batch, mask, self.engine.score)
        scores = self.engine.score_for(batch, loss)
        weight = loss.divisor(batch, loss.token_weights(batch, mask))
        metrics = _loss_metrics(loss, scores, batch)
        return EvalResult(
            loss=WeightedMean(weight * loss.total(*_trained_tokens(scores, batch)).item(), weight),
            loss_metrics={
                name: WeightedMean(values.sum().item(), len(values)) for name, values in metrics.items()
            },
        )

    def score_as_reference(self, batch: Batch) -> TokenScores:
        with self.engine.store.initial_weights():
            return self.engine.score(batch)

    def offload_optimizer(self) -> None:
        self.optimizer.offload()

    def offload_weights(self) -> None:
        """The weights stay on the host until the next step, or `restore_weights`."""
        self._offloaded_weights.move_out(self.engine.store.tensors())

    def restore_weights(self) -> None:
        self._offloaded_weights.move_back()

    def save(self, folder: Path) -> None:
        self.background.save(self._state(), folder)

    def save_weights(self, folder: Path) -> None:
        """Writes what is trained under its own names, for the reference to load."""
        view = self._offloaded_weights.view
        storage.save_state({name: view(each) for name, each in self.engine.parameters.items()}, folder)

    def begin_save(self, folder: Path) -> None:
        self.background.begin(self._state(), folder)

    def load(self, folder: Path) -> None:
        storage.load_state(self._state(), folder)

    def export(self, request: ExportRequest) -> None:
        self.restore_weights()
        weights = self.engine.weights(getattr(torch, request.precision))
        adapter = self.engine.store.adapter() if request.adapter_folder else iter(())
        if dist.get_rank() > 0:
            deque(chain(weights, adapter), maxlen=0)  # Gathering needs every rank.
            return
        others = unused_parts(self.engine.setup.model, self.engine.config)
        storage.write_safetensors(chain(weights, others), request.folder)
        if request.adapter_folder:
            storage.write_file(adapter, request.adapter_folder / ADAPTER_WEIGHTS)

    def _run_updates(self, batch: Batch, objective: Objective, lr: float) -> list[_Update]:
        """Takes one optimizer step for each minibatch of each epoch."""
        epochs, _ = self._setup.algorithm.passes
        tokens, masks = batch.tokens, self._minibatch_masks(batch)
        needed = _with_gradient(batch, masks) if objective.needs_advantage else tokens.loss_mask
        # Only tokens that are trained after the weights have moved need a pass for their old log-probs.
        later_logprob: torch.Tensor | int = 0
        if masks[1:] and not self.engine.shape.scalar_head:
            later_logprob = self.engine.score(batch, needed & ~masks[0]).logprob
        updates = []
        for mask in masks * epochs:
            loss = objective.for_update(batch, mask, self.engine.score)
            tokens.loss_weight = filled(tokens.loss_weight) * needed  # The divisor still counts them all.
            done = self.engine.backward(batch, loss)
            grad_norm = self.optimizer.step(lr)
            updates.append(_Update(done, grad_norm, _loss_metrics(loss, done.scores, batch)))
            if tokens.old_logprob is None:
                tokens.old_logprob = done.scores.logprob + later_logprob
        return updates

    def _result(self, updates: list[_Update], seconds: float) -> TrainResult:
        passes = [update.backward for update in updates]
        norms = [update.grad_norm for update in updates]
        non_finite = None if all(map(math.isfinite, norms)) else "non_finite_gradient"
        flops_per_gpu = sum(done.flops for done in passes) / self.engine.setup.parallel.ranks
        reported, self._reported_budget = self._reported_budget, self.engine.setup.token_budget
        return TrainResult(
            loss=_finite_mean([done.loss for done in passes]),
            grad_norm=_finite_mean(norms),
            updates=sum(map(math.isfinite, norms)),
            skipped=non_finite if updates else "no_tokens",
            loss_metrics=_metric_means([update.metrics for update in updates]),
            tokens_computed=sum(done.tokens for done in passes),
            seconds=seconds,
            mfu=meters.utilization(flops_per_gpu / seconds, self.engine.device),
            peak_memory_gib=meters.peak_memory(self.engine.device) / 2**30,
            shrunk_budget=self._reported_budget if self._reported_budget < reported else None,
        )

    def _objective(self, version: int) -> Objective:
        setup = self._setup
        return make_objective(
            setup.algorithm, version, setup.max_new_tokens, scalar_head=setup.engine.scalar_head
        )

    def _move_back(self) -> None:
        self._offloaded_weights.move_back()
        if not self._setup.algorithm.streams_moments:
            self.optimizer.restore()

    def _state(self) -> dict[str, torch.Tensor]:
        """Offloaded tensors stay on the host, as the rollout engine may be using their memory."""
        weights = {
            f"weight/{name}": self._offloaded_weights.view(p) for name, p in self.engine.parameters.items()
        }
        return weights | self.optimizer.state()

    def _minibatch_masks(self, batch: Batch) -> list[torch.Tensor]:
        """Returns a mask [T] per minibatch that has tokens. Groups are dealt out in their random order."""
        _, count = self._setup.algorithm.passes
        minibatch = batch.per_token(batch.group_of_samples() % count)
        masks = (batch.tokens.loss_mask & (minibatch == index) for index in range(count))
        return [mask for mask in masks if mask.any()]


def _with_gradient(batch: Batch, masks: list[torch.Tensor]) -> torch.Tensor:
    """Returns the loss mask [T] without samples whose advantages are all zero, as those of a tied group are.

    An update with no other samples keeps its first group, so that Adam still steps and there are metrics.
    """
    tokens, groups = batch.tokens, batch.per_token(batch.group_of_samples())
    advantaged = tokens.loss_mask & (filled(tokens.advantage) != 0)
    needed = tokens.loss_mask & batch.per_token(batch.per_sample(advantaged.float()) > 0)
    for mask in masks:
        if not (needed & mask).any():
            needed |= mask & (groups == groups[mask][0])
    return needed


def _trained_tokens(scores: TokenScores, batch: Batch) -> tuple[TokenScores, Tokens, torch.Tensor]:
    places = filled(batch.tokens.loss_weight).nonzero()[:, 0]
    if len(places) == len(scores):
        return scores, batch.tokens, batch.sample_of_tokens()
    return scores[places], batch.tokens[places], batch.sample_of_tokens()[places]


def _loss_metrics(loss: Objective, scores: TokenScores, batch: Batch) -> LossMetrics:
    return loss.metrics(*_trained_tokens(scores, batch))


def _metric_means(per_update: list[LossMetrics]) -> dict[str, float]:
    """Leaves out the means that are not finite."""
    by_name: dict[str, list[torch.Tensor]] = defaultdict(list)
    for metrics in per_update:
        for name, values in metrics.items():
            by_name[name].append(values)
    means = {name: torch.cat(values).mean().item() for name, values in by_name.items()}
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}


def _finite_mean(values: list[float]) -> float | None:
    return fmean(values) if values and all(map(math.isfinite, values)) else None

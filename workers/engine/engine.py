"""The engine: scores batches and takes gradients, whatever the layout and the micro-batch budget.

Every rank gets the whole batch, computes its own rows of it, and returns the whole result.
"""

import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoConfig

from protocol.batch import Batch, Scores, filled
from protocol.messages import EngineSetup
from workers.engine.compiling import compile_block
from workers.engine.head import Head
from workers.engine.loss import Loss
from workers.engine.master_weights import MasterWeights
from workers.engine.micro_batches import MicroBatch, micro_batches
from workers.engine.model import Readout, Result, build_model, hugging_face_name
from workers.engine.packing import Row
from workers.engine.rotary import Rotations
from workers.engine.sharding import shard
from workers.engine.softmax import Softmax
from workers.engine.storage import load_pretrained
from workers.model_files import model_folder
from workers.model_shape import ModelShape


class Pass(NamedTuple):
    loss: float
    scores: Scores
    tokens: int  # computed by all ranks, without padding
    flops: int


class Engine:
    def __init__(self, setup: EngineSetup, *, trainable: bool) -> None:
        self.setup = setup
        self.device = torch.device(setup.device)
        self.dtype: torch.dtype = getattr(torch, setup.precision)
        if setup.deterministic:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
        folder = model_folder(setup.model)
        config = AutoConfig.from_pretrained(folder)
        self.shape = ModelShape.of(config)
        self._rotations = Rotations(config, self.device)
        self._head = Head(self._softmax())
        # Over several ranks, FSDP casts the master weights as it gathers them.
        stores_masters = trainable and setup.parallel.ranks > 1
        self._model = self._build(torch.float32 if stores_masters else self.dtype).requires_grad_(trainable)
        self._fsdp_units = [module for module in self._model.modules() if isinstance(module, FSDPModule)]
        named = {hugging_face_name(name): parameter for name, parameter in self._model.named_parameters()}
        own = {name: named[name] for name in self.shape.tensors()}  # A tied head is its embedding.
        needs_masters = trainable and not stores_masters and self.dtype != torch.float32
        self._masters = MasterWeights(own, triton=setup.kernels == "triton") if needs_masters else None
        # What is trained and saved, by Hugging Face name.
        self.parameters = self._masters.parameters if self._masters else own
        load_pretrained(self.parameters, folder)

    @torch.no_grad()
    def score(
        self, batch: Batch, mask: torch.Tensor | None = None, temperature: float | None = None
    ) -> Scores:
        """Log-probs and entropy of the tokens in `mask`, which defaults to the loss mask."""
        head = self._head if temperature is None else Head(self._softmax(temperature))
        rows, outputs = [], []
        self._refresh()
        for micro in micro_batches(batch, batch.tokens.loss_mask if mask is None else mask, self.setup):
            rows.append(micro.row)
            outputs.append(torch.stack(self._forward(micro, partial(head.scores, targets=micro.targets))[:2]))
        self._reshard()
        return self._gather(batch, rows, outputs)

    def backward(self, batch: Batch, loss: Loss) -> Pass:
        """Add the gradient of `loss`, over the tokens that have a `loss_weight`, to the parameters'."""
        total, rows, outputs = self._accumulate(batch, loss)
        tokens = sum(len(row.ids) - row.padding for row in rows)
        flops = 3 * self.shape.forward_flops(
            tokens, sum(row.attended_pairs for row in rows), sum(len(row.targets) for row in rows)
        )
        sums = self._sum_over_ranks(torch.tensor([total.item(), tokens, flops], dtype=torch.float64)).tolist()
        return Pass(sums[0], self._gather(batch, rows, outputs), int(sums[1]), int(sums[2]))

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Each whole tensor in turn, under its Hugging Face name. All ranks must iterate together."""
        source = self._masters.refresh() if self._masters and dtype == self.dtype else self.parameters
        for name, parameter in source.items():
            tensor = parameter.detach().to(dtype)
            yield name, tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _softmax(self, temperature: float | None = None) -> Softmax:
        if self.setup.kernels == "torch":
            return Softmax(temperature or self.setup.temperature)
        from workers.engine.softmax_kernels import TritonSoftmax

        return TritonSoftmax(temperature or self.setup.temperature)

    def _build(self, storage_dtype: torch.dtype) -> torch.nn.Module:
        triton = self.setup.kernels == "triton"
        model = build_model(self.shape, triton=triton).to(storage_dtype)
        if self.setup.compile:
            for block in model.layers.values():
                compile_block(block, self.setup.token_budget, triton=triton)
        if self.setup.parallel.ranks > 1:
            shard(model, self.setup.parallel, self.setup.device, self.dtype)
        model.to_empty(device=self.device)
        if self.shape.tied:
            model.tok_embeddings.weight = model.lm_head.weight  # `to_empty` may untie them
        return model

    def _forward(self, micro: MicroBatch, readout: Readout[Result]) -> Result:
        return self._model(
            micro.ids, self._rotations(micro.layout.positions), micro.layout, micro.sources, readout
        )

    def _accumulate(self, batch: Batch, loss: Loss) -> tuple[torch.Tensor, list[Row], list[torch.Tensor]]:
        """The micro-batch loop. Nothing in it waits for the device."""
        total, rows, outputs = torch.zeros((), device=self.device), [], []
        self._refresh()
        for micro in micro_batches(batch, filled(batch.tokens.loss_weight) != 0, self.setup):
            value, *scores = self._forward(micro, self._loss_readout(micro, loss))
            value.backward()
            if self._masters:
                self._masters.collect_gradients()
            total += value.detach()
            rows.append(micro.row)
            outputs.append(torch.stack(scores).detach())
        return total, rows, outputs

    def _loss_readout(self, micro: MicroBatch, loss: Loss) -> Readout[tuple[torch.Tensor, ...]]:
        def chunk_loss(part: slice, logprob: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            return loss(logprob, entropy, micro.tokens[part], micro.samples[part])

        def readout(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> tuple:
            # A row with nothing to train takes this way too: it gives zero gradients without asking the loss.
            if loss.level == "token" or not len(hidden):
                trains_entropy = loss.trains_entropy
                return self._head.loss(
                    hidden, weight, bias, micro.targets, chunk_loss, trains_entropy=trains_entropy
                )
            logprob, entropy, *_ = self._head.scores(hidden, weight, bias, micro.targets)
            return chunk_loss(slice(None), logprob, entropy), logprob.detach(), entropy.detach()

        return readout

    def _gather(self, batch: Batch, rows: list[Row], outputs: list[torch.Tensor]) -> Scores:
        """From rows ([2, N] each) back to the batch's order."""
        scores = torch.zeros(2, len(batch.tokens))
        scores[:, torch.cat([row.token_indices for row in rows])] = torch.cat(outputs, 1).cpu()
        logprob, entropy = self._sum_over_ranks(scores)
        return Scores(logprob=logprob.clone(), entropy=entropy.clone(), batch_size=logprob.shape)

    def _sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        if self.setup.parallel.ranks > 1:
            dist.all_reduce(values)
        return values

    def _refresh(self) -> None:
        if self._masters:
            self._masters.refresh()

    def _reshard(self) -> None:
        # FSDP keeps some gathered weights for a backward pass; they would go stale at the next update.
        for unit in self._fsdp_units:
            unit.reshard()

"""The engine: scores batches and takes gradients, whatever the layout and the micro-batch budget.

Every rank gets the whole batch, computes its own rows of it, and returns the whole result.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoConfig

from protocol.batch import Batch, Scores, Tokens
from protocol.messages import EngineSetup
from workers.engine.attention import Layout, tree_masks
from workers.engine.compiling import compile_block
from workers.engine.head import Head
from workers.engine.loss import Loss
from workers.engine.master_weights import MasterWeights
from workers.engine.model import Readout, Result, build_model, hugging_face_name
from workers.engine.packing import Packer, Row
from workers.engine.rotary import Rotations
from workers.engine.sharding import shard
from workers.engine.softmax import Softmax
from workers.engine.storage import load_pretrained
from workers.model_files import model_folder
from workers.model_shape import ModelShape

# Rows of like size reuse each other's memory on a GPU. torch.compile treats length 1 as a case apart.
_ROW_MULTIPLE = {"cuda": 64, "cpu": 2}


class Pass(NamedTuple):
    loss: float
    scores: Scores
    tokens: int  # computed by all ranks, without padding
    flops: int


@dataclass(frozen=True)
class _MicroBatch:
    row: Row
    ids: torch.Tensor
    positions: torch.Tensor
    layout: Layout
    sources: torch.Tensor
    targets: torch.Tensor
    samples: torch.Tensor
    tokens: Tokens | None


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
        self._masters = MasterWeights(own) if needs_masters else None
        # What is trained and saved, by Hugging Face name.
        self.parameters = self._masters.parameters if self._masters else own
        load_pretrained(self.parameters, folder)

    @torch.no_grad()
    def score(
        self, batch: Batch, mask: torch.Tensor | None = None, temperature: float | None = None
    ) -> Scores:
        """Log-probs and entropy of the tokens in `mask`, which defaults to the loss mask."""
        head = self._head if temperature is None else Head(self._softmax(temperature))
        micro_batches = self._micro_batches(batch, batch.tokens.loss_mask if mask is None else mask)
        self._refresh()
        outputs = [
            torch.stack(self._forward(micro, lambda *inputs, m=micro: head.scores(*inputs, m.targets))[:2])
            for micro in micro_batches
        ]
        self._reshard()
        return self._gather(batch, micro_batches, outputs)

    def backward(self, batch: Batch, loss: Loss) -> Pass:
        """Add the gradient of `loss`, over the tokens that have a `loss_weight`, to the parameters'."""
        micro_batches = self._micro_batches(batch, batch.tokens.loss_weight != 0, with_tokens=True)
        total, outputs = self._accumulate(micro_batches, loss)
        rows = [micro.row for micro in micro_batches]
        tokens = sum(len(row.ids) - row.padding for row in rows)
        flops = 3 * self.shape.forward_flops(
            tokens, sum(row.attended_pairs for row in rows), sum(len(row.targets) for row in rows)
        )
        sums = self._sum_over_ranks(torch.tensor([total.item(), tokens, flops], dtype=torch.float64)).tolist()
        return Pass(sums[0], self._gather(batch, micro_batches, outputs), int(sums[1]), int(sums[2]))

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

    def _micro_batches(
        self, batch: Batch, mask: torch.Tensor, *, with_tokens: bool = False
    ) -> list[_MicroBatch]:
        """This rank's rows, all moved to the device up front: the loop over them never waits for a copy."""
        packer, ranks = Packer(batch, mask), self.setup.parallel.ranks
        plan = packer.plan(self.setup.token_budget, ranks, share_prompts=self.setup.share_prompts)
        rows = [packer.row(trees, _ROW_MULTIPLE[self.device.type]) for trees in plan[dist.get_rank()]]
        return [
            _MicroBatch(
                row=row,
                ids=row.ids.to(self.device),
                positions=row.positions.to(self.device),
                layout=self._layout(row),
                sources=row.sources.to(self.device),
                targets=row.targets.to(self.device),
                samples=row.samples.to(self.device),
                tokens=batch.tokens[row.token_indices].to(self.device) if with_tokens else None,
            )
            for row in rows
        ]

    def _layout(self, row: Row) -> Layout:
        if self.setup.kernels == "torch":
            return tree_masks(row.segments, self.device)
        from workers.engine.attention_kernels import tiles

        return tiles(row.segments).to(self.device)

    def _forward(self, micro: _MicroBatch, readout: Readout[Result]) -> Result:
        return self._model(micro.ids, self._rotations(micro.positions), micro.layout, micro.sources, readout)

    def _accumulate(
        self, micro_batches: list[_MicroBatch], loss: Loss
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The micro-batch loop. Nothing in it reads a value back from the device."""
        total, outputs = torch.zeros((), device=self.device), []
        self._refresh()
        for micro in micro_batches:
            value, *scores = self._forward(micro, self._loss_readout(micro, loss))
            value.backward()
            if self._masters:
                self._masters.collect_gradients()
            total += value.detach()
            outputs.append(torch.stack(scores).detach())
        return total, outputs

    def _loss_readout(self, micro: _MicroBatch, loss: Loss) -> Readout[tuple[torch.Tensor, ...]]:
        tokens = micro.tokens
        assert tokens is not None

        def chunk_loss(part: slice, logprob: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
            return loss(logprob, entropy, tokens[part], micro.samples[part])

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

    def _gather(self, batch: Batch, micro_batches: list[_MicroBatch], outputs: list[torch.Tensor]) -> Scores:
        """From rows ([2, N] each) back to the batch's order."""
        scores = torch.zeros(2, len(batch.tokens))
        scores[:, torch.cat([micro.row.token_indices for micro in micro_batches])] = torch.cat(
            outputs, 1
        ).cpu()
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

"""The engine: scores batches and takes gradients, whatever the layout and the micro-batch budget.

Every rank gets the whole batch, computes its own part of it, and returns the whole result.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from transformers import AutoConfig

from protocol.batch import Batch, Scores, filled
from protocol.messages import EngineSetup
from workers.engine.assembly import assemble
from workers.engine.decoder import Readout
from workers.engine.head import Head
from workers.engine.lora import AdaptedLinear
from workers.engine.loss import Loss
from workers.engine.mesh import Mesh, make_mesh
from workers.engine.micro_batches import MicroBatch, micro_batch, own_rows
from workers.engine.packing import Row
from workers.engine.pipeline import Pipeline
from workers.engine.probing import probe
from workers.engine.softmax import Softmax, SplitSoftmax
from workers.engine.transformers_decoder import TransformersDecoder
from workers.engine.weights import Weights
from workers.lora_tensors import trained_shapes
from workers.model_files import model_folder
from workers.model_shape import ModelShape
from workers.splitting import uses_fsdp
from workers.stored_tensors import stored_tensors


class Pass(NamedTuple):
    loss: float
    scores: Scores
    tokens: int  # computed by all ranks, without padding
    flops: int


class Output(NamedTuple):
    row: Row
    loss: torch.Tensor | None
    scores: torch.Tensor  # [2, N] log-probs and entropies


class Engine:
    def __init__(self, setup: EngineSetup, *, trainable: bool) -> None:
        self.setup, self.device = setup, torch.device(setup.device)
        self.dtype: torch.dtype = getattr(torch, setup.precision)
        if setup.deterministic:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
        folder = model_folder(setup.model)
        config = AutoConfig.from_pretrained(folder)
        self.shape, self.stored = shape, stored = ModelShape.of(config), stored_tensors(folder, config)
        self._mesh = mesh = Mesh()
        if uses_fsdp(setup.parallel, cpu_offload=setup.cpu_offload):
            self._mesh = mesh = make_mesh(setup.parallel, setup.device, has_experts=bool(shape.experts))
        trained, precise = set[str](), set[str]()
        if trainable:
            trained = set(trained_shapes(shape, setup.lora) if setup.lora else shape.shapes)
            precise = trained | {part.tensor for part in stored if part.keeps_float32}
        self._model = assemble(config, shape, mesh, setup, trained, precise)
        self._fsdp_units = [module for module in self._model.modules() if isinstance(module, FSDPModule)]
        self._adapters = [module for module in self._model.modules() if isinstance(module, AdaptedLinear)]
        self._pipeline = Pipeline(mesh, shape.hidden, self.dtype, self.device)
        self.store = Weights(self._model, shape, stored, mesh, setup, precise)
        self.parameters = self.store.trained  # what this rank trains and saves, by Hugging Face name

        self.why_unpacked: str | None = None  # set where each row must hold one sequence
        self._logit_transform: tuple[float, float | None] = (1.0, None)
        if isinstance(self._model, TransformersDecoder):
            self.store.refresh()
            self.why_unpacked = probe(self._model, shape, setup)
            self._logit_transform = self._model.logit_transform()
            self._reshard()

    @torch.no_grad()
    def score(
        self, batch: Batch, mask: torch.Tensor | None = None, temperature: float | None = None
    ) -> Scores:
        """Log-probs and entropy of the tokens in `mask`, which defaults to the loss mask."""
        head = self._head(temperature or self.setup.temperature)

        def readout(
            micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
        ) -> tuple:
            return None, *head.scores(hidden, weight, bias, micro.targets)[:2]

        outputs = self._run(batch, batch.tokens.loss_mask if mask is None else mask, readout)
        return self._gather(batch, outputs)

    def backward(self, batch: Batch, loss: Loss) -> Pass:
        """Add the gradient of `loss`, over the tokens that have a `loss_weight`, to the parameters'."""
        outputs = self._accumulate(batch, loss)
        sums = torch.zeros(3, dtype=torch.float64)
        if outputs:
            sums[0] = torch.stack([filled(output.loss) for output in outputs]).sum().item()
            sums[1:] = torch.tensor([self._work(output.row) for output in outputs]).sum(0)
        total, tokens, flops = self._sum_over_ranks(sums).tolist()
        return Pass(total, self._gather(batch, outputs), int(tokens), int(flops))

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Each tensor of `stored` in turn, whole. All ranks must iterate together."""
        return self.store.merged(dtype)

    def _head(self, temperature: float) -> Head:
        kind = Softmax
        if self.setup.kernels == "triton":
            from workers.engine.softmax_kernels import TritonSoftmax

            kind = TritonSoftmax
        softmax = kind(temperature, *self._logit_transform)
        if self._mesh.tensor.size > 1:
            softmax = SplitSoftmax.of(softmax, self._mesh.tensor.group, self.shape.vocabulary)
        return Head(softmax)

    def _accumulate(self, batch: Batch, loss: Loss) -> list[Output]:
        readout = partial(_loss_readout, self._head(self.setup.temperature), loss)
        outputs = self._run(batch, filled(batch.tokens.loss_weight) != 0, readout, loss)
        self.store.sum_tied_gradient()
        return outputs

    def _run(
        self, batch: Batch, mask: torch.Tensor, readout: Callable[..., tuple], loss: Loss | None = None
    ) -> list[Output]:
        """The micro-batch loop, which does not wait for the device. Each output comes from one rank only."""
        mesh, outputs = self._mesh, []

        def stage(micro: MicroBatch, inputs: torch.Tensor) -> torch.Tensor:
            bound: Readout[tuple] = partial(readout, micro)
            result = self._model(inputs, micro.layout, micro.sources, bound)
            if not mesh.is_last_stage:
                return result
            value, *scores = result
            if mesh.tensor.rank == 0:
                outputs.append(
                    Output(micro.row, None if value is None else value.detach(), torch.stack(scores).detach())
                )
            return scores[0] if value is None else value

        self.store.refresh()
        for adapter in self._adapters:
            adapter.train(loss is not None)
        whole_samples = loss is not None and loss.level != "token"
        rows = own_rows(
            batch, mask, self.setup, mesh, packs=not self.why_unpacked, whole_samples=whole_samples
        )
        self._pipeline.run(
            (micro_batch(batch, row, self.setup) for row in rows), stage, backward=loss is not None
        )
        self._reshard()
        return outputs

    def _work(self, row: Row) -> tuple[int, int]:
        """Tokens and arithmetic of a row's forward and backward pass."""
        shape, tokens, pairs = self.shape, 0, 0.0
        if self._mesh.context.rank == 0:  # The others differ only in their targets.
            tokens = len(row.ids) - row.padding
            layers = Counter(shape.windows)
            pairs = sum(layers[window] * row.pairs_within(window) for window in layers) / shape.layers
        passes = 2 if self.setup.lora else 3  # Frozen weights take no gradient.
        matrices = shape.forward_flops(tokens, 0, len(row.targets))
        return tokens, passes * matrices + 3 * shape.forward_flops(0, pairs, 0)

    def _gather(self, batch: Batch, outputs: list[Output]) -> Scores:
        """From rows back to the batch's order."""
        scores = torch.zeros(2, len(batch.tokens))
        if outputs:
            places = torch.cat([output.row.token_indices for output in outputs])
            scores[:, places] = torch.cat([output.scores for output in outputs], 1).cpu()
        logprob, entropy = self._sum_over_ranks(scores)
        return Scores(logprob=logprob.clone(), entropy=entropy.clone(), batch_size=logprob.shape)

    def _sum_over_ranks(self, values: torch.Tensor) -> torch.Tensor:
        if self.setup.parallel.ranks > 1:
            dist.all_reduce(values)
        return values

    def _reshard(self) -> None:
        # FSDP keeps some gathered weights for a backward pass; they would go stale at the next update.
        for unit in self._fsdp_units:
            unit.reshard()


def _loss_readout(
    head: Head,
    loss: Loss,
    micro: MicroBatch,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
) -> tuple:
    def chunk_loss(part: slice, logprob: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
        return loss(logprob, entropy, micro.tokens[part], micro.samples[part])

    # A row with nothing to train takes this way too: it gives zero gradients without asking the loss.
    if loss.level == "token" or not len(hidden):
        return head.loss(hidden, weight, bias, micro.targets, chunk_loss, trains_entropy=loss.trains_entropy)
    logprob, entropy, *_ = head.scores(hidden, weight, bias, micro.targets)
    return chunk_loss(slice(None), logprob, entropy), logprob.detach(), entropy.detach()

"""The engine scores batches and takes gradients, whatever the parallel layout and the micro-batch size.

Every rank gets the whole batch, computes its own part of it, and returns the whole result.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch.distributed.fsdp import FSDPModule

from paceline.protocol.batch import Batch, TeacherHead, TeacherOutputs, TokenScores, filled
from paceline.protocol.messages import BAN, EngineSetup
from paceline.workers.engine.head.chunked import Head
from paceline.workers.engine.head.distillation import StudentReadout, TeacherReadout
from paceline.workers.engine.head.readouts import HeadOutput, LogprobReadout, Readout, ValueReadout
from paceline.workers.engine.head.softmax import Softmax, SplitSoftmax
from paceline.workers.engine.head.vocabulary import Vocabulary
from paceline.workers.engine.loss import LinearLoss, Loss
from paceline.workers.engine.meters import row_work
from paceline.workers.engine.models.assembly import assemble
from paceline.workers.engine.models.lora import AdaptedLinear
from paceline.workers.engine.models.probing import probe
from paceline.workers.engine.models.routing_replay import RoutingReplay
from paceline.workers.engine.models.transformers_decoder import TransformersDecoder
from paceline.workers.engine.packing.gathering import (
    RowOutput,
    gather_scores,
    gather_teacher_outputs,
    sum_over_ranks,
)
from paceline.workers.engine.packing.micro_batches import MicroBatch, local_rows, micro_batch, splits_loss
from paceline.workers.engine.parallel.mesh import Mesh, make_mesh
from paceline.workers.engine.parallel.pipeline import Pipeline
from paceline.workers.engine.state.weights import Weights
from paceline.workers.hf.config import read_config
from paceline.workers.hf.files import model_folder
from paceline.workers.hf.lora_tensors import learned_shapes
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.splitting import uses_fsdp
from paceline.workers.hf.stored_tensors import stored_tensors
from paceline.workers.runtime.device import is_out_of_memory


class BackwardResult(NamedTuple):
    loss: float
    scores: TokenScores
    tokens: int  # computed by all ranks, without padding
    flops: int


Method = TypeVar("Method", bound=Callable[..., Any])


def _retry_on_oom(method: Method) -> Method:
    """Runs a pass again on smaller micro-batches, which give the same result."""

    @wraps(method)
    def retrying(engine: "Engine", batch: Batch, *args: Any, **options: Any) -> Any:
        while True:
            try:
                return method(engine, batch, *args, **options)
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and engine._shrink_budget(batch)):
                    raise

    return cast(Method, retrying)


class Engine:
    def __init__(self, setup: EngineSetup, *, trainable: bool) -> None:
        self.setup, self.device, self._ranks = setup, torch.device(setup.device), setup.parallel.ranks
        self.dtype: torch.dtype = getattr(torch, setup.precision)
        torch.backends.cudnn.allow_tf32 = False  # It would round float32 convolutions to 10 bits.
        if setup.deterministic:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            torch.use_deterministic_algorithms(True)
        folder = model_folder(setup.model)
        self.config = config = read_config(setup.model, folder)
        self.shape = shape = ModelShape.of(config, scalar_head=setup.scalar_head)
        self.stored = stored = stored_tensors(folder, config, scalar_head=setup.scalar_head)
        self._mesh = mesh = Mesh()
        if uses_fsdp(setup.parallel, cpu_offload=setup.cpu_offload):
            self._mesh = mesh = make_mesh(setup.parallel, setup.device, has_experts=bool(shape.experts))
        trained, float32_names = set[str](), set[str]()
        if trainable:
            trained = set(learned_shapes(shape, setup.lora, setup.trains_vision_encoder))
            float32_names = trained | {part.tensor for part in stored if part.keeps_float32}
        self._model = assemble(config, shape, mesh, setup, trained, float32_names)
        self._fsdp_units = [module for module in self._model.modules() if isinstance(module, FSDPModule)]
        self._adapters = [module for module in self._model.modules() if isinstance(module, AdaptedLinear)]
        self._replay = RoutingReplay(self._model, shape, mesh) if setup.replays_routes else None
        self._pipeline = Pipeline(mesh, shape.hidden, self.dtype, self.device)
        self.store = Weights(self._model, shape, stored, mesh, setup, float32_names)
        self.parameters = self.store.trained  # what this rank trains and saves, by Hugging Face name

        self._teacher: TeacherHead | None = None
        self._ban_bias: torch.Tensor | None = None  # The heads of these architectures have no other bias.
        if setup.banned_ids and not shape.scalar_head:
            self._ban_bias = torch.zeros(shape.vocabulary, dtype=self.dtype, device=self.device)
            self._ban_bias[setup.banned_ids] = BAN
        self.why_unpacked: str | None = None  # set where each row must hold one sequence
        self._logit_transform: tuple[float, float | None] = (1.0, None)
        if isinstance(self._model, TransformersDecoder):
            self.store.refresh()
            self.why_unpacked = probe(self._model, shape, setup)
            self._logit_transform = self._model.logit_transform()
            self._reshard()

    def warm_up(self, ids: list[int]) -> None:
        """Compiles the passes that a step takes, on a full row of copies of `ids`, and changes nothing.

        All ranks must call it together.
        """
        if not self.setup.compile:
            return
        batch = Batch.from_token_ids(ids[:1], [ids[1:]] * max(1, self.setup.token_budget // len(ids)))
        self.score(batch)
        if self.parameters and not self.setup.distillation:  # A student's loss needs its teacher's outputs.
            ones = torch.ones(len(batch.tokens.ids))
            batch.tokens.loss_weight, batch.tokens.score_gradient = ones, 0 * ones
            self.backward(batch, LinearLoss(trains_entropy=False))
            self._drop_gradients()

    @_retry_on_oom
    @torch.no_grad()
    def score(
        self, batch: Batch, mask: torch.Tensor | None = None, temperature: float | None = None
    ) -> TokenScores:
        """Scores the tokens in `mask`, which defaults to the loss mask.

        It uses the rollout's temperature and banned ids. With a given `temperature`, no id is banned.
        """
        mask = batch.tokens.loss_mask if mask is None else mask
        readout = self._readout(None, temperature)
        outputs = self._run(batch, mask, readout, bans=temperature is None)
        return gather_scores(batch, outputs, readout.fields, self._ranks)

    @_retry_on_oom
    @torch.no_grad()
    def score_for(self, batch: Batch, loss: Loss) -> TokenScores:
        """Computes all that `loss` reads, for the tokens that have a `loss_weight`."""
        mask = filled(batch.tokens.loss_weight) != 0
        readout = self._readout(loss if self.setup.distillation else None)
        return gather_scores(batch, self._run(batch, mask, readout), readout.fields, self._ranks)

    @_retry_on_oom
    def backward(self, batch: Batch, loss: Loss) -> BackwardResult:
        """Accumulates the gradient of `loss` over the tokens that have a `loss_weight`."""
        mask = filled(batch.tokens.loss_weight) != 0
        if splits_loss(batch, mask, self.setup, packs=not self.why_unpacked, level=loss.level):
            return self._backward_in_two_passes(batch, mask, loss)
        readout = self._readout(loss)
        outputs = self._run(batch, mask, readout, loss)
        self.store.sum_tied_gradient()
        sums = torch.zeros(3, dtype=torch.float64)
        if outputs:
            sums[0] = torch.stack([filled(output.head_output.loss) for output in outputs]).sum().item()
            work = [row_work(output.row, self.shape, self._mesh, self.setup) for output in outputs]
            sums[1:] = torch.tensor(work).sum(0)
        total, tokens, flops = sum_over_ranks(sums, self._ranks).tolist()
        scores = gather_scores(batch, outputs, readout.fields, self._ranks)
        return BackwardResult(total, scores, int(tokens), int(flops))

    @_retry_on_oom
    @torch.no_grad()
    def score_as_teacher(self, batch: Batch) -> TeacherOutputs | None:
        """Returns the teacher outputs for the tokens in the loss mask, on the first rank only."""
        assert self.setup.distillation is not None
        readout = TeacherReadout(self._head(1.0), self.setup.distillation, self._vocabulary())
        return gather_teacher_outputs(self._run(batch, batch.tokens.loss_mask, readout), self._ranks)

    def teacher_head(self) -> TeacherHead:
        """All ranks must call it together."""
        weight, bias = self.store.head(self.dtype)
        if self._ban_bias is not None:
            bias = self._ban_bias.cpu()
        return TeacherHead(weight, bias, *self._logit_transform)

    def learn_from(self, head: TeacherHead) -> None:
        """Keeps this rank's rows of the teacher's head."""
        if self._mesh.is_last_stage:
            ids = self._vocabulary().ids
            weight, bias = (
                None if whole is None else whole[ids.start : ids.stop].to(self.device, self.dtype, copy=True)
                for whole in head[:2]
            )
            self._teacher = head._replace(weight=filled(weight), bias=bias)

    def score_with_other_rounding(self, batch: Batch, seed: int) -> TokenScores:
        """Changes the embeddings' last bit at random, after which every layer rounds in another way."""

        def disturb(module: torch.nn.Module, inputs: Any, embedded: torch.Tensor) -> torch.Tensor:
            noise = torch.randn(embedded.shape, generator=torch.Generator().manual_seed(seed))
            factors = 1 + torch.finfo(embedded.dtype).eps / 4 * noise.to(embedded.device)
            return (embedded * factors).to(embedded.dtype)

        with ExitStack() as hooks:
            for module in self._model.modules():
                if isinstance(module, torch.nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(disturb))
            return self.score(batch, temperature=1.0)

    def weights(self, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each tensor of `stored`, unsharded. All ranks must iterate together."""
        return self.store.merged(dtype)

    def _shrink_budget(self, batch: Batch) -> bool:
        """Halves the token budget and returns whether it could.

        It cannot with peers, which wait in a collective, or under FSDP, which cannot abandon a pass.
        """
        budget = max(self.setup.token_budget // 2, batch.longest)
        if self._ranks > 1 or self._fsdp_units or budget >= self.setup.token_budget:
            return False
        print(f"out of memory; the token budget is now {budget:,}", flush=True)
        self.setup = self.setup.model_copy(update={"token_budget": budget, "stretches_budget": True})
        self._drop_gradients()  # An update is one backward pass, so only the failed one has added any.
        return True

    def _drop_gradients(self) -> None:
        for parameter in (*self.parameters.values(), *self._model.parameters()):
            parameter.grad = None

    def _head(self, temperature: float) -> Head:
        kind = Softmax
        if self.setup.kernels == "triton":
            from paceline.workers.engine.kernels.softmax import TritonSoftmax

            kind = TritonSoftmax
        softmax = kind(temperature, *self._logit_transform)
        if self._mesh.tensor.size > 1:
            softmax = SplitSoftmax.of(softmax, self._mesh.tensor.group, self.shape.vocabulary)
        return Head(softmax)

    def _vocabulary(self) -> Vocabulary:
        assert self.setup.distillation is not None
        return Vocabulary.of(self.shape.vocabulary, self.setup.distillation.vocabulary, self._mesh.tensor)

    def _readout(self, loss: Loss | None, temperature: float | None = None) -> Readout:
        if self.shape.scalar_head:
            return ValueReadout(self._mesh.tensor.size, loss)
        head = self._head(temperature or self.setup.temperature)
        if loss is not None and self.setup.distillation:
            # A sharded vocabulary would put collectives into the graph.
            compiles = self.setup.compile and self._mesh.tensor.size == 1
            return StudentReadout(
                head, self.setup.distillation, self._vocabulary(), self._teacher, loss, compiles
            )
        return LogprobReadout(head, loss)

    def _backward_in_two_passes(self, batch: Batch, mask: torch.Tensor, loss: Loss) -> BackwardResult:
        """Where a sample or a pair spans rows, a first pass finds the loss's gradient in each score."""
        scores = self.score_for(batch, loss)
        fields = {name: field[mask] for name, field in scores.items()}
        inputs = [fields["value" if self.shape.scalar_head else "logprob"], fields["entropy"]]
        for each in inputs:
            each.requires_grad_()
        total = loss(**fields, tokens=batch.tokens[mask], samples=batch.sample_of_tokens()[mask])
        score_gradient, entropy_gradient = (
            torch.zeros(len(mask)).masked_scatter(mask, gradient)
            for gradient in torch.autograd.grad(total, inputs, materialize_grads=True)
        )
        tokens = batch.tokens.replace(score_gradient=score_gradient, entropy_gradient=entropy_gradient)
        done = self.backward(batch.replace(tokens=tokens), LinearLoss(loss.trains_entropy))
        return done._replace(loss=total.item(), scores=scores)

    def _run(
        self,
        batch: Batch,
        mask: torch.Tensor,
        readout: Readout,
        loss: Loss | None = None,
        *,
        bans: bool = True,
    ) -> list[RowOutput]:
        """Runs the micro-batches without waiting for the device. Each output comes from one rank only."""
        mesh, outputs = self._mesh, []

        def read(micro: MicroBatch, hidden: torch.Tensor, weight: torch.Tensor, bias: Any) -> HeadOutput:
            if bans and self._ban_bias is not None:
                bias = self._ban_bias
            return readout(micro, hidden, weight, bias)

        def stage(micro: MicroBatch, inputs: torch.Tensor) -> torch.Tensor:
            result = self._model(inputs, self._model.layout_of(micro), micro.sources, partial(read, micro))
            if not mesh.is_last_stage:
                return result
            total, fields = result
            if mesh.tensor.rank == 0:
                detached = HeadOutput(None if total is None else total.detach(), fields)
                outputs.append(RowOutput(micro.row, detached))
            return inputs if total is None else total  # Only a backward pass reads it.

        self.store.refresh()
        for adapter in self._adapters:
            adapter.train(loss is not None)
        if self.setup.distillation or self.shape.scalar_head:
            batch = batch.with_clamped_ids(self.shape.vocabulary)
        if batch.teacher_outputs is not None and not (
            mesh.is_last_stage and isinstance(readout, StudentReadout)
        ):
            batch = batch.replace(teacher_outputs=None)  # They would be read for nothing.
        level = "token" if loss is None else loss.level
        rows = local_rows(batch, mask, self.setup, mesh, packs=not self.why_unpacked, level=level)
        self._pipeline.run(
            (micro_batch(batch, row, self.setup) for row in rows),
            self._replay.around(stage) if self._replay else stage,
            backward=loss is not None,
        )
        self._reshard()
        return outputs

    def _reshard(self) -> None:
        # FSDP keeps some gathered weights for a backward pass; they would go stale at the next update.
        for unit in self._fsdp_units:
            unit.reshard()

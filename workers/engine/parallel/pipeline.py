"""Micro-batches pass through the pipeline stages with one forward and one backward in turn (1F1B).

torch's schedules fix the number of micro-batches and their length. Here every stage knows each row, so
none is padded to the longest, and a step may have fewer rows than stages.
"""

from collections import deque
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from paceline.workers.engine.packing.micro_batches import MicroBatch
from paceline.workers.engine.parallel.mesh import Mesh

# (a micro-batch, this stage's input) -> the next stage's input or, on the last, the loss
Stage = Callable[[MicroBatch, torch.Tensor], torch.Tensor]


class Pipeline:
    """With one stage, it is the plain micro-batch loop."""

    def __init__(self, mesh: Mesh, hidden: int, dtype: torch.dtype, device: torch.device) -> None:
        self._mesh, self._hidden, self._dtype = mesh, hidden, dtype
        self._unsent: list[dist.P2POp] = []
        if mesh.pipeline.size > 1:
            self._connect(torch.zeros(1, device=device))

    def run(self, micro_batches: Iterable[MicroBatch], stage: Stage, *, backward: bool) -> None:
        mesh, started = self._mesh, deque[tuple[torch.Tensor, torch.Tensor]]()
        for micro in micro_batches:
            inputs = micro.ids
            if not mesh.is_first_stage:
                tokens = len(micro.ids) // (mesh.context.size * mesh.tensor.size)
                inputs = micro.ids.new_empty((1, tokens, self._hidden), dtype=self._dtype)
            self._exchange(inputs, -1)
            output = stage(micro, inputs.requires_grad_(backward and not mesh.is_first_stage))
            self._unsent = self._transfer(dist.isend, output.detach(), +1)
            if backward:
                started.append((inputs, output))
            if len(started) == mesh.pipeline.size - mesh.pipeline.rank:
                self._backward(*started.popleft())
        while started:
            self._backward(*started.popleft())
        self._exchange(None, 0)

    def _connect(self, token: torch.Tensor) -> None:
        """NCCL connects each direction on first use, and holds back the whole batch until the peer joins.

        With fewer rows than stages, that peer would first need the row which is being held back.
        """
        dist.all_reduce(token, group=self._mesh.pipeline.group)  # A group's first call needs every rank.
        for direction in (+1, -1):
            self._unsent = self._transfer(dist.isend, token, direction)
            self._exchange(torch.empty_like(token), -direction)

    def _backward(self, inputs: torch.Tensor, output: torch.Tensor) -> None:
        gradient = None if self._mesh.is_last_stage else torch.empty_like(output)
        self._exchange(gradient, +1)
        output.backward(gradient)
        self._unsent = self._transfer(dist.isend, inputs.grad, -1)

    def _exchange(self, buffer: torch.Tensor | None, direction: int) -> None:
        """The last send goes with this receive. Apart, two neighbours would each wait to send first."""
        transfers, self._unsent = self._unsent + self._transfer(dist.irecv, buffer, direction), []
        for transfer in dist.batch_isend_irecv(transfers) if transfers else ():
            transfer.wait()

    def _transfer(self, way: Callable, tensor: torch.Tensor | None, direction: int) -> list[dist.P2POp]:
        axis = self._mesh.pipeline
        if tensor is None or not 0 <= (peer := axis.rank + direction) < axis.size:
            return []
        return [dist.P2POp(way, tensor.contiguous(), group=axis.group, group_peer=peer)]

"""From a batch to one rank's rows on its device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from protocol.batch import Batch, Tokens
from protocol.messages import EngineSetup
from workers.engine.attention import Layout, tree_masks
from workers.engine.packing import Packer, Row

# Rows of like size reuse each other's memory on a GPU. torch.compile treats length 1 as a case apart.
_ROW_MULTIPLE = {"cuda": 64, "cpu": 2}


@dataclass(frozen=True)
class MicroBatch:
    row: Row  # on the host; all else is on the device
    ids: torch.Tensor
    layout: Layout
    sources: torch.Tensor
    targets: torch.Tensor
    samples: torch.Tensor
    tokens: Tokens


def micro_batches(batch: Batch, mask: torch.Tensor, setup: EngineSetup) -> Iterator[MicroBatch]:
    """Each is laid out and sent while the device still works on the one before."""
    device = torch.device(setup.device)

    def send(tensor: torch.Tensor) -> torch.Tensor:
        # A copy from unpinned memory would wait for all queued kernels.
        return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor

    def layout(row: Row) -> Layout:
        if setup.kernels == "torch":
            return Layout(tree_masks(row.segments, device), send(row.positions))
        from workers.engine.attention_ops import tiles

        return Layout(send(tiles(row.segments)), send(row.positions))

    packer = Packer(batch, mask)
    plan = packer.plan(setup.token_budget, setup.parallel.ranks, share_prompts=setup.share_prompts)
    for trees in plan[dist.get_rank()]:
        row = packer.row(trees, _ROW_MULTIPLE[device.type])
        yield MicroBatch(
            row=row,
            ids=send(row.ids),
            layout=layout(row),
            sources=send(row.sources),
            targets=send(row.targets),
            samples=send(row.samples),
            tokens=batch.tokens[row.token_indices].apply(send),
        )

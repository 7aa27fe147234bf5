"""A batch becomes one rank's micro-batches here, each a packed row on the device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from paceline.protocol.batch import Batch, TeacherOutputs, Tokens
from paceline.protocol.messages import EngineSetup
from paceline.protocol.visuals import Visual
from paceline.workers.engine.loss import Level
from paceline.workers.engine.models.attention import AttentionLayout, tree_masks
from paceline.workers.engine.packing.rows import PackedRow, Packer
from paceline.workers.engine.packing.teacher_files import read_outputs
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.runtime.device import to_device

# Rows of like size reuse each other's memory on a GPU. torch.compile treats length 1 as a case apart.
_ROW_MULTIPLE = {"cuda": 64, "cpu": 2}
_ROWS_PER_STAGE = 4  # A pipeline then idles for less than a fifth of its time.


@dataclass(frozen=True)
class MicroBatch:
    row: PackedRow  # on the host; all else is on the device
    ids: torch.Tensor
    layout: AttentionLayout
    sources: torch.Tensor
    targets: torch.Tensor
    samples: torch.Tensor
    tokens: Tokens
    teacher_outputs: TeacherOutputs | None = None
    group_visuals: Sequence[tuple[Visual, ...]] = ()  # by root segment; on the host too
    sampling_masks: torch.Tensor | None = None  # [N, K] for each target, filled up with -1
    routes: torch.Tensor | None = None  # [L, layers, K]


def splits_loss(batch: Batch, mask: torch.Tensor, setup: EngineSetup, *, packs: bool, level: Level) -> bool:
    """Says whether tokens that a loss of this level needs together would lie in different rows."""
    if level == "token":
        return False
    packer = Packer(batch, mask, whole_groups=level == "pair")
    return packer.splits(_budget(batch, setup), share_prompts=packs and setup.share_prompts)


def local_rows(
    batch: Batch, mask: torch.Tensor, setup: EngineSetup, mesh: Mesh, *, packs: bool, level: Level
) -> Iterator[PackedRow]:
    """Yields rows lazily, so that each is laid out while the device still works on the one before.

    Context-parallel ranks get the same rows, each with its share of the targets.
    """
    packer, stages = Packer(batch, mask, whole_groups=level == "pair"), mesh.pipeline.size
    budget = _budget(batch, setup)
    if packs:
        wanted = 1 if stages == 1 else _ROWS_PER_STAGE * stages
        plan = packer.plan(budget, mesh.data.size, share_prompts=setup.share_prompts, wanted_rows=wanted)
    else:
        plan = packer.plan_unpacked(budget, mesh.data.size)
    multiple = math.lcm(_ROW_MULTIPLE[setup.device], 2 * mesh.tensor.size * mesh.context.size)
    for trees in plan[mesh.data.rank]:
        yield packer.row(trees, multiple).for_context_rank(
            mesh.context.rank, mesh.context.size, whole_samples=level != "token", in_pairs=level == "pair"
        )


def micro_batch(batch: Batch, row: PackedRow, setup: EngineSetup) -> MicroBatch:
    device = torch.device(setup.device)
    send = partial(to_device, device=device)
    if setup.kernels == "torch":
        layout = AttentionLayout(tree_masks(row.segments, device), send(row.positions))
    else:
        from paceline.workers.engine.kernels.attention_ops import tiles

        layout = AttentionLayout(send(tiles(row.segments)), send(row.positions))
    teacher_outputs, group_visuals = None, batch.visuals_by_group()
    if batch.teacher_outputs is not None:
        among_trained = batch.tokens.loss_mask.cumsum(0)[row.token_indices] - 1
        if setup.distillation and setup.distillation.folder:
            teacher_outputs = read_outputs(batch.teacher_outputs, among_trained, setup.distillation.folder)
        else:
            teacher_outputs = batch.teacher_outputs[among_trained]
        teacher_outputs = teacher_outputs.apply(send)
    masks = None if setup.scalar_head else batch.sampling_masks
    routes = batch.routes if setup.replays_routes else None
    return MicroBatch(
        row=row,
        ids=send(row.ids),
        layout=layout,
        sources=send(row.sources),
        targets=send(row.targets),
        samples=send(row.samples),
        tokens=batch.tokens[row.token_indices].apply(send),
        teacher_outputs=teacher_outputs,
        group_visuals=[group_visuals[group] for group in row.groups],
        sampling_masks=None if masks is None else send(masks.padded(row.token_indices)),
        routes=None if routes is None else send(routes.at(row.places)),
    )


def _budget(batch: Batch, setup: EngineSetup) -> int:
    return max(setup.token_budget, batch.longest) if setup.stretches_budget else setup.token_budget

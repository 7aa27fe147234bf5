"""These functions gather each rank's rows back into the batch's order. All ranks must call them together."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline.protocol.batch import Batch, TeacherOutputs, TokenScores
from paceline.workers.engine.head.readouts import HeadOutput, LogprobReadout
from paceline.workers.engine.packing.rows import PackedRow


class RowOutput(NamedTuple):
    row: PackedRow
    head_output: HeadOutput


def sum_over_ranks(values: torch.Tensor, ranks: int) -> torch.Tensor:
    if ranks > 1:
        dist.all_reduce(values)
    return values


def gather_scores(batch: Batch, outputs: list[RowOutput], names: tuple[str, ...], ranks: int) -> TokenScores:
    """Every rank gets the result. Tokens that no row read have zeros."""
    scores = torch.zeros(len(names), len(batch.tokens))
    if outputs:
        places = torch.cat([output.row.token_indices for output in outputs])
        joined = [torch.cat([output.head_output.fields[name] for output in outputs]) for name in names]
        scores[:, places] = torch.stack(joined).cpu()
    fields = {name: row.clone() for name, row in zip(names, sum_over_ranks(scores, ranks), strict=True)}
    unread = {name: torch.zeros(len(batch.tokens)) for name in LogprobReadout.fields if name not in names}
    return TokenScores(**fields, **unread, batch_size=batch.tokens.batch_size)


def gather_teacher_outputs(outputs: list[RowOutput], ranks: int) -> TeacherOutputs | None:
    """Only the first rank gets the result, as it is large."""
    own = [
        (output.row.token_indices, {name: field.cpu() for name, field in output.head_output.fields.items()})
        for output in outputs
    ]
    by_rank: list[Any] = [own] * ranks
    if ranks > 1:
        dist.gather_object(own, by_rank if dist.get_rank() == 0 else None)
    if dist.get_rank() > 0:
        return None
    rows = [row for rows in by_rank for row in rows]
    teacher_outputs = TeacherOutputs.joined(
        [TeacherOutputs(**fields, batch_size=indices.shape) for indices, fields in rows]
    )
    return teacher_outputs[torch.cat([indices for indices, _ in rows]).argsort()]

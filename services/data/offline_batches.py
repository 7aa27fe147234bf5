"""From encoded rows to the batch that an offline loss reads."""

from collections.abc import Sequence

import torch

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms.base import Algorithm
from paceline.protocol.visuals import Visual
from paceline.services.data.prompt_set import Passage, Prompt


def given_batch(
    rows: Sequence[Prompt], algorithm: Algorithm, longest: int, visuals: Sequence[Sequence[Visual]] = ()
) -> Batch:
    """`visuals` are by row."""
    passages = [passage for row in rows for passage in row.passages]
    if algorithm.row_kind == "labelled":
        passages = [_with_swapped(own, passages[place - 1], longest) for place, own in enumerate(passages)]
    groups = [_group(passage) for passage in passages]
    by_passage = (own[: p.shown] for row, own in zip(rows, visuals, strict=False) for p in row.passages)
    for group, shown in zip(groups, by_passage, strict=False):
        group.show(shown)
    batch = Batch.joined(groups)
    if algorithm.row_kind == "labelled":
        labels = torch.tensor([row.label for row in rows])
        batch.tokens.is_desirable = batch.per_token(labels[batch.group_of_samples()])
    return batch.to_be_judged() if algorithm.trains_scalar_head else batch


def _with_swapped(own: Passage, other: Passage, longest: int) -> Passage:
    """For KTO's baseline. The other row's completion is never trained on, so it may be cut to fit."""
    return own._replace(completions=(*own.completions, other.completions[0][: longest - len(own.prompt)]))


def _group(passage: Passage) -> Batch:
    group = Batch.of_given(passage.prompt.tolist(), [ids.tolist() for ids in passage.completions])
    if passage.trained is not None:
        group.tokens.loss_mask = torch.from_numpy(passage.trained)
    return group

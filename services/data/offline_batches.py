"""From encoded rows to the batch that an offline loss reads."""

from collections.abc import Sequence

import torch

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms.base import Algorithm
from paceline.protocol.visuals import Visual
from paceline.services.data.prompt_set import Prompt, TokenizedExample


def offline_batch(
    rows: Sequence[Prompt], algorithm: Algorithm, longest: int, visuals: Sequence[Sequence[Visual]] = ()
) -> Batch:
    """`visuals` are by row."""
    tokenized_examples = [tokenized for row in rows for tokenized in row.tokenized_examples]
    if algorithm.row_kind == "labelled":
        tokenized_examples = [
            _with_swapped(own, tokenized_examples[place - 1], longest)
            for place, own in enumerate(tokenized_examples)
        ]
    groups = [_group(tokenized) for tokenized in tokenized_examples]
    by_example = (
        own[: p.shown] for row, own in zip(rows, visuals, strict=False) for p in row.tokenized_examples
    )
    for group, shown in zip(groups, by_example, strict=False):
        group.attach_visuals(shown)
    batch = Batch.joined(groups)
    if algorithm.row_kind == "labelled":
        labels = torch.tensor([row.label for row in rows])
        batch.tokens.is_desirable = batch.per_token(labels[batch.group_of_samples()])
    return batch.with_score_token() if algorithm.trains_scalar_head else batch


def _with_swapped(own: TokenizedExample, other: TokenizedExample, longest: int) -> TokenizedExample:
    """KTO's baseline takes another row's completion. That is never trained on, so it may be cut to fit."""
    return own._replace(completions=(*own.completions, other.completions[0][: longest - len(own.prompt)]))


def _group(tokenized: TokenizedExample) -> Batch:
    group = Batch.from_token_ids(tokenized.prompt.tolist(), [ids.tolist() for ids in tokenized.completions])
    if tokenized.trained is not None:
        group.tokens.loss_mask = torch.from_numpy(tokenized.trained)
    return group

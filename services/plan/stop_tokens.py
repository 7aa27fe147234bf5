"""Refusing a LoRA job whose model could never learn to end its replies."""

from itertools import islice

import torch
from safetensors import safe_open

from paceline.protocol.errors import BadInput
from paceline.services.plan.plan import Plan
from paceline.workers.hf.config import read_config
from paceline.workers.hf.lora_tensors import trained_shapes
from paceline.workers.hf.stored_tensors import stored_tensors

_CHECKED_ROWS = 256
_TOKENS_AT_ONCE = 8192
# As a share of the median row's norm. Trained rows of a head lie several times further apart.
_LEAST_DISTANCE = 0.05


def check_stop_tokens(plan: Plan) -> None:
    """In base models, the tokens that were never trained have nearly one row of the head.

    No adapter below a frozen head can make one of them likelier than the others.
    """
    shape, algorithm = plan.model.shape, plan.job.algorithm
    head = shape.embedding if shape.tied else shape.head
    if not plan.lora or algorithm.is_online or shape.scalar_head or head in trained_shapes(shape, plan.lora):
        return
    for token, twins in _near_rows(plan, head, _trained_stop_ids(plan)).items():
        if twins:
            module = head.removesuffix(".weight").rpartition(".")[2]
            raise BadInput(
                f"under LoRA the model could not learn to stop: in its frozen head, the stop token "
                f"{plan.model.tokenizer.decode([token])!r} has the same row as {twins:,} other tokens, or "
                f"nearly; set lora.train_in_full: [{module}]"
            )


def _trained_stop_ids(plan: Plan) -> list[int]:
    trained: set[int] = set()
    for prompt in islice(plan.train.prompts, _CHECKED_ROWS):
        for tokenized in prompt.tokenized_examples:
            for ids in tokenized.completions:
                trained.update((ids if tokenized.trained is None else ids[tokenized.trained]).tolist())
    return sorted(trained.intersection(plan.chat.stop_ids))


def _near_rows(plan: Plan, head: str, tokens: list[int]) -> dict[int, int]:
    """Counts, for each token, the head's rows of other than stop tokens that lie too near its own."""
    if not tokens:
        return {}
    folder = plan.model.folder
    stored = next(
        each for each in stored_tensors(folder, read_config(plan.model.source, folder)) if each.tensor == head
    )
    distances, norms = [], []
    with safe_open(stored.file, "pt") as file:
        rows, vocabulary = file.get_slice(stored.name), stored.shape[0]
        own = torch.cat([rows[token : token + 1] for token in tokens]).float()
        for first in range(0, vocabulary, _TOKENS_AT_ONCE):
            chunk = rows[first : min(first + _TOKENS_AT_ONCE, vocabulary)].float()
            distances.append(torch.cdist(own, chunk))
            norms.append(chunk.norm(dim=1))
    is_near = torch.cat(distances, 1) < _LEAST_DISTANCE * torch.cat(norms).median()  # [tokens, vocabulary]
    is_near[:, plan.chat.stop_ids] = False
    return dict(zip(tokens, is_near.sum(1).tolist(), strict=True))

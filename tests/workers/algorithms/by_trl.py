"""TRL's real trainers compute their loss on our batches, as one micro-batch."""

import tempfile
from unittest.mock import patch

import torch
import trl
from datasets import Dataset

from tests.tiny import make_tokenizer
from tests.workers import reference
from tests.workers.algorithms.samples import sequences
from tests.workers.algorithms.updates import Expected

_REWARDS = {"chosen_reward": "rewards/chosen", "rejected_reward": "rewards/rejected", "entropy": "entropy"}


def sft(folder, batch):
    trainer = _trainer("SFT", reference.load(folder), {"text": "a"})
    masks = batch.tokens.loss_mask.split(batch.completion_lengths.tolist())
    rows = [
        {
            "input_ids": prompt + ids,
            "labels": [-100] * len(prompt) + torch.where(mask, torch.tensor(ids), -100).tolist(),
        }
        for (prompt, ids), mask in zip(sequences(batch), masks, strict=True)
    ]
    loss = _loss(trainer, rows)
    return Expected.of(trainer.model, loss, {"nll": loss} | _metrics(trainer, {"entropy": "entropy"}))


def dpo(folder, anchor, spec, batch):
    kinds, weights = ["aot" if spec.label_smoothing else spec.loss, "sft"], [1, spec.sft_weight]
    trainer = _trainer(
        "DPO",
        reference.load(folder),
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"ref_model": reference.load(anchor)},
        beta=spec.beta,
        loss_type=kinds,
        loss_weights=weights,
        label_smoothing=spec.label_smoothing,
    )
    rows = [{"prompt_ids": prompt, "chosen_ids": a, "rejected_ids": b} for prompt, a, b in _pairs(batch)]
    loss = _loss(trainer, rows)
    metrics = _metrics(trainer, _REWARDS | {"accuracy": "rewards/accuracies", "nll": "logps/chosen"})
    metrics["nll"] /= -batch.completion_lengths[::2].float().mean()
    if spec.label_smoothing:  # TRL's sigmoid loss ignores it. Its `aot` on a single pair is the smoothed one.
        loss = sum(_loss(trainer, [row]) for row in rows) / len(rows)
    return Expected.of(trainer.model, loss, metrics)


def kto(folder, anchor, spec, batch):
    """Leaves out the accuracy, which TRL does not report."""
    trainer = _trainer(
        "KTO",
        reference.load(folder),
        {"prompt": "a", "completion": "b", "label": True},
        {"ref_model": reference.load(anchor)},
        **spec.model_dump(exclude={"name", "reference_every"}),
    )
    labels = (batch.per_sample(batch.tokens.is_desirable.long())[::2] > 0).tolist()
    rows = [
        {"prompt_ids": prompt, "completion_ids": own, "KL_completion_ids": swapped, "label": label}
        for (prompt, own, swapped), label in zip(_pairs(batch), labels, strict=True)
    ]
    return Expected.of(trainer.model, _loss(trainer, rows), _metrics(trainer, _REWARDS | {"kl": "kl"}))


def reward_model(classifier, spec, batch):
    trainer = _trainer(
        "Reward", classifier, {"chosen": "b", "rejected": "c"}, center_rewards_coefficient=spec.center_coef
    )
    rows = [{"chosen_ids": prompt + a, "rejected_ids": prompt + b} for prompt, a, b in _pairs(batch)]
    loss = _loss(trainer, rows)
    mean, margin, accuracy = _metrics(trainer, {n: n for n in ("mean_reward", "margin", "accuracy")}).values()
    metrics = {"chosen_reward": mean + margin / 2, "rejected_reward": mean - margin / 2, "accuracy": accuracy}
    return Expected.of(trainer.model, loss, metrics)


def _trainer(kind, model, row, models=None, **settings):
    """`row` only lets it start."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True),
    ):
        config = getattr(trl, f"{kind}Config")(
            folder, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none", **settings
        )
        return getattr(trl, f"{kind}Trainer")(
            model,
            args=config,
            train_dataset=Dataset.from_list([row, row]),
            processing_class=make_tokenizer(),
            **models or {},
        )


def _loss(trainer, rows):
    return trainer.compute_loss(trainer.model.eval(), trainer.data_collator(rows))


def _metrics(trainer, names):
    seen = trainer._metrics["eval"]
    return {ours: seen[theirs][-1] for ours, theirs in names.items() if seen[theirs]}


def _pairs(batch):
    samples = sequences(batch)
    return [(prompt, a, b) for (prompt, a), (_, b) in zip(samples[::2], samples[1::2], strict=True)]

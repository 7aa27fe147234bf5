"""Liger's chunked losses run on transformers' last hidden states here."""

import torch
from liger_kernel import chunked_loss

from tests.workers import reference
from tests.workers.algorithms import plain
from tests.workers.algorithms.samples import padded
from tests.workers.algorithms.updates import Expected


def without_reference(folder, spec, batch):
    model, settings = reference.load(folder), {"beta": spec.beta, "compiled": False}
    if spec.name != "orpo":
        settings |= {"alpha": spec.sft_weight, "label_smoothing": spec.label_smoothing}
    if spec.name == "simpo":
        settings["gamma"] = spec.margin
    kind = {"simpo": "SimPO", "cpo": "CPO", "orpo": "ORPO"}[spec.name]
    chosen_first = torch.arange(len(batch.completion_lengths)).view(-1, 2).T.flatten()
    loss, (_, _, _, _, nll, chosen, rejected, *_) = getattr(chunked_loss, f"LigerFusedLinear{kind}Loss")(
        **settings
    )(
        model.lm_head.weight,
        padded(batch, plain.states(model, batch))[chosen_first],
        padded(batch, batch.tokens.ids + 100)[chosen_first] - 100,
    )
    metrics = {
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
        "accuracy": (chosen > rejected).float().mean(),
        "nll": nll,
        "entropy": reference.scores(model, batch)[1].mean(),
    }
    return Expected.of(model, loss, metrics)


def distill(folder, teacher_folder, spec, batch):
    student, teacher, mask = reference.load(folder), reference.load(teacher_folder), batch.tokens.loss_mask
    loss, soft, hard = chunked_loss.LigerFusedLinearJSDLoss(
        spec.hard_weight,
        spec.soft_weight,
        beta=peer_beta(spec),
        temperature=spec.temperature,
        compiled=False,
        return_soft_hard_loss=True,
    )(
        plain.states(student, batch),
        student.lm_head.weight,
        plain.states(teacher, batch).detach(),
        teacher.lm_head.weight.detach(),
        torch.where(mask, batch.tokens.ids, -100),
    )
    entropy = reference.scores(student, batch)[1][mask].mean()
    return Expected.of(student, loss, {"divergence": soft, "nll": hard, "entropy": entropy})


def peer_beta(spec):
    """Liger and TRL name the two KL divergences by the ends of beta's range."""
    return {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": spec.beta}[spec.divergence]

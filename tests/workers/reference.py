"""The plain way to the same numbers: transformers, one sample at a time, with all logits and autograd."""

import inspect
import sys

import torch
from transformers import AutoConfig

from paceline.workers.hf.modeling import auto_model


def load(folder):
    kind = auto_model(AutoConfig.from_pretrained(folder))
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    architecture, rule = vars(sys.modules[type(model).__module__]), "torch_chunk_gated_delta_rule"
    if (
        rule in architecture
    ):  # Where flash-linear-attention is installed, transformers takes it even on the CPU.
        architecture[rule] = inspect.unwrap(architecture[rule])
    return model


def scores(model, batch, temperature=1.0):
    """Log-probs and entropies, [T] each."""
    prompts = batch.prompt_ids.split(batch.prompt_lengths.tolist())
    logprobs, entropies = [], []
    masks = iter(() if batch.sampling_masks is None else batch.sampling_masks.by_token())
    for group, ids in zip(batch.group_of_samples(), batch.completion_ids(), strict=True):
        sequence = torch.tensor([prompts[group].tolist() + ids])
        logits = model(sequence).logits[0, len(prompts[group]) - 1 : -1]
        if batch.sampling_masks is not None:
            is_kept = [torch.isin(torch.arange(logits.shape[1]), torch.tensor(next(masks))) for _ in ids]
            logits = logits.where(torch.stack(is_kept), -1e9)
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        logprobs.append(distribution.log_prob(torch.tensor(ids)))
        entropies.append(distribution.entropy())
    return torch.cat(logprobs), torch.cat(entropies)


def grpo_loss(model, batch, spec, old=None, mask=None, temperature=1.0):
    """The token mean of the clipped objective, the k3 estimate and the entropy bonus."""
    logprob, entropy = scores(model, batch, temperature)
    tokens = batch.tokens
    ratio = torch.exp(logprob - (logprob.detach() if old is None else old))
    bounded = torch.where(
        tokens.advantage > 0, ratio.clamp(max=1 + spec.clip), ratio.clamp(min=1 - spec.clip)
    )
    odds = torch.exp(tokens.reference_logprob - logprob)
    losses = (
        -bounded * tokens.advantage + spec.kl_coef * (odds - odds.log() - 1) - spec.entropy_coef * entropy
    )
    return losses[tokens.loss_mask if mask is None else mask].mean()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def assert_same_tensors(actual, expected, tolerance=1e-4):
    """Each within `tolerance` of its own largest entry, which must not be zero."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        scale = tensor.abs().max().item()
        assert scale > 0, f"{name} is all zeros"
        error = (actual[name].cpu().float() - tensor.cpu()).abs().max().item()
        assert error <= tolerance * scale, f"{name} is off by {error:.3g}; its scale is {scale:.3g}"

"""The plain way to the same numbers: transformers, one sample at a time, with all logits and autograd."""

import inspect
import sys
from contextlib import ExitStack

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
    kept = batch.sampling_masks
    masks = iter(() if kept is None else kept.ids.split(kept.sizes.tolist()))
    for group, ids in zip(batch.group_of_samples(), batch.completion_ids(), strict=True):
        sequence = torch.tensor([prompts[group].tolist() + ids])
        logits = model(sequence).logits[0, len(prompts[group]) - 1 : -1]
        if batch.sampling_masks is not None:
            is_kept = [torch.isin(torch.arange(logits.shape[1]), next(masks)) for _ in ids]
            logits = logits.where(torch.stack(is_kept), -1e9)
        distribution = torch.distributions.Categorical(logits=logits / temperature)
        logprobs.append(distribution.log_prob(torch.tensor(ids)))
        entropies.append(distribution.entropy())
    return torch.cat(logprobs), torch.cat(entropies)


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


@torch.no_grad()
def chosen_experts(model, ids):
    """[tokens, layers, K], in ascending order."""
    chosen = []
    with ExitStack() as hooks:
        for router in routers(model):
            hooks.enter_context(router.register_forward_hook(lambda _, __, out: chosen.append(out[2])))
        model(torch.tensor([ids]))
    return torch.stack(chosen, 1).sort().values


def routed_samples(batch):
    """Yields each sample's ids and routes, both with those of its prompt."""
    prompts, samples = batch.prompt_lengths.tolist(), batch.completion_lengths.tolist()
    ids, routes = batch.prompt_ids.split(prompts), batch.routes.prompts.split(prompts)
    for group, own_ids, own_routes in zip(
        batch.group_of_samples(), batch.completion_ids(), batch.routes.tokens.split(samples), strict=True
    ):
        yield ids[group].tolist() + own_ids, torch.cat([routes[group], own_routes]).long()


def assert_own_routes(batch, model):
    for ids, routes in routed_samples(batch):
        assert torch.equal(routes[:-1].sort().values, chosen_experts(model, ids[:-1]))
        assert (routes[-1] == -1).all()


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

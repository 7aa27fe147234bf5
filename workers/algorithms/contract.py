"""A user's custom loss or advantage is tried on a small batch before the job starts."""

import torch

from paceline.protocol.batch import Batch, TokenScores
from paceline.protocol.config.algorithms.base import Algorithm
from paceline.protocol.config.algorithms.online import GroupSpec, PolicyGradientSpec
from paceline.protocol.errors import BadInput, JobFailed
from paceline.workers.algorithms.custom import custom_advantages, load_custom
from paceline.workers.algorithms.losses.base import Objective
from paceline.workers.algorithms.registry import make_objective

# The first group is mixed, the second has no signal, and the third has a single scored sample.
_GROUPS = ([1.0, 0.0, 0.0, 0.5], [0.35] * 4, [1.0])


def check_contract(spec: Algorithm) -> None:
    """Raises `BadInput` unless the functions that `spec` names can be trained with."""
    for key, reference in spec.files().items():
        try:
            if key == "loss":
                _check_loss(_without_kl(spec), load_custom(reference).name)
            elif isinstance(spec, GroupSpec):
                for rewards in _GROUPS:
                    custom_advantages(spec, rewards, [3, 1, 4, 2][: len(rewards)])
        except (BadInput, JobFailed) as error:
            raise BadInput(f"algorithm.{key}: {error}") from None


def _without_kl(spec: Algorithm) -> Objective:
    """A KL term's gradient would hide that the function has none."""
    is_online = isinstance(spec, PolicyGradientSpec)
    return make_objective(spec.model_copy(update={"kl_in": "reward"}) if is_online else spec)


def _check_loss(loss: Objective, name: str) -> None:
    batch = Batch.joined([Batch.from_token_ids([0], [[0] * a, [0] * b]) for a, b in ((3, 1), (2, 4), (1, 2))])
    tokens, samples, generator = batch.tokens, batch.sample_of_tokens(), torch.Generator().manual_seed(0)
    logprob, entropy, *noise = torch.rand(5, len(tokens), generator=generator) + 0.5
    logprob = (-logprob).requires_grad_()
    tokens.old_logprob, tokens.sampler_logprob, tokens.reference_logprob = (
        logprob.detach() + 0.3 * (each - 1) for each in noise
    )
    tokens.advantage = batch.per_token(torch.tensor([1.0, -0.5, 0.0, 2.0, -1.5, 0.25]))
    scores = TokenScores(logprob=logprob, entropy=entropy.requires_grad_(), batch_size=logprob.shape)

    def in_parts(keys: torch.Tensor) -> torch.Tensor:
        parts = [keys == key for key in keys.unique()]
        terms = torch.cat([loss.terms(scores[part], tokens[part], samples[part]) for part in parts])
        try:
            gradients = torch.autograd.grad(terms.sum() + 0 * logprob.sum(), logprob)[0]
        except RuntimeError as error:
            raise BadInput(f"{name} cannot be differentiated: {str(error).partition(':')[0]}") from None
        return torch.stack([terms.detach(), gradients])

    whole = in_parts(torch.zeros_like(samples))
    if not whole[1].any():
        raise BadInput(f"{name} has no gradient in the policy's log-probs")
    if not whole.isfinite().all():
        raise BadInput(f"{name} gives NaN or infinity, in value or gradient, on ordinary inputs")
    unit, keys = {
        "token": ("token", torch.arange(len(samples))),
        "sequence": ("sample", samples),
        "pair": ("pair", samples // 2),
    }[loss.level]
    if not torch.allclose(whole, in_parts(keys), rtol=1e-4, atol=1e-5):
        hint = ", or ask for 'sample_sum'" if loss.level == "token" else ""
        raise BadInput(
            f"in {name}, one {unit}'s loss depends on the others or on chance, so micro-batches would change "
            f"the result; leave means to Paceline{hint}"
        )
    tokens.old_logprob = tokens.sampler_logprob = tokens.reference_logprob = logprob.detach()
    if not in_parts(torch.zeros_like(samples)).isfinite().all():
        raise BadInput(
            f"{name} gives NaN or infinity, in value or gradient, where the policy still equals the old one "
            "and the reference, as it does in a job's first update"
        )

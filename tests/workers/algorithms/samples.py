"""No id in these batches is special, since peers take the stop token for padding."""

import random

import torch

from paceline.protocol.batch import Batch
from tests.tiny import CHARACTERS, SPECIAL
from tests.workers import reference

MAX_NEW_TOKENS = 11
VERSION = 1  # of the weights that are trained; tokens of version 0 are stale


def given(groups=5, size=2, seed=0):
    """A sample with its prompt has at most 16 tokens, and a pair at most 24."""
    draw = random.Random(seed)

    def ids():
        return [len(SPECIAL) + draw.randrange(len(CHARACTERS)) for _ in range(draw.randint(1, 8))]

    return Batch.joined([Batch.from_token_ids(ids(), [ids() for _ in range(size)]) for _ in range(groups)])


def with_gaps(batch):
    """Every fourth token is masked, and all of the second sample."""
    batch.tokens.loss_mask = (torch.arange(len(batch.tokens)) % 4 != 2) & (batch.sample_of_tokens() != 1)
    return batch


def with_reference(batch, folder):
    with torch.no_grad():
        batch.tokens.reference_logprob = reference.scores(reference.load(folder), batch)[0]
    return batch


def labelled(batch):
    batch.tokens.is_desirable = batch.per_token(batch.group_of_samples() % 3 > 0)
    return batch


def off_policy(batch, logprob):
    """The old policy, the rollout and the reference all lie far enough from `logprob` that bounds bind."""
    generator, tokens, logprob = torch.Generator().manual_seed(1), batch.tokens, logprob.detach()
    old, sampler, anchor, stale = torch.randn(4, len(tokens), generator=generator)
    shift, advantage = torch.randn(2, len(batch.completion_lengths), generator=generator)
    tokens.old_logprob = logprob + 0.7 * old + 0.4 * batch.per_token(shift)
    tokens.sampler_logprob = tokens.old_logprob + 0.6 * sampler
    tokens.reference_logprob = logprob + 0.6 * anchor
    tokens.policy_version = VERSION - (stale > 0).int()
    tokens.advantage = batch.per_token(advantage)
    return batch


def off_value(batch, value):
    """A critic's old values and its targets lie far enough away that bounds bind."""
    old, target = torch.randn(2, len(value), generator=torch.Generator().manual_seed(2))
    batch.tokens.old_value, batch.tokens.value_target = value.detach() + 0.4 * old, value.detach() + target
    return batch


def sequences(batch):
    """Returns each sample's prompt ids and completion ids."""
    prompts = batch.prompt_ids.split(batch.prompt_lengths.tolist())
    groups = batch.group_of_samples()
    return [(prompts[group].tolist(), ids) for group, ids in zip(groups, batch.completion_ids(), strict=True)]


def padded(batch, values):
    return torch.nn.utils.rnn.pad_sequence(values.split(batch.completion_lengths.tolist()), batch_first=True)

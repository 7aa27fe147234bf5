"""Random agents play episodes with branches, and transformers scores each of their calls alone."""

import random
from typing import NamedTuple

import numpy as np
import torch

from paceline.protocol.batch import Batch
from paceline.services.controller.rollout.group_batch import MIN_SHARED_TOKENS, group_batch
from paceline.services.controller.rollout.trajectory import Branch, CallRecord, Episode, Trajectory
from tests.tiny import SPECIAL, VOCABULARY

LONG = MIN_SHARED_TOKENS + 4


class Sampled(NamedTuple):
    """One call of a sample drew `reply` after `context`."""

    sample: int
    context: list[int]
    reply: list[int]


def random_episodes(seed, groups=2, size=3, calls=5):
    """Returns a batch, and its calls in the order of samples and then of time."""
    draw, batches, sampled = random.Random(seed), [], []

    def ids(least, most):
        # transformers gives the padding token's embedding no gradient.
        return [draw.randrange(len(SPECIAL), VOCABULARY) for _ in range(draw.randint(least, most))]

    def play(sample, opening, stock_reply):
        sequences, masks, records = [], [], []
        for number in range(draw.randint(1, calls)):
            move = draw.choice(["extend", "extend", "fork", "fork", "again", "anew"]) if number else "open"
            index = draw.randrange(len(sequences)) if number else 0
            if move == "extend":
                added = ids(0, 6)
            else:
                if move == "fork":  # It may leave in the middle of sampled tokens.
                    added = sequences[index][: -draw.randint(1, 8)] + ids(1, LONG)
                elif move == "again":
                    added = sampled[-1].context
                else:
                    added = opening if move == "open" else ids(1, 6)
                index = len(sequences)
                sequences.append([])
                masks.append([])
            reply = stock_reply + ids(0, 3) if draw.random() < 0.4 else ids(1, 10)
            context = sequences[index] + added
            sequences[index] = context + reply
            masks[index] += [False] * len(added) + [True] * len(reply)
            records.append(CallRecord(None, [], {}, len(context), len(reply), "stop", index))
            sampled.append(Sampled(sample, context, reply))
        return Trajectory(list(map(branch_of, sequences, masks)), episode=Episode(calls=records))

    for group in range(groups):
        prompt, stock_reply = ids(1, LONG), ids(LONG, LONG)
        openings = [prompt, prompt + ids(LONG, LONG), prompt + ids(LONG, LONG), ids(1, 6)][
            : draw.randint(1, 4)
        ]
        trajectories = [play(group * size + i, draw.choice(openings), stock_reply) for i in range(size)]
        batches.append(group_batch(trajectories, len(prompt)))
    return Batch.joined(batches), sampled


def branch_of(ids, mask):
    first = mask.index(True)
    branch = Branch.untrained(ids[:first], ids[first:])
    branch.loss_mask = np.array(mask[first:])
    return branch


def calls_alone(sampled, forward):
    """Returns what `forward` gives [1, L, ...] before each sampled token."""
    return torch.cat(
        [forward(torch.tensor([context + reply]))[0, len(context) - 1 : -1] for _, context, reply in sampled]
    )


def flat_batch(sampled):
    """Returns the sampled tokens alone, as samples without branches. Their contexts are wrong."""
    samples = [[] for _ in range(sampled[-1].sample + 1)]
    for sample, _, reply in sampled:
        samples[sample] += reply
    return Batch.from_token_ids([0], samples)

"""Batches and engines for tests."""

import random

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from paceline.protocol.batch import Batch, Completion
from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.messages import EngineSetup, ModelSource
from paceline.workers.runtime.hardware import visible_gpus
from tests.tiny import VOCABULARY


def batch_of(*groups, version=0):
    """Each group is (prompt ids, [completion ids, ...])."""
    return Batch.joined(
        [
            Batch.of_group(
                prompt, [Completion(ids, [-1.0] * len(ids), [version] * len(ids), False) for ids in samples]
            )
            for prompt, samples in groups
        ]
    )


def random_batch(seed=0, groups=3, size=3, prompt=(1, 12), completion=(1, 9)):
    """With all that GRPO's loss reads, and every token weighted equally."""
    draw = random.Random(seed)

    def ids(bounds):
        return [draw.randrange(VOCABULARY) for _ in range(draw.randint(*bounds))]

    batch = batch_of(*((ids(prompt), [ids(completion) for _ in range(size)]) for _ in range(groups)))
    generator, tokens = torch.Generator().manual_seed(seed), batch.tokens
    tokens.advantage = batch.per_token(torch.randn(groups * size, generator=generator))
    tokens.reference_logprob = -4 - torch.rand(len(tokens), generator=generator)
    tokens.loss_weight = tokens.loss_mask / tokens.loss_mask.sum()
    return batch


def engine_setup(folder, **changes):
    """For the process group that the caller is in."""
    defaults = {
        "model": ModelSource(name=str(folder)),
        "parallel": ParallelSpec(fsdp=dist.get_world_size()),
        "device": "cuda" if visible_gpus() else "cpu",
        "precision": "float32",
        "token_budget": 512,
    }
    return EngineSetup(**defaults | changes)


def whole(tensors):
    return {
        name: (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()
        for name, tensor in tensors.items()
    }


def of_all_stages(tensors):
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, whole(tensors))
    return {name: tensor for stage in stages for name, tensor in stage.items()}


def gradients(engine):
    return of_all_stages({name: parameter.grad for name, parameter in engine.parameters.items()})

"""A job's memory depends only on these inputs and its layout. They are known without the weights."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from paceline.protocol.config.job import EngineRole, JobSpec
from paceline.protocol.messages import LoraSetup
from paceline.protocol.visuals import CPU_CHUNK_TOKENS
from paceline.services.plan.limits.feasibility import has_dense_layers
from paceline.services.plan.plan import Plan
from paceline.workers.hf.lora_tensors import adapted_weights, learned_shapes
from paceline.workers.hf.shape import ModelShape


class ParameterKind(NamedTuple):
    split: Literal["whole", "tensor", "expert"]  # by which parallelism, other than FSDP
    trained: bool


Counts = Counter[ParameterKind]  # of parameters


@dataclass(frozen=True)
class ParameterCounts:
    """A model's parameters are counted once, so that many layouts can be tried."""

    blocks: list[Counts]
    embedding: Counts
    head: Counts  # a tied one too
    rest: Counts
    trained: int
    feed_forward: int  # the widest that a token meets in one block, over all of its experts
    expert_rows: int  # what divides the second axis of all stacked experts
    largest_tensor: int
    largest_piece: int  # in a bucket, where each expert travels alone
    largest_adapted: int
    adapted_outputs: float  # numbers per token and block that come out of adapters
    trains_vision_encoder: bool

    @property
    def is_adapted(self) -> bool:
        return self.largest_adapted > 0

    @classmethod
    def of(cls, shape: ModelShape, lora: LoraSetup | None, trains_vision_encoder: bool = True) -> Self:
        trained = learned_shapes(shape, lora, trains_vision_encoder)
        sizes = {name: math.prod(dims) for name, dims in (shape.shapes | trained).items()}
        blocks = re.compile("|".join(rf"{re.escape(block)}(?=\.)" for block in shape.blocks))
        parts: dict[str, Counts] = defaultdict(Counter)
        met: Counter[str] = Counter()
        for name, size in sizes.items():
            block = blocks.match(name)
            part = block[0] if block else name if name in (shape.embedding, shape.head) else "rest"
            parts[part][ParameterKind(_split(shape, name), name in trained)] += size
            if shape.is_expert(name):
                met[part] += size * shape.active_experts // shape.experts
            elif "shared_expert" in name:
                met[part] += size
        dense = (shape.feed_forward or 4 * shape.hidden) if has_dense_layers(shape) else 0
        adapted = [shape.shapes[name] for name in adapted_weights(shape, lora)] if lora else []
        return cls(
            blocks=[parts[block] for block in shape.blocks],
            embedding=parts[shape.embedding],
            head=parts[shape.embedding if shape.tied else shape.head],
            rest=parts["rest"],
            trained=sum(sizes[name] for name in trained),
            feed_forward=max(dense, max(met.values(), default=0) // (3 * shape.hidden)),
            expert_rows=math.gcd(*(dims[1] for name, dims in shape.shapes.items() if shape.is_expert(name))),
            largest_tensor=max(sizes.values()),
            largest_piece=max(
                size // shape.experts if shape.is_expert(name) else size for name, size in sizes.items()
            ),
            largest_adapted=max(map(math.prod, adapted), default=0),
            adapted_outputs=sum(
                dims[0] if len(dims) == 2 else shape.active_experts * dims[1] for dims in adapted
            )
            / shape.layers,
            trains_vision_encoder=any(map(shape.is_in_vision_encoder, trained)),
        )


def _split(shape: ModelShape, name: str) -> Literal["whole", "tensor", "expert"]:
    """An adapter counts as whole, although one of its two matrices is split."""
    if shape.is_expert(name):
        return "expert"
    is_router = name.endswith(".gate.weight")
    return "tensor" if len(shape.shapes.get(name, ())) > 1 and not is_router else "whole"


@dataclass(frozen=True)
class MemoryInputs:
    job: JobSpec
    shape: ModelShape
    parameter_counts: ParameterCounts
    longest_prompt: int
    longest_trained: int
    max_length: int  # of a sample with its prompt
    held_out_prompts: int = 0
    largest_visual: int = 0  # in placeholders, like the next
    largest_tile: int = 0  # or frame, or whole image
    pixel_bytes: int = 0  # behind one placeholder
    is_tiled: bool = False
    others: dict[EngineRole, tuple[ModelShape, ParameterCounts]] = field(default_factory=dict)  # as in `Plan`

    @classmethod
    def of(cls, plan: Plan) -> Self:
        shape, met = plan.model.shape, plan.multimodal.met if plan.multimodal else []
        visuals = [each for each in met if each.features <= plan.largest_visual]
        return cls(
            job=plan.job,
            shape=shape,
            parameter_counts=ParameterCounts.of(shape, plan.lora, plan.trains_vision_encoder),
            longest_prompt=plan.longest_prompt,
            longest_trained=plan.longest_trained,
            max_length=max(plan.longest_sampled, len(plan.probe_ids) + 1),
            held_out_prompts=len(plan.held_out.prompts),
            largest_visual=plan.largest_visual,
            largest_tile=max((each.features // each.tiles for each in visuals), default=0),
            pixel_bytes=max((each.pixel_bytes // each.features for each in visuals), default=0),
            is_tiled=bool(plan.multimodal and plan.multimodal.architecture.is_tiled),
            others={
                role: (
                    model.pretrained.shape,
                    ParameterCounts.of(model.pretrained.shape, model.lora, plan.trains_vision_encoder),
                )
                for role, model in plan.others.items()
            },
        )

    def of_role(self, role: EngineRole) -> Self:
        shape, parameter_counts = self.others.get(role, (self.shape, self.parameter_counts))
        return replace(self, shape=shape, parameter_counts=parameter_counts)

    @property
    def longest_group(self) -> int:
        """This counts the tokens of a prompt with all its samples."""
        algorithm = self.job.algorithm
        others = algorithm.is_online * (algorithm.samples_per_prompt - 1)
        return self.longest_trained + others * self.job.rollout.max_new_tokens

    @property
    def cpu_chunk(self) -> int:
        """A CPU encodes no more placeholders at once."""
        return max(self.largest_tile, CPU_CHUNK_TOKENS) if self.largest_tile else 0

    @property
    def attention_values(self) -> int:
        """This counts one token's queries and keys. Its values and attention's output are as many again."""
        return (self.shape.heads + self.shape.kv_heads) * self.shape.head_dim

    @property
    def routed_values(self) -> int:
        """A token is copied for each of its experts: on the way in, on the way out, and weighted."""
        return 3 * self.shape.active_experts * self.shape.hidden

    @property
    def block_values(self) -> int:
        """This counts all activations of one token in one block."""
        # Linear attention keeps its inputs from before and after their convolution.
        attention = max(3 * self.attention_values, 2 * self.shape.convolved_values)
        return 4 * self.shape.hidden + attention + 3 * self.parameter_counts.feed_forward + self.routed_values

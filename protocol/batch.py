"""A batch holds samples as typed TensorDicts: flat and unpadded, with each group's prompt stored once.

A sample's tokens are in the order of time. Without a `PrefixTree`, each continues the one before.
Shapes: G groups, P prompt tokens, S samples, T completion tokens, N spans.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from tensordict import TensorClass

from paceline.protocol.visuals import GroupVisuals, Visual


class Completion(NamedTuple):
    """A rollout engine hands over one of these for each sample. The lists have one entry per token."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    truncated: bool
    sampling_masks: list[np.ndarray] | None = None  # under top-k or top-p, the ids that it was drawn from
    routes: np.ndarray | None = None  # of the prompt from `routes_from` on, and of `ids` but the last

    def __reduce__(self) -> tuple[Any, ...]:
        """The masks travel end to end, as thousands of small arrays would be slow to send."""
        if not (masks := self.sampling_masks):
            return Completion, tuple(self)
        bare = self._replace(sampling_masks=None)
        return _with_split_masks, (bare, np.concatenate(masks), [len(mask) for mask in masks])


def _with_split_masks(completion: Completion, ids: np.ndarray, sizes: list[int]) -> Completion:
    return completion._replace(sampling_masks=np.split(ids, np.cumsum(sizes)[:-1]))


def split_routes(routes: np.ndarray, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Part a completion's routes into its prompt's and its own. Its last token never entered the model."""
    prompt = len(routes) - (tokens - 1)
    return routes[:prompt], joined_routes([routes[prompt:], None], [tokens - 1, 1])


def joined_routes(parts: Sequence[Any], lengths: Sequence[int]) -> np.ndarray:
    """Lay routes end to end. Each part that is None stands for as many unknown ones as its length says."""
    known = next(np.asarray(part) for part in parts if part is not None)
    filled_parts = [
        np.full((length, *known.shape[1:]), -1, known.dtype) if part is None else part
        for part, length in zip(parts, lengths, strict=True)
    ]
    return np.concatenate(filled_parts)


class Routes(TensorClass):
    """These are the K experts that the rollout engine sent each token to, in each layer that has experts.

    They are -1 where unknown, and the trainer's router then chooses.
    """

    prompts: torch.Tensor  # [P, layers, K]
    tokens: torch.Tensor  # [T, layers, K]

    @classmethod
    def of(cls, prompts: np.ndarray, tokens: np.ndarray) -> Self:
        return cls(prompts=torch.tensor(prompts), tokens=torch.from_numpy(tokens))

    def at(self, places: np.ndarray) -> torch.Tensor:
        """A place counts through the prompts and then through the tokens. Padding has the place -1."""
        prompts, tokens = self.prompts.numpy(), self.tokens.numpy()  # NumPy copies whole rows, and faster.
        routes = np.full((len(places), *tokens.shape[1:]), -1, tokens.dtype)
        in_prompts, in_tokens = (places >= 0) & (places < len(prompts)), places >= len(prompts)
        routes[in_prompts] = prompts[places[in_prompts]]
        routes[in_tokens] = tokens[places[in_tokens] - len(prompts)]
        return torch.from_numpy(routes)


class SamplingMasks(TensorClass):
    """These are the ids that top-k and top-p left for each token to be drawn from, end to end."""

    sizes: torch.Tensor  # [T]; 0 for a token that was not sampled
    ids: torch.Tensor

    @classmethod
    def of(cls, masks: Sequence[np.ndarray]) -> Self:
        ids = np.concatenate(masks, dtype=np.int32, casting="same_kind")
        return cls(sizes=torch.tensor([len(mask) for mask in masks]), ids=torch.from_numpy(ids))

    def padded(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return one row for each of `tokens` [N], filled up with -1."""
        sizes, ends = self.sizes[tokens], self.sizes.cumsum(0)[tokens]
        places = (ends - sizes)[:, None] + torch.arange(max(sizes.tolist(), default=0))
        is_inside = places < ends[:, None]
        return self.ids[places * is_inside].where(is_inside, -1)


class Tokens(TensorClass):
    """[T] All completions' tokens lie end to end. The optional fields are filled on the way to the loss."""

    ids: torch.Tensor
    loss_mask: torch.Tensor
    sampler_logprob: torch.Tensor
    policy_version: torch.Tensor  # steps trained into the weights that sampled the token
    reference_logprob: torch.Tensor | None = None
    advantage: torch.Tensor | None = None
    old_logprob: torch.Tensor | None = None  # before the step's first update; unset if there is only one
    loss_weight: torch.Tensor | None = None  # the token's weight in the update's loss
    score_gradient: torch.Tensor | None = None  # of the loss, in the log-prob or value; see `LinearLoss`
    entropy_gradient: torch.Tensor | None = None
    old_value: torch.Tensor | None = None  # the critic's, before the step's first update
    value_target: torch.Tensor | None = None
    is_desirable: torch.Tensor | None = None  # the label of the token's row


def filled(field: torch.Tensor | None) -> torch.Tensor:
    """Return an optional field of `Tokens` that must have been set by now."""
    if field is None:
        raise ValueError("the batch lacks a field that the loss needs")
    return field


class TokenScores(TensorClass):
    """[T] A model gives these for each token. They are 0 outside the loss mask."""

    logprob: torch.Tensor
    entropy: torch.Tensor
    value: torch.Tensor | None = None  # A scalar head gives only this: of all that precedes the token.
    divergence: torch.Tensor | None = None  # from a teacher


class TeacherOutputs(TensorClass):
    """[M] For the M tokens in the loss mask, a teacher gives its hidden states, or else its top k."""

    hidden: torch.Tensor | None = None  # [M, D] before its head
    top_ids: torch.Tensor | None = None  # [M, k]
    top_logprobs: torch.Tensor | None = None  # [M, k + 1]; the last is of all other tokens together
    address: torch.Tensor | None = None  # [M, 2] the file and row that hold the above, between actors

    @classmethod
    def joined(cls, all_outputs: list[Any]) -> Any:
        return torch.cat(all_outputs)


class TeacherHead(NamedTuple):
    weight: torch.Tensor  # [V, D]
    bias: torch.Tensor | None
    logit_scale: float
    soft_cap: float | None


class PrefixTree(TensorClass):
    """It gives each token's context, where episodes have branches or share more than their group's prompt.

    The tokens are cut into spans, each within one sample. In a span, each token continues the one before.
    A place counts through a group's prompt and then through its samples' tokens.
    """

    lengths: torch.Tensor  # [N]
    parents: torch.Tensor  # [N] the place of the token that the span continues, or -1
    positions: torch.Tensor  # [N] how many tokens of context the span has
    places: torch.Tensor  # [N] where it is computed: its own place, or that of an earlier equal run of tokens
    response_lengths: torch.Tensor  # [S] how much of `rollout.max_new_tokens` the longest branch took

    @classmethod
    def joined(cls, trees: Sequence[Self]) -> Self:
        return cls(**{name: torch.cat([tree.get(name) for tree in trees]) for name, _ in trees[0].items()})


class Batch(TensorClass):
    prompt_ids: torch.Tensor  # [P]
    prompt_lengths: torch.Tensor  # [G]
    group_sizes: torch.Tensor  # [G]
    completion_lengths: torch.Tensor  # [S]
    truncated: torch.Tensor  # [S]
    tokens: Tokens
    teacher_outputs: TeacherOutputs | None = None
    group_visuals: GroupVisuals | None = None
    prefix_tree: PrefixTree | None = None
    sampling_masks: SamplingMasks | None = None
    routes: Routes | None = None

    @classmethod
    def of_group(cls, prompt: Sequence[int], completions: Sequence[Completion]) -> Self:
        def joined(lists: list, dtype: type) -> torch.Tensor:
            return torch.from_numpy(np.concatenate([np.array(values, dtype) for values in lists]))

        ids = joined([completion.ids for completion in completions], np.int64)
        masks = [mask for completion in completions for mask in completion.sampling_masks or ()]
        return cls(
            prompt_ids=joined([prompt], np.int64),
            prompt_lengths=torch.tensor([len(prompt)]),
            group_sizes=torch.tensor([len(completions)]),
            completion_lengths=torch.tensor([len(completion.ids) for completion in completions]),
            truncated=torch.tensor([completion.truncated for completion in completions]),
            tokens=Tokens(
                ids=ids,
                loss_mask=torch.ones_like(ids, dtype=torch.bool),
                sampler_logprob=joined([completion.logprobs for completion in completions], np.float32),
                policy_version=joined([completion.versions for completion in completions], np.int32),
                batch_size=ids.shape,
            ),
            sampling_masks=SamplingMasks.of(masks) if masks else None,
            routes=_routes_of_group(completions),
        )

    @classmethod
    def from_token_ids(cls, prompt: Sequence[int], completions: Sequence[Sequence[int]]) -> Self:
        """Make a group from a dataset's completions, which have no log-probs."""
        given = [Completion(list(ids), [0.0] * len(ids), [0] * len(ids), False) for ids in completions]
        return cls.of_group(prompt, given)

    @classmethod
    def joined(cls, batches: Sequence[Self]) -> Self:
        visuals = [each for batch in batches for each in batch.visuals_by_group()]
        has_tree = any(batch.prefix_tree is not None for batch in batches)
        return cls(
            prompt_ids=torch.cat([batch.prompt_ids for batch in batches]),
            prompt_lengths=torch.cat([batch.prompt_lengths for batch in batches]),
            group_sizes=torch.cat([batch.group_sizes for batch in batches]),
            completion_lengths=torch.cat([batch.completion_lengths for batch in batches]),
            truncated=torch.cat([batch.truncated for batch in batches]),
            tokens=torch.cat([batch.tokens for batch in batches]),
            teacher_outputs=None
            if batches[0].teacher_outputs is None
            else TeacherOutputs.joined([batch.teacher_outputs for batch in batches]),
            group_visuals=GroupVisuals(tuple(visuals)) if any(visuals) else None,
            prefix_tree=PrefixTree.joined([batch.spans() for batch in batches]) if has_tree else None,
            sampling_masks=_joined_masks(batches),
            routes=_routes_of_batches(batches),
        )

    def attach_visuals(self, visuals: Sequence[Visual]) -> None:
        """Attach the images and videos of a batch of one group."""
        if visuals:
            self.group_visuals = GroupVisuals((tuple(visuals),))

    def visuals_by_group(self) -> Sequence[tuple[Visual, ...]]:
        return self.group_visuals.by_group if self.group_visuals else [()] * len(self.group_sizes)

    def spans(self) -> PrefixTree:
        """Return the prefix tree. Without one, each sample is one span that continues its prompt."""
        if self.prefix_tree is not None:
            return self.prefix_tree
        lengths, groups = self.completion_lengths, self.group_of_samples()
        prompts, starts = self.prompt_lengths[groups], lengths.cumsum(0) - lengths
        first_samples = self.group_sizes.cumsum(0) - self.group_sizes
        return PrefixTree(
            lengths=lengths,
            parents=prompts - 1,
            positions=prompts,
            places=prompts + starts - starts[first_samples[groups]],
            response_lengths=lengths,
        )

    def response_lengths(self) -> torch.Tensor:
        """Return each sample's length [S]. With branches, it is that of the longest."""
        return self.completion_lengths if self.prefix_tree is None else self.prefix_tree.response_lengths

    def per_token(self, per_sample: torch.Tensor) -> torch.Tensor:
        """Repeat each sample's value for its tokens: [S] -> [T]."""
        return per_sample.repeat_interleave(self.completion_lengths)

    def group_of_samples(self) -> torch.Tensor:
        """Return each sample's group: [S]."""
        return torch.repeat_interleave(self.group_sizes)

    def sample_of_tokens(self) -> torch.Tensor:
        """Return each token's sample: [T]."""
        return torch.repeat_interleave(self.completion_lengths)

    def per_sample(self, per_token: torch.Tensor) -> torch.Tensor:
        """Sum over each sample's tokens: [T] -> [S]."""
        totals = per_token.new_zeros(len(self.completion_lengths))
        return totals.index_add_(0, self.sample_of_tokens(), per_token)

    def with_score_token(self) -> Self:
        """Add one token to each sample, whose value under a scalar head is the whole sample's."""
        ends = self.completion_lengths.cumsum(0).numpy()
        ids = torch.from_numpy(np.insert(self.tokens.ids.numpy(), ends, 0))
        is_added = torch.from_numpy(np.insert(np.zeros(len(self.tokens), bool), ends, True))
        zeros = torch.zeros(len(ids))
        tokens = Tokens(
            ids=ids,
            loss_mask=is_added,
            sampler_logprob=zeros,
            policy_version=zeros.int(),
            batch_size=ids.shape,
        )
        changed = {
            "tokens": tokens,
            "completion_lengths": self.completion_lengths + 1,
            "group_visuals": self.group_visuals,
        }
        return type(self)(**dict(self.items()) | changed)

    def as_sampled(self) -> Self:
        """Drop what is filled in later, so that groups can be joined whatever each has got so far.

        The routes go too: they are the policy's, and every other model chooses its own experts.
        """
        kept = {
            name: self.tokens.get(name) for name in ("ids", "loss_mask", "sampler_logprob", "policy_version")
        }
        tokens = Tokens(**kept, batch_size=self.tokens.batch_size)
        return type(self)(
            **dict(self.items())
            | {"tokens": tokens, "teacher_outputs": None, "routes": None, "group_visuals": self.group_visuals}
        )

    def with_clamped_ids(self, vocabulary: int) -> Self:
        """Clamp the ids for a model with a less padded vocabulary, since a policy may sample padding."""
        return self.replace(tokens=self.tokens.replace(ids=self.tokens.ids.clamp(max=vocabulary - 1)))

    @property
    def longest(self) -> int:
        """Return the length of the longest sequence with its prompt. Each branch is a sequence."""
        spans = self.spans()
        return int((spans.positions + spans.lengths).max())

    def completion_ids(self) -> list[list[int]]:
        return [ids.tolist() for ids in self.tokens.ids.split(self.completion_lengths.tolist())]

    def sampled_ids(self) -> list[list[int]]:
        """Return each sample's ids in the loss mask."""
        mask = self.tokens.loss_mask
        return [ids.tolist() for ids in self.tokens.ids[mask].split(self.per_sample(mask.long()).tolist())]


def _routes_of_group(completions: Sequence[Completion]) -> Routes | None:
    """The trainer computes the prompt once, with the first sample's routes."""
    parts = [split_routes(each.routes, len(each.ids)) for each in completions if each.routes is not None]
    return Routes.of(parts[0][0], np.concatenate([own for _, own in parts])) if parts else None


def _routes_of_batches(batches: Sequence[Batch]) -> Routes | None:
    routes = [batch.routes for batch in batches]
    if all(each is None for each in routes):
        return None
    prompts = [None if each is None else each.prompts for each in routes]
    tokens = [None if each is None else each.tokens for each in routes]
    return Routes.of(
        joined_routes(prompts, [len(batch.prompt_ids) for batch in batches]),
        joined_routes(tokens, [len(batch.tokens) for batch in batches]),
    )


def _joined_masks(batches: Sequence[Batch]) -> SamplingMasks | None:
    """A group has none if all its episodes failed before their first turn."""
    masks = [batch.sampling_masks for batch in batches]
    if all(each is None for each in masks):
        return None
    sizes = [
        torch.zeros_like(batch.tokens.ids) if each is None else each.sizes
        for batch, each in zip(batches, masks, strict=True)
    ]
    return SamplingMasks(
        sizes=torch.cat(sizes), ids=torch.cat([each.ids for each in masks if each is not None])
    )

"""A group's trajectories become one batch. Episodes and their branches share every prefix that they can."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from paceline.protocol.batch import Batch, PrefixTree, Routes, SamplingMasks, Tokens
from paceline.services.controller.rollout.trajectory import Branch, Trajectory
from paceline.services.data.tokenized_examples import shared_length

# Replies often begin with the same few words. Sharing those would only cut the attention into more pieces.
MIN_SHARED_TOKENS = 16


def group_batch(trajectories: Sequence[Trajectory], row_prompt_length: int) -> Batch:
    """The batch's prompt is what all were given first, since an environment may open each differently."""
    prompts = [trajectory.branches[0].prompt_ids for trajectory in trajectories]
    if not any(trajectory.episode for trajectory in trajectories):
        return _batch(prompts[0], [trajectory.branches[0] for trajectory in trajectories], trajectories)
    prompt = prompts[0][: min(shared_length(prompts), row_prompt_length)]
    builder = _TreeBuilder(prompt)
    batch = _batch(prompt, [builder.add_sample(trajectory) for trajectory in trajectories], trajectories)
    longest = [max(map(_length, trajectory.branches)) for trajectory in trajectories]
    lengths, parents, positions, places = (torch.tensor(each) for each in zip(*builder.spans, strict=True))
    batch.prefix_tree = PrefixTree(
        lengths=lengths,
        parents=parents,
        positions=positions,
        places=places,
        response_lengths=(torch.tensor(longest) - row_prompt_length).clamp(min=1),
    )
    return batch


class _Span(NamedTuple):
    """See `PrefixTree`."""

    length: int
    parent: int
    position: int
    place: int


class _TreeBuilder:
    """It keeps a radix tree of the group's tokens so far. A run is the prompt, or a span that is no copy."""

    def __init__(self, prompt: list[int]) -> None:
        self.spans: list[_Span] = []
        self._prompt_length = self._next_place = len(prompt)
        self._starts: list[int] = []
        self._runs: list[np.ndarray] = []
        self._children: dict[tuple[int, int], list[int]] = defaultdict(list)  # by parent place and first id
        if prompt:
            self._add_run(np.array(prompt), place=0, parent=-1)

    def add_sample(self, trajectory: Trajectory) -> Branch:
        """Return the sample's tokens in the order of time. Later branches add only context that is new."""
        branches = [_from_start(branch) for branch in trajectory.branches]
        # These are by branch: how many of its tokens are in the tree, and the place of the last of them.
        done, last = [0] * len(branches), [-1] * len(branches)
        done[0], last[0] = self._prompt_length, self._prompt_length - 1
        parts = []
        for index, end in _in_time_order(trajectory):
            branch, context = branches[index], len(trajectory.branches[index].prompt_ids) if index else 0
            for span in self._spans_for(branch.ids[:end], done[index], last[index]):
                done[index], last[index] = span.position + span.length, span.place + span.length - 1
                if span.place == self._next_place:
                    self._add_run(branch.ids[span.position : done[index]], span.place, span.parent)
                elif done[index] <= context:
                    continue
                elif (skipped := context - span.position) > 0:
                    span = _Span(
                        span.length - skipped, span.place + skipped - 1, context, span.place + skipped
                    )
                self.spans.append(span)
                self._next_place += span.length
                parts.append(branch.sliced(span.position, done[index]))
        sample = Branch.joined([], parts)
        if sample.loss_mask.any():  # A token that was not sampled must never count as the stalest.
            sample.versions[~sample.loss_mask] = sample.versions[sample.loss_mask].min()
        return sample

    def _spans_for(self, ids: np.ndarray, position: int, parent: int) -> Iterator[_Span]:
        """Cover `ids[position:]` with the copies that the tree has, and then with one new span."""
        copies = []
        while position < len(ids):
            length, place = self._longest_match(ids[position:], parent)
            if not length:
                break
            copies.append(_Span(length, parent, position, place))
            position, parent = position + length, place + length - 1
        if copies and copies[-1].length < MIN_SHARED_TOKENS:
            _, parent, position, _ = copies.pop()
        yield from copies
        if position < len(ids):  # It lies after the copies that the caller has kept by now.
            yield _Span(len(ids) - position, parent, position, self._next_place)

    def _longest_match(self, ids: np.ndarray, parent: int) -> tuple[int, int]:
        """Return the length and the place of the longest start of `ids` that follows `parent` in a run."""
        options = [
            (self._runs[run], self._starts[run]) for run in self._children.get((parent, int(ids[0])), ())
        ]
        if parent >= 0:
            run = bisect_right(self._starts, parent) - 1
            options.append((self._runs[run][parent + 1 - self._starts[run] :], parent + 1))
        return max(((_common_length(ids, own), place) for own, place in options), default=(0, 0))

    def _add_run(self, ids: np.ndarray, place: int, parent: int) -> None:
        self._children[parent, int(ids[0])].append(len(self._runs))
        self._starts.append(place)
        self._runs.append(ids)


def _in_time_order(trajectory: Trajectory) -> list[tuple[int, int]]:
    """Return which branch grew to which length, each time that the episode turned to another."""
    calls = trajectory.episode.calls if trajectory.episode else []
    grown = [
        (call.branch, call.prompt_tokens + call.sampled_tokens) for call in calls if call.branch is not None
    ]
    grown += [(index, _length(branch)) for index, branch in enumerate(trajectory.branches)]
    return [max(steps) for _, steps in groupby(grown, key=lambda step: step[0])]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _length(branch: Branch) -> int:
    return len(branch.prompt_ids) + len(branch.ids)


def _from_start(branch: Branch) -> Branch:
    prompt = Branch.untrained([], branch.prompt_ids)
    prompt.routes = branch.prompt_routes
    return Branch.joined([], [prompt, branch])


def _batch(prompt: list[int], samples: list[Branch], trajectories: Sequence[Trajectory]) -> Batch:
    whole, routes = Branch.joined([], samples), None
    if whole.routes is not None:  # An episode that failed before its first turn has none.
        prompts = (trajectory.branches[0].prompt_routes for trajectory in trajectories)
        routes = Routes.of(next(each for each in prompts if each is not None)[: len(prompt)], whole.routes)
    return Batch(
        prompt_ids=torch.from_numpy(np.array(prompt, np.int64)),
        prompt_lengths=torch.tensor([len(prompt)]),
        group_sizes=torch.tensor([len(samples)]),
        completion_lengths=torch.tensor([len(sample.ids) for sample in samples]),
        truncated=torch.tensor([trajectory.truncated for trajectory in trajectories]),
        tokens=Tokens(
            ids=torch.from_numpy(whole.ids),
            loss_mask=torch.from_numpy(whole.loss_mask),
            sampler_logprob=torch.from_numpy(whole.logprobs),
            policy_version=torch.from_numpy(whole.versions),
            batch_size=whole.ids.shape,
        ),
        sampling_masks=SamplingMasks.of(whole.sampling_masks) if whole.sampling_masks else None,
        routes=routes,
    )

"""A batch's prompts and spans form prefix trees. A row computes only what its trained tokens descend from.

A trained token is predicted from the one that it continues, its source. So a branch's last token takes no
room. Here a place counts through all of the batch's prompts and then through all of its tokens.
"""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from paceline.protocol.batch import Batch


@dataclass
class Tree:
    """It holds the contexts of some spans of one group. A run is a prompt or a span."""

    group: int
    spans: list[int]  # whose trained tokens it predicts
    lengths: dict[int, int]  # by run, how many of its first tokens are needed
    size: int

    def size_with(self, other: Self) -> int:
        added = (length - self.lengths.get(run, 0) for run, length in other.lengths.items())
        return self.size + sum(count for count in added if count > 0)

    def merge(self, other: Self) -> None:
        self.size = self.size_with(other)
        self.spans += other.spans
        for run, length in other.lengths.items():
            self.lengths[run] = max(length, self.lengths.get(run, 0))


class Node(NamedTuple):
    """No other node leaves these tokens before their end."""

    place: int
    length: int
    position: int
    parent: int | None  # among the tree's nodes


class PrefixTrees:
    """It holds all of a batch's groups. The tokens in `mask` ([T]) are the trained ones."""

    def __init__(self, batch: Batch, mask: torch.Tensor) -> None:
        spans, prompt_lengths = batch.spans(), batch.prompt_lengths.numpy()
        self.token_ids = batch.tokens.ids.numpy()
        self.ids = np.concatenate([batch.prompt_ids.numpy(), self.token_ids])
        prompt_bounds, span_bounds = _bounds(batch.prompt_lengths), _bounds(spans.lengths)
        sample_bounds = _bounds(batch.completion_lengths)
        samples = sample_bounds[:-1].searchsorted(span_bounds[:-1], "right") - 1
        groups = batch.group_of_samples().numpy()[samples]
        first_tokens = prompt_bounds[-1] + sample_bounds[_bounds(batch.group_sizes)]

        def in_batch(in_group: np.ndarray) -> np.ndarray:
            past_prompt = in_group - prompt_lengths[groups]
            places = np.where(
                past_prompt < 0, prompt_bounds[groups] + in_group, first_tokens[groups] + past_prompt
            )
            return np.where(in_group < 0, -1, places)

        # These are by span.
        self.samples: list[int] = samples.tolist()
        self.groups: list[int] = groups.tolist()
        self._first_indices: list[int] = span_bounds.tolist()
        self._span_parents: list[int] = in_batch(spans.parents.numpy()).tolist()
        self._computed_at: list[int] = in_batch(spans.places.numpy()).tolist()
        self._trained = np.flatnonzero(mask.numpy())
        trained_bounds = self._trained.searchsorted(span_bounds)
        self._trained_bounds: list[int] = trained_bounds.tolist()
        self.trained_spans: list[int] = np.flatnonzero(np.diff(trained_bounds)).tolist()
        # A sample with visuals is computed to its end, so that each of them must find its placeholders.
        last_trained = self._trained[trained_bounds[1:] - 1] if self.trained_spans else span_bounds
        self._last_indices: list[int] = (
            span_bounds[1:] - 1 if batch.group_visuals else last_trained
        ).tolist()
        # These are by run, with the prompts first.
        self._starts: list[int] = [*prompt_bounds[:-1].tolist(), *(prompt_bounds[-1] + span_bounds).tolist()]
        self._parents = [-1] * len(prompt_lengths) + self._span_parents
        self._positions: list[int] = [0] * len(prompt_lengths) + spans.positions.tolist()

    def trained_tokens(self, span: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns their indices in the batch's tokens, and their sources' places."""
        indices = self._trained[self._trained_bounds[span] : self._trained_bounds[span + 1]]
        sources = indices + (self._computed_at[span] - self._first_indices[span] - 1)
        if indices[0] == self._first_indices[span]:
            sources[0] = self._span_parents[span]
        return indices, sources

    def branch(self, span: int) -> Tree:
        """Returns the one sequence that ends at the source of the span's last trained token."""
        offset = self._last_indices[span] - self._first_indices[span]
        place = self._computed_at[span] + offset - 1 if offset else self._span_parents[span]
        lengths = {}
        while place >= 0:
            run = self._run_at(place)
            lengths[run] = place + 1 - self._starts[run]
            place = self._parents[run]
        return Tree(self.groups[span], [span], lengths, sum(lengths.values()))

    def nodes(self, tree: Tree) -> list[Node]:
        """Cuts the tree's runs wherever a branch leaves them, and returns the pieces depth first.

        The child with the most descendants comes first. It then lies next to its parent, so attention reads
        a deep context in few pieces.
        """
        ends = {run: {self._starts[run] + length} for run, length in tree.lengths.items()}
        for run in tree.lengths:
            if (parent := self._parents[run]) >= 0:
                ends[self._run_at(parent)].add(parent + 1)
        pieces: list[tuple[Node, int]] = []  # each with the place that it continues, which is an earlier one
        for run in sorted(ends):
            start, parent = self._starts[run], self._parents[run]
            for end in sorted(ends[run]):
                position = self._positions[run] + start - self._starts[run]
                pieces.append((Node(start, end - start, position, None), parent))
                start, parent = end, end - 1
        children: dict[int, list[Node]] = defaultdict(list)  # by the place that they continue
        descendants: dict[int, int] = defaultdict(int)
        for node, parent in reversed(pieces):
            children[parent].append(node)
            descendants[parent] += 1 + descendants[_last_place(node)]
        ordered: list[Node] = []
        stack: list[Node] = []

        def push_children(place: int, index: int | None) -> None:
            for child in sorted(children[place], key=lambda child: descendants[_last_place(child)]):
                stack.append(child._replace(parent=index))

        push_children(-1, None)
        while stack:
            ordered.append(stack.pop())
            push_children(_last_place(ordered[-1]), len(ordered) - 1)
        return ordered

    def _run_at(self, place: int) -> int:
        return bisect_right(self._starts, place) - 1


def _last_place(node: Node) -> int:
    return node.place + node.length - 1


def _bounds(lengths: torch.Tensor) -> np.ndarray:
    return np.append(0, lengths.numpy().cumsum())

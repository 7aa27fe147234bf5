"""Samples are packed into rows, and one row is one micro-batch.

A row is a run of trees. A tree is a prompt's segment, followed by one child segment per completion.
A completion's last token is only ever a target, so it takes no place in the row.
"""

import heapq
import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch

from paceline.protocol.batch import Batch


class Segment(NamedTuple):
    start: int
    end: int
    parent: int | None  # the index of the segment that this one continues


class Tree(NamedTuple):
    group: int
    samples: list[int]
    size: int


@dataclass(frozen=True)
class PackedRow:
    ids: torch.Tensor  # [L]
    positions: torch.Tensor  # [L] within the token's own sequence
    segments: list[Segment]  # they cover the row; padding is a segment of its own
    padding: int
    groups: list[int]  # of each tree
    # These have one entry per trained token. A prompt's last position is the source of several.
    sources: torch.Tensor  # [N] the place in the row that predicts it
    targets: torch.Tensor  # [N] its id
    samples: torch.Tensor  # [N] its sample in the batch
    token_indices: torch.Tensor  # [N] its place in `batch.tokens`

    def pairs_within(self, window: int) -> int:
        """Counts the pairs of a query and a key that it attends to. A window of 0 is none."""
        seen = self.positions[: len(self.ids) - self.padding] + 1
        return int((seen.clamp(max=window) if window else seen).sum())

    def for_context_rank(self, rank: int, ranks: int, *, whole_samples: bool, in_pairs: bool = False) -> Self:
        """Returns the same row with one rank's run of the trained tokens."""
        if ranks == 1:
            return self
        count = len(self.targets)
        cuts = np.array([rank, rank + 1]) * count // ranks
        if whole_samples:
            owners = self.samples.numpy() // (2 if in_pairs else 1)
            starts = np.append(np.flatnonzero(np.diff(owners, prepend=-1)), count)
            cuts = starts[np.searchsorted(starts, cuts)]
        fields = ("sources", "targets", "samples", "token_indices")
        return replace(self, **{field: getattr(self, field)[slice(*cuts)] for field in fields})


class Packer:
    """Packs the samples of `batch` that have a token in `mask` ([T]). Every rank makes the same plan."""

    def __init__(self, batch: Batch, mask: torch.Tensor, *, whole_groups: bool = False) -> None:
        self._whole_groups = whole_groups
        self._prompt_ids = batch.prompt_ids.numpy()
        self._prompt_bounds = _bounds(batch.prompt_lengths)
        self._ids = batch.tokens.ids.numpy()
        self._token_bounds = _bounds(batch.completion_lengths)
        self._sample_bounds = _bounds(batch.group_sizes)
        self._mask = mask.numpy()
        self._is_used = np.diff(np.append(0, self._mask.cumsum())[self._token_bounds]) > 0

    def plan(
        self, budget: int, ranks: int, *, share_prompts: bool = True, wanted_rows: int = 1
    ) -> list[list[list[Tree]]]:
        """Returns the trees of each row of each rank. Ranks get equally many rows, so a row may be empty.

        Each rank gets at least `wanted_rows`, as far as there are trees to fill them.
        """
        trees = self._trees(budget, budget if share_prompts else 0)
        total = sum(tree.size for tree in trees)
        if share_prompts and len(trees) < ranks:  # Repeating a prompt costs less than an idle rank.
            trees = self._trees(budget, math.ceil(total / ranks))
        trees.sort(key=lambda tree: -tree.size)
        rows_per_rank = max(1, math.ceil(total / budget / ranks), min(wanted_rows, len(trees) // ranks))
        while (rows := _fill_evenly(trees, rows_per_rank * ranks, budget)) is None:
            rows_per_rank += math.ceil(rows_per_rank / 20)
        # Ranks wait for each other at every micro-batch, so rows of like size run side by side.
        rows.sort(key=lambda row: -sum(tree.size for tree in row))
        return [rows[rank::ranks] for rank in range(ranks)]

    def plan_unpacked(self, budget: int, ranks: int) -> list[list[list[Tree]]]:
        """Does what `plan` does, with one sample to a row."""
        rows = [[tree] for tree in sorted(self._trees(budget, 0), key=lambda tree: -tree.size)]
        rows += [[] for _ in range(-len(rows) % ranks if rows else ranks)]
        return [rows[rank::ranks] for rank in range(ranks)]

    def row(self, trees: list[Tree], multiple: int = 1) -> PackedRow:
        """Lay `trees` out, padded to a multiple of `multiple` tokens, and never to none."""
        nothing = np.zeros(0, np.int64)
        ids, positions = [nothing], [nothing]
        sources, samples, token_indices = [nothing], [nothing], [nothing]
        segments: list[Segment] = []

        def append(tokens: np.ndarray, first_position: int, parent: int | None) -> int:
            start = segments[-1].end if segments else 0
            if len(tokens):
                ids.append(tokens)
                positions.append(np.arange(first_position, first_position + len(tokens)))
                segments.append(Segment(start, start + len(tokens), parent))
            return start

        for tree in trees:
            prompt = self._prompt_ids[self._prompt_bounds[tree.group] : self._prompt_bounds[tree.group + 1]]
            root = len(segments)
            prompt_end = append(prompt, 0, None) + len(prompt)
            for sample in tree.samples:
                first, last = self._token_bounds[sample : sample + 2]
                start = append(self._ids[first : last - 1], len(prompt), root)
                trained = np.flatnonzero(self._mask[first:last])
                sources.append(np.where(trained == 0, prompt_end, start + trained) - 1)
                samples.append(np.full(len(trained), sample))
                token_indices.append(first + trained)
        size = sum(tree.size for tree in trees)
        padding = -size % multiple if size else multiple
        append(np.zeros(padding, np.int64), 0, None)
        indices = np.concatenate(token_indices)
        return PackedRow(
            ids=torch.from_numpy(np.concatenate(ids)),
            positions=torch.from_numpy(np.concatenate(positions)),
            segments=segments,
            padding=padding,
            groups=[tree.group for tree in trees],
            sources=torch.from_numpy(np.concatenate(sources)),
            targets=torch.from_numpy(self._ids[indices]),
            samples=torch.from_numpy(np.concatenate(samples)),
            token_indices=torch.from_numpy(indices),
        )

    def _trees(self, budget: int, limit: int) -> list[Tree]:
        """Makes one tree per group, or several where it would pass `limit`. A sample is never split."""
        trees = []
        for group in range(len(self._sample_bounds) - 1):
            prompt = self._prompt_bounds[group + 1] - self._prompt_bounds[group]
            samples: list[int] = []
            size = prompt
            for sample in range(*self._sample_bounds[group : group + 2]):
                if not self._is_used[sample]:
                    continue
                length = self._token_bounds[sample + 1] - self._token_bounds[sample] - 1
                unit, least = ("group", size) if self._whole_groups else ("sample", prompt)
                if least + length > budget:
                    raise ValueError(f"a {unit} of {least + length} tokens exceeds the budget of {budget}")
                if samples and size + length > limit and not self._whole_groups:
                    trees.append(Tree(group, samples, size))
                    samples, size = [], prompt
                samples.append(sample)
                size += length
            if samples:
                trees.append(Tree(group, samples, size))
        return trees


def _bounds(lengths: torch.Tensor) -> list[int]:
    return [0, *lengths.cumsum(0).tolist()]


def _fill_evenly(largest_first: list[Tree], count: int, budget: int) -> list[list[Tree]] | None:
    """Puts each tree in the emptiest of `count` rows. Returns None if one does not fit."""
    rows: list[list[Tree]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for tree in largest_first:
        load, index = loads[0]
        if load + tree.size > budget:
            return None
        rows[index].append(tree)
        heapq.heapreplace(loads, (load + tree.size, index))
    return rows

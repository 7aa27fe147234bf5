"""Samples are packed into rows, and one row is one micro-batch.

A row is a run of trees, each laid out depth first. A plain group's tree is its prompt's segment, followed by
one child segment per completion.
"""

import heapq
import math
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch

from paceline.protocol.batch import Batch
from paceline.workers.engine.packing.trees import PrefixTrees, Tree


class Segment(NamedTuple):
    start: int
    end: int
    parent: int | None  # the index of the segment that this one continues


def subtree_ends(segments: list[Segment]) -> list[int]:
    """Returns where each segment's descendants end. They follow it without a gap."""
    ends = [segment.end for segment in segments]
    for index, segment in reversed(list(enumerate(segments))):
        if segment.parent is not None:
            ends[segment.parent] = max(ends[segment.parent], ends[index])
    return ends


@dataclass(frozen=True)
class PackedRow:
    ids: torch.Tensor  # [L]
    positions: torch.Tensor  # [L] within the token's own sequence
    places: np.ndarray  # [L] among the batch's prompts and then its tokens; -1 for padding
    segments: list[Segment]  # they cover the row; padding is a segment of its own
    padding: int
    groups: list[int]  # of each root segment
    # These have one entry per trained token. A segment's last position may be the source of several.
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
    """Packs what the tokens in `mask` ([T]) need of `batch`. Every rank makes the same plan.

    A sample, or with `whole_groups` a group, stays in one row if it can. Otherwise its branches are parted.
    """

    def __init__(self, batch: Batch, mask: torch.Tensor, *, whole_groups: bool = False) -> None:
        self._prefixes = prefixes = PrefixTrees(batch, mask)
        owners = prefixes.groups if whole_groups else prefixes.samples
        self._units = [list(spans) for _, spans in groupby(prefixes.trained_spans, owners.__getitem__)]

    def splits(self, budget: int, *, share_prompts: bool) -> bool:
        """Says whether any sample, or with `whole_groups` any group, is parted over several trees."""
        return any(len(self._parts(unit, budget, share_prompts)) > 1 for unit in self._units)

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
        """Does what `plan` does, with one sequence to a row."""
        rows = [[tree] for tree in sorted(self._trees(budget, 0), key=lambda tree: -tree.size)]
        rows += [[] for _ in range(-len(rows) % ranks if rows else ranks)]
        return [rows[rank::ranks] for rank in range(ranks)]

    def row(self, trees: list[Tree], multiple: int = 1) -> PackedRow:
        """Lay `trees` out, padded to a multiple of `multiple` tokens, and never to none."""
        prefixes, nothing = self._prefixes, np.zeros(0, np.int64)
        places, positions = [nothing], [nothing]
        sources, samples, token_indices = [nothing], [nothing], [nothing]
        segments: list[Segment] = []
        groups, size = [], 0
        in_row = np.empty(len(prefixes.ids), np.int32)  # by place; only those of the current tree are read
        for tree in trees:
            first_segment = len(segments)
            for node in prefixes.nodes(tree):
                parent = None if node.parent is None else first_segment + node.parent
                segments.append(Segment(size, size + node.length, parent))
                places.append(np.arange(node.place, node.place + node.length))
                positions.append(np.arange(node.position, node.position + node.length))
                in_row[node.place : node.place + node.length] = np.arange(size, size + node.length)
                size += node.length
                if parent is None:
                    groups.append(tree.group)
            for span in sorted(tree.spans):
                indices, source_places = prefixes.trained_tokens(span)
                sources.append(in_row[source_places])
                samples.append(np.full(len(indices), prefixes.samples[span]))
                token_indices.append(indices)
        if padding := -size % multiple if size else multiple:
            segments.append(Segment(size, size + padding, None))
            places.append(np.full(padding, -1))
            positions.append(np.arange(padding))
        indices, all_places = np.concatenate(token_indices), np.concatenate(places)
        return PackedRow(
            ids=torch.from_numpy(np.where(all_places < 0, 0, prefixes.ids[all_places])),
            positions=torch.from_numpy(np.concatenate(positions)),
            places=all_places,
            segments=segments,
            padding=padding,
            groups=groups,
            sources=torch.from_numpy(np.concatenate(sources)),
            targets=torch.from_numpy(prefixes.token_ids[indices]),
            samples=torch.from_numpy(np.concatenate(samples)),
            token_indices=torch.from_numpy(indices),
        )

    def _trees(self, budget: int, limit: int) -> list[Tree]:
        """Makes one tree per group, or several where it would pass `limit`. At 0, nothing is shared."""
        trees: list[Tree] = []
        for unit in self._units:
            for part in self._parts(unit, budget, share=limit > 0):
                if trees and trees[-1].group == part.group and trees[-1].size_with(part) <= limit:
                    trees[-1].merge(part)
                else:
                    trees.append(part)
        return trees

    def _parts(self, spans: list[int], budget: int, share: bool) -> list[Tree]:
        """Returns one tree for `spans` if they fit in it. Without `share`, each tree is one sequence."""
        parts: list[Tree] = []
        for branch in sorted(map(self._prefixes.branch, spans), key=lambda branch: -branch.size):
            if branch.size > budget:
                raise ValueError(f"a sample of {branch.size} tokens exceeds the budget of {budget}")
            fitting = [part for part in parts if part.size_with(branch) <= (budget if share else part.size)]
            if fitting:
                min(fitting, key=lambda part: part.size_with(branch) - part.size).merge(branch)
            else:
                parts.append(branch)
        return parts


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

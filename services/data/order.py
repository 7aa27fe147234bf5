"""The order of rows, and every sample's seed. Both are functions of one number: how many rows were taken."""

import functools
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np

_MIXTURE = 2**32 - 1  # in place of an epoch, for the streams that only a mixture has


class Draw(NamedTuple):
    epoch: int
    row: int
    seeds: list[int]  # one per sample


def draws(
    seed: int, rows: int, start: int, count: int, group_size: int, *, shuffles: bool = True
) -> list[Draw]:
    """Each epoch is its own shuffle, and a step may reach from one into the next."""
    taken = []
    for position in range(start, start + count):
        epoch, place = divmod(position, rows)
        row = int(_shuffle(seed, epoch, rows)[place]) if shuffles else place
        taken.append(_draw(seed, epoch, row, group_size))
    return taken


class Mixture:
    """Sources take turns by weight, and each goes through epochs of its own.

    A source's k-th turn comes at the time (k + phase) / share, with a seeded phase below 1. So every stretch
    of the order holds the sources in proportion, and a position is found without replaying those before it.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]  # so that 0.3 to 0.1 is 3 to 1
        self.sizes, self.shares = list(sizes), [weight / sum(exact) for weight in exact]
        self._first_rows = list(accumulate(sizes, initial=0))
        self._latest: dict[int, tuple[tuple[int, int], np.ndarray]] = {}  # each source's shuffle

    def draws(
        self, seed: int, start: int, count: int, group_size: int, *, shuffles: bool = True
    ) -> list[Draw]:
        phases = [Fraction(int(raw), 2**64) for raw in _raw(seed, (_MIXTURE,), len(self.sizes))]
        time = max(0, start - len(self.sizes))  # At most `start` turns come before it.
        turns = [math.ceil(time * share - phase) for share, phase in zip(self.shares, phases, strict=True)]
        queue = sorted(((turn + phases[s]) / self.shares[s], s) for s, turn in enumerate(turns))
        taken = []
        for position in range(sum(turns), start + count):
            due, source = queue[0]
            if position >= start:
                epoch, place = divmod(turns[source], self.sizes[source])
                if shuffles:
                    place = int(self._shuffle(seed, epoch, source)[place])
                taken.append(_draw(seed, epoch, self._first_rows[source] + place, group_size))
            turns[source] += 1
            heapq.heapreplace(queue, (due + 1 / self.shares[source], source))
        return taken

    def _shuffle(self, seed: int, epoch: int, source: int) -> np.ndarray:
        if source not in self._latest or self._latest[source][0] != (seed, epoch):
            order = _raw(seed, (_MIXTURE, source, epoch), self.sizes[source]).argsort(kind="stable")
            self._latest[source] = (seed, epoch), order
        return self._latest[source][1]


def sample_rows(seed: int, rows: int, count: int) -> np.ndarray:
    """Draws up to `count` rows in their own order, the first row among them."""
    return np.union1d([0], _shuffle(seed, 0, rows)[: count - 1])


def _draw(seed: int, epoch: int, row: int, group_size: int) -> Draw:
    states = np.random.SeedSequence(seed, spawn_key=(epoch, row)).generate_state(group_size, np.uint64)
    return Draw(epoch, row, (states >> np.uint64(1)).tolist())  # vLLM takes signed seeds


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, rows: int) -> np.ndarray:
    return _raw(seed, (epoch,), rows).argsort(kind="stable")


def _raw(seed: int, key: tuple[int, ...], count: int) -> np.ndarray:
    # NumPy keeps raw streams the same in every release, unlike `permutation`; resumed runs depend on it.
    return np.random.PCG64(np.random.SeedSequence(seed, spawn_key=key)).random_raw(count)

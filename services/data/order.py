"""The order of rows, and every sample's seed. Both are functions of one number: how many rows were taken."""

import functools
from typing import NamedTuple

import numpy as np


class Draw(NamedTuple):
    epoch: int
    row: int
    seeds: list[int]  # one per sample


def draws(seed: int, rows: int, start: int, count: int, group_size: int) -> list[Draw]:
    """Each epoch is its own shuffle, and a step may reach from one into the next."""
    taken = []
    for position in range(start, start + count):
        epoch, place = divmod(position, rows)
        row = int(_shuffle(seed, epoch, rows)[place])
        states = np.random.SeedSequence(seed, spawn_key=(epoch, row)).generate_state(group_size, np.uint64)
        taken.append(Draw(epoch, row, (states >> np.uint64(1)).tolist()))  # vLLM takes signed seeds
    return taken


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, rows: int) -> np.ndarray:
    # NumPy keeps raw streams the same in every release, unlike `permutation`; resumed runs depend on it.
    return (
        np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(epoch,)))
        .random_raw(rows)
        .argsort(kind="stable")
    )

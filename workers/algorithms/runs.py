"""Sums over runs of tokens, such as a sample's or a pair's, that never wait for the device."""

import torch


class Runs:
    """Neighbours with the same key form a run. Every result is [N]: each token gets its run's value."""

    def __init__(self, keys: torch.Tensor) -> None:
        self.is_first = keys.diff(prepend=keys[:1] - 1) != 0
        self._run = self.is_first.cumsum(0) - 1

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(values).index_add(0, self._run, values).index_select(0, self._run)

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.sum(values) / self.sum(torch.ones_like(values))

"""Buckets by NCCL or gloo broadcast, from the trainer's first rank to every receiver.

The group stands alone on its own store, so it touches neither the trainer's process groups nor vLLM's.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from protocol.messages import SyncLink
from workers.rendezvous import connect_store
from workers.sync.buckets import BucketPlan


class Broadcast:
    """Rank 0 sends and all others receive."""

    def __init__(self, link: SyncLink, plan: BucketPlan, device: torch.device, rank: int) -> None:
        self._plan = plan
        store, timeout = connect_store(link.address, link.timeout), timedelta(seconds=link.timeout)
        self._group: Any
        if link.transport == "gloo":
            self._group = dist.ProcessGroupGloo(store, rank, link.receivers + 1, timeout)
        else:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            self._group = dist.ProcessGroupNCCL(store, rank, link.receivers + 1, options)
        self._buffers = plan.new_buffers(device)

    def outgoing(self) -> Iterator[torch.Tensor]:
        """Buckets to fill. Each leaves when the next is asked for, and travels while that one is filled."""
        in_transit: list[Any] = []
        for index in range(len(self._plan.sizes)):
            if len(in_transit) == 2:
                in_transit.pop(0).wait()
            yield self._bucket(index)
            in_transit.append(self._start(index))
        for transfer in in_transit:
            transfer.wait()

    def incoming(self) -> Iterator[torch.Tensor]:
        """Filled buckets. Each is valid until the next is asked for."""
        transfer = self._start(0)
        for index in range(len(self._plan.sizes)):
            transfer.wait()
            if index + 1 < len(self._plan.sizes):
                transfer = self._start(index + 1)
            yield self._bucket(index)

    def _bucket(self, index: int) -> torch.Tensor:
        return self._buffers[index % 2, : self._plan.sizes[index]]

    def _start(self, index: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        options.asyncOp = True
        return self._group.broadcast([self._bucket(index)], options)

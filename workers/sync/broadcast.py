"""The trainer's first rank broadcasts buckets to every receiver, by NCCL or gloo.

The group stands alone on its own store, so it touches neither the trainer's process groups nor vLLM's.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from paceline.protocol.messages import UpdateGroupSetup
from paceline.workers.sync.abort import AbortFlag, SyncAborted
from paceline.workers.sync.buckets import BucketPlan


class Broadcast:
    """Rank 0 sends and all others receive."""

    def __init__(self, setup: UpdateGroupSetup, plan: BucketPlan, device: torch.device, rank: int) -> None:
        self._plan, self._abort_flag, self._transport = plan, AbortFlag(setup), setup.transport
        store, timeout = self._abort_flag.store, timedelta(seconds=setup.timeout)
        store.add("present", 1)  # The group's own wait for its members cannot be aborted.
        self._abort_flag.until(lambda: store.add("present", 0) > setup.receivers)
        self._group: Any
        if setup.transport == "gloo":
            self._group = dist.ProcessGroupGloo(store, rank, setup.receivers + 1, timeout)
        else:
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = timeout
            with _nccl_errors_as_exceptions():
                self._group = dist.ProcessGroupNCCL(store, rank, setup.receivers + 1, options)
            # NCCL connects at its first call, which cannot be aborted either. All are here now.
            self._finish(self._start(torch.zeros(1, dtype=torch.uint8, device=device)))
        self._buffers = plan.new_buffers(device)

    def outgoing(self) -> Iterator[torch.Tensor]:
        """Yields buckets to fill. Each is sent when the next is asked for."""
        in_transit: list[Any] = []
        for index in range(len(self._plan.sizes)):
            if len(in_transit) == 2:
                self._finish(in_transit.pop(0))
            yield self._bucket(index)
            in_transit.append(self._start(self._bucket(index)))
        for transfer in in_transit:
            self._finish(transfer)

    def incoming(self) -> Iterator[torch.Tensor]:
        """Yields filled buckets. Each is valid until the next is asked for."""
        transfer = self._start(self._bucket(0))
        for index in range(len(self._plan.sizes)):
            self._finish(transfer)
            if index + 1 < len(self._plan.sizes):
                transfer = self._start(self._bucket(index + 1))
            yield self._bucket(index)

    def close(self) -> None:
        """It does not wait for a transfer that a lost peer will never finish."""
        held, self._group = [self._group], None
        if held[0] is not None and self._transport == "nccl":
            held[0].abort()
        threading.Thread(target=held.clear, daemon=True).start()  # gloo's destructor waits for its timeout.

    def _finish(self, transfer: Any) -> None:
        try:
            self._abort_flag.until(transfer.is_completed)
            transfer.wait()
        except (SyncAborted, RuntimeError) as error:
            self.close()
            raise SyncAborted(str(error)) from error

    def _bucket(self, index: int) -> torch.Tensor:
        return self._buffers[index % 2, : self._plan.sizes[index]]

    def _start(self, bucket: torch.Tensor) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = 0
        options.asyncOp = True
        try:
            return self._group.broadcast([bucket], options)
        except dist.DistError as error:
            self.close()
            raise SyncAborted(str(error)) from error


@contextmanager
def _nccl_errors_as_exceptions() -> Iterator[None]:
    """A group reads this as it is made. By default, torch ends the whole process when a peer dies."""
    name, clean_up_only = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
    before, os.environ[name] = os.environ.get(name), clean_up_only
    try:
        yield
    finally:
        if before:
            os.environ[name] = before
        else:
            del os.environ[name]

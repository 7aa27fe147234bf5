"""Every wait on a weight-update group can be aborted.

A peer that dies or hangs in a transfer would hold the others for the process group's whole timeout. The
controller notices it first, and sets the abort flag in the group's store.
"""

import time
from collections.abc import Callable

import torch.distributed as dist

from paceline.protocol.messages import Address, UpdateGroupSetup
from paceline.workers.runtime.rendezvous import connect_store

_ABORT_KEY = "abort"
_CHECK_SECONDS = 0.2


class SyncAborted(Exception):
    """The weight-update group is of no more use, but this member of it is sound."""


def abort(address: Address, timeout: float) -> None:
    connect_store(address, timeout).set(_ABORT_KEY, "1")


class AbortFlag:
    def __init__(self, setup: UpdateGroupSetup) -> None:
        self.store, self._timeout = connect_store(setup.address, setup.timeout), setup.timeout

    def until(self, is_done: Callable[[], object]) -> None:
        began = checked = time.monotonic()
        try:
            while not is_done():
                now = time.monotonic()
                time.sleep(min(0.01, max(1e-4, (now - began) / 50)))  # which adds 2% to a wait at most
                if now - checked > _CHECK_SECONDS:
                    checked = now
                    if self.store.check([_ABORT_KEY]) or now - began > self._timeout:
                        raise SyncAborted("another member of the weight-update group was lost")
        except dist.DistError as error:
            raise SyncAborted(f"the weight-update group's store is gone: {error}") from error

    def get(self, key: str) -> bytes:
        self.until(lambda: self.store.check([key]))
        return self.store.get(key)

    def pop(self, queue: str) -> None:
        self.until(lambda: self.store.queue_len(queue))
        self.store.queue_pop(queue)

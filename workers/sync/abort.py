"""Every wait on a weight-update group can be aborted.

A peer that dies or hangs in a transfer would hold the others for the process group's whole timeout. The
controller notices it first, and sets the abort flag in the group's store.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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
        with _aborting_without_store():
            while not is_done():
                now = time.monotonic()
                time.sleep(min(0.01, max(1e-4, (now - began) / 50)))  # which adds 2% to a wait at most
                if now - checked > _CHECK_SECONDS:
                    checked = now
                    if self.store.check([_ABORT_KEY]) or now - began > self._timeout:
                        raise SyncAborted("another member of the weight-update group was lost")

    def get(self, key: str) -> bytes:
        self.until(lambda: self.store.check([key]))
        with _aborting_without_store():
            return self.store.get(key)

    def push(self, queue: str) -> None:
        with _aborting_without_store():
            self.store.queue_push(queue, "1")

    def pop(self, queue: str) -> None:
        self.until(lambda: self.store.queue_len(queue))
        with _aborting_without_store():
            self.store.queue_pop(queue)


@contextmanager
def _aborting_without_store() -> Iterator[None]:
    """The store dies with the trainer, and the rollout engines must outlive that."""
    try:
        yield
    except dist.DistError as error:
        raise SyncAborted(f"the weight-update group's store is gone: {error}") from error

"""Waiting on a link in a way that can be called off.

A peer that dies or hangs in a transfer would hold the others for the process group's whole timeout. The
controller notices it first, and cuts the link by a key in its store.
"""

import time
from collections.abc import Callable

import torch.distributed as dist

from paceline.protocol.messages import Address, UpdateGroupSetup
from paceline.workers.runtime.rendezvous import connect_store

_CUT = "cut"
_CHECK_SECONDS = 0.2


class SyncAborted(Exception):
    """The link is of no more use, but this end of it is sound."""


def abort(address: Address, timeout: float) -> None:
    connect_store(address, timeout).set(_CUT, "1")


class AbortFlag:
    def __init__(self, link: UpdateGroupSetup) -> None:
        self.store, self._timeout = connect_store(link.address, link.timeout), link.timeout

    def until(self, is_done: Callable[[], object]) -> None:
        began = checked = time.monotonic()
        try:
            while not is_done():
                now = time.monotonic()
                time.sleep(min(0.01, max(1e-4, (now - began) / 50)))  # which adds 2% to a wait at most
                if now - checked > _CHECK_SECONDS:
                    checked = now
                    if self.store.check([_CUT]) or now - began > self._timeout:
                        raise SyncAborted("another end of the link was lost")
        except dist.DistError as error:
            raise SyncAborted(f"the link's store is gone: {error}") from error

    def get(self, key: str) -> bytes:
        self.until(lambda: self.store.check([key]))
        return self.store.get(key)

    def pop(self, queue: str) -> None:
        self.until(lambda: self.store.queue_len(queue))
        self.store.queue_pop(queue)

"""A weight sync has a sender and a receiver. Neither holds more than three buckets beside its model."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import compress

import torch

from paceline.protocol.messages import Checksum, FolderWeights, UpdateGroupSetup
from paceline.workers.sync.abort import SyncAborted
from paceline.workers.sync.broadcast import Broadcast
from paceline.workers.sync.buckets import BucketPlan, Slot
from paceline.workers.sync.checksums import whole_checksums
from paceline.workers.sync.model_folder import FolderReceiver
from paceline.workers.sync.shared_memory import IpcReceiver, IpcSender

NamedTensor = tuple[str, torch.Tensor]


class SyncError(Exception):
    """A replica's weights are not the trainer's."""


class WeightSender:
    """Each trainer rank has one. Ranks with nobody to send to still take part in gathering."""

    def __init__(self, setup: UpdateGroupSetup, device: torch.device, rank: int) -> None:
        self.plan = BucketPlan(setup)
        self._transport: Broadcast | IpcSender | None = None
        if setup.transport == "ipc":
            sender = IpcSender(setup, self.plan, device, rank)
            self._transport = sender if sender.receivers else None
        elif rank == 0:
            self._transport = Broadcast(setup, self.plan, device, rank=0)

    def send(self, weights: Iterable[NamedTensor]) -> dict[str, Checksum]:
        """Returns checksums taken from `weights` themselves, before any bucket could corrupt them."""
        weights = iter(weights)
        try:
            return self._send(weights)
        except SyncAborted:
            deque(weights, maxlen=0)  # The other ranks go on gathering.
            raise

    def close(self) -> None:
        if isinstance(self._transport, Broadcast):
            self._transport.close()

    def _send(self, weights: Iterator[NamedTensor]) -> dict[str, Checksum]:
        buckets = self._transport.outgoing() if self._transport else [None] * len(self.plan.slots)
        sums: dict[str, Checksum] = {}
        for index, (bucket, slots) in enumerate(zip(buckets, self.plan.slots, strict=True)):
            tensors = {slot.name: _take(weights, slot) for slot in slots}
            if bucket is not None:
                copy_all(self.plan.views(index, bucket), list(tensors.values()))
            sums |= whole_checksums(tensors, self.plan.dtype)
            del tensors  # before the next are gathered
        if surplus := next(weights, None):
            raise SyncError(f"{surplus[0]} is not among the weight-update group's tensors")
        return sums


def _take(weights: Iterator[NamedTensor], slot: Slot) -> torch.Tensor:
    name, tensor = next(weights, None) or ("nothing", torch.empty(0))
    if (name, tensor.shape) != (slot.name, slot.shape):
        raise SyncError(f"expected {slot.name} {slot.shape}, got {name} {tuple(tensor.shape)}")
    return tensor if tensor.dtype == slot.dtype else tensor.to(slot.dtype)


@torch.no_grad()
def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Launches once per pair of dtypes. Mixed lists would launch once per tensor."""
    kinds = [(target.dtype, source.dtype) for target, source in zip(targets, sources, strict=True)]
    for kind in set(kinds):
        is_alike = [each == kind for each in kinds]
        torch._foreach_copy_(list(compress(targets, is_alike)), list(compress(sources, is_alike)))


class WeightReceiver:
    """Each tensor-parallel rank of each replica has one. `wanted` names its model's tensors."""

    def __init__(
        self,
        setup: UpdateGroupSetup | FolderWeights,
        device: torch.device,
        receiver: int,
        wanted: Iterable[str],
    ) -> None:
        offered = {tensor.name for tensor in setup.tensors}
        if unknown := offered.difference(wanted := set(wanted)):
            raise SyncError(f"the rollout engine has no place for {list_names(unknown)}")
        if missing := wanted - offered:
            raise SyncError(f"the trainer does not send {list_names(missing)}")
        self._plan = BucketPlan(setup)
        self._transport: Broadcast | IpcReceiver | FolderReceiver
        if isinstance(setup, FolderWeights):
            self._transport = FolderReceiver(setup, self._plan, device)
        elif setup.transport == "ipc":
            self._transport = IpcReceiver(setup, self._plan, device, receiver)
        else:
            self._transport = Broadcast(setup, self._plan, device, rank=receiver + 1)

    def close(self) -> None:
        if isinstance(self._transport, Broadcast):
            self._transport.close()

    def receive(self) -> Iterator[list[NamedTensor]]:
        """Yields a bucket's tensors at a time. Copy them out before asking for more: the memory is reused."""
        for index, (bucket, slots) in enumerate(
            zip(self._transport.incoming(), self._plan.slots, strict=True)
        ):
            yield [
                (slot.name, view) for slot, view in zip(slots, self._plan.views(index, bucket), strict=True)
            ]


def list_names(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

"""Colocated roles pass buckets through CUDA IPC on a GPU, or through a mapped file on the CPU.

Each trainer rank serves the receivers on its own device. Only signals cross the group's store.
"""

import json
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from paceline.protocol.messages import UpdateGroupSetup
from paceline.workers.runtime.device import synchronize
from paceline.workers.sync.abort import AbortFlag
from paceline.workers.sync.buckets import BucketPlan

_SHARED_FOLDER = "/dev/shm" if Path("/dev/shm").is_dir() else None


class IpcSender:
    def __init__(self, setup: UpdateGroupSetup, plan: BucketPlan, device: torch.device, rank: int) -> None:
        self._plan, self._device = plan, device
        self._abort_flag = abort_flag = AbortFlag(setup)
        store = abort_flag.store
        here = _identity(device)
        # Of several ranks on one device, the first to claim it serves it.
        is_first = store.compare_set(f"sender/{here}", "", str(rank)).decode() == str(rank)
        neighbours = [r for r in range(setup.receivers) if abort_flag.get(f"device/{r}").decode() == here]
        self.receivers = neighbours if is_first else []
        if not self.receivers:
            return
        if device.type == "cuda":
            self._buffers = _shareable_cuda_buffers(plan, device)
            for receiver in self.receivers:  # A handle is counted per use, so each needs its own.
                store.set(f"buffers/{receiver}", _export_cuda(self._buffers))
            return
        with tempfile.NamedTemporaryFile(dir=_SHARED_FOLDER, prefix="paceline-sync-") as file:
            self._buffers = _mapped_buffers(plan, file.name)
            for receiver in self.receivers:
                store.set(f"buffers/{receiver}", file.name)
            abort_flag.until(lambda: store.check([f"mapped/{receiver}" for receiver in self.receivers]))

    def outgoing(self) -> Iterator[torch.Tensor]:
        """Yields buckets to fill. Each is sent when the next is asked for."""
        for index, size in enumerate(self._plan.sizes):
            if index >= 2:
                self._await_release()
            yield self._buffers[index % 2, :size]
            synchronize(self._device)
            for receiver in self.receivers:
                self._abort_flag.push(f"filled/{receiver}")
        for _ in self._plan.sizes[:2]:
            self._await_release()

    def _await_release(self) -> None:
        for receiver in self.receivers:
            self._abort_flag.pop(f"released/{receiver}")


class IpcReceiver:
    def __init__(
        self, setup: UpdateGroupSetup, plan: BucketPlan, device: torch.device, receiver: int
    ) -> None:
        self._plan, self._device, self._receiver = plan, device, receiver
        self._abort_flag = AbortFlag(setup)
        store = self._abort_flag.store
        store.set(f"device/{receiver}", _identity(device))
        handle = self._abort_flag.get(f"buffers/{receiver}")
        if device.type == "cuda":
            self._buffers = _import_cuda(device, handle)
        else:
            self._buffers = _mapped_buffers(plan, handle.decode())
            store.set(f"mapped/{receiver}", "1")

    def incoming(self) -> Iterator[torch.Tensor]:
        """Yields filled buckets. Each is valid until the next is asked for."""
        for index, size in enumerate(self._plan.sizes):
            self._abort_flag.pop(f"filled/{self._receiver}")
            yield self._buffers[index % 2, :size]
            synchronize(self._device)
            self._abort_flag.push(f"released/{self._receiver}")


def _identity(device: torch.device) -> str:
    return (
        str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else socket.gethostname()
    )


def _shareable_cuda_buffers(plan: BucketPlan, device: torch.device) -> torch.Tensor:
    """Avoids expandable segments, as sharing those takes a system call that many containers forbid."""
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        return plan.new_buffers(device)
    finally:
        torch._C._accelerator_setAllocatorSettings(os.environ.get("PYTORCH_ALLOC_CONF", ""))


def _export_cuda(buffers: torch.Tensor) -> str:
    """Uses JSON, not torch's pickle: the store takes no password, so nothing read from it may run code."""
    _, *handle = buffers.untyped_storage()._share_cuda_()
    return json.dumps([part.hex() if isinstance(part, bytes) else part for part in handle])


def _import_cuda(device: torch.device, exported: bytes) -> torch.Tensor:
    handle = [bytes.fromhex(part) if isinstance(part, str) else part for part in json.loads(exported)]
    storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), *handle)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage).view(2, -1)


def _mapped_buffers(plan: BucketPlan, path: str) -> torch.Tensor:
    return torch.from_file(path, shared=True, size=2 * max(plan.sizes), dtype=torch.uint8).view(2, -1)

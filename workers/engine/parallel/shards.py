"""These helpers treat plain tensors and DTensors alike."""

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard, which shares its memory with `tensor`."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def region(tensor: torch.Tensor) -> tuple[slice, ...]:
    """Returns where this rank's shard lies in the whole tensor."""
    shape, offset = tuple(tensor.shape), (0,) * tensor.ndim
    if isinstance(tensor, DTensor):
        shape, offset = compute_local_shape_and_global_offset(
            tensor.shape, tensor.device_mesh, tensor.placements
        )
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))


def whole(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    tensor = tensor.detach().to(device, dtype)
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def distinct_shards(tensor: torch.Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return torch.Size(size for size, placement in sizes if not placement.is_replicate()).numel()

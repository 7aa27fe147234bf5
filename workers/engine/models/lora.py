"""LoRA adds a low-rank update to a linear layer."""

import math
import zlib

import torch
import torch.nn.functional as F

from paceline.protocol.messages import LoraSetup


class AdaptedLinear(torch.nn.Linear):
    def __init__(self, base: torch.nn.Linear, lora: LoraSetup) -> None:
        super().__init__(base.in_features, base.out_features, base.bias is not None, device="meta")
        self.lora_A = torch.nn.Parameter(torch.empty(lora.rank, base.in_features, device="meta"))
        self.lora_B = torch.nn.Parameter(torch.empty(base.out_features, lora.rank, device="meta"))
        self._scale, self._dropout = lora.scale, lora.dropout

    def add_update(self, out: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        if self._dropout and self.training:
            hidden = F.dropout(hidden, self._dropout)
        narrow = F.linear(hidden, self.lora_A).flatten(0, -2) * self._scale
        # As one operation, selective checkpointing keeps the sum and not both of its terms.
        return torch.addmm(out.flatten(0, -2), narrow, self.lora_B.T).view(out.shape)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.add_update(super().forward(hidden), hidden)


def initial_factor(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Returns the whole tensor, which is the same under every layout. A is uniform, as in PEFT, and B is
    zero.
    """
    if name.endswith("lora_B"):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(seed ^ zlib.crc32(name.encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])


def merged_weight(
    name: str, base: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float, dtype: torch.dtype
) -> torch.Tensor:
    """`base` comes in the precision that the trainer holds it in."""
    merged = torch.addmm(base.float(), b, a, alpha=scale)
    is_on_grid = base.dtype == dtype == torch.bfloat16
    return round_stochastically_(merged, name) if is_on_grid else merged.to(dtype)


def round_stochastically_(merged: torch.Tensor, name: str) -> torch.Tensor:
    """Rounds a float32 matrix to bfloat16 without bias, and the same way on every rank and in every sync.

    A base lies on bfloat16's grid, so rounding to the nearest would drop most of a young adapter's update.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rows, columns = (
        (torch.randint(-(2**31), 2**31, (size,), generator=generator).int() | 1).to(merged.device)
        for size in merged.shape
    )
    noise = torch.outer(rows, columns).bitwise_right_shift_(16).bitwise_and_(0xFFFF)  # a hash of the place
    merged.view(torch.int32).add_(noise).bitwise_and_(~0xFFFF)  # A bfloat16 is the upper half of a float32.
    return merged.bfloat16()

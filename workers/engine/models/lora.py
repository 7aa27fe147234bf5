"""LoRA adds a low-rank update to a linear layer, or to each of a layer's routed experts."""

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from paceline.protocol.messages import LoraSetup
from paceline.workers.hf.lora_tensors import EXPERT_MATRICES, factor_names
from paceline.workers.hf.shape import ModelShape

_RANK_MULTIPLE = 8  # A grouped product needs rows of a multiple of 16 bytes.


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


def adapt_experts(experts: Any, lora: LoraSetup, shapes: dict[str, tuple[int, ...]]) -> None:
    """`shapes` are the factors', by their names within the module."""
    for matrix in EXPERT_MATRICES:
        for name in factor_names(matrix):
            experts.register_parameter(name, torch.nn.Parameter(torch.empty(shapes[name], device="meta")))
    experts.lora_scale = lora.scale
    if hasattr(experts, "has_gate"):  # transformers' own forward has no place for an update.
        experts.forward = partial(_routed_forward, experts)


def expert_product(experts: Any, matrix: str, tokens: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """`tokens` [R, inputs] are sorted by expert, and `ends` says where each expert's stop."""
    weight = getattr(experts, matrix)
    out = F.grouped_mm(tokens, weight if getattr(experts, "is_transposed", False) else weight.mT, offs=ends)
    if not hasattr(experts, "lora_scale"):
        return out
    a, b = (getattr(experts, name) for name in factor_names(matrix))
    padding = -a.shape[1] % _RANK_MULTIPLE
    narrow = F.grouped_mm(tokens, F.pad(a, (0, 0, 0, padding)).mT, offs=ends) * experts.lora_scale
    return out + F.grouped_mm(narrow, F.pad(b, (0, padding)).mT, offs=ends)


def _routed_forward(
    experts: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Maps `hidden` [L, D] through each token's `chosen` experts [L, k], and sums with `weights` [L, k]."""
    ids, order = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(
        ids, torch.arange(experts.num_experts, device=ids.device), right=True, out_int32=True
    )

    def linear(matrix: str, tokens: torch.Tensor) -> torch.Tensor:
        out = expert_product(experts, matrix, tokens, ends)
        return out + getattr(experts, f"{matrix}_bias")[ids] if experts.has_bias else out

    out = linear("down_proj", experts._apply_gate(linear("gate_up_proj", hidden[order // chosen.shape[1]])))
    return (out[order.argsort()].unflatten(0, chosen.shape) * weights[..., None]).sum(1).to(hidden.dtype)


def initial_factor(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Returns the whole tensor, which is the same under every layout. A is uniform, as in PEFT, and B is
    zero.
    """
    if name.endswith("lora_B"):
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(seed ^ zlib.crc32(name.encode()))
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[-1])


def merged_weight(
    name: str, whole: Callable[[str], torch.Tensor], shape: ModelShape, lora: LoraSetup, dtype: torch.dtype
) -> torch.Tensor:
    """`whole` gives a tensor by its name, in the precision that the trainer holds it in."""
    base, a, b = map(whole, (name, *factor_names(name)))
    if base.ndim == 2:
        merged = torch.addmm(base.float(), b, a, alpha=lora.scale)
    else:
        left, right = (a.mT, b.mT) if shape.has_transposed_experts else (b, a)
        merged = torch.baddbmm(base.float(), left, right, alpha=lora.scale)
    if base.dtype == dtype == torch.bfloat16:
        return round_stochastically_(merged.flatten(0, -2), name).view(base.shape)
    return merged.to(dtype)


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

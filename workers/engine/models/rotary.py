"""Rotary positions."""

from dataclasses import dataclass
from typing import Any

import torch
from torchtitan.protocols.module import Module


class Rotations:
    """Rotary angles from transformers' own frequencies, so that every kind of scaling agrees with it."""

    def __init__(self, config: Any, dim: int, device: torch.device) -> None:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope = config.rope_parameters
        if rope["rope_type"] == "default":
            frequencies, self._gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), 1.0
        else:
            frequencies, self._gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        self._frequencies = frequencies.to(device)

    def __call__(self, positions: torch.Tensor) -> torch.Tensor:
        """[L] -> cosines and sines [1, L, 2, head_dim / 2], made once for all layers."""
        angles = positions[:, None].float() * self._frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1)[None] * self._gain


class Rotary(Module):
    """torchtitan's `rope`. It takes the row's `Rotations` where torchtitan passes positions."""

    @dataclass(kw_only=True, slots=True)
    class Config(Module.Config):
        pass

    def __init__(self, config: Config) -> None:
        super().__init__()

    def forward(self, q: torch.Tensor, k: torch.Tensor, rotations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return _rotate(q, rotations), _rotate(k, rotations)


def _rotate(heads: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    cos, sin = rotations[:, :, None, :1], rotations[:, :, None, 1:]
    signs = torch.arange(-1, 2, 2, device=heads.device)[:, None]
    # A flip, unlike slicing and joining, compiles to one plain kernel in both directions.
    halves = heads.float().unflatten(-1, (2, -1))
    return (halves * cos + halves.flip(-2) * (sin * signs)).flatten(-2).to(heads.dtype)

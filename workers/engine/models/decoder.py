"""The engine runs every model through this interface."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paceline.workers.engine.packing.micro_batches import MicroBatch
from paceline.workers.hf.shape import ModelShape

Result = TypeVar("Result")
# (hidden states [N, D], the head's weight, its bias) -> whatever the caller wants of them
ReadoutFn = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], Result]


def empty_scalar_head(shape: ModelShape) -> torch.nn.Linear:
    return torch.nn.Linear(shape.hidden, 1, bias=False, device="meta")


class Decoder(torch.nn.Module):
    """It is one pipeline stage, built on the meta device. It holds a tied head only as the embedding."""

    def blocks(self) -> list[torch.nn.Module]:
        raise NotImplementedError

    def hugging_face_name(self, name: str) -> str:
        raise NotImplementedError

    def layout_of(self, micro: MicroBatch) -> Any:
        """Returns what the layers need to know of a row."""
        return micro.layout

    def forward(
        self, inputs: torch.Tensor, layout: Any, sources: torch.Tensor, readout: ReadoutFn[Result]
    ) -> Result | torch.Tensor:
        """Maps ids [L] to the readout of the states at `sources`. Between stages, it passes states [1, L, D].

        The readout runs in here because this is where FSDP has the head's weight gathered.
        """
        raise NotImplementedError

"""What the engine needs of a model, whoever implements it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from paceline.workers.engine.packing.micro_batches import MicroBatch
from paceline.workers.hf.shape import ModelShape

Result = TypeVar("Result")
# (hidden states [N, D], the head's weight, its bias) -> whatever the caller wants of them
Readout = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], Result]


def empty_scalar_head(shape: ModelShape) -> torch.nn.Linear:
    return torch.nn.Linear(shape.hidden, 1, bias=False, device="meta")


class Decoder(torch.nn.Module):
    """One pipeline stage, built on the meta device. It holds a tied head only as the embedding."""

    def blocks(self) -> list[torch.nn.Module]:
        raise NotImplementedError

    def hugging_face_name(self, name: str) -> str:
        """Of one of its modules or tensors."""
        raise NotImplementedError

    def layout_of(self, micro: MicroBatch) -> Any:
        """What its layers need to know of a row."""
        return micro.layout

    def forward(
        self, inputs: torch.Tensor, layout: Any, sources: torch.Tensor, readout: Readout[Result]
    ) -> Result | torch.Tensor:
        """From ids [L] to the readout of the states at `sources`; between stages, states [1, L, D].

        The readout runs in here because this is where FSDP has the head's weight gathered.
        """
        raise NotImplementedError

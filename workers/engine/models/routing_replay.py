"""Routing replay sends each token to the experts that the rollout engine chose for it.

Their weights still come from this model's routers, which so get their gradient.
"""

import torch

from paceline.workers.engine.models.decoder import Decoder
from paceline.workers.engine.packing.micro_batches import MicroBatch
from paceline.workers.engine.parallel.mesh import Mesh
from paceline.workers.engine.parallel.pipeline import Stage
from paceline.workers.hf.routers import intercept_routers
from paceline.workers.hf.shape import ModelShape


class RoutingReplay:
    def __init__(self, decoder: Decoder, shape: ModelShape, mesh: Mesh) -> None:
        self._ranks = mesh.context.size * mesh.tensor.size
        self._rank = mesh.context.rank * mesh.tensor.size + mesh.tensor.rank
        self._routes: torch.Tensor | None = None
        modules = ((decoder.hugging_face_name(path), module) for path, module in decoder.named_modules())
        intercept_routers(modules, shape, self._choose)

    def around(self, stage: Stage) -> Stage:
        def replaying(micro: MicroBatch, inputs: torch.Tensor) -> torch.Tensor:
            self._use(micro.routes)
            output = stage(micro, inputs)
            # Checkpointed layers route again in the backward pass, when a pipeline has begun other rows.
            if output.requires_grad:
                output.register_hook(lambda _: self._use(micro.routes))
            return output

        return replaying

    def _use(self, routes: torch.Tensor | None) -> None:
        """A rank routes only its own run of the row; see `RowSplit`."""
        self._routes = None if routes is None else routes.chunk(self._ranks)[self._rank]

    def _choose(self, layer: int, own: torch.Tensor) -> torch.Tensor:
        if self._routes is None:
            return own
        replayed = self._routes[:, layer].long()
        return replayed.where(replayed >= 0, own)

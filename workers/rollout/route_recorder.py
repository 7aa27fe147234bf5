"""The transformers rollout engine notes which experts its routers choose, for the trainer to replay."""

import numpy as np
import torch

from paceline.workers.hf.routers import intercept_routers, routed_layers, routes_dtype
from paceline.workers.hf.shape import ModelShape


class RouteRecorder:
    def __init__(self, model: torch.nn.Module, shape: ModelShape) -> None:
        self._layers, self._dtype = len(routed_layers(shape)), getattr(torch, routes_dtype(shape))
        self._chosen: dict[int, torch.Tensor] = {}
        intercept_routers(model.named_modules(), shape, self._note)

    def latest(self, rows: int) -> np.ndarray:
        """Returns the routes of the last forward pass: [rows, tokens, layers, K]."""
        routes = torch.stack([self._chosen.pop(layer) for layer in range(self._layers)], 1)
        return routes.unflatten(0, (rows, -1)).cpu().numpy()

    def _note(self, layer: int, experts: torch.Tensor) -> torch.Tensor:
        self._chosen[layer] = experts.to(self._dtype)
        return experts

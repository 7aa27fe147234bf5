"""A router picks each token's experts with one `topk`, so its choice can be read and replaced there.

All else stays the architecture's own: how it scores the experts, and how it weights the chosen ones.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from paceline.workers.hf.shape import ModelShape

# Replay is tested on these. It is off for the rest, as some routers zero the scores of all experts outside
# the groups that they chose, and a replayed expert from another group would get no weight.
REPLAYED_ARCHITECTURES = (
    *("qwen3_moe", "mixtral", "glm4_moe", "gpt_oss", "deepseek_v3", "qwen3_5_moe_text"),
    *("qwen3_5_moe", "qwen3_vl_moe", "gemma4", "llama4"),
)
# (the layer's number among those with experts, the router's choice [N, K]) -> the experts to use [N, K]
Choose = Callable[[int, torch.Tensor], torch.Tensor]


def routed_layers(shape: ModelShape) -> list[int]:
    experts = [name for name in shape.shapes if shape.is_expert(name)]
    return [
        layer
        for layer, block in enumerate(shape.blocks)
        if any(name.startswith(f"{block}.") for name in experts)
    ]


def routes_dtype(shape: ModelShape) -> str:
    """Returns the narrowest integer type that holds every expert's number, and -1 for an unknown route."""
    return "int8" if shape.experts <= 128 else "int16"


def intercept_routers(modules: Iterable[tuple[str, Any]], shape: ModelShape, choose: Choose) -> None:
    """`modules` have transformers' names. They may be those of one pipeline stage only."""
    routers = {name: module for name, module in modules if type(module).__name__.endswith("Router")}
    for number, layer in enumerate(routed_layers(shape)):
        for name, router in routers.items():
            if name.startswith(f"{shape.blocks[layer]}."):
                router.forward = partial(_route, router.forward, shape.experts, partial(choose, number))


def _route(forward: Callable[..., Any], experts: int, choose: Callable, hidden: Any, *others: Any) -> Any:
    with _TopK((hidden.shape[:-1].numel(), experts), choose) as top_k:
        result = forward(hidden, *others)
    if top_k.choices != 1:
        raise RuntimeError("a router chose its experts in an unknown way; set rollout.routing_replay: false")
    return result


class _TopK(TorchFunctionMode):
    """Some routers first choose among groups of experts, with a `topk` on scores of another shape."""

    def __init__(self, size: tuple[int, int], choose: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._size, self._choose, self.choices = size, choose, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.topk or args[0].shape[-2:] != self._size:
            return result
        self.choices += 1
        experts = self._choose(result.indices.flatten(0, -2)).view_as(result.indices)
        return args[0].gather(-1, experts), experts

"""Mixed precision on one rank. FSDP could do it, but its hooks take the host longer than a small model's
kernels take the GPU."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

Add = Callable[[torch.Tensor, torch.Tensor], object]


class MasterWeights:
    """float32 weights and gradients behind a model's `working` ones."""

    def __init__(self, working: Mapping[str, torch.Tensor], *, triton: bool) -> None:
        add_: Add = torch.Tensor.add_
        if triton:
            from paceline.workers.engine.kernels import gradient_sum as sum_kernel

            add_ = sum_kernel.add_
        self._working = list(working.values())
        self.parameters = {
            name: torch.empty_like(weight, dtype=torch.float32, requires_grad=weight.requires_grad)
            for name, weight in working.items()
        }
        for name, weight in working.items():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(partial(_collect, self.parameters[name], add_))

    @torch.no_grad()
    def refresh(self) -> None:
        if self._working:
            torch._foreach_copy_(self._working, list(self.parameters.values()))


def _collect(master: torch.Tensor, add_: Add, working: torch.Tensor) -> None:
    """As each gradient appears, so that micro-batches are summed in float32 and it is freed at once."""
    gradient, working.grad = working.grad, None
    assert gradient is not None
    if master.grad is None:
        master.grad = gradient.float()
    else:
        add_(master.grad, gradient)

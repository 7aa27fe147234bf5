"""Mixed precision on one rank. FSDP could do it, but its hooks take the host longer than a small model's
kernels take the GPU."""

from collections.abc import Callable, Mapping

import torch


class MasterWeights:
    """float32 weights and gradients behind a model's `working` ones."""

    def __init__(self, working: Mapping[str, torch.Tensor], *, triton: bool) -> None:
        self._working = working
        self._add_: Callable[[torch.Tensor, torch.Tensor], object] = torch.Tensor.add_
        if triton:
            from workers.engine.sum_kernel import add_

            self._add_ = add_
        self.parameters = {
            name: torch.empty_like(weight, dtype=torch.float32, requires_grad=True)
            for name, weight in working.items()
        }

    @torch.no_grad()
    def refresh(self) -> Mapping[str, torch.Tensor]:
        """Cheap enough to run before every use, so that no writer of the masters has to remember it."""
        torch._foreach_copy_(list(self._working.values()), list(self.parameters.values()))
        return self._working

    def collect_gradients(self) -> None:
        """After every micro-batch, so that their sum is taken in float32."""
        for master, working in zip(self.parameters.values(), self._working.values(), strict=True):
            if working.grad is None:
                continue
            if master.grad is None:
                master.grad = working.grad.float()
            else:
                self._add_(master.grad, working.grad)
            working.grad = None

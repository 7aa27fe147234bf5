"""A router's choice is replaced only where it is clear which `topk` makes it."""

import pytest
import torch
from transformers import AutoConfig

from paceline.workers.hf.routers import intercept_routers
from paceline.workers.hf.shape import ModelShape


class RepeatingRouter(torch.nn.Module):
    def forward(self, scores, calls):
        return [torch.topk(scores, 2) for _ in range(calls)]


@pytest.mark.parametrize("calls", [0, 2])
def test_a_router_must_choose_with_one_topk(calls):
    shape = ModelShape.of(AutoConfig.for_model("mixtral", num_hidden_layers=1))
    router, scores = RepeatingRouter(), torch.rand(3, shape.experts)
    intercept_routers([(f"{shape.blocks[0]}.mlp.gate", router)], shape, lambda _, own: torch.zeros_like(own))
    ((_, experts),) = router(scores, 1)
    assert not experts.any()
    with pytest.raises(RuntimeError, match="chose its experts in an unknown way"):
        router(scores, calls)

"""An engine's warm-up, which every job on a GPU takes, must suit each role and change no update."""

import pytest
from torch.testing import assert_close

from paceline.protocol.config.algorithms import DistillSpec, GrpoSpec, PpoSpec
from paceline.protocol.messages import LoraSetup
from paceline.workers.engine.models import assembly
from tests.tiny import VOCABULARY
from tests.workers.algorithms.samples import given
from tests.workers.algorithms.test_scalar_heads import critic_batch
from tests.workers.algorithms.updates import (
    ONE_RANK,
    SCALAR,
    distillation_setup,
    score_as_teacher,
    trainer_of,
    update_with,
)

pytestmark = pytest.mark.usefixtures("one_rank")
LORA = LoraSetup(rank=4, alpha=8, dropout=0.5, targets=["model.layers.0.self_attn.q_proj"])
DISTILL = DistillSpec(teacher="teacher", top_k=4)
ROLES = {
    "policy with LoRA": ("llama", GrpoSpec(), {"lora": LORA}),
    "policy with experts": ("qwen3_moe", GrpoSpec(), {"replays_routes": True}),
    "policy that offloads": ("qwen3-tied", GrpoSpec(), {"cpu_offload": True}),
    "critic": ("qwen3-tied", PpoSpec(), SCALAR),
    "student": ("llama", DISTILL, {"distillation": distillation_setup(DISTILL, VOCABULARY)}),
}


@pytest.mark.parametrize("role", ROLES)
def test_the_first_update_is_the_same_after_a_warm_up(tiny, monkeypatch, role):
    (variant, spec, settings), passes = ROLES[role], []

    def counted(forward, _setup):  # test_fast_paths.py waits for the real compiler.
        return lambda *inputs: passes.append(1) or forward(*inputs)

    monkeypatch.setattr(assembly, "compiled", counted)
    batch = critic_batch() if role == "critic" else given(4, 3)
    if role == "student":
        batch = batch.replace(teacher_outputs=score_as_teacher(tiny(variant, 1), batch, settings)[0])
    elif role != "critic":
        batch.tokens.advantage = batch.tokens.loss_mask.float()
    cold, warm = (trainer_of(tiny(variant), spec, settings | {"compile": True}, ONE_RANK) for _ in range(2))
    warm.engine.warm_up(list(range(10, 20)))
    assert passes
    expected, actual = update_with(cold, batch), update_with(warm, batch)
    assert expected.result.grad_norm > 0
    assert_close(actual.gradients, expected.gradients, rtol=0, atol=0)

"""Whole jobs with LoRA, with other layouts for each role, and on a family that cannot be packed."""

from collections import Counter

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close

from paceline.protocol.errors import BadInput
from tests.services.jobs import SAMPLERS, live_actors, records, run_job, tiny_job, trainer_state
from tests.services.tool_user import TEMPLATE
from tests.tiny import save_flipping
from tests.workers import reference

pytestmark = pytest.mark.usefixtures("warm_cluster")


def run_with_kl(folder, model, **settings):
    """Checks that the sampler follows the policy away from the reference; returns the actors that ran."""
    actors = Counter()
    job = tiny_job(folder, model, steps=5, algorithm={"kl_coef": 0.02}, **settings)
    status = run_job(job, {1: lambda _: actors.update(actor["ActorClassName"] for actor in live_actors())})
    metrics = records(folder / "run", "metrics")
    assert (status.state, len(metrics)) == ("succeeded", 5)
    assert max(max(step["logprob_gap"], step["probe_gap"]) for step in metrics) < 1e-4
    assert metrics[0]["kl"] < 1e-8
    assert metrics[-1]["kl"] > 1e-2
    return actors


@pytest.mark.parametrize("engine", SAMPLERS)
def test_lora_reaches_the_sampler_needs_no_reference_actor_and_exports_both_forms(tmp_path, tiny, engine):
    base, run = tiny("qwen3-tied"), tmp_path / "run"
    settings = {
        "trainer": {"parallel": {"pipeline": 2}},
        "rollout": {"engine": engine},
        "optimizer": {"lr": 0.01},
    }
    actors = run_with_kl(tmp_path, base, lora={"rank": 4}, **settings)
    assert (actors["TrainerActor"], actors["ReferenceActor"]) == (2, 0)
    assert all(".lora_" in name for name in trainer_state(run / "checkpoints/step-000005"))

    ids = torch.arange(10, 30)[None]
    merged, adapted = (
        reference.load(run / "model"),
        PeftModel.from_pretrained(reference.load(base), run / "adapter"),
    )
    assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-4, rtol=0)
    assert (merged(ids).logits - reference.load(base)(ids).logits).abs().mean() > 0.05

    for changed in ({"lora": {"rank": 8}}, {}):
        with pytest.raises(BadInput, match="holds a run with other 'lora' settings"):
            run_job(tiny_job(tmp_path, base, steps=6, **settings, **changed))


def test_lora_is_its_own_reference_on_two_ranks_while_sampling_overlaps_training(tmp_path, tiny):
    settings = {
        "trainer": {"parallel": {"fsdp": 2}},
        "rollout": {"max_staleness": 1},
        "precision": "bfloat16",
    }
    job = tiny_job(tmp_path, tiny(), steps=5, algorithm={"kl_coef": 0.02}, lora={"rank": 4}, **settings)
    assert run_job(job).state == "succeeded"
    metrics = records(tmp_path / "run", "metrics")
    assert {step["staleness"] for step in metrics} == {0, 1}
    assert metrics[0]["kl"] < 1e-3 < metrics[-1]["kl"]


def test_trainer_and_reference_take_their_own_layouts_of_a_model_with_experts(tmp_path, tiny):
    layouts = {"trainer": {"parallel": {"expert": 2}}, "reference": {"parallel": {"context": 2}}}
    actors = run_with_kl(tmp_path, tiny("qwen3_moe"), **layouts)
    assert (actors["TrainerActor"], actors["ReferenceActor"]) == (2, 2)


@pytest.mark.full
def test_routing_replay_closes_the_gap_of_stale_episodes_under_lora(tmp_path):
    model = save_flipping(tmp_path / "model")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "world.py").write_text(
        "class Again:\n    def reset(self): pass\n    def step(self, reply): return 'again', 0, False\n"
    )

    def gap(name, **rollout):
        rollout |= {"environment": f"{tmp_path}/world.py:Again", "max_new_tokens": 96, "max_turns": 3}
        rollout |= {"max_staleness": 1, "stop": list("abcdefghij")}
        settings = {"precision": "bfloat16", "lora": {}, "optimizer": {"lr": 1e-7}, "steps": 3}
        (folder := tmp_path / name).mkdir()
        run_job(tiny_job(folder, model, rollout=rollout, data={"chat": True}, **settings))
        steps = records(folder / "run", "metrics")
        assert max(step["staleness"] for step in steps) == 1
        return max(step["logprob_gap"] for step in steps)

    assert gap("replayed") < gap("own", routing_replay=False) / 3


@pytest.mark.full
def test_a_recurrent_hybrid_trains_one_sequence_to_a_row_and_says_so(tmp_path, tiny):
    run_with_kl(tmp_path, tiny("falcon_h1"), trainer={"parallel": {"fsdp": 2}})
    (warning,) = (event for event in records(tmp_path / "run", "events") if event["kind"] == "unpacked")
    assert "packed sequences differ from each alone" in warning["message"]

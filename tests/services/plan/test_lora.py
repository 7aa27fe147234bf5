"""Which layers of a mixture of experts get adapters."""

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from paceline.protocol.config.engines import LoraSpec
from paceline.protocol.errors import BadInput
from paceline.services.plan.lora import resolve_lora
from paceline.workers.hf.shape import ModelShape
from tests.tiny_published import load_widened, save_published


def targets(config, **settings):
    return resolve_lora(LoraSpec(**settings), ModelShape.of(config)).targets


def test_gemma4s_routers_take_no_adapter_unless_a_starting_one_has_it(tmp_path):
    model = load_widened(save_published(tmp_path / "base", "gemma4-experts"))
    chosen = targets(model.config, targets=["all-linear", "experts"])
    assert {"q_proj", "experts"} <= {target.rpartition(".")[2] for target in chosen}
    assert not any("router" in target for target in chosen)
    get_peft_model(model, LoraConfig(target_modules=["router.proj"])).save_pretrained(tmp_path / "adapter")
    assert targets(model.config, adapter=str(tmp_path / "adapter"))[0].endswith("router.proj")


def test_an_unlisted_architecture_keeps_the_router_adapters_that_its_checkpoints_hold():
    config = AutoConfig.for_model("jamba", num_hidden_layers=2)
    assert "model.layers.1.feed_forward.router" in targets(config)


def test_llama4s_routed_experts_are_refused_by_name(tmp_path):
    config = AutoConfig.from_pretrained(save_published(tmp_path, "llama4"))
    with pytest.raises(BadInput, match="the routed experts of a 'llama4' model take no adapter"):
        targets(config, targets=["all-linear", "experts"])

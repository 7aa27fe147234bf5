"""Layouts that a model cannot take are refused with its numbers."""

import pytest
from transformers import AutoConfig

from benchmarks.shapes import demand_of, qwen3
from paceline.protocol.errors import BadInput

DENSE = qwen3("0.6B", num_hidden_layers=4, num_attention_heads=24, num_key_value_heads=4, vocab_size=101)
NARROW = qwen3("0.6B", num_hidden_layers=4, intermediate_size=3074)
EXPERTS = qwen3("235B-A22B", num_hidden_layers=4, num_experts=12, intermediate_size=1001)
GEMMA = AutoConfig.for_model("gemma2", num_hidden_layers=2)


def check(config, role, section):
    demand_of(config, 8, algorithm={"kl_coef": 0.1}, **{role: section})


@pytest.mark.parametrize("role", ["trainer", "reference"])
@pytest.mark.parametrize(
    ("config", "parallel", "message"),
    [
        (DENSE, {"tensor": 5}, "tensor: 5 does not divide the model's 24 heads or 4 key-value heads"),
        (DENSE, {"tensor": 8}, "tensor: 8 does not divide the model's 4 key-value heads$"),
        (NARROW, {"tensor": 4}, "tensor: 4 does not divide the model's feed-forward width of 3074"),
        (DENSE, {"tensor": 2, "context": 8}, "context: 8 does not divide the 12 heads that each rank has"),
        (DENSE, {"context": 6}, "context: 6 must divide the 4 key-value heads"),
        (DENSE, {"pipeline": 5}, "pipeline: 5 exceeds the model's 4 layers"),
        (DENSE, {"expert": 2}, "expert: 2 needs experts, and this 'qwen3' model has none"),
        (EXPERTS, {"expert": 8}, "over 8 ranks .* the model's 12 experts"),
        *(
            (GEMMA, {axis: 2}, f"{axis}: 2 is not supported: this 'gemma2' model")
            for axis in ("tensor", "context", "pipeline", "expert")
        ),
    ],
)
def test_an_impossible_layout_is_refused(role, config, parallel, message):
    with pytest.raises(BadInput, match=rf"^{role}\.parallel.*{message}"):
        check(config, role, {"parallel": parallel})


@pytest.mark.parametrize(
    ("config", "parallel"),
    [
        (DENSE, {"tensor": 4, "context": 3, "pipeline": 4, "fsdp": 7}),  # with an uneven vocabulary
        (DENSE, {"context": 12}),
        (EXPERTS, {"tensor": 2, "expert": 6}),  # No layer has the dense width.
        (GEMMA, {"fsdp": 3, "replicate": 2}),
    ],
)
def test_a_possible_layout_passes(config, parallel):
    check(config, "trainer", {"parallel": parallel})


def test_an_architecture_on_transformers_is_not_compiled():
    with pytest.raises(BadInput, match=r"trainer\.compile: true is not supported: this 'gemma2' model"):
        check(GEMMA, "trainer", {"compile": True})


def test_the_rollout_engine_has_its_own_rule():
    check(DENSE, "rollout", {"tensor": 8})
    with pytest.raises(BadInput, match=r"rollout\.tensor: 5 does not divide the model's 24 heads"):
        check(DENSE, "rollout", {"tensor": 5})


@pytest.mark.parametrize("setting", [{"device": "cpu"}, {"placement": "separate"}])
def test_a_useless_offload_needs_no_cluster_to_be_refused(setting):
    with pytest.raises(BadInput, match=r"trainer\.idle_offload: all"):
        demand_of(DENSE, 8, trainer={"idle_offload": "all"}, **setting)


def test_vllm_is_refused_where_its_weights_cannot_be_verified():
    with pytest.raises(BadInput, match="need vLLM, whose 'gpt2' weights cannot be verified"):
        check(AutoConfig.for_model("gpt2", n_layer=1), "rollout", {"engine": "vllm"})

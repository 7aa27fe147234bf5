"""LoRA is held against PEFT."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig

from paceline.protocol.config.engines import LoraSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ExportRequest, ModelSource, TrainRequest
from paceline.services.plan.lora import peft_config, resolve_lora
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.hf.lora_tensors import peft_names, to_peft
from paceline.workers.hf.shape import TORCHTITAN_ARCHITECTURES, ModelShape
from tests.tiny import PACKED_MODELS
from tests.tiny_published import save_published
from tests.workers import reference
from tests.workers.batches import engine_setup, random_batch
from tests.workers.engine.test_layouts import SPEC, passes
from tests.workers.engine.test_trainer import batch_at, make_trainer

pytestmark = pytest.mark.usefixtures("one_rank")
LINEARS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]


def shape_of(folder):
    return ModelShape.of(AutoConfig.from_pretrained(folder))


def lora_of(folder, **settings):
    return resolve_lora(LoraSpec(**settings), shape_of(folder))


def peft_adapter(folder, target, **settings):
    """Saves to `target` a PEFT model with every trained tensor moved from its start."""
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": LINEARS} | settings)
    model = get_peft_model(reference.load(folder), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(target)
    return model


def logprobs(model, batch):
    with torch.no_grad():
        return reference.scores(model, batch)[0]


@pytest.mark.parametrize(
    ("layout", "variant", "settings"),
    [
        ("", "qwen2", {"use_rslora": True, "modules_to_save": ["input_layernorm"]}),
        ("", "gemma2", {}),
        ("fsdp=2", "olmo2", {"modules_to_save": ["lm_head"]}),
        ("fsdp=2 tensor=2", "llama-biased", {"modules_to_save": ["lm_head", "gate_proj"]}),
        ("pipeline=2 context=2", "qwen3-tied", {"layers_to_transform": [1]}),
        ("expert=2", "qwen3_moe", {"target_modules": ["k_proj", "o_proj"]}),
    ],
)
def test_scores_and_gradients_from_a_peft_adapter_match_peft(on, tiny, tmp_path, layout, variant, settings):
    folder, batch = tiny(variant), random_batch(groups=5)
    model = peft_adapter(folder, tmp_path, **settings)
    reference.grpo_loss(model, batch, SPEC).backward()
    expected = {
        name.removeprefix("base_model.model.")
        .replace(".modules_to_save.default", "")
        .removesuffix(".default.weight"): p.grad
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    arguments = (folder, batch, PolicyGradientLoss(SPEC, 0), {"lora": lora_of(folder, adapter=str(tmp_path))})
    for scores, _, actual in on(layout, passes, *arguments):
        assert_close(scores.logprob, logprobs(model, batch), atol=1e-4, rtol=0)
        reference.assert_same_tensors(actual, expected)


def train_and_export(folder, target, lora, layout):
    """Returns policy and reference log-probs after three steps, with a resume before the last."""
    for steps in ([1, 2], [3]):
        trainer = make_trainer(folder, lora=lora, parallel=layout)
        if steps == [3]:
            trainer.load(target / "checkpoint")
        for step in steps:
            trainer.train(TrainRequest(step=step, lr=0.03), batch_at(step))
        trainer.save(target / "checkpoint")
    start = trainer.score_as_reference(batch_at(9)).logprob
    trainer.export(
        ExportRequest(folder=target / "model", precision="float32", adapter_folder=target / "adapter")
    )
    return trainer.engine.score(batch_at(9)).logprob, start


def assert_exports_match(on, layout, folder, target, lora, start_model):
    for name in ("model", "adapter"):
        (target / name).mkdir()
    policy, start = on(layout, train_and_export, folder, target, lora)[0]
    shutil.copy(folder / "config.json", target / "model")
    config = peft_config(lora, shape_of(folder), ModelSource(name=str(folder)))
    (target / "adapter/adapter_config.json").write_text(json.dumps(config))
    assert_close(start, logprobs(start_model, batch_at(9)), atol=1e-4, rtol=0)
    assert (policy - start).abs().mean() > 0.01
    for model in (
        reference.load(target / "model"),
        PeftModel.from_pretrained(reference.load(folder), target / "adapter"),
    ):
        assert_close(policy, logprobs(model, batch_at(9)), atol=1e-4, rtol=0)
    return policy


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    ("layout", "variant"), [("expert=2", "qwen3_moe"), ("", "gpt_oss"), ("fsdp=2", "deepseek_v3")]
)
def test_adapters_on_routed_experts_start_from_peft_and_end_in_it(on, tiny, tmp_path, layout, variant):
    folder, batch, start = tiny(variant), random_batch(groups=3), tmp_path / "start"
    matrices = ["experts.gate_up_proj", "experts.down_proj"]
    model = peft_adapter(folder, start, target_modules=["o_proj"], target_parameters=matrices)
    reference.grpo_loss(model, batch, SPEC).backward()
    expected = {
        name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad
    }
    lora = lora_of(folder, adapter=str(start), targets=["o_proj", "experts"])
    for _, _, ours in on(layout, passes, folder, batch, PolicyGradientLoss(SPEC, 0), {"lora": lora}):
        actual = {key: to_peft(name, ours[name]) for key, name in peft_names(shape_of(folder), lora).items()}
        reference.assert_same_tensors(actual, expected)
    assert_exports_match(on, layout, folder, tmp_path, lora, model)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("form", ["gemma3", "gemma4-experts"])
def test_the_adapter_of_a_multimodal_models_language_model_loads_on_the_whole(on, tmp_path, form):
    folder = save_published(tmp_path / "base", form)
    lora = lora_of(folder, targets=["all-linear", "experts"] if "experts" in form else None)
    assert_exports_match(on, "", folder, tmp_path, lora, reference.load(folder))


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize(
    "architecture",
    [*TORCHTITAN_ARCHITECTURES, *PACKED_MODELS, "falcon_h1", "phi", "gpt_neox", "stablelm", "gptj"],
)
def test_the_reference_stays_the_base_and_both_exports_are_the_policy(on, tiny, tmp_path, architecture):
    folder = tiny(architecture)
    lora = lora_of(folder, rank=4)
    assert_exports_match(on, "", folder, tmp_path, lora, reference.load(folder))


def test_layouts_agree_and_the_reference_is_the_starting_adapter_with_untrained_modules(on, tiny, tmp_path):
    folder = tiny("qwen3-tied")
    start = peft_adapter(folder, tmp_path / "start", modules_to_save=["input_layernorm"])
    lora = lora_of(folder, adapter=str(tmp_path / "start"), train_in_full=["lm_head"])
    policies = []
    for layout in ("pipeline=2 tensor=2", "fsdp=2"):
        (target := tmp_path / layout).mkdir()
        policies.append(assert_exports_match(on, layout, folder, target, lora, start))
    assert_close(*policies, atol=1e-3, rtol=0)


def test_a_router_that_is_trained_in_full_takes_its_buffers_along(on, tiny, tmp_path):
    folder = tiny("glm4_moe")
    lora = lora_of(folder, targets=["q_proj"], train_in_full=["gate"])
    assert_exports_match(on, "", folder, tmp_path, lora, reference.load(folder))
    assert lora_of(folder, adapter=str(tmp_path / "adapter")).train_in_full == lora.train_in_full


def merged_in_both_precisions(folder, lora, layout):
    trainer = make_trainer(folder, lora=lora, parallel=layout, precision="bfloat16")

    def weights(dtype):
        tensors = (tensor for name, tensor in trainer.engine.weights(dtype) if "proj" in name)
        return torch.cat([tensor.flatten().float().cpu() for tensor in tensors])

    base = weights(torch.float32)
    assert torch.equal(weights(torch.bfloat16), base)
    trainer.train(TrainRequest(step=1, lr=3e-5), batch_at(1))
    return base, weights(torch.float32), weights(torch.bfloat16)


def test_an_update_below_bfloat16s_resolution_reaches_the_merged_weights(on, tiny):
    folder = tiny("qwen3")
    (base, exact, merged), other = on("fsdp=2", merged_in_both_precisions, folder, lora_of(folder))

    def delivered(weights):
        return ((weights - base) @ (exact - base) / (exact - base).square().sum()).item()

    assert delivered(exact.bfloat16().float()) < 0.3
    assert delivered(merged) == pytest.approx(1, abs=0.05)
    assert torch.equal(merged, other[2])


def test_only_the_adapter_has_float32_weights_and_optimizer_state(tiny):
    trainer = make_trainer(tiny("qwen3"), lora=lora_of(tiny("qwen3"), rank=2), precision="bfloat16")
    trained = sum(tensor.numel() for tensor in trainer.engine.parameters.values())
    held = sum(tensor.nbytes for tensor in (*trainer.engine.store.tensors(), *trainer.optimizer.moments()))
    assert held == 2 * trainer.engine.shape.parameters + (2 + 4 + 4 + 8) * trained


def test_dropout_acts_in_training_only_and_follows_the_step(tiny, tmp_path):
    folder, batch = tiny("qwen3"), random_batch()
    model = peft_adapter(folder, tmp_path)
    lora = lora_of(folder, adapter=str(tmp_path), dropout=0.5)
    engine = Engine(engine_setup(folder, lora=lora), trainable=True)
    assert (
        engine.backward(batch, PolicyGradientLoss(SPEC, 0)).scores.logprob - logprobs(model, batch)
    ).abs().mean() > 0.01
    assert_close(engine.score(batch).logprob, logprobs(model, batch), atol=1e-4, rtol=0)
    norms = [
        make_trainer(folder, lora=lora, checkpointing=mode)
        .train(TrainRequest(step=step, lr=0), batch_at(3))
        .grad_norm
        for step, mode in ((1, "none"), (1, "full"), (2, "none"))
    ]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5) != norms[2]


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("qwen3", {"targets": ["q_proj", "querry"]}, "'querry' matches no linear layer"),
        ("qwen3", {"targets": "lm_head"}, "name it in lora.train_in_full"),
        ("qwen3_moe", {"targets": "gate_proj"}, "choose from experts, k_proj"),
        ("qwen3_moe", {"targets": "experts", "dropout": 0.1}, "does not go with adapters on routed experts"),
        ("qwen3", {"train_in_full": "embed_token"}, "did you mean 'embed_tokens'"),
        ("qwen3", {"targets": "up_proj", "train_in_full": "mlp"}, "up_proj has an adapter"),
        ("gpt2", {}, "'gpt2' model has no plain linear layer"),
    ],
)
def test_names_that_match_nothing_are_refused(tiny, variant, settings, message):
    with pytest.raises(BadInput, match=message):
        lora_of(tiny(variant), **settings)


@pytest.mark.parametrize(
    ("made_with", "settings", "message"),
    [
        ({"use_dora": True}, {}, "uses use_dora"),
        ({"rank_pattern": {"q_proj": 2}}, {}, "uses rank_pattern"),
        ({"bias": "all"}, {}, "uses bias: all"),
        ({"target_modules": ["embed_tokens"]}, {}, "adapts model.embed_tokens"),
        ({"modules_to_save": ["lm_head"]}, {}, "unties the model's embedding and head"),
        ({}, {"rank": 8}, "lora.rank is 8, but the adapter was made with 4"),
        ({}, {"targets": "q_proj"}, "made with other layers"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(
    tiny, tmp_path, made_with, settings, message
):
    peft_adapter(tiny("qwen3-tied"), tmp_path, **made_with)
    with pytest.raises(BadInput, match=message):
        lora_of(tiny("qwen3-tied"), adapter=str(tmp_path), **settings)


def test_a_damaged_adapter_or_one_for_another_model_is_refused(tiny, tmp_path):
    peft_adapter(tiny("qwen3-deep"), tmp_path)
    with pytest.raises(BadInput, match=r"adapts model\.layers\.2\..*no linear layer in this model"):
        lora_of(tiny("qwen3"), adapter=str(tmp_path))
    file = tmp_path / "adapter_model.safetensors"
    save_file(
        {name: x.clone() for name, x in load_file(file).items() if "0.mlp.up_proj.lora_B" not in name}, file
    )
    with pytest.raises(BadInput, match=r"up_proj\.lora_B\.weight is absent"):
        lora_of(tiny("qwen3-deep"), adapter=str(tmp_path))
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(BadInput, match="has no readable"):
        lora_of(tiny("qwen3-deep"), adapter=str(tmp_path))

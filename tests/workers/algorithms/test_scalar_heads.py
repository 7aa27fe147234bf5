"""Critics and reward models are held against transformers' classifiers, under verl's and TRL's losses."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig

from paceline.protocol.batch import Batch
from paceline.protocol.config.algorithms import PpoSpec, RewardModelSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ExportRequest, LoraSetup, ModelSource, TrainRequest
from paceline.workers.engine.engine import Engine
from paceline.workers.hf.shape import SCORE, ModelShape
from tests.workers import reference
from tests.workers.algorithms import by_trl, by_verl, plain
from tests.workers.algorithms.samples import given, off_value, with_gaps
from tests.workers.algorithms.updates import (
    MODEL_LAYOUTS,
    ONE_RANK,
    SCALAR,
    SPLITS,
    assert_matches,
    train_critic,
    trainer_of,
    update,
)
from tests.workers.batches import engine_setup

pytestmark = pytest.mark.usefixtures("one_rank")
PPO, REWARD = PpoSpec(), RewardModelSpec(center_coef=0.05)
FULL = pytest.mark.full


def critic_case(folder, spec=PPO):
    batch = with_gaps(given(5, 3))
    expected = by_verl.critic_update(plain.load_classifier(folder), spec, batch)
    assert 0 < expected.metrics["value_clip_fraction"] < 1
    return batch, expected


def critic_batch():
    batch = with_gaps(given(4, 3))
    return off_value(batch, torch.zeros(len(batch.tokens)))


def test_the_critics_update_is_verls_however_it_is_split(on, classifier):
    spec = PpoSpec(aggregation="sequence")
    batch, expected = critic_case(classifier(), spec)
    for layout, budget in SPLITS:
        assert_matches(
            on(layout, update, classifier(), spec, batch, SCALAR | {"token_budget": budget}), expected
        )


@pytest.mark.parametrize(
    ("layout", "variant"),
    [
        *((layout, "qwen3-tied") for layout in MODEL_LAYOUTS),
        ("pipeline=2", "llama"),
        ("", "gemma2"),  # tied, like gpt2
        ("fsdp=2", "gemma2"),
        ("fsdp=2", "phi"),  # whose head has a bias
        ("", "gptj"),
        *(
            pytest.param(*case, marks=FULL)
            for case in [
                ("tensor=2", "llama-biased"),
                ("fsdp=2 tensor=2", "qwen2"),
                ("tensor=2 context=2", "qwen3"),
                ("pipeline=2 tensor=2", "qwen3-tied"),
                ("pipeline=2 fsdp=2", "llama-tied"),
                ("expert=2", "qwen3_moe"),
                ("replicate=2", "gpt2"),
                ("fsdp=2", "mixtral"),
            ]
        ),
    ],
)
def test_the_critics_update_is_verls_under_each_layout_and_architecture(on, classifier, layout, variant):
    batch, expected = critic_case(classifier(variant))
    assert_matches(on(layout, update, classifier(variant), PPO, batch, SCALAR), expected)


@pytest.mark.parametrize(
    ("variant", "layouts"), [("llama-tied", MODEL_LAYOUTS), ("gemma2", []), ("gptj", [])]
)
def test_the_reward_model_matches_trl(on, classifier, variant, layouts):
    folder, batch = classifier(variant), given()
    expected = by_trl.reward_model(plain.load_classifier(folder), REWARD, batch)
    cases = [(layout, {"token_budget": budget}) for layout, budget in SPLITS]
    for layout, settings in [*cases, ("", {"share_prompts": False}), *((layout, {}) for layout in layouts)]:
        assert_matches(
            on(layout, update, folder, REWARD, batch.with_score_token(), SCALAR | settings), expected
        )


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("variant", ["llama-tied", "mistral"])  # mistral has a sliding window of 4
def test_each_value_under_a_shared_prompt_equals_that_of_its_sample_alone(classifier, variant, kernels):
    batch = Batch.from_token_ids([11, 12, 13, 14, 15, 16], [[20, 21, 22], [30], [40, 41, 42, 43, 44]])
    engine = Engine(engine_setup(classifier(variant), **SCALAR, kernels=kernels), trainable=False)
    expected = plain.values(plain.load_classifier(classifier(variant)), batch).detach()
    assert expected.std() > 0.1
    assert_close(engine.score(batch).value, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "qwen3-tied", "gemma2", "phi"])
def test_a_language_model_gets_a_small_head_and_exports_as_a_classifier(tiny, tmp_path, variant):
    trainer, batch = trainer_of(tiny(variant), REWARD, SCALAR, ONE_RANK), given().with_score_token()
    first = trainer.engine.score(batch).value
    assert 0 < trainer.engine.parameters[SCORE].norm() < 0.25
    trainer.train(TrainRequest(step=1, lr=0.01), batch)
    trainer.export(ExportRequest(folder=tmp_path, precision="float32"))
    AutoConfig.from_pretrained(tiny(variant)).save_pretrained(tmp_path)
    model = plain.load_classifier(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    expected = plain.values(model, batch).detach() * batch.tokens.loss_mask
    assert (expected - first).abs().max() > 0.05
    for engine in (trainer.engine, Engine(engine_setup(tmp_path, **SCALAR), trainable=False)):
        assert_close(engine.score(batch).value, expected, atol=1e-4, rtol=0)


def test_a_classifier_is_refused_as_a_language_model(classifier):
    with pytest.raises(BadInput, match="is a reward model or a classifier"):
        Engine(engine_setup(classifier()), trainable=False)


@pytest.mark.parametrize("variant", ["llama", "llama-tied"])
def test_the_replaced_head_is_no_layer_to_adapt(tiny, variant):
    shape = ModelShape.of(AutoConfig.from_pretrained(tiny(variant)), scalar_head=True)
    assert all(f"{linear}.weight" in shape.shapes for linear in shape.linears)


@pytest.mark.parametrize(
    ("layout", "variant"), [("", "gemma2"), ("tensor=2", "llama"), ("pipeline=2", "qwen3-tied")]
)
def test_a_critic_with_lora_matches_peft(on, tiny, tmp_path, layout, variant):
    """The head comes from the adapter, since the base is a language model."""
    torch.manual_seed(0)
    config = LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"])
    model = get_peft_model(plain.load_classifier(tiny(variant)), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path)
    batch = with_gaps(given(5, 3))
    expected = by_verl.critic_update(model.get_base_model(), PPO, batch)
    by_our_names = {
        name.replace("modules_to_save.default.", "").removesuffix(".default.weight"): gradient
        for name, gradient in expected.gradients.items()
    }
    assert SCORE in by_our_names
    targets = [name.removesuffix(".lora_A") for name in by_our_names if name.endswith("lora_A")]
    lora = LoraSetup(
        rank=4, alpha=6, targets=targets, train_in_full=["score"], adapter=ModelSource(name=str(tmp_path))
    )
    updates = on(layout, update, tiny(variant), PPO, batch, SCALAR | {"lora": lora})
    assert_matches(updates, expected._replace(gradients=by_our_names))


@pytest.mark.parametrize(("first", "then"), [("tensor=2", "pipeline=2"), ("fsdp=2", "")])
def test_a_critics_checkpoint_resumes_under_another_layout(on, tiny, tmp_path, first, then):
    """It starts from a language model, so the new head must not depend on the layout either."""
    arguments = (tiny("qwen3-tied"), PpoSpec(epochs=2, minibatches=2), critic_batch())
    results, expected = train_critic(*arguments, [1, 2], None, None, ONE_RANK)
    assert [result.updates for result in results] == [4, 4]
    assert results[1].loss_metrics["value_clip_fraction"] > 0
    early, _ = on(first, train_critic, *arguments, [1], None, tmp_path)[0]
    for late, actual in on(then, train_critic, *arguments, [2], tmp_path, None):
        assert [each.grad_norm for each in early + late] == pytest.approx(
            [r.grad_norm for r in results], 1e-4
        )
        reference.assert_same_tensors(actual, expected, tolerance=1e-3)


@pytest.mark.parametrize("layout", ["", pytest.param("tensor=2", marks=FULL)])
def test_a_critic_in_bfloat16_stays_near_float32(on, classifier, layout):
    batch, spec = with_gaps(given(5, 3)), PpoSpec(value_clip=None)  # Rounding would move tokens past a clip.
    expected = by_verl.critic_update(plain.load_classifier(classifier()), spec, batch)
    for done in on(layout, update, classifier(), spec, batch, SCALAR | {"precision": "bfloat16"}):
        assert done.result.loss == pytest.approx(expected.loss, rel=0.02)
        reference.assert_same_tensors(done.gradients, expected.gradients, tolerance=0.1)

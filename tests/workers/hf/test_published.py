"""Quantized and multimodal checkpoints are held against transformers on the widened or whole model."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.integrations import fbgemm_fp8

from paceline.protocol.config.engines import ParallelSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import ExportRequest, TrainRequest
from paceline.workers.algorithms.losses.policy_gradient import PolicyGradientLoss
from paceline.workers.engine.engine import Engine
from paceline.workers.hf.quantization import without_scheme
from paceline.workers.hf.shape import ModelShape
from paceline.workers.hf.stored_tensors import TensorReader, file_tensors, stored_tensors
from tests.tiny import save_model
from tests.tiny_published import MULTIMODAL, QUANTIZED, load_widened, save_published, save_quantized
from tests.workers import reference
from tests.workers.batches import engine_setup, random_batch
from tests.workers.engine.test_layouts import SPEC, passes
from tests.workers.engine.test_trainer import batch_at, make_trainer

pytestmark = pytest.mark.usefixtures("one_rank")
LOSS = PolicyGradientLoss(SPEC, 0)


@pytest.fixture(scope="module", params=[*QUANTIZED, *MULTIMODAL])
def published(request, tmp_path_factory):
    return save_published(tmp_path_factory.mktemp(request.param), request.param)


def test_logprobs_and_gradients_match_on_one_rank_and_on_two(published, two_ranks):
    batch, model = random_batch(groups=3), load_widened(published)
    results = [passes(published, batch, LOSS, {"token_budget": 64}, ParallelSpec())]
    results += two_ranks.run(passes, published, batch, LOSS, {"checkpointing": "full"}, ParallelSpec(fsdp=2))
    if ModelShape.of(model.config).on_torchtitan:
        results += two_ranks.run(passes, published, batch, LOSS, {}, ParallelSpec(tensor=2))
    logprob = reference.scores(model, batch)[0].detach() * batch.tokens.loss_mask
    reference.grpo_loss(model, batch, SPEC).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    for scores, _, gradients in results:
        assert_close(scores.logprob, logprob, atol=1e-4, rtol=0)
        reference.assert_same_tensors(gradients, expected)


def test_the_export_is_unquantized_and_keeps_the_other_parts(published, tmp_path):
    trainer = make_trainer(published)
    trainer.train(TrainRequest(step=1, lr=0.01), batch_at(1))
    trainer.export(ExportRequest(folder=tmp_path, precision="float32"))
    config = without_scheme(json.loads((published / "config.json").read_text()))
    (tmp_path / "config.json").write_text(json.dumps(config))
    start = load_widened(published)
    model, problems = type(start).from_pretrained(
        tmp_path, attn_implementation="eager", output_loading_info=True
    )
    assert not any(problems.values())
    scores = trainer.engine.score(batch_at(2)).logprob
    assert_close(scores, reference.scores(model, batch_at(2))[0], atol=1e-4, rtol=0)
    assert (scores - reference.scores(start, batch_at(2))[0]).abs().mean() > 0.01
    before, after = (load_file(folder / "model.safetensors") for folder in (published, tmp_path))
    others = [name for name in before if "vision" in name or "multi_modal" in name]
    assert bool(others) == ("text_config" in config)
    assert all(torch.equal(before[name], after[name]) for name in others)
    assert not any("vision" in name for name in trainer.engine.shape.shapes)


@pytest.mark.parametrize("form", ["gemma3", "mistral3"])
def test_a_multimodal_model_of_a_listed_kind_is_packed(tmp_path, form):
    assert Engine(engine_setup(save_published(tmp_path, form)), trainable=False).why_unpacked is None


COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


@pytest.mark.parametrize(
    ("scheme", "suffix", "grid", "block"),
    [
        ({"quant_method": "fp8", "weight_block_size": [8, 8]}, "_scale_inv", (2, 3), (8, 8)),
        ({"quant_method": "fp8"}, "_scale", (), (12, 18)),
        (
            COMPRESSED | {"config_groups": {"0": {"weights": {"strategy": "channel"}}}},
            "_scale",
            (12, 1),
            (1, 18),
        ),
    ],
)
def test_any_part_of_a_matrix_that_ends_within_a_block_gets_its_own_scales(
    tmp_path, scheme, suffix, grid, block
):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(12, 18, generator=generator).to(torch.float8_e4m3fn)
    scales = torch.rand(grid, generator=generator)
    tensors = {"a.weight": values, f"a.weight{suffix}": scales, "a.input_scale": torch.ones(())}
    (stored,) = file_tensors(save_quantized(save_model(tmp_path), tensors, scheme)).values()
    expected = values.float() * torch.kron(torch.atleast_2d(scales), torch.ones(block))[:12, :18]
    for where in [(), (slice(5, 11),), (slice(9, 12), slice(7, 17))]:
        assert torch.equal(TensorReader().read(stored, where), expected[where])


def fp8_per_row(matrix):
    scales = matrix.abs().amax(1) / torch.finfo(torch.float8_e4m3fn).max
    return (matrix / scales[:, None]).to(torch.float8_e4m3fn), scales


@pytest.mark.parametrize("inputs", [8, 12])
@pytest.mark.parametrize("kind", ["gate_up_proj", "down_proj"])
def test_llama4s_experts_in_fbgemm_have_a_scale_for_each_output(tmp_path, monkeypatch, kind, inputs):
    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", fp8_per_row, raising=False)  # It needs a GPU.
    config = AutoConfig.for_model("llama4_text", hidden_size=8, intermediate_size=4, num_local_experts=3)
    model = torch.nn.ModuleDict({"experts": fbgemm_fp8.FbgemmFp8Llama4TextExperts(config)})
    stack = torch.randn(3, inputs, 8, generator=torch.Generator().manual_seed(0)) * 2 ** torch.arange(8)
    tensors = fbgemm_fp8.FbgemmFp8Quantize(None).convert({f"experts.{kind}": [stack]}, model)
    tensors = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    folder = save_quantized(save_model(tmp_path), tensors, {"quant_method": "fbgemm_fp8"})
    (stored,) = file_tensors(folder).values()
    for where in [(), (slice(1, 3), slice(2, 7), slice(3, 8))]:
        assert_close(TensorReader().read(stored, where), stack[where], rtol=1 / 16, atol=1e-3)


def test_llama4_with_linear_layers_for_each_expert_needs_them_all(tmp_path):
    tensors = load_file(save_published(tmp_path, "fp8-linear-experts") / "model.safetensors")
    config = AutoConfig.from_pretrained(tmp_path)
    kept = {name: tensor for name, tensor in tensors.items() if ".experts.2.up_proj" not in name}
    with pytest.raises(BadInput, match=r"experts\.2\.up_proj\.weight is absent"):
        stored_tensors(save_quantized(tmp_path, kept, config.quantization_config), config)


@pytest.mark.parametrize(
    ("scales", "message"),
    [({}, "has no scales"), ({"a.weight_scale_inv": torch.ones(3, 3)}, "fit no block size")],
)
def test_fp8_values_without_fitting_scales_are_refused(tmp_path, scales, message):
    tensors = {"a.weight": torch.ones(12, 18).to(torch.float8_e4m3fn)} | scales
    with pytest.raises(BadInput, match=message):
        file_tensors(save_quantized(save_model(tmp_path), tensors, {"quant_method": "fp8"}))


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "gptq"}, "gptq"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        (COMPRESSED | {"format": "pack-quantized"}, r"compressed-tensors \(pack-quantized\)"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, ".* with transforms"),
    ],
)
def test_other_schemes_are_refused_by_name(scheme, name):
    with pytest.raises(BadInput, match=f"quantized with {name};"):
        ModelShape.of(AutoConfig.for_model("llama", quantization_config=scheme))

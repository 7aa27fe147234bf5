"""Every architecture on each rollout engine. A transformers model stands in for the trainer."""

import asyncio

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, MambaConfig

from paceline.protocol.messages import ExpectedWeights
from paceline.services.plan.limits.feasibility import BEYOND_VLLM
from paceline.workers.hf.shape import ModelShape
from paceline.workers.sync.transfer import SyncError, WeightSender
from tests.tiny import PACKED_MODELS, UNLISTED_MODELS, VOCABULARY, YARN_ROPE, make_model, save_model
from tests.tiny_published import MULTIMODAL, load_widened, save_published
from tests.workers import reference
from tests.workers.rollout.rig import Rig, gap

PROMPTS = [[5, 6, 7], [8], list(range(20, 45)), [9, 10, 11]]
# vLLM's kernels for latent attention exist only at DeepSeek's own sizes.
# The other keys are as in published configs: without them, it differs from transformers.
LATENT = {
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_parameters": YARN_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1},
}
FOR_VLLM = {
    "deepseek_v3": LATENT,
    "gpt2": {"hidden_size": 128},  # Its attention takes no head of 16.
    "gpt_oss": {"intermediate_size": 128},
    "qwen2": {"use_sliding_window": False, "hidden_size": 128},  # It refuses a window on only some layers.
}
# vLLM's linear attention needs bfloat16, in which the tests of vision hold it.
IN_FLOAT32 = [architecture for architecture in PACKED_MODELS if not architecture.startswith("qwen3_5")]


class PlainRig(Rig):
    stop_ids = tuple(range(2, 100, 12))  # Many, so that samples end at different steps.

    def __init__(self, folder, load=reference.load):
        super().__init__(folder, load)
        self._shape = ModelShape.of(self.policy.config)

    def serving(self, run, engine, device, tensor=1, precision="float32"):
        # The transformers engine runs in this process, and CUDA lets none map its own memory.
        self._device = torch.device("cpu" if engine == "transformers" else device)
        return super().serving(run, engine, self._device.type, tensor, precision=precision)

    @torch.no_grad()
    def change_every_tensor(self):
        self.version += 1
        generator = torch.Generator().manual_seed(self.version)
        for tensor in self.policy.state_dict().values():
            tensor += 0.03 * torch.randn(tensor.shape, generator=generator)

    async def connect(self, update_group):
        self._probe = torch.tensor(update_group.probe_ids)
        self._sender = await asyncio.to_thread(WeightSender, update_group, self._device, 0)

    async def publish(self):
        state = self.policy.state_dict()
        weights = ((stored.name, stored.of(state[stored.tensor]).to(self._device)) for stored in self.stored)
        checksums = await asyncio.to_thread(self._sender.send, weights)
        if self._shape.tied:
            embedding = next(stored.name for stored in self.stored if stored.tensor == self._shape.embedding)
            checksums[self._shape.head] = checksums[embedding]
        with torch.no_grad():
            logprobs = self.policy(self._probe[None, :-1]).logits[0].log_softmax(1)
        probe = logprobs.gather(1, self._probe[1:, None]).flatten().tolist()
        return ExpectedWeights(version=self.version, checksums=checksums, probe_logprobs=probe)


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


def follows_changed_weights(run, rig, tolerance, over_tokens=torch.max):
    """With uneven prompts, past every window, and with samples that end while others go on."""
    rig.change_every_tensor()
    run(rig.sync())
    batches = run(rig.sample(PROMPTS, seeds=range(7), tokens=12, temperature=2))
    assert max(over_tokens(gap(batch, rig.policy, temperature=2)) for batch in batches) < tolerance
    return batches


@pytest.mark.parametrize(
    "architecture", ["mistral", "qwen2", "qwen3_moe", "qwen3_moe-mixed", *PACKED_MODELS, *UNLISTED_MODELS]
)
def test_the_transformers_sampler_matches_eager_attention(run, tiny, device, architecture):
    with PlainRig(tiny(architecture)).serving(run, "transformers", device) as rig:
        batches = follows_changed_weights(run, rig, 5e-5)
    assert not all(batch.truncated.all() for batch in batches), "no row was dropped"


@pytest.mark.parametrize("biased", [False, True])
def test_padding_does_not_reach_a_recurrent_state(run, tmp_path, device, biased):
    torch.manual_seed(0)
    config = MambaConfig(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, use_bias=biased)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with PlainRig(tmp_path).serving(run, "transformers", device) as rig:
        follows_changed_weights(run, rig, 5e-5)


def test_four_experts_fill_a_sampler_of_nans_through_several_buckets(run, tiny, device):
    with PlainRig(tiny("qwen3_moe")).serving(run, "transformers", device) as rig:
        live = rig.replica.engine.model.state_dict()
        for tensor in live.values():
            tensor.fill_(torch.nan)
        run(rig.sync())
    assert len(rig._sender.plan.sizes) > 2
    torch.testing.assert_close(live, rig.policy.state_dict(), atol=0, rtol=0, check_device=False)


@pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.full])]
)
def test_float32_tensors_of_a_bfloat16_model_are_proven_as_the_sampler_holds_them(
    run, tmp_path, device, engine
):
    """The bias stays wide and the norm is rounded. vLLM widens the router too."""
    file = save_model(tmp_path, "glm4_moe") / "model.safetensors"
    wide = ("e_score_correction_bias", "model.norm.weight")
    save_file({k: v if k.endswith(wide) else v.bfloat16() for k, v in load_file(file).items()}, file)
    with PlainRig(tmp_path).serving(run, engine, device, precision="bfloat16") as rig:
        assert sum(stored.keeps_float32 for stored in rig.stored) == 2
        rig.policy.model.layers[1].mlp.gate.e_score_correction_bias.data *= 1 + 2**-20
        run(rig.withhold("model.layers.1.mlp.gate.e_score_correction_bias"))
        with pytest.raises(SyncError, match=r"in model\.layers\.1\.mlp\.gate\.e_score_correction_bias$"):
            run(rig.sync())


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.parametrize(
    ("architecture", "tensor"),
    [(architecture, 1) for architecture in ("mistral", "qwen2", "qwen3_moe-mixed", *IN_FLOAT32)]
    + [(architecture, 2) for architecture in ("mistral", "qwen2", "phi3", "gpt_oss", "deepseek_v3")],
)
def test_vllm_matches_eager_attention(run, tmp_path, device, architecture, tensor):
    folder = save_model(tmp_path, architecture, **FOR_VLLM.get(architecture, {}))
    if (architecture, device) == ("deepseek_v3", "cuda"):  # Its kernels for latent attention take no float32.
        with PlainRig(folder).serving(run, "vllm", device, tensor, "bfloat16") as rig:
            follows_changed_weights(run, rig, 0.06, torch.mean)
        return
    with PlainRig(folder).serving(run, "vllm", device, tensor) as rig:
        follows_changed_weights(run, rig, 1e-4)


@pytest.mark.full
@pytest.mark.vllm
@pytest.mark.parametrize("architecture", BEYOND_VLLM)
def test_a_family_that_vllm_holds_in_another_form_is_refused_with_the_way_out(
    run, tmp_path, device, architecture
):
    folder = save_model(tmp_path, architecture, **FOR_VLLM.get(architecture, {}))
    with (
        pytest.raises((SyncError, RuntimeError), match=r"set `rollout\.engine: transformers`"),
        PlainRig(folder).serving(run, "vllm", device),
    ):
        pass


@pytest.mark.parametrize("form", [*MULTIMODAL, "fp8-blocks", "mxfp4"])
@pytest.mark.parametrize(
    "engine", ["transformers", pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.full])]
)
def test_a_quantized_or_multimodal_checkpoint_samples_as_its_language_model(
    run, tmp_path, device, engine, form
):
    with PlainRig(save_published(tmp_path, form), load_widened).serving(run, engine, device) as rig:
        follows_changed_weights(run, rig, 1e-4)


@pytest.mark.full
@pytest.mark.vllm
def test_vllm_follows_a_checkpoint_whose_experts_are_stacked(run, tmp_path, device):
    make_model("qwen3_moe").save_pretrained(tmp_path, save_original_format=False)
    with PlainRig(tmp_path).serving(run, "vllm", device) as rig:
        assert any(len(stored.shape) == 3 for stored in rig.stored)
        follows_changed_weights(run, rig, 1e-4)

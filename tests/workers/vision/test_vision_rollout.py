"""Both rollout engines run on images and video. A transformers model stands in for the trainer."""

import asyncio

import pytest
import torch

from paceline.protocol.batch import Batch
from paceline.protocol.messages import GroupRequest, SampleRequest
from tests.tiny_vision import VLMS
from tests.workers.rollout.test_architectures import PlainRig
from tests.workers.rollout.test_bursts import IN_BURSTS, BurstRig
from tests.workers.vision.prompts import logprobs_alone, mixed_prompts

ON_VLLM = [pytest.mark.vllm, pytest.mark.full]


class VlmRig(PlainRig):
    def __init__(self, folder):
        super().__init__(folder)
        self.banned_ids = list(self._shape.placeholders)

    @torch.no_grad()
    def favour_placeholders(self):
        """One of the two is then the likeliest token nearly everywhere."""
        head = self.policy.get_output_embeddings().weight
        for token, sign in zip(self.banned_ids, (1, -1), strict=False):
            head[token] = sign * 10 * head[50]

    @torch.no_grad()
    def change_the_vision_encoder(self):
        self.version += 1
        for name, tensor in self.policy.named_parameters():
            tensor *= 1.3 if self._shape.is_in_vision_encoder(name) else 1

    async def sample_prompts(self, group_visuals, seeds=(1, 2, 3)):
        groups = [
            GroupRequest(key=key, prompt_ids=each.ids, visuals=each.visuals, seeds=seeds)
            for key, each in enumerate(group_visuals)
        ]
        request = SampleRequest(groups=groups, max_new_tokens=5, temperature=0.8)
        finished = {key: own async for part in self.replica.sample(request) for key, own in part.items()}
        return Batch.joined([Batch.of_group(group.prompt_ids, finished[group.key]) for group in groups])


@pytest.mark.parametrize(
    ("engine", "architecture"),
    [
        *(("transformers", architecture) for architecture in VLMS),
        pytest.param("vllm", "idefics3", marks=pytest.mark.vllm),
        *(
            pytest.param("vllm", architecture, marks=ON_VLLM)
            for architecture in VLMS
            if architecture != "idefics3"
        ),
    ],
)
def test_logprobs_follow_the_trainers_after_its_vision_encoder_changes(tiny, device, engine, architecture):
    rig, group_visuals = VlmRig(tiny(architecture)), mixed_prompts(tiny(architecture))
    if (engine, architecture) == ("vllm", "qwen2_5_vl"):
        group_visuals = group_visuals[:3]  # without video
    is_exact = engine == "transformers" or not architecture.startswith(
        "qwen3_5"
    )  # Its kernels need bfloat16.
    if not is_exact and device == "cpu" and torch.cpu._is_avx512_bf16_supported():
        pytest.skip("on this processor, vLLM's CPU build computes with a repacked convolution")
    rig.favour_placeholders()

    def gap(batch):
        with torch.no_grad():
            expected = logprobs_alone(rig.policy, group_visuals, batch, rig.banned_ids, 0.8)
        return (batch.tokens.sampler_logprob - expected).abs().mean()

    precision, limit = ("float32", 1e-4) if is_exact else ("bfloat16", 0.06)
    with asyncio.Runner() as runner, rig.serving(runner.run, engine, device, precision=precision):
        before = runner.run(rig.sample_prompts(group_visuals))
        assert gap(before) < limit
        rig.change_the_vision_encoder()
        runner.run(rig.sync())
        after = runner.run(rig.sample_prompts(group_visuals))
    assert gap(after) < limit < gap(before) / 3
    assert not set(rig.banned_ids) & {*before.tokens.ids.tolist(), *after.tokens.ids.tolist()}


class BurstVlmRig(VlmRig, BurstRig):
    stop_ids = stop_strings = ()


@pytest.mark.vllm
@pytest.mark.full
@pytest.mark.parametrize("architecture", ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "idefics3"])
def test_bursts_go_on_after_pictures_and_draw_no_placeholder(tiny, device, architecture):
    rig, group_visuals = BurstVlmRig(tiny(architecture)), mixed_prompts(tiny(architecture))
    if architecture == "qwen2_5_vl":
        group_visuals = group_visuals[:3]  # without video
    rig.favour_placeholders()
    with asyncio.Runner() as runner, rig.serving(runner.run, device):
        assert rig.replica.engine.decoding == IN_BURSTS
        runner.run(rig.counts())
        batch = runner.run(rig.sample_prompts(group_visuals, seeds=(1, 2)))
        assert runner.run(rig.counts())[0]
    with torch.no_grad():
        expected = logprobs_alone(rig.policy, group_visuals, batch, rig.banned_ids, 0.8)
    assert (batch.tokens.sampler_logprob - expected).abs().max() < 3e-4

"""What the installed vLLM chooses on GPUs that a test machine lacks, where FlashInfer is installed."""

import json
import os
import pkgutil
import subprocess
import sys

import pytest

from paceline.protocol.messages import ModelSource, RolloutSetup
from paceline.services.controller.groups.actor_options import vllm_environment

ASK_VLLM = """
import json
import torch
from paceline.workers.rollout.vllm_engine.gpu_worker import hide_flashinfer

hide_flashinfer()

from vllm import envs
from vllm.device_allocator.alloc_conf import expandable_segments_enabled_from_env
from vllm.distributed.device_communicators.flashinfer_all_reduce import fi_ar_available
from vllm.utils.flashinfer import has_flashinfer
from vllm.v1.attention.backends.registry import AttentionBackendEnum

def loads(name):
    try:
        return bool(AttentionBackendEnum[name].get_class())
    except ImportError:  # vLLM's choice of a backend passes over these.
        return False

print(json.dumps({
    "found": has_flashinfer() or fi_ar_available,
    "asked for": envs.VLLM_USE_FLASHINFER_SAMPLER or envs.VLLM_ALLREDUCE_USE_FLASHINFER,
    "expandable": expandable_segments_enabled_from_env(),
    "backends": list(filter(loads, ["FLASHINFER", "FLASHINFER_MLA", "TRITON_FLASHINFER", "TRITON_ATTN"])),
}))
"""


@pytest.mark.full
@pytest.mark.vllm
def test_a_gpu_worker_takes_no_path_through_flashinfer_and_no_expandable_segments(tmp_path):
    (tmp_path / "flashinfer.py").write_text("raise SystemExit('FlashInfer was imported')")
    inherited = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "VLLM_HAS_FLASHINFER_CUBIN": "1",
    }
    environment = os.environ | inherited | vllm_environment("cuda", "bfloat16")
    printed = subprocess.check_output([sys.executable, "-c", ASK_VLLM], env=environment, text=True)
    expected = {"found": False, "asked for": False, "expandable": False, "backends": ["TRITON_ATTN"]}
    assert json.loads(printed.splitlines()[-1]) == expected


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("arguments", "is_hidden"),
    [({}, True), ({"enforce_eager": True}, True), ({"attention_backend": "FLASHINFER"}, False)],
)
def test_flashinfer_is_hidden_with_or_without_bursts_unless_the_job_names_it(
    tiny, monkeypatch, arguments, is_hidden
):
    from vllm.v1.worker.gpu_worker import Worker

    from paceline.workers.rollout.vllm_engine import gpu_worker
    from paceline.workers.rollout.vllm_engine.engine import engine_arguments

    calls, sizes = [], {"max_length": 64, "max_sequences": 1, "cache_bytes": 2**20, "stop_ids": []}
    model = ModelSource(name=str(tiny()))
    setup = RolloutSetup(
        model=model, engine="vllm", device="cuda", precision="bfloat16", vllm=arguments, **sizes
    )
    monkeypatch.setattr(gpu_worker, "hide_flashinfer", lambda: calls.append("hide"))
    monkeypatch.setattr(Worker, "__init__", lambda worker: calls.append("start"))
    pkgutil.resolve_name(engine_arguments(setup).get("worker_cls", f"{Worker.__module__}.Worker"))()
    assert calls == (["hide", "start"] if is_hidden else ["start"])

"""A base model learns to end its turn, and what it exports stops by itself."""

import json
import os
import shutil
import subprocess
import sys
from importlib.resources import files

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import resolve_paths
from paceline.services.controller.groups.actor_options import vllm_environment
from paceline.services.plan.plan import make_plan
from tests.services.data.chat.templates import source_of, tokenizer_of
from tests.services.data_files import assistant, user, write
from tests.services.jobs import records, run_job
from tests.tiny import make_model, save_model

ASKED = [user("Name a colour.")]
BY_VLLM = """
import json, sys
from vllm import LLM, SamplingParams
llm = LLM(sys.argv[1], enforce_eager=True, max_model_len=256, distributed_executor_backend="uni",
          gpu_memory_utilization=0.01, kv_cache_memory_bytes=2**26)
(reply,) = llm.chat(json.loads(sys.argv[2]), SamplingParams(temperature=0, max_tokens=32))[0].outputs
print(json.dumps([reply.text, reply.finish_reason]))
"""


def job_in(folder, **settings):
    usual = {"prompts_per_step": 1, "device": "cpu", "timeouts": {"start": 400, "call": 200}}
    return resolve_paths(JobSpec.model_validate(usual | settings), folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, warm_cluster):
    """The base has ChatML's tokens but no template, and only its EOS stops it."""
    folder, tokenizer = tmp_path_factory.mktemp("chatml"), tokenizer_of("qwen2_5_base")
    tokenizer.chat_template = None
    ends = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
    for part in (make_model("llama", vocab_size=len(tokenizer), **ends), tokenizer):
        part.save_pretrained(folder / "base")
    (folder / "chatml.jinja").write_text(source_of("qwen2_5_base"))
    write(folder / "chat.jsonl", [{"messages": [*ASKED, assistant("Teal.")]}])
    write(folder / "ask.jsonl", [{"question": "Name a colour.", "answer": "Teal."}])
    sft = {"algorithm": "sft", "steps": 60, "optimizer": {"lr": 5e-3}, "chat_template": "chatml.jinja"}
    run_job(job_in(folder, name="sft", model="./base", data={"train": "chat.jsonl"}, **sft))
    grpo = {"model": "./runs/sft/model", "data": {"train": "ask.jsonl"}, "reward": "exact", "steps": 1}
    rollout = {"max_new_tokens": 16, "temperature": 0.3}
    run_job(job_in(folder, name="grpo", rollout=rollout, **grpo))
    run_job(job_in(folder, name="stopped", rollout=rollout | {"stop": "ea"}, **grpo))
    return folder / "runs"


def outcomes(run):
    return {(each["completion"], each["truncated"], each["reward"]) for each in records(run, "samples")}


def test_samples_end_with_the_turn_or_at_a_stop_string(runs):
    assert outcomes(runs / "grpo") == {("Teal.", False, 1.0)}
    assert outcomes(runs / "stopped") == {("Tea", False, 0.0)}


def test_the_export_stops_by_itself_in_transformers(runs):
    tokenizer, model = (
        kind.from_pretrained(runs / "grpo/model") for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    asked = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    said = model.generate(**asked, max_new_tokens=32)[0, asked["input_ids"].shape[1] :]
    assert tokenizer.decode(said) == "Teal.<|im_end|>"


@pytest.mark.vllm
def test_the_export_stops_by_itself_in_vllm(runs, device):
    loopback = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    output = subprocess.check_output(
        [sys.executable, "-c", BY_VLLM, runs / "grpo/model", json.dumps(ASKED)],
        env=os.environ | vllm_environment(device, "float32") | loopback,
        text=True,
    )
    assert json.dumps(["Teal.", "stop"]) in output.splitlines()


def test_a_mistral_folder_with_tekken_json_keeps_its_template_and_tokenizer(tmp_path):
    save_model(model := tmp_path / "model", "mistral")
    shutil.copyfile(files("mistral_common") / "data" / "tekken_240911.json", model / "tekken.json")
    write(tmp_path / "chat.jsonl", [{"messages": [*ASKED, assistant("Teal.")]}])
    plan = make_plan(job_in(tmp_path, model="./model", data={"train": "chat.jsonl"}, algorithm="sft"))
    plan.model.tokenizer.save_pretrained(tmp_path / "export")
    exported = AutoTokenizer.from_pretrained(tmp_path / "export")
    asked = exported.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    assert asked == plan.train.prompts[0].ids.tolist()

"""A random model ends every turn with a tool call, so each contender plays episodes of the same length."""

import json
import math
from importlib.resources import files
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.workloads import CONFIG, DEVICE, EOS, GROUP_SIZE, SCRATCH, Workload

TURNS, STEPS = 8, 3  # The first step is a warm-up.
# `median` is the mean length of a turn here, and `cap` holds all turns and observations.
WORKLOAD, CACHE_GIB = Workload("agents", 32, 128, 64, 2048), 40
if DEVICE == "cpu":
    WORKLOAD, CACHE_GIB, STEPS = Workload("agents-miniature", 1, 8, 8, 1024), 1, 2
FOLDER = SCRATCH / WORKLOAD.name
START, REPLY, CALL = 2, 3, 4  # They open a turn, open the model's turn, and spell a whole tool call.
_WORDS = {
    EOS: "<|im_end|>",
    START: "<|im_start|>",
    REPLY: "<|im_start|>assistant\n",  # TRL finds the last reply by this text, and would repeat older calls.
    CALL: '<tool_call>{"name":"look","arguments":{}}</tool_call>',
}


def write_job(*, with_agent, turns=TURNS):
    """Returns the job's file. Without an agent, Paceline's own loop calls the tool."""
    _prepare()
    code = Path(__file__).with_name("agent.py")
    player = (
        {"agent": f"{code}:play", "options": {"turns": turns}} if with_agent else {"tools": f"{code}:look"}
    )
    limits = {"max_turns": turns, "max_new_tokens": WORKLOAD.cap * turns // TURNS, "cache_gib": CACHE_GIB}
    job = {
        "model": "./model",
        "data": {"train": "prompts.jsonl"},
        "reward": f"{code.parents[1] / 'rewards.py'}:parity",
        "algorithm": {"group_size": GROUP_SIZE},
        "steps": STEPS,
        "prompts_per_step": WORKLOAD.prompts,
        "rollout": {"engine": "vllm"} | limits | player,
    }
    (FOLDER / "job.json").write_text(json.dumps(job))
    return FOLDER / "job.json"


def _prepare():
    if (FOLDER / "prompts.jsonl").exists():
        return
    _calling_model().save_pretrained(FOLDER / "model")
    _chat_tokenizer().save_pretrained(FOLDER / "model")
    texts = (" ".join(f"w{token}" for token in ids) for ids in WORKLOAD.prompt_ids(STEPS * WORKLOAD.prompts))
    (FOLDER / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))


@torch.no_grad()
def _calling_model():
    """Channel 0 acts as a bias on the call, as on EOS in `workloads`. Channel 1 makes EOS follow it."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    decoder, table = model.model, model.lm_head.weight
    for layer in decoder.layers:
        layer.self_attn.o_proj.weight[:2] = layer.mlp.down_proj.weight[:2] = 0
    table.normal_()
    table[:, 0], table[:, 1], table[[EOS, CALL], 2:] = 8, 0, 0
    decoder.norm.weight.fill_(2**-7)
    ids = torch.randint(CALL + 1, CONFIG.vocab_size, (1, 2 * WORKLOAD.prompt_tokens), device=DEVICE)
    hidden = decoder(ids).last_hidden_state[0, WORKLOAD.prompt_tokens :]
    others = (hidden @ table[CALL + 1 :].T).float().logsumexp(1).mean()
    table[CALL, 0] = (others - math.log(WORKLOAD.median - 2)) / hidden[:, 0].float().mean()
    table[[EOS, START], 0] = -512
    table[CALL, 1], table[EOS, 1] = 2048, 4096
    return model


def _chat_tokenizer():
    """It has Qwen2.5's template, whose calls TRL reads too."""
    words = {_WORDS.get(token, f"w{token}"): token for token in range(CONFIG.vocab_size)}
    core = Tokenizer(models.WordLevel(words, unk_token="w1"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([_WORDS[EOS], _WORDS[START], _WORDS[REPLY]])
    template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_WORDS[EOS], pad_token=_WORDS[EOS], chat_template=template
    )

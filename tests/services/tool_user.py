"""A tiny model that can look a letter up, but mostly guesses instead. It has never seen a true entry."""

import json
import random
import string

import torch

from tests.services.jobs import tiny_job
from tests.tiny import make_model, make_tokenizer

# Like Qwen3's, it drops the reasoning of all but the last turn.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for turn in messages %}{{ turn.role[0] }}:"
    "{{ turn.content if loop.last else turn.content.split('</think>')[-1] }}"
    "{% for call in turn.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
CALL = '<think>?</think><tool_call>{"name": "find", "arguments": {"key": "KEY"}}</tool_call>'
PIECES = ["<think>?</think>", '<tool_call>{"name": "find", "arguments": {"key": "', '"}}</tool_call>']
KEYS = string.ascii_lowercase
CODE = """
def find(key: str) -> int:
    return ord(key) * 7 % 10

class Strict:
    def reset(self, answer):
        self.answer = answer

    def step(self, reply):
        return ("!", 1, True) if reply == self.answer else ("no", -0.25, False)
"""


def save_tool_user(folder):
    tokenizer, draw = make_tokenizer(), random.Random(0)
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(PIECES)
    model = make_model("llama", vocab_size=len(tokenizer))

    def dialogue():
        key, digit = draw.choice(KEYS), draw.choice(string.digits)
        lookup = f"{CALL.replace('KEY', key)}</s>t:{digit}</s>a:" * (draw.random() < 0.3)
        return f"find;u:{key}</s>a:{lookup}{'' if lookup else 'I guess '}{digit}</s>"

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(300):
        inputs = tokenizer([dialogue() for _ in range(32)], padding=True, return_tensors="pt")
        labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
        model(inputs["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def lookup_job(folder, model, rollout=None, **settings):
    """Its held-out keys are not trained on, so only the tool can answer them."""
    (folder / "world.py").write_text(CODE)
    for name, keys in (("known", KEYS[:16]), ("unknown", KEYS[16:])):
        rows = ({"prompt": key, "answer": ord(key) * 7 % 10, "vowel": key in "aeiou"} for key in keys)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    defaults = {
        "data": {"train": "known.jsonl", "eval": "unknown.jsonl"},
        "reward": "numeric",
        "algorithm": {"group_size": 8},
        "rollout": {"tools": "world.py:find", "max_new_tokens": 40, "max_turns": 3} | (rollout or {}),
        "prompts_per_step": 4,
        "optimizer": {"lr": 3e-4},
    }
    return tiny_job(folder, model, **defaults | settings)

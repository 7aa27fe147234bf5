"""Tiny jobs, and what they leave in their run folders."""

import json
import random
import string

import pytest
import ray
import torch
import torch.distributed.checkpoint as dcp

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import resolve_paths
from paceline.protocol.messages import Command
from paceline.services.controller.job import run_plan
from paceline.services.plan.plan import make_plan
from paceline.services.run.logger import Observer
from paceline.workers.actors.inbox_actor import NAMESPACE, inbox_name

# vLLM takes a minute to start on a CPU, and test_job_on_vllm.py has a whole job on it.
SAMPLERS = [
    "transformers",
    pytest.param("vllm", marks=[pytest.mark.vllm, pytest.mark.vllm_cpu, pytest.mark.full]),
]
REWARDS = """
def letters(completion):
    return sum(character.islower() for character in completion) / 6

calls = 0

def failing_last_evaluation(completion, prompt):
    global calls
    calls += 1
    if calls > 4 and prompt.startswith("row 10") and len(prompt) == 8:
        raise OSError("the grader is down")
    return letters(completion)

def abstaining(completion):
    return None

def broken(completion):
    raise KeyError("no such grader")
"""


def tiny_job(folder, model, rows=12, **settings):
    """Its reward is the share of lower-case letters."""
    (folder / "rewards.py").write_text(REWARDS)
    for name, numbers in (("train", range(rows)), ("test", range(100, 104))):
        lines = (json.dumps({"prompt": f"row {number}:"}) + "\n" for number in numbers)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    defaults = {
        "model": str(model),
        "data": {"train": "train.jsonl", "eval": "test.jsonl"},
        "reward": "rewards.py:letters",
        "algorithm": {"group_size": 4},
        "steps": 4,
        "prompts_per_step": 2,
        "optimizer": {"lr": 3e-3},
        "rollout": {"max_new_tokens": 6},
        "device": "cpu",
        "timeouts": {"start": 400, "call": 200},
        "output": "run",
    }
    for key, value in settings.items():
        defaults[key] = defaults.get(key, {}) | value if isinstance(value, dict) else value
    return resolve_paths(JobSpec.model_validate(defaults), folder)


def offline_job(folder, model, algorithm, **settings):
    """Its rows serve every offline algorithm: lower-case answers are wanted, and upper-case ones are not."""
    draw = random.Random(0)

    def row(number):
        good, bad = (
            "".join(draw.choices(letters, k=draw.randint(2, 6)))
            for letters in (string.ascii_lowercase, string.ascii_uppercase)
        )
        answers = {"chosen": good, "rejected": bad, "completion": bad if number % 2 else good}
        return json.dumps({"prompt": f"row {number}:", **answers, "label": not number % 2}) + "\n"

    for name, numbers in (("train", range(200)), ("test", range(200, 270))):
        (folder / f"{name}-answers.jsonl").write_text("".join(map(row, numbers)))
    defaults = {
        "model": str(model),
        "data": {"train": "train-answers.jsonl", "eval": "test-answers.jsonl"},
        "algorithm": algorithm,
        "steps": 25,
        "prompts_per_step": 16,
        "optimizer": {"lr": 3e-3},
        "device": "cpu",
        "timeouts": {"start": 400, "call": 200},
        "output": "run",
    }
    return resolve_paths(JobSpec.model_validate(defaults | settings), folder)


class AtStep(Observer):
    def __init__(self, actions):
        self._actions = actions

    def on_status(self, status):
        self._id = status.id

    def on_metrics(self, metrics):
        if action := self._actions.get(metrics.step):
            action(self._id)


def run_job(job, actions=None):
    """`actions` maps a step to a function of the job's id, which is called as that step ends."""
    return run_plan(make_plan(job), AtStep(actions or {}))


def records(run, name):
    return [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]


def trainer_state(checkpoint, role="trainer"):
    stored = dcp.FileSystemReader(checkpoint / role).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in stored.items()}
    dcp.load(state, checkpoint_id=checkpoint / role, no_dist=True)
    return state


def inbox(job_id):
    return ray.get_actor(inbox_name(job_id), namespace=NAMESPACE)


def send(kind):
    return lambda job_id: ray.get(inbox(job_id).send.remote(Command(kind=kind)))


def live_actors():
    return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]

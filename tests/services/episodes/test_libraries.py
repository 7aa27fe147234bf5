"""Code that was written for other libraries trains unchanged. Those with pins get a virtual environment."""

import json
import os
import socket
import subprocess
import sys
from difflib import SequenceMatcher
from pathlib import Path

import pytest

from tests.services.jobs import records, run_job
from tests.services.tool_user import lookup_job

pytestmark = pytest.mark.usefixtures("warm_cluster")
UV = Path(sys.executable).with_name("uv")
EXAMPLES = Path(__file__).parents[3] / "examples"
# Without bytecode, each episode would compile its libraries again.
CLEAN = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")}
CLEAN["GRADIO_ANALYTICS_ENABLED"] = "False"
TRL = '''
class Lookup:
    def reset(self, **kwargs):
        self.key, self.lookups = kwargs["prompt"], 0

    def find(self, key: str) -> int:
        """Looks a key up.

        Args:
            key: A letter.
        """
        self.lookups += 1
        return ord(self.key) * 7 % 10

    def get_reward(self):
        return float(self.lookups > 0)

def lookups(environments, **kwargs):
    return [environment.lookups / 4 for environment in environments]
'''
PYDANTIC_AI = """
import json, os, sys
from pydantic_ai import Agent

agent, keys = Agent(f"openai-chat:{os.environ['OPENAI_MODEL']}"), []

@agent.tool_plain
def find(key: str) -> int:
    keys.append(key)
    return sum(map(ord, key)) * 7 % 10

agent.run_sync(json.load(sys.stdin)["prompt"])
print(json.dumps({"score": len(keys)}))
"""


def interpreter_with(requirements, folder, script):
    subprocess.run([UV, "venv", "-q", "--python", sys.executable, venv := folder / "venv"], check=True)
    install = [UV, "pip", "install", "-q", "--python", venv, *requirements.split()]
    subprocess.run(install, check=True, cwd=folder)
    subprocess.run([venv / "bin/python", *script], check=True, env=CLEAN, stdout=subprocess.DEVNULL)
    return str(venv / "bin/python")


def trained(folder, model, rollout, **settings):
    """Returns the samples of one step, which must have given a gradient from the very tokens sampled."""
    small = {"steps": 1, "prompts_per_step": 1, "algorithm": {"group_size": 4}, "reward": []}
    data = {"train": "known.jsonl", "eval": []} | settings.pop("data", {})
    run_job(lookup_job(folder, model, {"tools": []} | rollout, data=data, **small | settings))
    (step,), samples = records(folder / "run", "metrics"), records(folder / "run", "samples")
    assert [sample.get("error") for sample in samples] == [None] * len(samples)
    assert step["grad_norm"] > 0
    assert step["logprob_gap"] < 1e-4
    return samples


def said(sample, role):
    return [turn["content"] for turn in sample["turns"] if turn["role"] == role]


def test_a_class_for_trl_trains_with_its_own_reward_and_one_that_reads_its_state(tmp_path, tool_user):
    (tmp_path / "lookup.py").write_text(TRL)
    settings = {"reward": "lookup.py:lookups", "algorithm": {"group_size": 16}}
    samples = trained(tmp_path, tool_user, {"environment": "lookup.py:Lookup"}, **settings)
    for sample in samples:
        found = [text for text in said(sample, "tool") if text == sample["answer"]]
        assert sample["rewards"] == {"environment": bool(found), "lookups": len(found) / 4}
    assert records(tmp_path / "run", "metrics")[0]["tool_calls"] > 0


@pytest.mark.full
def test_an_agent_on_pydantic_ai_trains(tmp_path, tool_user):
    (tmp_path / "agent.py").write_text(PYDANTIC_AI)
    imports = ["-c", "import pydantic_ai.models.openai, openai.resources"]
    python = interpreter_with("pydantic-ai-slim[openai]==2.85.0", tmp_path, imports)
    rollout = {"agent": {"command": [python, "./agent.py"]}, "max_new_tokens": 80, "max_turns": 8}
    for sample in trained(tmp_path, tool_user, rollout, algorithm={"group_size": 8}):
        assert sample["reward"] == len(said(sample, "tool"))


@pytest.mark.full
@pytest.mark.parametrize("route", [[], ["--token-ids"]], ids=["chat", "token_ids"])
def test_a_verifiers_environment_trains(tmp_path, tool_user, route):
    script = [str(EXAMPLES / "verifiers" / name) for name in ("play.py", "env.toml")]
    python = interpreter_with("verifiers==0.4.0 renderers==0.1.12", tmp_path, [*script, "--rows", "1"])
    # verifiers runs its harness with uv, and would download one if it found none.
    command = [
        "env",
        "-u",
        "PYTHONDONTWRITEBYTECODE",
        f"PATH={UV.parent}:{os.defpath}",
        python,
        *script,
        *route,
    ]
    rollout = {
        "agent": {"command": command},
        "max_new_tokens": 120,
        "max_turn_tokens": 12,
        "temperature": 1.5,
    }
    data = {"train": str(EXAMPLES / "verifiers/tasks.jsonl")}
    for sample in trained(tmp_path, tool_user, rollout, data=data):
        code, last = sample["prompt"].removeprefix("Remember: "), sample["completion"]
        assert sample["reward"] == pytest.approx(SequenceMatcher(None, last.strip(), code).ratio())


@pytest.mark.full
def test_an_openenv_environment_trains(tmp_path, tool_user):
    script = str(EXAMPLES / "openenv/play.py")
    python = interpreter_with("openenv==0.10.0", tmp_path, [script, "--help"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        serve = [python, "-m", "uvicorn", "server:app", "--fd", str(descriptor)]
        server = subprocess.Popen(serve, cwd=EXAMPLES / "openenv", env=CLEAN, pass_fds=[descriptor])
    command = [python, script, url, "--turns", "3"]
    try:
        rollout = {"agent": {"command": command}, "max_new_tokens": 220, "max_turn_tokens": 12}
        samples = trained(tmp_path, tool_user, rollout)
    finally:
        server.kill()
        server.wait()
    for sample in samples:
        hints = [json.loads(text)["hint"] for text in said(sample, "user") if text.startswith("{")]
        earlier = sum(hint != "no digit" for hint in hints) / 10
        assert round(sample["reward"] - earlier, 6) in (0, 0.1, 1)  # The last hint is never sent.

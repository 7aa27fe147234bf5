"""Whole jobs whose rewards fail, flood their log, or have nothing to score."""

import json
import os
import string
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.protocol.config.job_file import dump_job
from paceline.protocol.errors import JobFailed
from paceline.services.run.checkpoints import saved_steps
from paceline.services.run.folder import RunFolder
from paceline.workers.actors.capped_log import MAX_LOG_BYTES
from tests.services.commands import paceline as in_process  # noqa: F401
from tests.services.jobs import records, run_job, tiny_job
from tests.tiny import CHARACTERS, EOS, SPECIAL, make_model, make_tokenizer
from tests.warm_python import hook_variables

RIGHT, ENDLESS = string.ascii_lowercase, string.digits
GRADERS = f"""
import os, sys

def plain(completion):
    return bool(completion) and completion in {RIGHT!r}

def looping(completion):
    while completion and completion in {ENDLESS!r}:
        pass
    return plain(completion)

def raising(completion, prompt):
    if int(prompt[4:-1]) >= 104:
        raise KeyError(f"{{prompt}} {{os.environ['GRADER_KEY']}}")
    return 1

def flooding(completion, prompt):
    print("the key is", os.environ["GRADER_KEY"])
    for _ in range(8):
        sys.stdout.write("x" * 2**20)
    return raising(completion, prompt)

class Game:
    def reset(self):
        pass

    def step(self, reply):
        if reply in ("0", "1", "2"):
            os._exit(3)
        if reply and reply in {ENDLESS!r}:
            raise ValueError("no such move")
        return "", 1 if plain(reply) else -1, True
"""
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ONE_TOKEN = {"max_new_tokens": 1}


def job_in(folder, model, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "graders.py").write_text(GRADERS)
    return tiny_job(folder, model, **settings)


def shares(model):
    """The chance of a right first token, of one that the grader loops on, and of another wrong one."""
    prompts = [f"row {number}:" for number in range(10)]
    inputs = AutoTokenizer.from_pretrained(model)(prompts, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        chances = AutoModelForCausalLM.from_pretrained(model)(inputs).logits[:, -1].softmax(-1).mean(0)
    right, endless = (
        chances[[len(SPECIAL) + CHARACTERS.index(c) for c in kind]].sum() for kind in (RIGHT, ENDLESS)
    )
    return torch.stack([right, endless, 1 - right - endless])


@pytest.mark.usefixtures("warm_cluster")
def test_wrong_answers_on_which_the_grader_times_out_fall_as_fast_as_other_wrong_ones(tmp_path, tiny):
    settings = {"steps": 12, "algorithm": {"group_size": 16}, "rollout": ONE_TOKEN, "deterministic": True}
    settings |= {"data": {"eval": []}, "optimizer": {"lr": 1e-2}}
    for grader, scoring in (("looping", {"seconds": 1}), ("plain", {})):
        run_job(job_in(tmp_path / grader, tiny(), reward=f"graders.py:{grader}", scoring=scoring, **settings))
    run, twin = tmp_path / "looping/run", tmp_path / "plain/run"
    timed_out = [sample for sample in records(run, "samples") if sample["error"]]
    assert len(timed_out) == sum(step["failed"] for step in records(run, "metrics")) >= 5
    assert all("timed out" in s["error"] and s["reward"] == 0 and s["advantage"] < 0 for s in timed_out)
    growth = shares(run / "model") / shares(tiny())
    print(f"{len(timed_out)} timeouts; growth of right, endless and other wrong answers: {growth}")
    assert torch.equal(shares(run / "model"), shares(twin / "model"))  # as if it had called them wrong
    assert max(growth[1:]) < 0.5 < 1 < growth[0]


@pytest.mark.usefixtures("warm_cluster")
def test_without_groups_an_episode_that_breaks_its_environment_gets_the_steps_lowest_reward(tmp_path, tiny):
    (tmp_path / "turns.jinja").write_text(TEMPLATE)
    rollout = ONE_TOKEN | {"environment": "graders.py:Game"}
    algorithm = {"name": "reinforce_pp", "group_size": 1}
    run_job(
        job_in(
            tmp_path,
            tiny(),
            rows=64,
            reward=[],
            chat_template="turns.jinja",
            rollout=rollout,
            algorithm=algorithm,
            steps=1,
            prompts_per_step=64,
        )
    )
    samples = records(tmp_path / "run", "samples")
    broken = {(sample["reward"], sample["advantage"]) for sample in samples if sample["error"]}
    wrong = {(s["reward"], s["advantage"]) for s in samples if s["rewards"]["environment"] == -1}
    assert (len(broken), broken) == (1, wrong)
    assert any("exit status 3" in (sample["error"] or "") for sample in samples)
    assert "recovering" not in [event["kind"] for event in records(tmp_path / "run", "events")]
    assert (tmp_path / "run/logs/reward-errors.log").read_text().count("Traceback") == 1


@pytest.mark.usefixtures("warm_cluster")
def test_a_first_step_of_mostly_empty_completions_stops_the_job(tmp_path):
    model = make_model("llama-tied", tie_word_embeddings=False)
    with torch.no_grad():  # One feature is large at every position, and only the stop token reads it.
        model.model.embed_tokens.weight[:, 0] = 100
        model.model.norm.weight[0] = 1
        model.lm_head.weight[EOS, 0] = 10
    for part in (model, make_tokenizer()):
        part.save_pretrained(tmp_path / "silent")
    with pytest.raises(JobFailed, match=r"8 of the first step's 8 completions are empty.*data\.chat: true"):
        run_job(tiny_job(tmp_path, tmp_path / "silent"))


@pytest.mark.usefixtures("warm_cluster")
def test_endless_skipped_updates_fail_the_job_and_keep_what_it_has(tmp_path, tiny, in_process):  # noqa: F811
    job = tiny_job(tmp_path, tiny(), reward="rewards.py:abstaining", steps=1000, data={"eval": []})
    (tmp_path / "job.yaml").write_text(dump_job(job))
    status, said = in_process("run", tmp_path / "job.yaml")
    assert status == 1
    assert "20 steps in a row have skipped their update: no reward gave" in said
    assert saved_steps(RunFolder.of(job)) == [20]


@pytest.fixture
def paceline(tmp_path, tiny, warm_executable):
    """Starts the command on a job whose reward is 1 on 4 of 20 held-out rows, and raises on the others."""
    job = job_in(tmp_path, tiny(), reward="graders.py:flooding", steps=1)
    (tmp_path / "job.yaml").write_text(dump_job(job))
    rows = (json.dumps({"prompt": f"row {number}:"}) + "\n" for number in range(100, 120))
    (tmp_path / "test.jsonl").write_text("".join(rows))
    variables = os.environ | hook_variables(warm_executable) | {"GRADER_KEY": "mock-key-1234"}
    variables.pop("RAY_ADDRESS", None)

    def start(command, *arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "paceline", command, "job.yaml", *arguments],
            cwd=tmp_path,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


def test_the_command_reports_all_held_out_rows_and_caps_what_a_reward_prints(paceline, tmp_path):
    process, run = paceline("run"), tmp_path / "run"
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert "held-out reward at step 1: 0.200 (20 prompts, 16 failed)" in output
    assert "0.200" in (run / "model/README.md").read_text()
    printed, errors = ((run / f"logs/{name}.log").read_text() for name in ("reward-0", "reward-errors"))
    assert MAX_LOG_BYTES < len(printed) < MAX_LOG_BYTES + 100  # of 384 MiB
    assert printed.endswith("the rest is dropped.]\n")
    assert errors.count("Traceback") == 1
    assert ("the key is *************" in printed, "mock-key" in printed + errors + output) == (True, False)


@pytest.mark.full
def test_an_evaluation_that_fails_leaves_another_of_the_same_job_alone(paceline, tmp_path):
    (tmp_path / "waiting.py").write_text(
        "import pathlib, time, graders\n"
        "HERE = pathlib.Path(__file__).parent\n"
        "def wait_for(name):\n"
        "    while not (HERE / name).exists(): time.sleep(0.1)\n"
        "def sound(completion, prompt):\n"
        "    (HERE / 'scoring').touch(); wait_for('go')\n"
        "    return graders.raising(completion, prompt)\n"
        "def broken(completion):\n"
        "    wait_for('scoring'); raise KeyError\n"
    )
    sound, broken = (
        paceline("eval", f"reward=waiting.py:{name}", "scoring.seconds=150", "--json")
        for name in ("sound", "broken")
    )
    failure = broken.communicate()[0]
    (tmp_path / "go").touch()
    output = sound.communicate()[0]
    assert (broken.returncode, sound.returncode) == (1, 0), failure + output
    assert "all 20 samples failed to score" in failure
    figures = json.loads(output.splitlines()[-1])
    assert (figures["accuracy"], figures["reward_mean"], figures["failed"]) == (0.2, 0.2, 16)
    assert len(list(tmp_path.glob("run/logs/eval/*/reward-0.log"))) == 2

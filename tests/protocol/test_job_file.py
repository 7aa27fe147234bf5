import codecs
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import MAX_CHARACTERS, MAX_VALUES, dump_job, load_job
from paceline.protocol.errors import BadInput

ROOT = Path(__file__).parents[2]
SHIPPED = [ROOT / "services/cli/quickstart.yaml", *sorted(ROOT.glob("examples/**/*.yaml"))]
MINIMAL = "model: org/model\ndata: {train: train.jsonl}\nreward: numeric\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides, name="job.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_job(tmp_path / name, overrides)

    return load


def test_model_data_and_reward_are_enough(load, tmp_path):
    job = load(name="my run (2).yaml")
    assert (job.name, job.model, job.algorithm.name) == ("my-run-2-", "org/model", "grpo")
    assert job.output == str(tmp_path / "runs" / job.name)


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ([], 1e-6),
        (["lora={}", "optimizer.schedule=cosine"], 1e-5),
        (["algorithm=dpo", "reward=[]"], 1e-6),
        (["algorithm=sft", "reward=[]"], 1e-5),
        (["algorithm=sft", "reward=[]", "lora={}"], 1e-4),
        (["algorithm=sft", "reward=[]", "lora={}", "optimizer.lr=1e-6"], 1e-6),
    ],
)
def test_the_default_rate_follows_what_is_trained(load, overrides, rate):
    job = load(MINIMAL, *overrides)
    assert job.optimizer.lr == load(dump_job(job)).optimizer.lr == rate


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        (["lora={}"], 1e-5),
        (["critic.lora={}"], 1e-4),
        (["critic.lora={}", "critic.optimizer.schedule=cosine"], 1e-4),
        (["critic.lora={}", "critic.optimizer.lr=1e-5"], 1e-5),
    ],
)
def test_the_critics_default_rate_follows_its_own_lora(load, overrides, rate):
    job = load(MINIMAL, "algorithm=ppo", *overrides)
    assert job.critic.optimizer.lr == load(dump_job(job)).critic.optimizer.lr == rate


def test_every_missing_key_is_named(load):
    with pytest.raises(BadInput, match=r"(?s)model: this key is required.*data: .*reward: "):
        load("steps: 3")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("stepz: 3", "unknown key 'stepz'; did you mean 'steps'?"),
        ("num_train_epochs: 3", "did you mean 'data.epochs'?"),
        ("epochs: 3", "did you mean 'data.epochs'?"),
        ("lora: {r: 8}", "did you mean 'lora.rank'?"),
        ("algorithm: {beta: 0.04}", "the weight of the KL term is 'kl_coef'"),
        ("rollout: {tools: t.py:f, max_observation_tokens: 600}", "unless it is below max_new_tokens"),
        ("Steps: 3", "did you mean 'steps'?"),
        (
            "rollout: {max_new_token: 3}",
            "rollout: unknown key 'max_new_token'; did you mean 'max_new_tokens'?",
        ),
        ("trainer: {parallel: {fdsp: 2}}", "did you mean 'fsdp'?"),
        ("sync: {zzz: 1}", "known: bucket_mib, transport"),
        ("rollout: {top_k: 1025}", "1024"),
        ("rollout: {min_p: 0.1}", "'min_p' is not allowed"),
        ("steps: 0", "steps: input should be greater than or equal to 1"),
        ("steps: 2.5", "steps: input should be a valid integer"),
        ("steps: true", "steps: input should be a valid integer"),
        ("optimizer: {lr: nan}", "optimizer.lr: input should be a finite number"),
        ("optimizer: 1e-5", "optimizer: expected keys and values, not '1e-5'"),
        ("optimizer:", "optimizer: this key has no value"),
        ("name: ../up", "name: use up to 100 letters"),
        ('output: "a\\0b"', "output: use text without NUL"),
        ("algorithm: {name: pppo}", "unknown algorithm 'pppo'; did you mean 'ppo'?"),
        ("trainer: {parallel: {fsdp: 3, expert: 2}}", "expert: 2 must divide"),
        ("recovery: {restarts: 0, backoff_seconds: 9}", "recovery.restarts is 0"),
        ("eval: {every: 5}", "data.eval names no held-out rows"),
        ("reference: {token_budget: 64}", "no reference runs"),
        ("steps: 1\nsteps: 2", "line 5: 'steps' is given twice"),
        ("output: !ENV OUT", "line 4: tags such as !ENV are not read"),
        ("output: !!python/name:os.getcwd x", "are not read"),
        ('output: "\\ud83d"', "half of a character"),
        ("optimizer:\n\tlr: 1", "use spaces, not tabs"),
        ("steps:\N{NO-BREAK SPACE}3\nseed: 1", "replace the no-break space"),
        ("```", "remove the Markdown fence"),
        ("output: *.jsonl", "starts with * in quotes"),
        ("---\nsteps: 3", "expected a single document"),
        ("seed: \x01", "not valid YAML"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(load, extra, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        load(MINIMAL + extra)


@pytest.mark.parametrize("text", ["", "# a comment", "- a list", "words"])
def test_a_file_without_keys_is_refused(load, text):
    with pytest.raises(BadInput, match="a job file holds keys and values"):
        load(text)


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(BadInput, match="cannot read the job file"):
            load_job(path)


def test_the_spec_does_not_read_true_as_one():
    with pytest.raises(ValidationError, match="'steps' cannot be true or false"):
        JobSpec.model_validate({"model": "m", "data": {"train": "t"}, "reward": "exact", "steps": True})


def test_the_spec_gives_values_their_types_and_yaml_guesses_nothing(load):
    job = load(MINIMAL + "name: no\nsteps: 010\noptimizer: {lr: 1e-5}\ndeterministic: yes")
    assert (job.name, job.steps, job.optimizer.lr, job.deterministic) == ("no", 10, 1e-5, True)


def test_merge_keys_inherit_and_the_first_parent_wins(load):
    job = load(
        MINIMAL + "algorithm: {kl_coef: 1}\ntrainer: &base {token_budget: 64, compile: false}\n"
        "reference: {<<: [*base, {token_budget: 8, kernels: torch}], compile: true}"
    )
    assert (job.reference.token_budget, job.reference.kernels, job.reference.compile) == (64, "torch", True)


def test_an_override_of_null_removes_a_list_or_a_section(load):
    fuller = MINIMAL + "show_columns: [level]\nrollout: {temperature: 0.5}"
    job = load(fuller, "data.eval=b.jsonl", "data.eval=null", "show_columns=null", "rollout=null")
    assert job == load(MINIMAL)
    with pytest.raises(BadInput, match="model: this key is required"):
        load(MINIMAL, "model=null")


def test_overrides_replace_add_and_unset_values_in_order(load):
    job = load(
        MINIMAL + "steps: 5\noptimizer: {lr: 1, eps: 0.5}",
        *("steps=6", "steps=7", "optimizer.lr=1e-5", "optimizer.max_grad_norm=null"),
        *("optimizer.betas=[0.5, 0.6]", "trainer.parallel.fsdp=2", "data.train=*.jsonl", "output=lr=1"),
    )
    optimizer = job.optimizer
    assert (optimizer.lr, optimizer.eps, optimizer.max_grad_norm, optimizer.betas) == (
        1e-5,
        0.5,
        None,
        (0.5, 0.6),
    )
    assert (job.steps, job.trainer.parallel.fsdp) == (7, 2)
    assert (Path(job.data.train[0]).name, Path(job.output).name) == ("*.jsonl", "lr=1")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "write key=value"),
        ("=3", "write key=value"),
        ("model.size=3", "'model' has no keys of its own"),
        ("optimiser.lr=1", "did you mean 'optimizer'"),
        ("steps=[1", "override 'steps', line 1: not valid YAML"),
    ],
)
def test_a_bad_override_is_refused(load, override, message):
    with pytest.raises(BadInput, match=message):
        load(MINIMAL, override)


def test_paths_are_relative_to_the_job_file(tmp_path, monkeypatch):
    folder = tmp_path / "jobs"
    (folder / "local").mkdir(parents=True)
    (folder / "job.yaml").write_text(
        "model: local\ndata: {train: [../a.jsonl, ~/b.jsonl, /c.jsonl], eval: 'builtin:ages/test'}\n"
        "reward: [exact, {name: './mine.py:score', weight: 2}]\noutput: out"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")
    job = load_job(Path("jobs/job.yaml"))
    assert (job.model, job.output) == (str(folder / "local"), str(folder / "out"))
    assert job.data.train == [str(tmp_path / "a.jsonl"), "/home/ann/b.jsonl", "/c.jsonl"]
    assert job.data.eval == ["builtin:ages/test"]
    assert [(part.name, part.weight) for part in job.reward] == [("exact", 1), (f"{folder}/mine.py:score", 2)]


def test_dot_dot_after_a_link_leads_where_the_shell_would_go(tmp_path):
    (jobs := tmp_path / "project" / "jobs").mkdir(parents=True)
    (jobs / "job.yaml").write_text(MINIMAL)
    (tmp_path / "link").symlink_to(jobs)
    job = load_job(tmp_path / "link" / "job.yaml", ["data.train=../train.jsonl"])
    assert job.data.train == [str(tmp_path / "project" / "train.jsonl")]


@pytest.mark.parametrize(
    "extra",
    [
        "#" * MAX_CHARACTERS,
        f"seed: [&a {'x' * 1000}, {'*a,' * 300}]",
        f"show_columns: &a {'x' * 200}\nseed: [{'{*a : 1},' * 2000}]",
        f"{'k' * 257}: 1",
        "seed: " + "[" * 17 + "]" * 17,
        "seed: " + "[" * 1000 + "]" * 1000,
        "seed: &self [*self]",
        "seed: [" + "1," * MAX_VALUES + "]",
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
    ],
    ids=[
        "long",
        "aliased text",
        "aliased key",
        "long key",
        "deep",
        "very deep",
        "endless",
        "many values",
        "multiplied by aliases",
    ],
)
def test_size_and_nesting_have_limits(load, extra):
    with pytest.raises(BadInput, match=r"longer than a job file may be|past the limit"):
        load(MINIMAL + extra)


@pytest.mark.parametrize(
    "overrides",
    [
        [f"a{n}=[&a {'x' * 1000}, {'*a,' * 100}]" for n in range(3)],
        [f"a{n}=[{'1,' * 7000}]" for n in range(3)],
        ["seed=" + " " * 2**20],
        ["a." * 5000 + "a=1"],
        ["a." * 10 + "a=" + "[" * 10 + "]" * 10],
        [f"data.train=[{'a,' * 10_000}]"],
    ],
    ids=["aliases", "values", "long", "deep key", "deep key and value", "too long to be stored"],
)
def test_overrides_count_towards_the_files_limits(load, overrides):
    with pytest.raises(BadInput, match=r"longer than a job file may be|past the limit"):
        load(MINIMAL, *overrides)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")]
    + [(codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_encodings_and_line_ends_change_nothing(load, mark, encoding, newline):
    job = load(mark + f"{MINIMAL}name: café\n".replace("\n", newline).encode(encoding))
    assert job == load(MINIMAL, "name=café")


def test_a_legacy_encoding_is_refused_rather_than_guessed(load):
    with pytest.raises(BadInput, match="save it as UTF-8"):
        load(f"{MINIMAL}name: café\n".encode("cp1252"))


@pytest.mark.parametrize("style", [{"indent": "\t"}, {"separators": (",", ":")}])
def test_json_is_read_with_its_tabs_and_escapes(load, style):
    settings = {"model": "m", "data": {"train": "/😀.jsonl"}, "reward": "exact", "optimizer": {"lr": 1e-5}}
    job = load(json.dumps(settings, **style), name="job.json")
    assert (job.data.train, job.optimizer.lr) == (["/😀.jsonl"], 1e-5)


def test_a_dumped_job_loads_as_itself_from_another_folder(load, tmp_path):
    job = load(MINIMAL, "name='null'", "reward=[exact, 'é.py:f']", "optimizer={lr: 1e-7, max_grad_norm: ~}")
    (tmp_path / "elsewhere").mkdir()
    assert load(dump_job(job), name="elsewhere/job.yaml") == job


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_every_shipped_job_file_parses_and_round_trips(load, path):
    job = load_job(path)
    assert load(dump_job(job)) == job


def test_help_and_the_job_spec_import_no_heavy_library():
    script = (
        "import sys, paceline.protocol.config.job_file\nfrom paceline.services.cli.main import app\n"
        "app(['--help'], standalone_mode=False)\n"
        "print('heavy:', {'torch', 'vllm', 'transformers', 'ray'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "Post-train" in result.stdout, result.stderr
    assert "heavy: set()" in result.stdout

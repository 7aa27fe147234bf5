"""Folders, datasets, column mappings and templates."""

import json
import socket

import datasets
import huggingface_hub
import pytest

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import Row
from paceline.services.data.readers.sources import read_sources
from tests.services.data_files import CALL, assistant, examples_of, rows_of, user, write


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def refuse(*address, **_):
        pytest.fail(f"a test looked up {address}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def named(*prompts):
    return [{"prompt": prompt} for prompt in prompts]


def prompts_of(path, held_out=False, **settings):
    return [row.prompt for row in rows_of(SourceSpec(path=str(path), **settings), held_out=held_out)]


def test_a_folder_is_its_data_files_by_name_and_a_glob_reads_none_twice(tmp_path):
    for name in ("b.csv", "a.parquet", "sub/c.jsonl", ".hidden/d.jsonl", "._a.jsonl"):
        write(tmp_path / name, named(name))
    assert prompts_of(tmp_path / "**") == ["a.parquet", "b.csv", "sub/c.jsonl"]
    write(tmp_path / "README.md", "notes")
    assert prompts_of(tmp_path) == ["a.parquet", "b.csv", "sub/c.jsonl"]


def test_a_folders_test_files_are_never_trained_on(tmp_path):
    for name in ("train-0.parquet", "train-1.parquet", "test.parquet", "val/latest.jsonl"):
        write(tmp_path / name, named(name))
    assert prompts_of(tmp_path) == ["train-0.parquet", "train-1.parquet"]
    assert prompts_of(tmp_path, held_out=True) == ["test.parquet"]
    assert prompts_of(tmp_path, split="val") == ["val/latest.jsonl"]
    write(tmp_path / "more.csv", named("more"))
    with pytest.raises(BadInput, match=r"more\.csv of none; choose a 'split'"):
        prompts_of(tmp_path)


def test_saved_datasets_are_read_by_split_and_slice(tmp_path):
    train, test = (datasets.Dataset.from_list(named(*letters)) for letters in ("abcd", "e"))
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    train.select([2, 0]).save_to_disk(tmp_path / "one", num_shards=2)
    assert prompts_of(tmp_path / "one") == ["c", "a"]
    assert prompts_of(tmp_path / "both") == list("abcd")
    assert prompts_of(tmp_path / "both", held_out=True) == ["e"]
    assert prompts_of(tmp_path / "both", split="train[50%:]") == ["c", "d"]
    for split, message in {
        "tset": "did you mean 'test'",
        "train[x]": "slice it as",
        "train[9:]": "no rows",
    }.items():
        with pytest.raises(BadInput, match=message):
            prompts_of(tmp_path / "both", split=split)
    with pytest.raises(BadInput, match="holds the saved dataset both"):
        prompts_of(tmp_path)


def test_turns_that_datasets_stores_in_its_json_type_are_decoded(tmp_path):
    messages = [user("q"), assistant("") | {"tool_calls": [CALL]}]
    features = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list([{"messages": messages}], features).save_to_disk(tmp_path / "saved")
    ((_, example),) = examples_of(tmp_path / "saved", "completion")
    assert example.prompt + example.completions[0] == messages


def test_a_hub_dataset_is_read_by_config_and_split(tmp_path):
    card = "---\nconfigs:\n"
    for config, splits in {"main": ["train", "test"], "hard": ["train"]}.items():
        card += f"- config_name: {config}\n  data_files:\n"
        for split in splits:
            write(tmp_path / "sums" / f"{config}-{split}.parquet", named(f"{config} {split}"))
            card += f"  - {{split: {split}, path: {config}-{split}.parquet}}\n"
    write(tmp_path / "sums" / "README.md", card + "---\n")
    for config in ("main", "hard"):
        datasets.load_dataset(str(tmp_path / "sums"), config)
    (tmp_path / "cache" / "sums").rename(tmp_path / "cache" / "acme___sums")  # as a download leaves it

    assert prompts_of("acme/sums", config="hard") == ["hard train"]
    assert prompts_of("hf:acme/sums", config="main", held_out=True) == ["main test"]
    assert prompts_of("hf:acme/sums", config="main", split="test") == ["main test"]
    with pytest.raises(BadInput, match="has the splits train; choose one"):
        prompts_of("acme/sums", config="hard", held_out=True)
    with pytest.raises(BadInput, match=r"Hub says: .*(hard, main|main, hard)"):
        prompts_of("acme/sums")
    with pytest.raises(BadInput, match="'acme/absent' is no file or folder, and the Hugging Face Hub says"):
        prompts_of("acme/absent")
    with pytest.raises(BadInput, match="named as owner/name"):
        prompts_of("hf:json")


@pytest.mark.parametrize("key", ["split", "config", "revision"])
def test_a_setting_that_a_file_cannot_honour_is_refused(tmp_path, key):
    with pytest.raises(BadInput, match=f"'{key}' has no effect"):
        prompts_of(write(tmp_path / "a.jsonl", named("a")), **{key: "train"})


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(BadInput, match="a folder with no JSON"):
        prompts_of(tmp_path)


@pytest.fixture
def job(tmp_path):
    def job(data, *overrides):
        (tmp_path / "job.yaml").write_text(f"model: a/b\nreward: exact\ndata: {data}")
        return load_job(tmp_path / "job.yaml", overrides)

    return job


def test_sources_are_resolved_and_survive_the_run_folders_copy(job, tmp_path):
    (tmp_path / "local").mkdir()
    loaded = job(
        "{train: [acme/sums, local/absent, other/a.csv, {path: b.csv, weight: 2, columns: {tools: null}}],"
        " template: [{role: user, content: '{q}'}]}"
    )
    paths = [source.path.removeprefix(str(tmp_path)) for source in loaded.data.sources()]
    assert paths == ["hf:acme/sums", "/local/absent", "/other/a.csv", "/b.csv"]
    write(tmp_path / "run" / "job.yaml", dump_job(loaded))
    assert load_job(tmp_path / "run" / "job.yaml") == loaded


def test_a_sources_own_mapping_and_template_replace_those_for_all(job, tmp_path):
    write(tmp_path / "a.csv", "Sums\nTask,Gold\n1+1,2\n")
    write(tmp_path / "b.jsonl", [{"q": "2+2", "answer": "worked", "meta": {"golds": [4]}}])
    own = "{path: b.jsonl, columns: {answer: meta.golds.0, meta: null}, template: 'Is {q} {answer}?'}"
    loaded = job(
        f"{{train: [a.csv, {own}], columns: {{answer: GOLD}}}}", "data.template={Task}: in \\boxed{}"
    )
    assert rows_of(*loaded.data.sources()) == [
        Row(prompt="1+1: in \\boxed{}", answer="2", columns={"task": "1+1", "gold": "2"}),
        Row(prompt="Is 2+2 4?", answer="4", columns={"q": "2+2"}),
    ]


def test_a_template_writes_values_once_and_as_they_are_in_the_file(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"q": "{n}", "n": 1.10, "hint": null, "options": ["é"]}')
    template = [{"role": "system", "content": "{{n}}"}, user("{q} {n}{hint} {options} \\boxed{{{n}}}")]
    assert prompts_of(path, template=template) == [
        [{"role": "system", "content": "{n}"}, user('{n} 1.10 ["é"] \\boxed{1.10}')]
    ]


def test_columns_can_trade_names(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"chosen": "a", "rejected": "b"}])
    ((_, record),) = read_sources(
        [SourceSpec(path=path, columns={"chosen": "rejected", "rejected": "chosen"})]
    )
    assert record == {"chosen": "b", "rejected": "a"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": {"prompt": "tsk"}}, "'columns' names 'tsk', which this row lacks; did you mean 'task'"),
        ({"template": "{task.__class__}"}, "'template' names 'task.__class__', which this row lacks"),
        ({"template": "Solve: {chat}"}, "'chat' is a conversation"),
        ({"template": "Solve: {hint}"}, "every column of the template is empty"),
    ],
)
def test_a_row_that_the_mapping_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(BadInput, match=f"a.jsonl, line 1: {message}"):
        prompts_of(
            write(tmp_path / "a.jsonl", [{"task": "q", "hint": None, "chat": [user("q")]}]), **settings
        )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("train: [{path: a, wieght: 1}]", "data.train.0: unknown key 'wieght'; did you mean 'weight'"),
        ("train: [{path: a, weight: 0}]", "data.train.0.weight: input should be greater than 0"),
        ("train: a, eval: {path: b, weight: 1}", "'weight' has no effect in data.eval"),
        ("train: a, template: {q}", "put text that starts with { in quotes"),
        ("train: a, template: '{{ q }}'", "it names no column"),
        ("train: a, template: '{q'", "a brace has no partner"),
        ("train: a, template: '{q!r}'", "more than a column's name"),
        ("train: a, template: '{q:>999999999}'", "more than a column's name"),
        ("train: a, template: " + json.dumps("{q} in \\boxed{answer}"), "could be LaTeX or a column"),
    ],
)
def test_bad_settings_are_refused_with_their_key(job, data, message):
    with pytest.raises(BadInput, match=message):
        job(f"{{{data}}}")

"""Large sets, mixed sources and stored runs, through a job's plan."""

import io
import tracemalloc

import pytest
from rich.console import Console

from paceline.protocol.config.data import SourceSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.protocol.records import JobStatus
from paceline.services.cli.summary import plan_summary
from paceline.services.data import large_sets
from paceline.services.data.held_out import slices_of
from paceline.services.data.rows.store import RowStore
from paceline.services.plan import data as data_plan
from paceline.services.plan.plan import make_plan
from paceline.services.run.checkpoints import saving
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.manifest import Position, manifest_at
from paceline.services.run.resume import find_resume
from tests.services.data_files import CALL, TOOL_TEMPLATE, TOOLS, assistant, user, verl_row, write
from tests.tiny import make_tokenizer, save_model

ONLINE = ("reward=numeric", "rollout.max_new_tokens=4")
TEXTS = [f"say {n} " + "x" * (n * 7 % 40) for n in range(60)]
SUMS = [{"prompt": text, "answer": "1"} for text in TEXTS]
CALLING = [user("q"), assistant("") | {"tool_calls": [CALL]}]
SETS = {
    "text": (SUMS, ONLINE),
    "chat": (SUMS, (*ONLINE, "data.chat=true")),
    "verl": ([verl_row(text, "1") for text in TEXTS], ONLINE),
    "turns": (
        [{"messages": [user(t), assistant("a")] * (1 + len(t) % 2)} for t in TEXTS],
        ("algorithm=sft",),
    ),
    "tools": ([{"messages": [user(t), *CALLING], "tools": TOOLS} for t in TEXTS], ("algorithm=sft",)),
    "pairs": ([{"chosen": t + "a", "rejected": t + "bb"} for t in TEXTS], ("algorithm=dpo",)),
    "labels": ([{"prompt": t, "completion": t[::2], "label": "1" in t} for t in TEXTS], ("algorithm=kto",)),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = save_model(tmp_path_factory.mktemp("model")), make_tokenizer()
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.add_tokens([";"], special_tokens=True)  # It ends the template's turns.
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def plan(model, tmp_path, monkeypatch):
    """`large` treats these few rows as it would a million."""
    monkeypatch.setattr(large_sets, "_LONGEST_ROWS", 2)
    monkeypatch.setattr(large_sets, "_SAMPLED_ROWS", 5)
    monkeypatch.setattr(data_plan, "_CHECKED_ROWS", 5)

    def plan(rows, *overrides, large=False, name="a.jsonl"):
        monkeypatch.setattr(data_plan, "SMALL_ROWS", 10 if large else 10_000)
        write(tmp_path / name, rows)
        write(
            tmp_path / "job.yaml",
            f"model: {model}\ndata: {{train: {name}}}\nsteps: 4\ndevice: cpu\noutput: out",
        )
        return make_plan(load_job(tmp_path / "job.yaml", overrides))

    return plan


def contents(prompts):
    return [(prompt.row, prompt.as_bytes(), prompt.label) for prompt in prompts]


@pytest.mark.parametrize("limit", [(), ("data.overlong=drop", "data.max_prompt_tokens=40")])
@pytest.mark.parametrize("name", SETS)
def test_a_large_set_is_the_small_one_with_bounds_for_lengths(plan, name, limit):
    rows, settings = SETS[name]
    small, large = (plan(rows, *settings, *limit, large=is_large) for is_large in (False, True))
    assert contents(large.train.prompts) == contents(small.train.prompts)
    assert contents([*large.train.prompts[3:9:2], large.train.prompts[-1]]) == contents(
        [*small.train.prompts[3:9:2], small.train.prompts[-1]]
    )
    assert (large.train.dropped, large.warnings) == (small.train.dropped, small.warnings)
    assert bool(large.train.dropped) == bool(limit)
    assert small.longest_prompt <= large.longest_prompt <= (40 if limit else 512)
    assert small.longest_trained <= large.longest_trained


@pytest.mark.parametrize("name", SETS)
def test_a_bound_never_gets_a_budget_refused_that_would_do(plan, name):
    rows, settings = SETS[name]
    needed = plan(rows, *settings).longest_trained
    assert plan(rows, *settings, f"trainer.token_budget={needed}", large=True).longest_trained == needed


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(("prompt", "message"), [("x" * 600, "has 601 tokens"), (" ", "is empty")])
def test_the_last_row_of_a_large_set_is_checked_before_the_start(plan, name, prompt, message):
    with pytest.raises(BadInput, match=rf" 300[12]: the prompt {message}"):
        plan([*SUMS * 50, {"prompt": prompt, "answer": "1"}], *ONLINE, large=True, name=name)


def test_a_row_past_the_bound_is_never_handed_over(plan, tmp_path):
    folder, tokenizer = save_model(tmp_path / "model"), make_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content | replace('!', 'long' * 50) }}"
    tokenizer.save_pretrained(folder)
    rows = [*SUMS, {"prompt": "!", "answer": "1"}]
    with pytest.raises(BadInput, match=r"line 61: .* makes 200 tokens of this row"):
        list(plan(rows, *ONLINE, f"model={folder}", "data.chat=true", large=True).train.prompts)


def test_a_large_sets_fingerprint_follows_each_prompt_and_not_the_format(plan):
    def fingerprint(rows, *settings, **options):
        return plan(rows, *ONLINE, *settings, large=True, **options).train.fingerprints.prompts

    same = {fingerprint(SUMS, name=name) for name in ("a.jsonl", "a.json", "a.csv", "a.parquet")}
    edited, swapped = [*SUMS[:-1], SUMS[-1] | {"prompt": "other"}], [*SUMS[:-2], SUMS[-1], SUMS[-2]]
    assert len(same) == 1
    assert len({*same, fingerprint(edited), fingerprint(swapped), fingerprint(SUMS, "data.chat=true")}) == 4


def test_rewards_are_checked_on_a_sample_of_a_large_set_and_say_so(plan):
    (warning,) = plan([{"prompt": "q", "answer": "Paris"}, *SUMS], *ONLINE, large=True).warnings
    assert "line 1 (in a sample of" in warning


def test_rows_are_kept_outside_memory_and_outlive_their_file(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"prompt": f"{n} " + "x" * 1000} for n in range(20_000)])
    tracemalloc.start()
    store = RowStore([SourceSpec(path=path)], None, chat=False)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    (tmp_path / "a.jsonl").unlink()
    assert held < 64 * len(store)
    assert (store[12_345][0], store[12_345][1].prompt[:7]) == (f"{path}, line 12346", "12345 x")


def test_eval_prompts_takes_from_every_source_and_reads_no_further_than_it_needs(plan, tmp_path):
    write(tmp_path / "b.csv", "prompt,answer\na,1\nb,2\nc,3\nd,4\ne,5\nf,6\nbroken\n")
    write(tmp_path / "c.csv", "prompt,answer\nx,1\n")
    write(tmp_path / "d.csv", "prompt,answer\np,1\nq,2\nr,3\n")
    made = plan(SUMS, *ONLINE, "data.eval=[b.csv, c.csv, d.csv]", "eval.prompts=6")
    assert [prompt.row.prompt for prompt in made.held_out.prompts] == list("abcxpq")
    assert slices_of(made.held_out, None) == {"b.csv": [0, 1, 2], "c.csv": [3], "d.csv": [4, 5]}


def test_ties_and_uniform_labels_are_pointed_out(plan):
    pairs = [*SETS["pairs"][0], {"prompt": "q", "chosen": "a", "rejected": "a"}]
    assert plan(pairs, "algorithm=dpo").warnings == [
        "in 1 of the 61 pairs of data.train, both answers are the same"
    ]
    labels = [row | {"label": False} for row in SETS["labels"][0]]
    assert plan(labels, "algorithm=kto", large=True).warnings == ["every label of data.train is false"]


MIXED = "data.train=[a.jsonl, {path: b.csv, weight: 3}]"


def test_weights_set_the_shares_and_check_reports_them(plan, tmp_path):
    write(tmp_path / "b.csv", [{"prompt": text, "answer": "1"} for text in ("b", "b", "x" * 600)])
    made = plan(SUMS, *ONLINE, MIXED, "data.overlong=drop")
    drawn = [made.train.prompts[draw.row].row.prompt for draw in made.train.draws(0, 8, 32, 1)]
    assert drawn.count("b") == 24
    Console(file=(text := io.StringIO()), width=300).print(plan_summary(made))
    for expected in (
        "a.jsonl: 60 rows, 25.0% of draws, 0.133 epochs",
        "b.csv: 2 rows, 1 more dropped, 75.0% of draws, 12 epochs",
        "1 training rows repeat an earlier one's prompt",
        "p50 26, p90 43, p99 47, max 47",
    ):
        assert expected in text.getvalue()


def test_a_weighted_source_with_no_row_left_is_refused(plan, tmp_path):
    write(tmp_path / "b.csv", [{"prompt": "x" * 600, "answer": "1"}])
    with pytest.raises(BadInput, match=r"b\.csv cannot have its weight"):
        plan(SUMS, *ONLINE, MIXED, "data.overlong=drop")


@pytest.mark.parametrize(("name", "warnings"), [("anwser", 1), ("answer", 0), ("level", 0)])
def test_a_mapped_name_that_is_nearly_ours_is_warned_of(plan, name, warnings):
    made = plan([row | {"gold": "2"} for row in SUMS], *ONLINE, f"data.columns={{{name}: gold}}")
    assert sum("did you mean 'answer'?" in warning for warning in made.warnings) == warnings


def save(made):
    """A run folder with a checkpoint at step 2."""
    folder = RunFolder.of(made.job)
    with folder.claim():
        logger = RunLogger(folder, JobStatus(id="a", name="job", state="starting"), Observer())
        find_resume(folder, made).apply(logger, made)
        with saving(folder.checkpoints, manifest_at(Position(2, 16), made), keep=1) as staging:
            (staging / "weights").write_text("weights")
    return folder


@pytest.mark.parametrize("large", [False, True])
def test_a_resume_needs_the_same_shares_and_answers(plan, tmp_path, large):
    write(tmp_path / "b.csv", SUMS)
    folder = save(plan(SUMS, *ONLINE, MIXED, large=large))
    assert find_resume(folder, plan(SUMS, *ONLINE, MIXED, large=large)).changes == []
    corrected = plan([*SUMS[:-1], SUMS[-1] | {"answer": "2"}], *ONLINE, MIXED, large=large)
    with pytest.raises(BadInput, match=r"other answers or columns in data\.train"):
        find_resume(folder, corrected)
    with pytest.raises(BadInput, match="or other weights"):
        find_resume(folder, plan(SUMS, *ONLINE, MIXED.replace("3", "2"), large=large))


# How the fingerprints of prompts and answers begin, for a small set and for a large one.
STORED = {
    "text": [("928018d289e66", "173aa01ce68e3"), ("text:857bc465", "0cf3f2cc")],
    "chat": [("bbc0c840e1d4e", "173aa01ce68e3"), ("text:77c40949", "0cf3f2cc")],
    "verl": [("bbc0c840e1d4e", "d3fa92e319c05"), ("text:55f4d8ff", "2926bf76")],
    "turns": [("f5704dcedae3e", "43810caebeb9d"), ("text:8942d0be", "2bc4b12b")],
    "tools": [("dca34298eeba5", "43810caebeb9d"), ("text:ef3d37a2", "4953d966")],
    "pairs": [("617516d213f1f", "43810caebeb9d"), ("text:eb6c44c3", "106520fd")],
    "labels": [("a72d46b422cb4", "137e5ac634342"), ("text:3b8cd552", "bbd9d715")],
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", SETS)
def test_fingerprints_in_stored_checkpoints_still_match(plan, name, large):
    rows, settings = SETS[name]
    made = plan(rows, *settings, large=large)
    assert tuple(each[:13] for each in made.train.fingerprints) == STORED[name][large]
    with pytest.raises(BadInput, match=r"other (prompts|rows)"):
        find_resume(save(made), plan(rows[::-1], *settings, large=large))

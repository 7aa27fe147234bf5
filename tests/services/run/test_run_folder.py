import dataclasses
import json
import math
import re
import resource
import shutil
import sys
from contextlib import nullcontext

import pytest

from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.messages import ModelSource
from paceline.protocol.records import EvalRecord, Event, JobStatus, SampleRecord, StepMetrics
from paceline.services.controller.evaluation.held_out import _fingerprint
from paceline.services.controller.job import run_plan
from paceline.services.jobs import plan_job
from paceline.services.plan.plan import make_plan
from paceline.services.plan.pretrained import open_pretrained
from paceline.services.run import disk
from paceline.services.run.checkpoints import saving
from paceline.services.run.export.contents import exporting
from paceline.services.run.files import append_records, read_record, read_records, replace_text
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.manifest import Position, manifest_at
from paceline.services.run.pins import revision_of, saved_manifest
from paceline.services.run.remote_store import RemoteStore
from paceline.services.run.resume import find_resume
from tests.services.pictures import saved, shade
from tests.services.records import metrics, sample


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "out")


@pytest.fixture
def plan(tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "1+1=", "answer": 2}\n{"prompt": "2+2=", "answer": 4}')
    (tmp_path / "job.yaml").write_text(
        f"model: {tiny()}\ndata: {{train: a.jsonl}}\nreward: numeric\nsteps: 4\nprompts_per_step: 2\n"
        "rollout: {max_new_tokens: 4}\noutput: out"
    )
    return lambda *overrides, **flags: plan_job(load_job(tmp_path / "job.yaml", overrides), **flags)


def logger_in(folder):
    return RunLogger(folder, JobStatus(id="a", name="job", state="starting"), Observer())


def run(plan, stop_after=None):
    """Does to a folder what the controller does, with a checkpoint at every second step."""
    folder = RunFolder.of(plan.job)
    with folder.claim():
        resume, logger = find_resume(folder, plan), logger_in(folder)
        with logger.recording():
            resume.apply(logger, plan)
            position = resume.position
            while position.step < (stop_after or plan.steps):
                position = position.after_step(plan.job.prompts_per_step)
                logger.samples([sample(position.step)])
                logger.metrics(metrics(position.step, updates=1, probe_gap=math.nan))
                if position.step % 2 == 0:
                    with saving(folder.checkpoints, manifest_at(position, plan), keep=2) as staging:
                        (staging / "weights").write_text("weights")
            if not stop_after:
                with exporting(plan, "bfloat16", logger) as request:
                    shutil.copy(plan.model.folder / "model.safetensors", request.folder)
                logger.set_status(step=position.step)
                logger.finish("succeeded", "finished")
    return resume


def messages(folder, kind):
    return [event.message for event in read_records(folder.events, Event) if event.kind == kind]


def test_a_folder_has_one_writer_at_a_time_and_keeps_its_id(folder):
    with folder.claim() as first, pytest.raises(BadInput, match="another process"), folder.claim():
        pass
    with folder.claim() as second:
        assert second == first


@pytest.mark.parametrize("name", ["model", "job.yaml", "checkpoints"])
def test_a_folder_with_someone_elses_files_is_refused_untouched(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(BadInput, match=f"would overwrite its {name}"), RunFolder(tmp_path).claim():
        pass
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_another_programs_run_json_makes_no_run_folder(tmp_path):
    (tmp_path / "run.json").write_text('{"id": "theirs"}')
    with pytest.raises(BadInput, match="another program's"):
        RunFolder(tmp_path).check()


@pytest.mark.parametrize(("output", "message"), [("file", "is a file"), ("file/out", "file is a file")])
def test_an_output_that_cannot_be_a_folder_is_refused_by_the_check(tmp_path, output, message):
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match=message):
        RunFolder(tmp_path / output).check()


def test_a_folder_of_a_newer_format_is_refused(folder):
    folder.create()
    folder.info.write_text('{"format_version": 99}')
    with pytest.raises(BadInput, match="from a newer Paceline"):
        folder.check()


def test_after_a_resume_each_step_is_recorded_once(plan, folder):
    assert run(plan(), stop_after=3).checkpoint is None
    for path in (folder.metrics, folder.events):
        path.write_text(path.read_text() + '{"step": 4, "lo')
    resume = run(plan())
    assert (resume.position, resume.changes) == (Position(step=2, prompts_taken=4), [])
    for path in (folder.metrics, folder.samples):
        assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [1, 2, 3, 4]
    assert messages(folder, "resumed") == ["resuming after step 2"]


@pytest.mark.parametrize(
    ("steps_done", "promise", "kind"),
    [(1, "starts over, as no step is saved", "started_over"), (3, "resumes after step 2", "resumed")],
)
def test_an_interrupt_says_what_the_next_start_then_does(plan, folder, steps_done, promise, kind):
    run(plan(), stop_after=steps_done)
    with folder.claim(), pytest.raises(KeyboardInterrupt), logger_in(folder).recording():
        raise KeyboardInterrupt
    assert messages(folder, "cancelled") == [
        f"interrupted; the same command (if submitted, `paceline resume`) {promise}"
    ]
    run(plan())
    assert [each for each in ("started_over", "resumed") if messages(folder, each)] == [kind]


def test_a_changed_learning_rate_is_applied_and_logged(plan, folder):
    run(plan(), stop_after=2)
    run(plan("optimizer.lr=0.5"))
    assert messages(folder, "changed_setting") == ["from step 3, applying optimizer.lr: 0.5 (it was 1e-06)"]
    assert load_job(folder.job).optimizer.lr == 0.5


def test_a_change_made_in_the_folders_own_job_file_is_logged_too(plan, folder):
    run(plan("optimizer.lr=0.25"), stop_after=2)
    folder.job.write_text(folder.job.read_text().replace("lr: 0.25", "lr: 0.5"))
    assert run(make_plan(load_job(folder.job))).changes == ["optimizer.lr: 0.5 (it was 0.25)"]
    folder.job.write_text(edited := folder.job.read_text() + "# my notes")
    run(plan("steps=6"))
    assert (folder.path / "job.yaml.edited").read_text() == edited


def test_a_resume_as_another_run_is_refused(plan, folder, tiny):
    run(plan(), stop_after=2)
    for override, message in {
        "seed=1": "seed: 0",
        "steps=1": "2 steps done",
        "data.train=[a.jsonl, a.jsonl]": "2 rows in data.train, not 4",
        "lora.rank=2": "other 'lora' settings",
        f"model={tiny(seed=1)}": "another model",
    }.items():
        with pytest.raises(BadInput, match=f"holds a run with {message}"):
            find_resume(folder, plan(override, apply_changes=True))


OWN_CODE = {
    "mine.py": "def score(completion, bonus=0):\n    from lib.parts import worth\n    return worth\n"
    "def other(completion): return 0\ndef advantage(rewards): return rewards\n",
    "lib/__init__.py": "",
    "lib/parts.py": "from .deep import worth",
    "lib/deep.py": "worth = 1",
    "unrelated.py": "",
}


@pytest.fixture
def own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "lib").mkdir()
    for name, text in OWN_CODE.items():
        (tmp_path / name).write_text(text)
    (job := tmp_path / "job.yaml").write_text(job.read_text().replace("numeric", "mine.py:score"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("algorithm=rloo", "algorithm.name: rloo (it was grpo)"),
        ("algorithm.advantage=mine.py:advantage", "algorithm.advantage: mine.py:advantage (it was None)"),
        ("reward=mine.py:other", "reward: mine.py:other x 1 (it was mine.py:score x 1)"),
        ("reward={name: 'mine.py:score', options: {bonus: 2}}", "options"),
        ("scoring.on_failure=skip", "scoring.on_failure: skip"),
        ("rollout.stop=x", "rollout.stop"),
        ("data.chat=true", "other prompts in data.train"),
        (("a.jsonl", "4}", "5}"), "other answers or columns in data.train"),
        (("mine.py", "return 0", "return 1"), "other code in mine.py"),
        (("lib/deep.py", "1", "100"), "other code in deep.py"),
    ],
)
def test_a_change_to_what_is_learnt_needs_the_flag_once(plan, own_code, folder, tmp_path, change, message):
    run(plan(), stop_after=2)
    overrides = [change] if isinstance(change, str) else []
    if not overrides:
        (path := tmp_path / change[0]).write_text(path.read_text().replace(*change[1:]))
    with pytest.raises(BadInput, match=f"(?s){re.escape(message)}.*--apply-changes .* from step 3"):
        find_resume(folder, plan(*overrides))
    run(plan(*overrides, apply_changes=True), stop_after=3)  # It ends before its next checkpoint.
    run(plan(*overrides))
    run(plan(*overrides, "steps=6"))
    (event,) = [text for text in messages(folder, "changed_setting") if message in text]
    assert event.startswith("from step 3, applying")
    card = (folder.model / "README.md").read_text()
    assert re.search(f"- From step 3: .*{re.escape(message)}", card)
    assert str(tmp_path) not in card


def test_a_change_under_which_no_step_was_kept_is_not_on_the_card(plan, folder):
    run(plan(), stop_after=2)
    run(plan("algorithm=rloo", apply_changes=True), stop_after=3)
    run(plan())
    assert any(
        text.startswith("no longer applying algorithm.name") for text in messages(folder, "changed_setting")
    )
    assert "rloo" not in (folder.model / "README.md").read_text()


def test_a_changed_chat_template_needs_the_flag(plan, folder, tmp_path):
    (template := tmp_path / "t.jinja").write_text(made := plan().model.tokenizer.chat_template)
    run(plan("chat_template=t.jinja", "data.chat=true"), stop_after=2)
    template.write_text(made + "{# It changes no prompt. #}")
    with pytest.raises(BadInput, match="another chat_template"):
        find_resume(folder, plan("chat_template=t.jinja", "data.chat=true"))


def test_a_project_may_move_and_its_other_files_may_change(plan, own_code, tiny, tmp_path, tmp_path_factory):
    run(plan(), stop_after=2)
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "project")
    (moved / "unrelated.py").write_text("x = 1")
    job = load_job(moved / "job.yaml", [f"model={shutil.copytree(tiny(), moved / 'base')}"])
    resume = find_resume(RunFolder.of(job), plan_job(job))
    assert (resume.position.step, resume.changes) == (2, [])


def test_a_new_secret_is_no_change_and_no_checkpoint_holds_one(plan, folder, tmp_path):
    (tmp_path / "paid.py").write_text("def score(completion, api_key): return 1")
    reward = "reward={{name: 'paid.py:score', options: {{api_key: sk-{}-0123456789}}}}".format
    run(plan(reward("first")), stop_after=2)
    assert "sk-first" not in (folder.checkpoints / "step-000002/manifest.json").read_text()
    assert find_resume(folder, plan(reward("second"))).changes == []


def test_an_edit_to_the_reward_does_not_cost_a_stopped_run_its_export(plan, own_code, folder, tmp_path):
    run(plan(), stop_after=2)
    (tmp_path / "lib/deep.py").write_text("worth = 2")
    run(plan("steps=2", apply_changes=True))
    assert "deep.py" not in (folder.model / "README.md").read_text()
    assert find_resume(folder, plan("steps=2")).is_finished
    (tmp_path / "lib/deep.py").write_text("worth = 3")
    with pytest.raises(BadInput, match=r"other code in deep\.py would change nothing"):
        find_resume(folder, plan("steps=2", apply_changes=True))


def test_a_teacher_with_other_weights_needs_the_flag(plan, folder, tiny, tmp_path):
    teacher = shutil.copytree(tiny(seed=1), tmp_path / "teacher")
    distil = (f"algorithm={{name: distill, source: student, teacher: {teacher}}}", "reward=[]")
    run(plan(*distil), stop_after=2)
    shutil.copy(tiny(seed=2) / "model.safetensors", teacher)
    with pytest.raises(BadInput, match="another teacher, by its config or weights"):
        find_resume(folder, plan(*distil))
    assert find_resume(folder, plan(*distil, apply_changes=True)).position.step == 2


@pytest.mark.parametrize(
    ("optimizer", "done", "rises"),
    [
        ("{schedule: cosine}", 4, True),
        ("{schedule: linear, min_lr_ratio: 0.1}", 4, True),
        ("{schedule: cosine, warmup_ratio: 0.25}", 4, True),  # It would first fall, into the new warm-up.
        ("{schedule: linear, warmup_steps: 2}", 2, False),
        ("{warmup_ratio: 0.25}", 4, False),
    ],
)
def test_more_steps_do_not_raise_a_decayed_rate_unasked(plan, folder, optimizer, done, rises):
    run(plan(f"optimizer={optimizer}"), stop_after=done)
    longer = (f"optimizer={optimizer}", "steps=400")
    with pytest.raises(BadInput, match="learning rate that rises again") if rises else nullcontext():
        find_resume(folder, plan(*longer))
    with pytest.raises(BadInput, match="learning rate that rises again") if rises else nullcontext():
        find_resume(folder, plan(*longer, "optimizer.lr=9e-7"))
    assert find_resume(folder, plan(*longer, "optimizer.lr=2e-6")).position.step == done
    assert find_resume(folder, plan(*longer, apply_changes=True)).position.step == done


def test_one_pass_is_not_recounted_in_steps_of_another_size(plan, folder, tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"prompt": "{n}+0=", "answer": {n}}}\n' for n in range(16)))
    run(plan("steps=null"), stop_after=2)
    with pytest.raises(BadInput, match=r"set 'steps' \(2 are done, on 4 rows\)"):
        find_resume(folder, plan("steps=null", "prompts_per_step=4"))
    assert find_resume(folder, plan("steps=5", "prompts_per_step=4")).position == (2, 4)


def test_a_finished_run_can_go_on_or_export_again_but_not_pretend_to_retrain(plan, folder):
    run(plan())
    assert find_resume(folder, plan()).is_finished
    assert not find_resume(folder, plan("steps=6", "optimizer.lr=0.5")).is_finished
    assert not find_resume(folder, plan("checkpoint.export_precision=float32")).is_finished
    with pytest.raises(BadInput, match=r"has done all 4 steps, so optimizer.lr: 0.5 .* would change nothing"):
        find_resume(folder, plan("optimizer.lr=0.5"))


def test_a_finished_run_does_not_take_a_tool_that_it_never_trained_with(plan, folder):
    run(made := plan())
    rollout = made.job.rollout.model_copy(update={"tools": ["/tools.py:add"]})
    with pytest.raises(BadInput, match=r"has done all 4 steps, so rollout\.tools"):
        find_resume(folder, dataclasses.replace(made, job=made.job.model_copy(update={"rollout": rollout})))


def test_a_trained_model_without_checkpoints_is_never_overwritten(plan, folder):
    run(plan())
    shutil.rmtree(folder.checkpoints)
    with pytest.raises(BadInput, match="holds a trained model but no checkpoint"):
        run(plan())
    assert len(read_records(folder.samples, SampleRecord)) == 4


def test_a_damaged_checkpoint_is_set_aside_with_a_warning(plan, folder):
    run(plan("steps=6"), stop_after=4)
    (folder.checkpoints / "step-000004" / "weights").write_text("cut")
    assert run(plan("steps=6")).position.step == 2
    (aside,) = folder.checkpoints.glob("step-000004.damaged-*")
    assert str(aside) in messages(folder, "damaged_checkpoint")[0]


def test_a_folder_with_only_damaged_checkpoints_is_left_to_its_url(plan, folder, tmp_path):
    run(plan(), stop_after=2)
    (folder.checkpoints / "step-000002/weights").write_text("cut")
    with pytest.raises(BadInput, match=r"no checkpoint in .* is usable"):
        plan()
    mirrored = plan(f"checkpoint.url=file://{tmp_path}/store")
    assert saved_manifest(mirrored.job) is None
    with pytest.raises(BadInput, match=r"no checkpoint in .* is usable"):  # The URL had none either.
        run_plan(mirrored)


def test_a_job_that_cannot_go_on_from_a_url_leaves_it_to_its_run(plan, folder, tmp_path):
    url = f"file://{tmp_path}/store"
    run(plan(f"checkpoint.url={url}"), stop_after=2)
    remote = RemoteStore(url, folder)
    remote.own(folder.check().id)
    remote.upload(folder.checkpoints / "step-000002", keep=2)
    with pytest.raises(BadInput, match=r"holds a run with seed: 0.*another checkpoint.url"):
        run_plan(plan(f"checkpoint.url={url}", "output=other", "seed=1"))
    remote.upload(folder.checkpoints / "step-000002", keep=2)

    corrected = RunFolder(tmp_path / "other")
    RemoteStore(url, corrected).fetch(corrected.check().id)
    RemoteStore(url, corrected).own(corrected.check().id)
    with pytest.raises(BadInput, match="has taken over"):
        remote.upload(folder.checkpoints / "step-000002", keep=2)


def test_a_folder_from_a_backup_catches_up_with_its_url(plan, folder, tmp_path):
    run(plan("steps=6"), stop_after=2)
    backup = shutil.copytree(folder.path, tmp_path / "backup")
    run(plan("steps=6"), stop_after=4)
    remote = RemoteStore(f"file://{tmp_path}/store", folder)
    remote.own(job_id := folder.check().id)
    remote.upload(folder.checkpoints / "step-000004", keep=2)
    shutil.rmtree(folder.path)
    backup.rename(folder.path)
    assert remote.fetch(job_id) == [f"fetched step-000004 from {remote.url}"]
    assert run(plan("steps=6")).position.step == 4
    assert [step.step for step in read_records(folder.metrics, StepMetrics)] == [1, 2, 3, 4, 5, 6]


def test_a_copy_without_hidden_files_is_a_run_of_its_own(plan, folder, tmp_path):
    run(plan())
    copy = RunFolder(shutil.copytree(folder.path, tmp_path / "copy", ignore=shutil.ignore_patterns(".*")))
    run(plan("output=copy", "steps=6"))
    assert copy.check().id != folder.check().id
    assert [path.name for path in copy.path.glob("model-step-*")] == ["model-step-000004"]


def test_no_two_writers_share_a_folder_of_checkpoints(plan, folder, tmp_path):
    run(plan(), stop_after=2)
    folder.checkpoints.symlink_to(folder.checkpoints.rename(tmp_path / "big-disk"))
    copy = RunFolder(shutil.copytree(folder.path, tmp_path / "copy", symlinks=True))
    with pytest.raises(BadInput, match="both keep their checkpoints in"), copy.claim():
        pass
    for writer, path in ((folder, tmp_path / "big-disk"), (RunFolder(tmp_path / "new"), folder.checkpoints)):
        with pytest.raises(BadInput, match="where a run keeps its own checkpoints"):
            RemoteStore(f"file://{path}", writer)


def test_a_secret_that_only_the_folders_job_file_holds_is_not_lost(plan, folder, tmp_path):
    (tmp_path / "paid.py").write_text("def score(completion, password): return 1")
    run(plan("reward={name: 'paid.py:score', options: {password: hunter2}}"), stop_after=2)
    assert not folder.secrets.exists()
    for path in (folder.job, folder.applied_job):
        path.write_text(path.read_text().replace("${env:REWARD_SCORE_PASSWORD}", "hunter2"))
    run(plan_job(load_job(folder.job)))
    assert "hunter2" not in folder.job.read_text()
    assert folder.secrets.read_text() == "export REWARD_SCORE_PASSWORD=hunter2\n"
    assert str(folder.secrets) in messages(folder, "plan")[0]


def test_saves_by_the_clock_need_room_too(plan, folder, monkeypatch):
    timed, untimed = plan("steps=40"), plan("steps=40", "checkpoint.minutes=null")
    monkeypatch.setattr(disk, "_free_bytes", lambda _: 2 * disk.checkpoint_bytes(timed))
    disk.check_disk_space(untimed, folder, 0)
    with pytest.raises(BadInput, match="up to 3 checkpoints"):
        disk.check_disk_space(timed, folder, 0)


def test_rewards_may_be_reordered_but_their_files_not_swapped(plan, folder, tmp_path):
    for name, value in (("a", 1), ("b", -1)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "r.py").write_text(f"def score(completion): return {value}")
    part = "{{name: '{0}/r.py:score', label: {0}, weight: {1}}}".format
    run(plan(f"reward=[{part('a', 1)}, {part('b', 0)}]"), stop_after=2)
    reordered = plan(f"reward=[{part('b', 0)}, {part('a', 1)}]", "data.chat=false")
    assert find_resume(folder, reordered).changes == ["data.chat: False (it was None)"]
    with pytest.raises(BadInput, match=r"other code in r\.py"):
        find_resume(folder, plan(f"reward=[{part('b', 1)}, {part('a', 0)}]"))


@pytest.mark.parametrize("rubric", ["rubric.txt", "rubric.py"])
def test_a_file_that_the_reward_reads_as_it_loads_counts_as_its_code(plan, folder, tmp_path, rubric):
    (tmp_path / "graded.py").write_text(
        "from pathlib import Path\n"
        f"TEXTS = [Path(__file__).with_name(name).read_text() for name in ('{rubric}', '.env')]\n"
        "def score(completion): return 1"
    )
    for name in (rubric, ".env"):
        (tmp_path / name).write_text("old")
    run(plan("reward=graded.py:score"), stop_after=2)
    (tmp_path / ".env").write_text("new")
    assert find_resume(folder, plan("reward=graded.py:score")).changes == []
    (tmp_path / rubric).write_text("new")
    with pytest.raises(BadInput, match=f"other code in {rubric}"):
        find_resume(folder, plan("reward=graded.py:score"))


def test_figures_under_another_rubric_are_not_ranked_together(plan, tmp_path):
    (tmp_path / "graded.py").write_text(
        f"with open('{tmp_path}/rubric.txt') as file: RUBRIC = file.read()\ndef score(completion): return 1"
    )
    fingerprints = []
    for text in ("old", "old", "new"):
        (tmp_path / "rubric.txt").write_text(text)
        fingerprints.append(_fingerprint(plan("reward=graded.py:score")))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_other_pixels_under_the_same_name_need_the_flag(plan, folder, tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "<image>1+1=", "answer": 2, "image": "a.png"}')
    (tmp_path / "a.png").write_bytes(saved(shade(40)))
    run(plan(model := f"model={tiny('qwen3_5')}"), stop_after=2)
    assert find_resume(folder, plan(model)).changes == []
    (tmp_path / "a.png").write_bytes(saved(shade(90)))
    with pytest.raises(BadInput, match="other images or videos"):
        find_resume(folder, plan(model))


def test_a_resume_reads_the_hub_commit_that_the_run_began_from_also_at_its_url(plan, folder, tmp_path):
    made = plan(f"checkpoint.url=file://{tmp_path}/store")
    job = made.job.model_copy(update={"model": "org/model"})
    model = dataclasses.replace(made.model, source=ModelSource(name="org/model", revision="abc"))
    assert saved_manifest(job, asks_url=True) is None
    run(dataclasses.replace(made, job=job, model=model), stop_after=2)
    RemoteStore.of(job, folder).upload(folder.checkpoints / "step-000002", keep=2)
    saved = saved_manifest(job)
    assert (revision_of(saved.model, job.model), revision_of(saved.model, made.job.model)) == ("abc", None)
    shutil.rmtree(folder.path)
    assert saved_manifest(job, asks_url=True) == saved


def test_a_folder_called_adapter_is_in_the_way_of_lora_only(plan, folder):
    folder.adapter.mkdir(parents=True)
    assert RunFolder.of(plan().job).check() is None
    with pytest.raises(BadInput, match="would overwrite its adapter"):
        RunFolder.of(plan("lora.rank=2").job).check()


@pytest.mark.parametrize(
    ("error", "state", "text"),
    [
        (JobFailed("rank 1 died"), "failed", "rank 1 died"),
        (KeyError("x"), "failed", "KeyError: 'x'"),
        (KeyboardInterrupt(), "cancelled", None),
    ],
)
def test_the_status_says_how_a_job_ended(folder, error, state, text):
    with folder.claim(), pytest.raises(type(error)), logger_in(folder).recording():
        raise error
    status = read_record(folder.status, JobStatus)
    assert (status.state, status.error) == (state, text)


def test_a_write_that_runs_out_of_room_leaves_the_file_as_it_was(tmp_path):
    path, long = tmp_path / "samples.jsonl", sample(2, completion="x" * 2**21)
    append_records(path, [sample(1)])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            append_records(path, [long])
        with pytest.raises(OSError, match="too large"):
            replace_text(path, long.completion)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    append_records(path, [sample(3)])
    assert [record.step for record in read_records(path, SampleRecord)] == [1, 3]
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_has_its_tokenizer_template_and_a_card_without_paths(plan, folder, tmp_path):
    (tmp_path / "mine.py").write_text("def score(completion): return 1")
    made = plan("reward=mine.py:score")
    run(made, stop_after=4)
    append_records(
        folder.evals,
        [
            EvalRecord(step=0, reward_mean=0.125, prompts=9),
            EvalRecord(step=4, reward_mean=0.75, prompts=8, failed=0),
        ],
    )
    run(made)
    exported = open_pretrained(ModelSource(name=str(folder.model)))
    assert exported.tokenizer.chat_template == made.model.tokenizer.chat_template
    assert json.loads((folder.model / "config.json").read_text())["dtype"] == "bfloat16"
    card = (folder.model / "README.md").read_text()
    assert "mine.py:score" in card
    assert "step 4: 0.750" in card
    assert "0.125" not in card  # Format 1 measured it by another rule.
    assert str(tmp_path.parent) not in card


def test_a_failed_export_keeps_the_earlier_model(plan, folder):
    run(made := plan())
    with pytest.raises(JobFailed), exporting(made, "float32", logger_in(folder)):
        raise JobFailed("the trainer died")
    assert list(folder.path.glob("model*/model.safetensors")) == [folder.model / "model.safetensors"]

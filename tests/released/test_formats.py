"""What a release stored still opens.

`format-1.tar.gz` is a control plane's folder, with a tiny model, as it lay in /srv/paceline. `letters` took
two steps, `unbroken` four of the same job, and `held` was cancelled before it started.
`format-1-defaults.tar.gz` holds job files, and their runs of two steps each, as they lay in /tmp/format-1.
`unbroken` took four steps of `gspo.yaml`. Never write either anew.
"""

import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from paceline.protocol.config.job_file import load_job
from paceline.protocol.records import EvalRecord, Event, SampleRecord, StepMetrics
from paceline.services.api.store import open_store
from paceline.services.jobs import plan_job, run_job
from paceline.services.plan.limits.cluster import Cluster
from paceline.services.plan.memory.inputs import MemoryInputs
from paceline.services.plan.search.advice import plan_cluster
from paceline.services.run.changes import is_of_model
from paceline.services.run.checkpoints import read_manifest
from paceline.services.run.files import read_lines
from paceline.services.run.folder import RunFolder
from paceline.services.run.remote_store import RemoteStore
from tests.services.commands import paceline as paceline
from tests.services.faults import messages
from tests.services.jobs import records

STORED_AT = "/srv/paceline"


def unpack(name, stored_at, folder):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")
    for file in folder.glob("*/*/*.yaml"):
        file.write_text(file.read_text().replace(stored_at, str(folder)))


@pytest.fixture
def project(tmp_path):
    unpack("format-1-defaults.tar.gz", "/tmp/format-1", tmp_path)
    return tmp_path


@pytest.fixture
def jobs(tmp_path):
    """Returns the jobs by name. Only the paths are changed, to where the files now lie."""
    unpack("format-1.tar.gz", STORED_AT, tmp_path)
    with closing(sqlite3.connect(tmp_path / "state/jobs.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE jobs SET entry = replace(entry, ?, ?)", (STORED_AT, str(tmp_path)))
    with open_store(tmp_path / "state") as store:
        return {entry.name: entry for entry in store.catalog.page([], "", None, 10)[0]}


def test_the_database_lists_its_jobs_with_their_keys(jobs):
    assert [(name, job.state, job.step, job.idempotency_key == "first") for name, job in jobs.items()] == [
        ("held", "cancelled", 0, False),
        ("unbroken", "succeeded", 4, False),
        ("letters", "succeeded", 2, True),
    ]


def test_every_stored_value_is_read(jobs):
    folder = RunFolder(Path(jobs["unbroken"].folder))
    kinds = {"metrics": StepMetrics, "evals": EvalRecord, "events": Event, "samples": SampleRecord}
    for name, kind in kinds.items():
        found = [record.model_dump(mode="json") for record, _ in read_lines(getattr(folder, name), kind)]
        assert found
        for record, stored in zip(found, records(folder.path, name), strict=True):
            assert stored.items() <= record.items()


@pytest.mark.usefixtures("warm_cluster")
def test_a_run_resumes_as_that_release_would_have_gone_on(jobs):
    resumed, unbroken = (Path(jobs[name].folder) for name in ("letters", "unbroken"))
    before = records(resumed, "metrics")
    assert run_job(load_job(resumed / "job.yaml", ["steps=4"])).state == "succeeded"
    after = records(resumed, "metrics")
    assert after[:2] == before
    assert read_manifest(resumed / "checkpoints/step-000004").layout_keys["rollout.replicas"] == 1
    for key in ("grad_norm", "reward_mean", "entropy"):
        expected = [step[key] for step in records(unbroken, "metrics")]
        assert [step[key] for step in after] == pytest.approx(expected, rel=1e-4)


def test_a_run_keeps_its_one_gpu_on_a_machine_with_eight(project):
    for stored in (project / "runs/gspo").glob("*.yaml"):
        stored.write_text(stored.read_text().replace("device: cpu", "device: auto"))
    plan = plan_job(load_job(project / "gspo.yaml", ["device=auto", "steps=4"]))
    inputs, eight = MemoryInputs.of(plan), Cluster.of(8)
    assert [plan_cluster(inputs, eight, keys).layout.gpus for keys in (plan.layout_keys, {})] == [1, 8]


def test_a_checkpoint_exports_the_weights_that_its_release_did(paceline, project):
    status, said = paceline("export", project / "runs/gspo", "--out", project / "out")
    assert status == 0, said
    ours, theirs = (load_file(project / each / "model.safetensors") for each in ("out", "runs/gspo/model"))
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.usefixtures("warm_cluster")
def test_a_fork_goes_on_as_that_release_would_have(paceline, project):
    status, said = paceline("fork", project / "runs/gspo", "--out", project / "fork", "steps=4")
    assert status == 0, said
    ours, theirs = (records(project / each, "metrics") for each in ("fork", "runs/unbroken"))
    assert [step["grad_norm"] for step in ours] == pytest.approx([s["grad_norm"] for s in theirs], rel=1e-4)


@pytest.mark.usefixtures("warm_cluster")
def test_a_run_keeps_the_defaults_that_it_was_saved_with_on_every_resume(paceline, project):
    job, run = project / "gspo.yaml", project / "runs/gspo"
    export = (run / "model/model.safetensors").read_bytes()
    assert "all 2 steps are done" in paceline("run", job)[1]
    for steps in (3, 4):
        assert paceline("run", job, f"steps={steps}")[0] == 0
    after, unbroken = records(run, "metrics"), records(project / "runs/unbroken", "metrics")
    assert sum(step["unscored"] for step in unbroken[2:])
    for key in ("grad_norm", "reward_mean", "updates", "unscored"):
        assert [step[key] for step in after] == pytest.approx([step[key] for step in unbroken], rel=1e-4)
    assert [text.partition("applying ")[2] for text in messages(run, "changed_setting")] == [
        "steps: 3 (it was 2)",
        "steps: 4 (it was 3)",
    ]
    assert (run / "model-step-000002/model.safetensors").read_bytes() == export
    assert read_manifest(run / "checkpoints/step-000004").format_version == 2
    status, said = paceline("check", job, "steps=5", "scoring.on_failure=penalize")
    assert (status, "scoring.on_failure: penalize (it was skip)" in said) == (2, True)


@pytest.mark.usefixtures("warm_cluster")
def test_a_run_that_only_its_url_has_keeps_them_too(paceline, project):
    url, run = f"file://{project}/store", project / "runs/gspo"
    RemoteStore(url, RunFolder(run)).upload(run / "checkpoints/step-000002", keep=1)
    shutil.rmtree(run)
    assert paceline("run", project / "gspo.yaml", "steps=3", f"checkpoint.url={url}")[0] == 0
    expected = records(project / "runs/unbroken", "metrics")[2]["grad_norm"]
    assert records(run, "metrics")[2]["grad_norm"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("warm_cluster")
def test_rows_that_now_get_other_tokens_go_on_when_that_is_asked_for(paceline, project):
    job, run = project / "sft.yaml", project / "runs/sft"
    (project / "chats.jsonl").touch()
    status, said = paceline("run", job, "steps=5")
    assert status == 2
    for reason in ("other rows in data.train", "though their files do not", "rises again", "--apply-changes"):
        assert reason in said
    assert paceline("run", job, "steps=5", "--apply-changes")[0] == 0
    assert "From step 3: other rows in data.train" in (run / "model/README.md").read_text()
    assert (run / "adapter-step-000002/adapter_model.safetensors").exists()


def test_rows_whose_files_are_older_than_the_run_resume_plainly(paceline, project):
    job = project / "sft.yaml"
    assert "(finished)" in paceline("check", job)[1]
    status, said = paceline("check", job, "steps=3", "optimizer.schedule=constant")
    assert (status, "whose files are unchanged" in said) == (0, True)
    (project / "chats.jsonl").touch()
    status, said = paceline("check", job, "steps=3", "optimizer.schedule=constant")
    assert (status, "other rows in data.train" in said) == (2, True)


def test_old_fingerprints_still_tell_models_and_adapters_apart(paceline, project):
    job = project / "distill.yaml"
    status, said = paceline("check", job, "steps=3")
    assert (status, "resumes after step 2" in said) == (0, True)
    plan = plan_job(load_job(job, ["steps=3"]))
    assert plan.lora.dropout == 0.1  # the starting adapter's
    assert is_of_model(read_manifest(project / "runs/distill/checkpoints/step-000002"), plan)
    assert "another teacher" in paceline("check", job, "steps=3", "algorithm.teacher=./model")[1]
    assert "another model" in paceline("check", job, "steps=3", "model=./teacher")[1]
    assert (
        "another starting adapter"
        in paceline("check", job, "steps=3", "lora.adapter=./runs/distill/adapter")[1]
    )


def test_a_copy_with_its_shipped_files_names_nothing_of_its_original(jobs, tmp_path):
    copy = shutil.copytree(jobs["letters"].folder, tmp_path / "copy")
    job = load_job(copy / "job.yaml")
    assert (job.output, job.data.train) == (str(copy), [str(copy / "files/rows.jsonl")])
    assert job.reward[0].name == f"{copy}/files/letters.py:letters"

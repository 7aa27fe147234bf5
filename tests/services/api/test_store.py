"""The job database across restarts, and what becomes of a job whose process is gone."""

import json
import sqlite3
import subprocess

import pytest

from paceline.protocol.config.job_file import dump_job, load_job
from paceline.protocol.errors import BadInput
from paceline.protocol.records import EVICTED, JobStatus
from paceline.protocol.rest import JobRequest
from paceline.services.api.exit_handling import MAX_RESTARTS, handle_exit
from paceline.services.api.store import open_store
from paceline.services.cluster.ray_jobs import RayJob
from paceline.services.run.folder import RunFolder
from tests.services.api.servers import UNCHECKED_JOB

KILLED, STOPPED, REFUSED = (
    RayJob(True, False, -9, ""),
    RayJob(True, True, None, ""),
    RayJob(True, False, 2, ""),
)


def leave_folder(state, job_id, status):
    folder = RunFolder(state / job_id)
    folder.create(job_id)
    folder.status.write_text(JobStatus(id=job_id, name="old", state=status, step=3).model_dump_json())
    return folder


def test_run_folders_that_the_database_lacks_are_taken_in(tmp_path):
    state = tmp_path / "state"
    leave_folder(state, "600d", "succeeded")
    leave_folder(state, "dead", "running")
    leave_folder(state, "bad", "running").status.write_text("{")
    (state / "11aa").symlink_to(leave_folder(tmp_path, "11aa", "succeeded").path)
    for _ in range(2):
        with open_store(state) as store:
            assert store.catalog.ids() == {"600d", "dead", "bad"}
            assert (store.catalog.find("600d").state, store.catalog.find("600d").step) == ("succeeded", 3)
            assert [entry.id for entry in store.catalog.with_process()] == ["dead"]
            assert "status.json is damaged" in store.catalog.find("bad").error


def test_the_queue_and_its_keys_outlast_the_server(tmp_path):
    request = JobRequest.model_validate(UNCHECKED_JOB)
    with open_store(tmp_path) as store:
        first, _ = store.submit(request, "key")
        store.submit(request, None)
    with open_store(tmp_path) as store:
        assert store.catalog.first_in_queue() == first
        assert store.submit(request, "key") == (first, False)


def test_a_secret_that_only_an_old_job_file_holds_outlasts_the_next_launch(tmp_path):
    with open_store(tmp_path) as store:
        folder = leave_folder(tmp_path, "600d", "failed")
        reward = {"name": "/r.py:grade", "options": {"password": "it's mine"}}
        folder.job.write_text(json.dumps(UNCHECKED_JOB | {"reward": reward}))
        store.secrets_for_launch(folder)
        folder.job.write_text(dump_job(load_job(folder.job)))
        script = store.secrets_for_launch(folder)
    echo = f". {script} && echo $REWARD_GRADE_PASSWORD"
    assert subprocess.check_output(["sh", "-c", echo], text=True) == "it's mine\n"
    assert script.stat().st_mode & 0o777 == 0o600


def test_a_newer_or_damaged_database_is_refused_and_left_alone(tmp_path):
    sqlite3.connect(path := tmp_path / "jobs.sqlite").execute("PRAGMA user_version = 2")
    for content, message in ((path.read_bytes(), "from a newer Paceline"), (b"text" * 99, "move it away")):
        path.write_bytes(content)
        with pytest.raises(BadInput, match=message), open_store(tmp_path):
            pass
        assert path.read_bytes() == content


@pytest.fixture
def running(tmp_path):
    with open_store(tmp_path) as store:
        entry, _ = store.submit(JobRequest.model_validate(UNCHECKED_JOB), None)
    return entry.model_copy(
        update={"state": "running", "has_process": True, "is_ours": True, "is_placed": True}
    )


@pytest.mark.parametrize(
    ("changes", "ray_job", "said", "state"),
    [
        ({}, KILLED, "running", "queued"),
        ({}, KILLED, "succeeded", "succeeded"),
        ({}, KILLED, "failed", "failed"),
        ({}, STOPPED, "running", "cancelled"),
        ({}, REFUSED, "running", "failed"),
        ({}, None, "failed", "queued"),  # The cluster died under it.
        ({}, None, "succeeded", "succeeded"),
        ({"state": "paused"}, KILLED, "paused", "paused"),
        ({"is_placed": False, "state": "starting"}, KILLED, "queued", "failed"),
        ({"is_placed": False, "state": "queued"}, KILLED, "queued", "queued"),
        ({"is_cancelling": True}, None, "running", "cancelled"),
        ({"origin": "cluster", "is_ours": False}, None, "running", "failed"),
    ],
)
def test_only_a_job_that_was_cut_off_starts_again(running, changes, ray_job, said, state):
    status = JobStatus(id=running.id, name="job", state=said)
    assert handle_exit(running.model_copy(update=changes), ray_job, status)["state"] == state


@pytest.mark.parametrize(
    ("changes", "ray_job", "error", "state"),
    [
        ({}, KILLED, EVICTED, "queued"),
        ({}, KILLED, None, "cancelled"),
        ({}, STOPPED, EVICTED, "cancelled"),
        ({"is_cancelling": True}, KILLED, EVICTED, "cancelled"),
        ({"origin": "cluster", "is_ours": False}, None, EVICTED, "cancelled"),
    ],
)
def test_after_a_sigterm_that_nobody_asked_for_a_job_starts_again(running, changes, ray_job, error, state):
    status = JobStatus(id=running.id, name="job", state="cancelled", error=error)
    assert handle_exit(running.model_copy(update=changes), ray_job, status)["state"] == state


def test_a_job_that_keeps_dying_without_progress_fails(running, tmp_path):
    def die():
        changes = handle_exit(running, KILLED, None)
        running.revivals, running.revived_from = changes.get("revivals"), changes.get("revived_from")
        return changes["state"]

    assert [die() for _ in range(MAX_RESTARTS)] == ["queued"] * MAX_RESTARTS
    (tmp_path / running.id / "checkpoints" / "step-000005").mkdir(parents=True)
    assert [die() for _ in range(MAX_RESTARTS + 1)] == ["queued"] * MAX_RESTARTS + ["failed"]

"""What a release stored still opens.

`format-1.tar.gz` is a control plane's folder, with a tiny model, as it lay in /srv/paceline. `letters` took
two steps, `unbroken` four of the same job, and `held` was cancelled before it started. Never write it anew.
"""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from protocol.job_file import load_job
from protocol.records import EvalRecord, Event, SampleRecord, StepMetrics
from services.api.store import open_store
from services.jobs import run_job
from services.run.files import read_lines
from services.run.folder import RunFolder
from tests.services.jobs import records

STORED_AT = "/srv/paceline"


@pytest.fixture
def jobs(tmp_path):
    """By name. Only the paths are changed, to where the files now lie."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in tmp_path.glob("state/*/*.yaml"):
        file.write_text(file.read_text().replace(STORED_AT, str(tmp_path)))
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
    for key in ("grad_norm", "reward_mean", "entropy"):
        expected = [step[key] for step in records(unbroken, "metrics")]
        assert [step[key] for step in after] == pytest.approx(expected, rel=1e-4)

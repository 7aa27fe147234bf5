"""Which local files go with a job."""

import pytest

from paceline.protocol.config.job_file import load_job
from paceline.protocol.errors import BadInput
from paceline.protocol.rest import Job
from paceline.services.client import shipping
from paceline.services.client.connection import Connection
from paceline.services.run.folder import RunFolder

FILES = {
    "jobs/job.yaml": "model: a/b\ndata: {train: ../data/train.jsonl}\nreward: ../code/reward.py:score",
    "code/reward.py": "import json, grading.maths\ndef score(completion):\n    from near import x\n",
    "code/near.py": "import far",
    "code/far.py": "import near",
    "code/unused.py": "",
    "code/grading/maths.py": "",
    "data/train.jsonl": "1",
    "data/parts [new]/a.csv": "2",
    "data/parts [new]/deep/é.csv": "3",
    "data/parts [new]/.hidden": "4",
    "pictures/cat.png": "5",
}
CODE = {"code/reward.py", "code/near.py", "code/far.py", "code/grading/maths.py"}
PARTS = {"data/parts [new]/a.csv", "data/parts [new]/deep/é.csv"}


@pytest.fixture
def ship(held, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def ship(*overrides, extras=()):
        job, server = load_job(tmp_path / "jobs/job.yaml", overrides), Connection(held.url)
        request = shipping.shipped(job, tmp_path / "jobs", [tmp_path / e for e in extras], server, print)
        folder = RunFolder(held.state / server.call(Job, "POST", "/v1/jobs", json=request).id)
        found = {str(p.relative_to(folder.shipped)): p.read_text() for p in folder.shipped.rglob("*.*")}
        assert found == {name: FILES[name] for name in found}
        return set(found), load_job(folder.job).data.train[0].removeprefix(f"{folder.shipped}/")

    return ship


@pytest.mark.parametrize(
    ("source", "files"),
    [
        ("data/train.jsonl", {"data/train.jsonl"}),
        ("data/parts [new]", PARTS),
        ("data/parts [new]/**/*.csv", PARTS),
        ("data/*.jsonl", {"data/train.jsonl"}),
    ],
)
def test_a_source_goes_with_the_code_and_what_that_imports(ship, source, files):
    assert ship(f"data.train=../{source}") == (CODE | files, source)


@pytest.mark.parametrize("source", ["builtin:ages/train", "/on/the/cluster.jsonl"])
def test_other_sources_stay_as_they_are_and_further_files_can_go(ship, source):
    assert ship(f"data.train={source}", extras=["pictures"]) == (CODE | {"pictures/cat.png"}, source)


def test_a_missing_large_or_endless_source_is_refused(ship, tmp_path, monkeypatch):
    with pytest.raises(BadInput, match=r"typo\.jsonl does not exist"):
        ship("data.train=typo.jsonl")
    (tmp_path / "data/train.jsonl").write_bytes(b"x" * 2**24)
    with pytest.raises(
        BadInput, match=r"train\.jsonl: the body is past the limit of 1,048,576 bytes.*--no-ship"
    ):
        ship()
    monkeypatch.setattr(shipping, "MAX_FILES", 3)
    with pytest.raises(BadInput, match="can ship 3 files"):
        ship()

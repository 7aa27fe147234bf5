"""The ranks hash and upload their own shards, and the controller commits them."""

import pytest
from fsspec.implementations.local import LocalFileSystem

from paceline.services.controller.groups.trainers import PolicyAndCritic
from paceline.services.run import checkpoints
from tests.services.faults import messages
from tests.services.jobs import offline_job, run_job

pytestmark = pytest.mark.usefixtures("warm_cluster")


def test_the_controller_reads_shards_only_where_the_ranks_cannot_upload(tmp_path, tiny, monkeypatch):
    hashed, sent, store = [], [], tmp_path / "store"
    digest, put, upload = checkpoints.file_digest, LocalFileSystem.put_file, PolicyAndCritic.upload

    def upload_or_miss_the_mount(trainers, checkpoint, url):
        return upload(trainers, checkpoint, f"{url}-unmounted" if checkpoint.name.endswith("1") else url)

    monkeypatch.setattr(checkpoints, "file_digest", lambda path: hashed.append(path) or digest(path))
    monkeypatch.setattr(LocalFileSystem, "put_file", lambda *args: sent.append(args[1]) or put(*args))
    monkeypatch.setattr(PolicyAndCritic, "upload", upload_or_miss_the_mount)
    settings = {"trainer": {"parallel": {"fsdp": 2}}, "checkpoint": {"every": 1, "url": store.as_uri()}}
    run_job(offline_job(tmp_path, tiny(), "sft", steps=2, **settings))

    for paths in (hashed, sent):
        shards = sorted(str(path) for path in paths if str(path).endswith(".distcp"))
        first = tmp_path / "run/checkpoints/step-000001/trainer"
        assert shards == [f"{first}/__{rank}_{part}0.distcp" for rank in (0, 1) for part in ("", "moments_")]
    assert messages(tmp_path / "run", "upload")[0].startswith("the controller uploads step 1 alone")
    assert not (tmp_path / "store-unmounted").exists()
    for name in ("step-000001", "step-000002"):
        manifest = checkpoints.verified(store / name)
        assert manifest.file_digests.keys() == manifest.file_sizes.keys()

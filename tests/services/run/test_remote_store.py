"""Checkpoints on a real S3 server."""

import fsspec
import pytest

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.operations import CheckpointSpec
from paceline.protocol.errors import BadInput
from paceline.protocol.messages import UploadRequest
from paceline.protocol.records import JobStatus
from paceline.services.run.checkpoints import MANIFEST
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import Observer, RunLogger
from paceline.services.run.remote_store import RemoteStore, repair_checkpoints
from paceline.workers.engine.state.shard_upload import ShardUpload
from tests.services.run.test_checkpoints import newest_weights, save
from tests.services.s3_server import prefix_policy


def joined(path, url):
    folder = RunFolder(path)
    remote = RemoteStore(url, folder)
    job_id = (folder.check() or folder.create()).id
    news = remote.fetch(job_id)
    remote.own(job_id)
    return folder, remote, news


@pytest.fixture
def stored(tmp_path, bucket):
    """This run has uploaded three steps and keeps two."""
    folder, remote, news = joined(tmp_path / "first", bucket)
    assert news == []
    for step in (1, 2, 3):
        folder.metrics.write_text("a step\n" * step)
        remote.upload(save(folder.checkpoints, step), keep=2)
    return folder, remote


def rewrite(url, text):
    with fsspec.open(url, "w", skip_instance_cache=True) as file:
        file.write(text)


def test_a_new_folder_goes_on_from_the_newest_and_the_old_run_stops_writing(stored, tmp_path, bucket):
    files, root = fsspec.url_to_fs(bucket, skip_instance_cache=True)
    assert [path.split("/")[-2] for path in files.glob(f"{root}/*/{MANIFEST}")] == [
        "step-000002",
        "step-000003",
    ]
    folder, _, news = joined(tmp_path / "second", bucket)
    assert (newest_weights(folder.checkpoints), folder.metrics.read_text()) == ("step 3", "a step\n" * 3)
    assert news == [f"fetched step-000003 from {bucket}"]
    with pytest.raises(BadInput, match="has taken over"):
        stored[1].upload(save(stored[0].checkpoints, 4), keep=2)
    with pytest.raises(BadInput, match="holds the checkpoints of another run"):
        joined(stored[0].path, bucket)


@pytest.mark.usefixtures("stored")
def test_an_unfinished_or_damaged_copy_is_passed_over_but_never_for_a_fresh_start(tmp_path, bucket):
    rewrite(f"{bucket}/step-000004/trainer/weights", "step 4")
    rewrite(f"{bucket}/step-000003/trainer/weights", "step ?")
    folder, _, news = joined(tmp_path / "second", bucket)
    assert newest_weights(folder.checkpoints) == "step 2"
    assert "has changed since it was saved" in news[0]
    rewrite(f"{bucket}/step-000002/{MANIFEST}", "{")
    with pytest.raises(BadInput, match=r"no checkpoint in s3://.* is usable"):
        joined(tmp_path / "third", bucket)


def test_a_damaged_checkpoint_is_fetched_again_also_within_a_job(stored, bucket):
    folder, _ = stored
    (folder.checkpoints / "step-000003/trainer/weights").write_text("step ?")
    assert newest_weights(folder.checkpoints) == "step 2"
    logger = RunLogger(folder, JobStatus(id=folder.check().id, name="job", state="recovering"), Observer())
    job = {"model": "m", "data": {"train": "rows.jsonl"}, "reward": "exact", "checkpoint": {"url": bucket}}
    repair_checkpoints(JobSpec.model_validate(job), logger)
    assert newest_weights(folder.checkpoints) == "step 3"
    assert f"fetched step-000003 from {bucket}" in folder.events.read_text()


def test_the_last_upload_is_made_up_for_and_only_our_own_files_are_pruned(stored, bucket):
    folder, remote = stored
    rewrite(f"{bucket}/step-000002/notes.txt", "mine")
    folder.model.mkdir()
    for shard in ("old", "new"):
        (folder.model / shard).write_text(shard)
        remote.upload_results(save(folder.checkpoints, 4), 1, [folder.model / shard])
    files, root = fsspec.url_to_fs(bucket, skip_instance_cache=True)
    assert [name.removeprefix(f"{root}/") for name in files.find(root) if ".jsonl" not in name] == [
        f"exports/step-000004/{MANIFEST}",
        "exports/step-000004/model/new",
        "owner",
        "step-000002/notes.txt",
        f"step-000004/{MANIFEST}",
        "step-000004/trainer/weights",
    ]


def test_a_failed_upload_prunes_nothing(stored, tmp_path, bucket, monkeypatch):
    folder, remote = stored
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(remote._files, "put_file", None)
        remote.upload(save(folder.checkpoints, 4), keep=1)
    assert newest_weights(joined(tmp_path / "second", bucket)[0].checkpoints) == "step 3"


def test_a_url_that_cannot_be_used_is_refused_before_the_job_starts(tmp_path):
    (tmp_path / "file").touch()
    for url, message in (("nope://x", "Protocol not known"), (f"file://{tmp_path}/file/x", "cannot use")):
        with pytest.raises(BadInput, match=message):
            joined(tmp_path / "run", url)
    with pytest.raises(ValueError, match="pattern"):
        CheckpointSpec(url="s3://key:secret@bucket/run")


def test_a_policy_that_allows_only_the_prefix_is_enough(tmp_path, bucket):
    def by_a_rank():
        request = UploadRequest(folder=checkpoint / "trainer", url=url, target=f"{checkpoint.name}/trainer")
        return [f"trainer/{name}" for name in ShardUpload(request, ["weights"])._sending.result()]

    with prefix_policy(url := f"{bucket}/runs/ages") as denied:
        folder, remote, _ = joined(tmp_path / "first", url)
        for step in (1, 2):
            remote.upload(checkpoint := save(folder.checkpoints, step), 1, by_a_rank)
        folder.model.mkdir()
        (folder.model / "shard").write_text("weights")
        remote.upload_results(save(folder.checkpoints, 3), 1, [folder.model / "shard"])
        assert remote._names(committed=False) == ["step-000003"]
        assert newest_weights(joined(tmp_path / "second", url)[0].checkpoints) == "step 3"
        assert all(request.startswith("GET /bucket?") for request in denied)  # s3fs looks at a parent.
        with pytest.raises(BadInput, match=r"cannot use .*/other: PermissionError"):
            joined(tmp_path / "third", f"{bucket}/other")


def test_a_rank_takes_fsspec_s_variables_that_came_after_its_imports(tmp_path, monkeypatch):
    (tmp_path / "weights").write_text("a shard")
    monkeypatch.setattr(fsspec.config, "conf", {})
    monkeypatch.setenv("FSSPEC_FILE", '{"auto_mkdir": true}')
    request = UploadRequest(folder=tmp_path, url=(tmp_path / "store").as_uri(), target="trainer")
    assert ShardUpload(request, ["weights"])._sending.result() == ["weights"]
    assert (tmp_path / "store/trainer/weights").read_text() == "a shard"


def test_a_mistyped_bucket_is_refused_and_not_created(tmp_path, s3):
    with pytest.raises(BadInput, match=r"cannot use s3://bukcet/run: .*bucket does not exist"):
        joined(tmp_path / "run", "s3://bukcet/run")
    assert fsspec.filesystem("s3", skip_instance_cache=True).ls("") == ["bucket"]


def test_a_shard_that_a_rank_has_sent_elsewhere_is_made_up_for(stored, tmp_path, bucket):
    folder, remote = stored
    remote.upload(save(folder.checkpoints, 4), 1, lambda: ["trainer/weights"])
    assert newest_weights(joined(tmp_path / "second", bucket)[0].checkpoints) == "step 4"

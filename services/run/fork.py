"""A fork is a new run folder that starts with another run's checkpoint. Its job then simply resumes."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import dump_job, load_job, with_paths
from paceline.protocol.config.sweeps import name_of_fork
from paceline.protocol.errors import BadInput
from paceline.protocol.records import Parent, RunInfo
from paceline.services.run.checkpoints import MANIFEST, path_of, read_manifest
from paceline.services.run.files import end_of_step, read_record, replacing_folder
from paceline.services.run.folder import RunFolder
from paceline.workers.runtime.flushing import flush_folder


def lay_out_fork(
    run: RunFolder,
    checkpoint: Path,
    fork: RunFolder,
    overrides: Sequence[str],
    *,
    base: Path,
    job_id: str | None = None,
) -> JobSpec:
    """Fills `fork`, and returns its job. Paths in overrides are relative to `base`. `run` is only read."""
    original, step = load_job(run.job), read_manifest(checkpoint).step
    parent_id = read_record(run.info, RunInfo).id
    fork.create(job_id, Parent(id=parent_id, name=original.name, folder=str(run.path), step=step))
    # What came with the job comes along, so that the fork outlives its parent.
    for theirs, own, copy in ((run.shipped, fork.shipped, _share), (run.inputs, fork.inputs, shutil.copy2)):
        if theirs.is_dir():
            shutil.copytree(theirs, own, copy_function=copy, dirs_exist_ok=True)
    job = _job_of_fork(run, fork, original, overrides, base, step)
    _take_checkpoint(run, checkpoint, fork, job)
    for theirs, own in ((run.metrics, fork.metrics), (run.evals, fork.evals)):
        if size := end_of_step(theirs, step):
            with theirs.open("rb") as file:
                own.write_bytes(file.read(size))
    fork.job.write_text(dump_job(job), encoding="utf-8")
    flush_folder(fork.path)
    return job


def _job_of_fork(
    run: RunFolder, fork: RunFolder, original: JobSpec, overrides: Sequence[str], base: Path, step: int
) -> JobSpec:
    resets = ["checkpoint.url=null"]  # Two runs at one URL would prune each other's checkpoints.
    if any(override.startswith("algorithm.name=") for override in overrides):
        # The parent's job file spells out its algorithm's defaults, which would hide those of the new one.
        own = original.algorithm.model_dump(mode="json", exclude_defaults=True)
        resets.append(f"algorithm={json.dumps(own)}")
    job = load_job(run.job, [*resets, *overrides], base=base)
    if job.output != original.output:
        raise BadInput("a fork takes no override of 'output'; name its folder with --out")
    if job.checkpoint.url and job.checkpoint.url.rstrip("/") == (original.checkpoint.url or "").rstrip("/"):
        raise BadInput("checkpoint.url is the parent's; a fork needs its own")

    def moved(name: str) -> str:
        for theirs, own in ((run.shipped, fork.shipped), (run.inputs, fork.inputs)):
            if Path(name).is_relative_to(former := Path(str(original.output), theirs.name)):
                return str(own / Path(name).relative_to(former))
        return name

    name = name_of_fork(job, step, overrides) if job.name == original.name else job.name
    job = with_paths(job, source=moved, code=moved, model=moved)
    return job.model_copy(update={"name": name, "output": str(fork.path)})


def _take_checkpoint(run: RunFolder, checkpoint: Path, fork: RunFolder, job: JobSpec) -> None:
    manifest = read_manifest(checkpoint)
    with replacing_folder(path_of(fork.checkpoints, manifest.step)) as folder:
        for name in manifest.file_sizes:
            if not (folder / name).resolve().is_relative_to(folder.resolve()):
                raise BadInput(f"{checkpoint / MANIFEST} names a file outside its checkpoint")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            _share(checkpoint / name, folder / name)
        # A resume refuses another seed, which a fork may well want. Its name is no change of the run.
        settings = manifest.job and manifest.job | {"name": job.name}
        own = manifest.model_copy(update={"seed": job.seed, "job": settings})
        (folder / MANIFEST).write_text(own.model_dump_json(indent=2))
    if not manifest.job and (saved_job := run.format_1_job()):
        shutil.copy(saved_job, fork.saved_job)


def _share(source: str | Path, target: str | Path) -> None:
    """These files are never written again, so a hard link serves as a copy. An existing target stays."""
    if Path(target).exists():
        return
    try:
        Path(target).hardlink_to(Path(source).resolve())
    except OSError:  # The disk is another, or has no hard links.
        shutil.copy2(source, target)

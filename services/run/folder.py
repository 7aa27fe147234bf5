"""Where everything lies in a run folder, and who may write to it."""

import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.job_file import load_job
from paceline.protocol.config.moved_runs import APPLIED_JOB, RUN_INFO, former_place
from paceline.protocol.config.secret_options import remember_secrets_of, spelt_out_secrets
from paceline.protocol.errors import BadInput
from paceline.protocol.records import Parent, RunInfo
from paceline.services.run.files import read_record, replace_text, separate_from_links


class RunFolder:
    def __init__(self, path: Path, *, has_adapter: bool = False) -> None:
        self.path, self._has_adapter = path, has_adapter
        self.info = path / RUN_INFO
        self.job = path / "job.yaml"
        self.applied_job = path / APPLIED_JOB
        # A resume replaces .applied.yaml before it has saved a checkpoint that holds its own settings.
        self.saved_job = path / ".format-1.yaml"
        self.history = path / ".history.json"  # what the next checkpoint's manifest takes over
        self.export_record = path / ".export.json"
        self.status = path / "status.json"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples.jsonl"
        self.evals = path / "evals.jsonl"
        self.eval_samples = path / "eval_samples.jsonl"
        self.step_records = self.metrics, self.samples, self.evals, self.eval_samples
        self.events = path / "events.jsonl"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.adapter = path / "adapter"  # Within model/, transformers would load it in place of the model.
        self.logs = path / "logs"
        self.controller_log = self.logs / "controller.log"  # of a job that the control plane started
        self.tensorboard = path / "tensorboard"
        self.shipped = path / "files"  # what came with a submission
        self.inputs = path / "inputs"  # the callables and rows that a Python program gave
        self.reference = path / ".reference"  # its weights while the job runs, if they are refreshed
        self.traces = path / "traces"
        self.secrets = path / ".secrets.sh"  # only where job.yaml was the one copy of a secret

    @classmethod
    def of(cls, job: JobSpec) -> Self:
        assert job.output is not None, "resolve_paths sets it"
        return cls(Path(job.output), has_adapter=job.lora is not None)

    def picture(self, name: str) -> Path:
        return self.path / "pictures" / f"{name}.jpg"

    def check(self) -> RunInfo | None:
        """Returns the run that is here, if any, and refuses a place that holds something else."""
        if self.info.exists():
            info = read_record(self.info, RunInfo)
            if "format_version" not in info.model_fields_set:
                raise BadInput(
                    f"output: {self.path} is no run folder, as its {RUN_INFO} is another program's"
                )
            return info
        if file := next((path for path in (self.path, *self.path.parents) if path.is_file()), None):
            raise BadInput(f"output: {file} is a file")
        ours = (
            self.job,
            *self.step_records,
            self.events,
            self.status,
            self.checkpoints,
            self.model,
            self.logs / "failure.log",
            *([self.adapter] if self._has_adapter else []),
        )
        if taken := next((path for path in ours if path.exists()), None):
            raise BadInput(
                f"output: {self.path} is no run folder, and a run would overwrite its {taken.name}"
            )
        return None

    def create(self, job_id: str | None = None, parent: Parent | None = None) -> RunInfo:
        info = RunInfo(id=job_id or new_job_id(), parent=parent)
        self.path.mkdir(parents=True, exist_ok=True)
        replace_text(self.info, info.model_dump_json(indent=2))
        return info

    def parent(self) -> Parent | None:
        """This is None also where `run.json` cannot be read."""
        with suppress(BadInput, OSError):
            return read_record(self.info, RunInfo).parent
        return None

    def format_1_job(self) -> Path | None:
        """Returns the job file that a checkpoint without settings was saved with."""
        return next(filter(Path.exists, (self.saved_job, self.applied_job)), None)

    def is_claimed(self) -> bool:
        """This is also False where the lock cannot be tested."""
        try:
            if (lock := self.path / ".lock").exists():
                with FileLock(lock, blocking=False):
                    pass
        except OSError as error:
            return isinstance(error, Timeout)
        return False

    @contextmanager
    def claim(self) -> Iterator[RunInfo]:
        """Makes this process the folder's one writer. The lock ends with the process, however that ends."""
        self.check()
        with ExitStack() as stack:
            try:
                self.logs.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.path / ".lock", timeout=1))  # `is_claimed` may hold it.
                info = self.check()
                if info and (original := self._original(info)):
                    self._refuse_shared_files(original)
                    info = self.create(parent=info.parent)
                info = info or self.create()
                for path in (*self.step_records, self.events, *self.logs.glob("*.log")):
                    separate_from_links(path)
            except Timeout:
                raise BadInput(f"another process is running the job in {self.path}") from None
            except OSError as error:
                raise BadInput(f"output: cannot write to {self.path}: {error.strerror}") from None
            yield info

    def spelt_out_secrets(self) -> dict[str, str]:
        """Returns the secrets that job.yaml holds in clear, as an earlier release or an edit leaves them."""
        try:
            return spelt_out_secrets(load_job(self.job))
        except BadInput:
            return {}

    def _refuse_shared_files(self, original: Path) -> None:
        """A link that was copied leads to the original's files, which this run would prune or overwrite."""
        for path in (self.checkpoints, self.model, self.adapter, *self.step_records):
            if path.resolve() == (original / path.name).resolve():
                raise BadInput(
                    f"{self.path} is a copy of {original}, and both keep their {path.name} in "
                    f"{path.resolve()}; replace the link with a copy, as `cp -rL` makes"
                )

    def _original(self, info: RunInfo) -> Path | None:
        """Under its original's id, a copy would share its inbox, its tracker's run and its checkpoint.url."""
        if info.id == self.path.name:  # A control plane knows it by that.
            return None
        original = Path(former_place(self.path) or self.path) / RUN_INFO
        if not os.path.isfile(original) or original.parent.samefile(self.path):  # noqa: PTH113 - it may be locked
            return None
        return original.parent if info.id in original.read_text() else None


def new_job_id() -> str:
    return secrets.token_hex(6)


def remember_secrets_in_folder(folder: RunFolder) -> None:
    """Has `redact` hide the job's secrets. A folder with a missing or damaged job file can still be shown."""
    with suppress(BadInput, OSError):
        _remember_secrets(folder.job, folder.job.stat().st_mtime_ns)


@lru_cache(maxsize=4096)
def _remember_secrets(job: Path, _version: int) -> None:
    remember_secrets_of(load_job(job))

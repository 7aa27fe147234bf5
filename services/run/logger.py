"""Everything that a running job records, and passes on to whoever watches it."""

import errno
import os
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import (
    FINAL_STATES,
    EvalRecord,
    Event,
    EventKind,
    JobStatus,
    SampleRecord,
    StepMetrics,
)
from paceline.protocol.redaction import redact
from paceline.protocol.visuals import Thumbnail
from paceline.services.run.checkpoints import saved_steps
from paceline.services.run.files import (
    append_records,
    drop_unfinished_line,
    end_of_step,
    replace_text,
)
from paceline.services.run.folder import RunFolder
from paceline.workers.runtime.flushing import flush_to_disk

_RESERVE_BYTES = 2**18


class Observer:
    """Override the callbacks that you need."""

    def on_status(self, status: JobStatus) -> None: ...

    def on_event(self, event: Event) -> None: ...

    def on_samples(self, samples: list[SampleRecord]) -> None: ...

    def on_eval(self, record: EvalRecord) -> None: ...

    def on_metrics(self, metrics: StepMetrics) -> None: ...

    def on_rewind(self, step: int) -> None:
        """The records after this step are dropped. It comes before the first record, too."""


class RunLogger:
    def __init__(self, folder: RunFolder, status: JobStatus, observer: Observer) -> None:
        self.folder, self.status, self._observers = folder, status, [observer]

    @contextmanager
    def watched_by(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """However the block ends, the folder says so."""
        self.folder.events.touch()
        drop_unfinished_line(self.folder.events)
        self.set_status()
        # This room is given back at a failure, so that a full disk can still record that it is the cause.
        reserve = self.folder.path / ".reserve"
        try:
            reserve.write_bytes(os.urandom(_RESERVE_BYTES))
            yield
        except (KeyboardInterrupt, SystemExit):
            if self.status.state not in FINAL_STATES:
                self.finish_cancelled("interrupted")
            raise
        except Exception as error:
            reserve.unlink(missing_ok=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                path = error.filename or self.folder.path  # A failed `write` names no file.
                self._record_failure(message := f"the disk of {path} is full: {error.strerror}")
                raise JobFailed(message) from error
            is_ours = isinstance(error, BadInput | JobFailed)
            self._record_failure(str(error) if is_ours else f"{type(error).__name__}: {error}")
            raise
        finally:
            reserve.unlink(missing_ok=True)

    def _record_failure(self, message: str) -> None:
        """Each write may fail by itself, as the disk may be the very cause."""
        with suppress(OSError):
            self.event("error", "failed", message)
        with suppress(OSError):
            self.set_status(state="failed", error=message)
        with suppress(OSError):
            (self.folder.logs / "failure.log").write_text(redact(traceback.format_exc()))

    def set_status(self, **changes: Any) -> JobStatus:
        if error := changes.get("error"):
            changes["error"] = redact(error)
        self.status = self.status.model_copy(update=changes)
        replace_text(self.folder.status, self.status.model_dump_json(indent=2))
        for observer in self._observers:
            observer.on_status(self.status)
        return self.status

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != (self.status.state == "paused"):
            message = f"{'paused' if is_paused else 'going on'} after step {self.status.step}"
            self.event("info", "paused" if is_paused else "unpaused", message)
            self.set_status(state="paused" if is_paused else "running")

    def finish(
        self, state: Literal["succeeded", "cancelled"], message: str, error: str | None = None
    ) -> None:
        self.event("info", state, message)
        self.set_status(state=state, error=error)

    def finish_cancelled(self, how: str, error: str | None = None) -> None:
        saved = saved_steps(self.folder)
        next_time = f"resumes after step {saved[-1]}" if saved else "starts over, as no step is saved"
        self.finish(
            "cancelled", f"{how}; the same command (if submitted, `paceline resume`) {next_time}", error
        )

    def event(
        self,
        level: Literal["info", "warning", "error"],
        kind: EventKind,
        message: str,
        step: int | None = None,
    ) -> None:
        event = Event(
            step=self.status.step if step is None else step, level=level, kind=kind, message=redact(message)
        )
        append_records(self.folder.events, [event])
        for observer in self._observers:
            observer.on_event(event)

    def samples(self, samples: list[SampleRecord]) -> None:
        append_records(self.folder.samples, samples := redact(samples))
        for observer in self._observers:
            observer.on_samples(samples)

    def pictures(self, thumbnails: Iterable[Thumbnail]) -> None:
        for name, jpeg in thumbnails:
            # Each is kept once, however many epochs meet it. A crash may have left a part of one.
            if not (path := self.folder.picture(name)).exists() or path.stat().st_size != len(jpeg):
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(jpeg)

    def evaluation(self, record: EvalRecord, samples: Sequence[SampleRecord] = ()) -> None:
        append_records(self.folder.eval_samples, redact(list(samples)))
        append_records(self.folder.evals, [record := redact(record)])
        for observer in self._observers:
            observer.on_eval(record)

    def metrics(self, metrics: StepMetrics) -> None:
        append_records(self.folder.metrics, [metrics := redact(metrics)])  # Rewards name their parts.
        for observer in self._observers:
            observer.on_metrics(metrics)

    def flush(self) -> None:
        for path in self.folder.step_records:
            flush_to_disk(path)

    def rewind(self, step: int) -> None:
        """Drops the records of steps that will run again, so that each step stands once."""
        for path in self.folder.step_records:
            path.touch()
            os.truncate(path, end_of_step(path, step) if step else 0)
        for observer in self._observers:
            observer.on_rewind(step)

"""Copies of a job's metrics in TensorBoard and Weights & Biases. The run folder stays the record."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from paceline.protocol.config.job import JobSpec
from paceline.protocol.config.secret_options import with_secret_names
from paceline.protocol.errors import BadInput
from paceline.protocol.records import EvalRecord, Record, StepMetrics
from paceline.protocol.redaction import redact
from paceline.services.run.logger import Observer, RunLogger


@contextmanager
def tracking(job: JobSpec, logger: RunLogger) -> Iterator[None]:
    with ExitStack() as stack:
        for is_wanted, kind in ((job.logging.tensorboard, _TensorBoard), (job.logging.wandb, _Wandb)):
            if is_wanted:
                tracker = kind(job, logger)
                stack.callback(tracker.close)
                stack.enter_context(logger.watched_by(tracker))
        yield


def scalars(record: Record) -> dict[str, float]:
    """Returns the record's numbers by name, such as `phase_seconds/train`."""
    flat: dict[str, Any] = {}
    for key, value in record.model_dump(exclude={"step"}).items():
        flat |= {f"{key}/{name}": v for name, v in value.items()} if isinstance(value, dict) else {key: value}
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}


class _Tracker(Observer):
    name: str

    def __init__(self, job: JobSpec, logger: RunLogger) -> None:
        self._logger, self._has_warned = logger, False

    def on_metrics(self, metrics: StepMetrics) -> None:
        with self._warning_on_failure():
            own = {name: value for name, value in scalars(metrics).items() if not name.startswith("eval_")}
            self._write(metrics.step, own)  # `on_eval` has the others.

    def on_eval(self, record: EvalRecord) -> None:
        with self._warning_on_failure():
            named = {f"eval/{name}": value for name, value in record.by_name().items()}
            for title, figures in record.slices.items():
                named |= {f"eval_slices/{title}/{name}": value for name, value in figures.by_name().items()}
            self._write(record.step, named)

    def close(self) -> None:
        with self._warning_on_failure():
            self._close()

    def _write(self, step: int, values: dict[str, float]) -> None: ...

    def _close(self) -> None: ...

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """A tracker's failure must not end the run."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                self._logger.event("warning", "logging", f"{self.name} is missing metrics: {error}")


class _TensorBoard(_Tracker):
    name = "TensorBoard"
    _writer: Any = None

    def on_rewind(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        with self._warning_on_failure():
            self._close()
            # TensorBoard hides what earlier files hold from `purge_step` on.
            self._writer = SummaryWriter(str(self._logger.folder.tensorboard), purge_step=step and step + 1)

    def _write(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def _close(self) -> None:
        if self._writer:
            self._writer.close()


class _Wandb(_Tracker):
    name = "Weights & Biases"
    _outage: str | None = None

    def __init__(self, job: JobSpec, logger: RunLogger) -> None:
        import wandb

        super().__init__(job, logger)
        try:
            self._open(job)
        except wandb.Error as error:
            wandb.teardown()  # Its service would keep the run's id in use.
            if not logger.folder.applied_job.exists():  # At a first start, a wrong key is the likely cause.
                raise BadInput(f"logging.wandb: {error}; set WANDB_API_KEY, or WANDB_MODE=offline") from None
            self._open(job, mode="offline")
            advice = f"`wandb sync {Path(self._run.dir).parent}` sends them later"
            cause = str(error).partition("\n")[0]  # A server's error page may follow.
            self._outage = f"{self.name} gets no metrics from this start: {cause}; {advice}"

    def on_rewind(self, step: int) -> None:
        """The logger takes events only from here on."""
        if self._outage:
            self._logger.event("warning", "logging", self._outage)
            self._outage = None

    def _open(self, job: JobSpec, mode: Literal["offline"] | None = None) -> None:
        import wandb

        self._run = wandb.init(
            project=job.logging.wandb_project,
            entity=job.logging.wandb_entity,
            name=job.name,
            id=self._logger.status.id,
            resume="allow",
            mode=mode,
            dir=self._logger.folder.path,
            config=redact(with_secret_names(job).model_dump(mode="json")),
            # Its metadata would hold the command line, whose overrides may spell out a secret.
            settings=wandb.Settings(
                console="off",
                silent=True,
                login_timeout=1,
                x_disable_meta=True,
                disable_git=True,
                save_code=False,
            ),
        )
        # Its own step may never go back, and ours does after a resume.
        self._run.define_metric("*", step_metric="step")

    def _write(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values | {"step": step})

    def _close(self) -> None:
        self._run.finish(exit_code=int(self._logger.status.state == "failed"))

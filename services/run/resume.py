"""Where a job starts: at step 0, or at its folder's newest checkpoint if the job is still the same run."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from paceline.protocol.config.job_file import dump_job
from paceline.protocol.errors import BadInput, JobFailed
from paceline.protocol.records import (
    FORMAT_VERSION,
    Change,
    CheckpointManifest,
    History,
    JobStatus,
    StepMetrics,
)
from paceline.services.plan.plan import Plan
from paceline.services.run import format_1
from paceline.services.run.changes import changes_since, conflicts
from paceline.services.run.checkpoints import newest_usable
from paceline.services.run.export.written import is_exported
from paceline.services.run.files import (
    add_secrets,
    last_step,
    read_lines,
    read_record,
    replace_text,
    set_aside,
)
from paceline.services.run.folder import RunFolder
from paceline.services.run.logger import RunLogger
from paceline.services.run.manifest import Position, manifest_at, read_history

_NEW_RUN = "choose another output for a new run"


@dataclass(frozen=True)
class Resume:
    position: Position = field(default_factory=Position)
    checkpoint: Path | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    history: History = field(default_factory=History)
    is_finished: bool = False
    format_version: int = FORMAT_VERSION  # of the checkpoint

    @property
    def changes(self) -> list[str]:
        return [change.message for change in self.history.changes if change.step > self.position.step]

    def apply(self, logger: RunLogger, plan: Plan) -> None:
        """Brings the folder to the starting point. Until this, nothing of an earlier run has been touched."""
        folder, step = logger.folder, self.position.step
        _keep_secrets(logger)
        format_1.upgrade_folder(folder, self.format_version)
        if (info := folder.check()) and info.format_version < FORMAT_VERSION:
            folder.create(info.id)
        for path, problem in self.damaged.items():
            aside = set_aside(path, f"damaged-{int(time.time())}")
            logger.event("warning", "damaged_checkpoint", f"set {aside} aside: {problem}")
        if not self.checkpoint and (lost := last_step(folder.metrics)):
            logger.event("info", "started_over", f"starting over, as none of {lost} earlier steps was saved")
        logger.rewind(step)
        if self.checkpoint:
            logger.event("info", "resumed", f"resuming after step {step}")
        self._report_changes(logger)
        history = self.history.model_copy(update={"device": plan.layout_keys.get("device")})
        replace_text(folder.history, history.model_dump_json(indent=2))
        _write_job(folder, dump_job(plan.job))

    def _report_changes(self, logger: RunLogger) -> None:
        step, earlier = self.position.step, read_history(logger.folder).changes
        for change in earlier:
            if change not in self.history.changes and change.effect != "operation":
                message = f"no longer applying {change.message}, as no step under it was kept"
                logger.event("warning", "changed_setting", message)
        for change in self.history.changes:
            if change.step > step and change not in earlier:
                logger.event(
                    "warning", "changed_setting", f"from step {change.step}, applying {change.message}"
                )


def find_resume(folder: RunFolder, plan: Plan) -> Resume:
    if (newest := newest_usable(folder.checkpoints)) is None:
        if folder.model.exists():
            raise BadInput(f"{folder.path} holds a trained model but no checkpoint to go on from; {_NEW_RUN}")
        return Resume(history=History(datasets=plan.datasets))
    saved = format_1.upgraded(newest.manifest, folder, plan)
    now = manifest_at(position := Position(saved.step, saved.prompts_taken), plan)
    if found := conflicts(saved, now, plan):
        raise BadInput(f"{folder.path} holds a run with {' and '.join(found)}; {_NEW_RUN}")
    _require_known_length(folder, saved, plan)
    changes = changes_since(saved, now, plan)
    if saved.step == plan.steps:
        require_an_update(folder)
        _refuse_idle_changes(folder, saved, now, changes)
    if not plan.apply_changes:
        _refuse_new_objective(folder, saved, now, changes)
    history = History(
        changes=saved.history.changes + changes,
        kept_defaults=saved.history.kept_defaults,
        datasets=saved.history.datasets | plan.datasets,
    )
    is_finished = (
        saved.step == plan.steps and history.changes == now.history.changes and _has_ended(folder, saved)
    )
    return Resume(position, newest.path, newest.damaged, history, is_finished, saved.format_version)


def require_an_update(folder: RunFolder) -> None:
    has_updated = any(step.updates for step, _ in read_lines(folder.metrics, StepMetrics))
    if not has_updated and last_step(folder.metrics):
        raise JobFailed(
            f"every update was skipped, so no model is exported; {folder.events} says why. "
            "Once that is mended, choose another output or delete this one"
        )


def _require_known_length(folder: RunFolder, saved: CheckpointManifest, plan: Plan) -> None:
    is_off_grid = saved.prompts_taken != saved.step * plan.job.prompts_per_step
    # Dynamic sampling takes further rows.
    if saved.job["algorithm"].get("refill_tries") or plan.job.algorithm.refills:
        is_off_grid = saved.job["prompts_per_step"] != plan.job.prompts_per_step
    if plan.job.steps is None and is_off_grid:
        raise BadInput(
            f"{folder.path} holds a run with another prompts_per_step, so its passes over the rows are not "
            f"{plan.steps} steps; set 'steps' ({saved.step} are done, on {saved.prompts_taken:,} rows)"
        )


def _refuse_idle_changes(
    folder: RunFolder, saved: CheckpointManifest, now: CheckpointManifest, changes: list[Change]
) -> None:
    """With no step left they would do nothing, except mislabel the exported model."""
    idle = [change for change in changes if change.effect in ("objective", "training")]
    # The model card tells nothing of edits to code and rows, and they must not cost a run its export.
    if all(saved.others.get(role, new).fingerprint == new.fingerprint for role, new in now.others.items()):
        harmless = now.history.changes if _has_ended(folder, saved) else changes
        idle = [change for change in idle if not (change.fingerprint and change in harmless)]
    if idle:
        flag = " with --apply-changes" if any(change.effect == "objective" for change in idle) else ""
        raise BadInput(
            f"{folder.path} has done all {saved.step} steps, so {idle[0].message} would change nothing. "
            f"{format_1.note_on_rows(saved, now)}Raise 'steps' to go on{flag}, or {_NEW_RUN}"
        )


def _refuse_new_objective(
    folder: RunFolder, saved: CheckpointManifest, now: CheckpointManifest, changes: list[Change]
) -> None:
    """A change that an earlier start accepted needs no flag again, so a job that crashed can restart."""
    unasked = [each for each in changes if each.effect == "objective" and each not in now.history.changes]
    if not unasked:
        return
    lines = [f"{folder.path} holds a run of {saved.step} steps, and this job would change what it learns:"]
    lines += [f"  {change.message}" for change in unasked]
    advice = f"Pass --apply-changes to go on with this from step {saved.step + 1}, or {_NEW_RUN}"
    raise BadInput("\n".join([*lines, format_1.note_on_rows(saved, now) + advice]))


def _has_ended(folder: RunFolder, saved: CheckpointManifest) -> bool:
    if not folder.status.exists() or read_record(folder.status, JobStatus).state != "succeeded":
        return False
    export = format_1.export_of(folder)
    return export is not None and export.step == saved.step and is_exported(folder, export)


def _keep_secrets(logger: RunLogger) -> None:
    """job.yaml is about to name the secrets that it spells out, and may be their only copy."""
    folder = logger.folder
    secrets = {
        name: text for name, text in folder.spelt_out_secrets().items() if os.environ.get(name) != text
    }
    if secrets:
        add_secrets(folder.secrets, secrets)
        message = (
            f"{folder.job} now names {', '.join(secrets)} in place of the values; these are in "
            f"{folder.secrets}, which only you can read. Source that file before you resume"
        )
        logger.event("warning", "plan", message)


def _write_job(folder: RunFolder, text: str) -> None:
    """A job.yaml that someone has edited is theirs, and is kept."""
    is_applied = folder.job.exists() and folder.applied_job.exists()
    if is_applied and folder.job.read_bytes() not in (folder.applied_job.read_bytes(), text.encode()):
        set_aside(folder.job, "edited")
    for path in (folder.job, folder.applied_job):
        replace_text(path, text)

"""Where a job starts: at step 0, or at its folder's newest checkpoint if the job is still the same run."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from protocol.errors import BadInput, JobFailed
from protocol.job_file import dump_job, load_job
from protocol.records import CheckpointManifest, JobStatus, PinnedModel, StepMetrics
from services.lora import lora_fingerprint
from services.models import TITLES
from services.plan import Plan
from services.run.checkpoints import newest_usable
from services.run.files import read_lines, read_record, replace_text
from services.run.folder import RunFolder
from services.run.journal import Journal
from services.run.paging import last_step

_SHAPING_SAMPLES = (
    *("max_new_tokens", "max_staleness", "temperature", "environment", "tools"),
    *("max_turns", "max_observation_tokens", "call_seconds", "episode_seconds"),
)
# With no step left these would do nothing, except mislabel the exported model.
_NEED_STEPS = (
    "algorithm.",
    "critic.lora.",
    "critic.optimizer.",
    "data.eval:",
    "data.train: changed",
    "eval.",
    "lora.",
    "optimizer.",
    "prompts_per_step:",
    "reward:",
    *(f"the {title}'s new weights" for title in TITLES.values()),
    *(f"rollout.{key}:" for key in _SHAPING_SAMPLES),
)


class Position(NamedTuple):
    step: int = 0
    prompts_taken: int = 0

    def after_step(self, prompts: int) -> Self:
        return self._replace(step=self.step + 1, prompts_taken=self.prompts_taken + prompts)


@dataclass(frozen=True)
class Resume:
    position: Position = field(default_factory=Position)
    checkpoint: Path | None = None
    damaged: dict[Path, str] = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    is_finished: bool = False

    def apply(self, journal: Journal, plan: Plan) -> None:
        """Bring the folder to the starting point. Until this, nothing of an earlier run has been touched."""
        for path, problem in self.damaged.items():
            aside = path.rename(path.with_name(f"{path.name}.damaged-{int(time.time())}"))
            journal.event("warning", "damaged_checkpoint", f"set {aside} aside: {problem}")
        if not self.checkpoint and (lost := last_step(journal.folder.metrics)):
            journal.event("info", "started_over", f"starting over, as none of {lost} earlier steps was saved")
        journal.rewind(self.position.step)
        if self.checkpoint:
            journal.event("info", "resumed", f"resuming after step {self.position.step}")
        for change in self.changes:
            journal.event("warning", "changed_setting", f"applying {change}")
        for path in (journal.folder.job, journal.folder.applied_job):
            replace_text(path, dump_job(plan.job))


def manifest_at(position: Position, plan: Plan) -> CheckpointManifest:
    return CheckpointManifest(
        step=position.step,
        prompts_taken=position.prompts_taken,
        seed=plan.job.seed,
        model=plan.model.source,
        model_fingerprint=plan.model.fingerprint,
        data_fingerprint=plan.train.fingerprints.prompts,
        answers_fingerprint=plan.train.fingerprints.answers,
        adapter=plan.lora and plan.lora.adapter,
        adapter_fingerprint=plan.lora and lora_fingerprint(plan.lora),
        others={role: model.pinned() for role, model in plan.others.items()},
        file_sizes={},
        file_digests={},
    )


def find_resume(folder: RunFolder, plan: Plan) -> Resume:
    if (newest := newest_usable(folder.checkpoints)) is None:
        if folder.model.exists():
            raise BadInput(
                f"{folder.path} holds a trained model but no checkpoint to go on from; "
                "choose another output for a new run"
            )
        return Resume()
    saved = newest.manifest
    applied = load_job(folder.applied_job) if folder.applied_job.exists() else plan.job
    before, now = applied.algorithm, plan.job.algorithm
    if len({(each.row_kind, each.trains_scalar_head, each.name == "ppo") for each in (before, now)}) > 1:
        other = "another algorithm.source" if now.name == before.name else now.name
        raise BadInput(
            f"{folder.path} holds a run of {before.name}, which {other} cannot go on from; "
            "choose another output for a new run, and name that run's model folder as 'model'"
        )
    others = {role: _differs(saved.others.get(role), model.pinned()) for role, model in plan.others.items()}
    data = plan.train.fingerprints
    differences = {
        "another model": plan.model.fingerprint not in (saved.model_fingerprint, ""),
        "another critic.model or critic.lora": others.pop("critic", False),
        "other 'lora' settings or another starting adapter": saved.adapter_fingerprint
        != (plan.lora and lora_fingerprint(plan.lora)),
        f"other {'prompts' if now.is_online else 'rows'} in data.train"
        + ", or other weights" * bool(plan.train.mixture): data.prompts != saved.data_fingerprint,
        f"seed: {saved.seed}": saved.seed != plan.job.seed,
        f"{saved.step} steps done, more than steps: {plan.steps}": saved.step > plan.steps,
    }
    if found := [text for text, differs in differences.items() if differs]:
        raise BadInput(
            f"{folder.path} holds a run with {' and '.join(found)}; choose another output for a new run"
        )
    changes = list(_changes(applied.model_dump(), plan.job.model_dump()))
    changes += ["data.train: changed answers or columns"] * (data.answers != saved.answers_fingerprint)
    changes += [f"the {TITLES[role]}'s new weights" for role, differs in others.items() if differs]
    is_off_grid = saved.prompts_taken != saved.step * plan.job.prompts_per_step
    if before.refills or now.refills:  # Refills take rows too.
        is_off_grid = applied.prompts_per_step != plan.job.prompts_per_step
    if plan.job.steps is None and is_off_grid:
        raise BadInput(
            f"{folder.path} holds a run with another prompts_per_step, so its passes over the rows are not "
            f"{plan.steps} steps; set 'steps' ({saved.step} are done, on {saved.prompts_taken:,} rows)"
        )
    if saved.step == plan.steps:
        require_an_update(folder)
    if saved.step == plan.steps and (late := [text for text in changes if text.startswith(_NEED_STEPS)]):
        raise BadInput(
            f"{folder.path} has done all {plan.steps} steps, so {late[0]} would change nothing; "
            "raise 'steps' to go on, or choose another output for a new run"
        )
    has_succeeded = folder.status.exists() and read_record(folder.status, JobStatus).state == "succeeded"
    is_finished = has_succeeded and saved.step == plan.steps and folder.model.exists() and not changes
    return Resume(
        Position(saved.step, saved.prompts_taken), newest.path, newest.damaged, changes, is_finished
    )


def require_an_update(folder: RunFolder) -> None:
    has_updated = any(step.updates for step, _ in read_lines(folder.metrics, StepMetrics))
    if not has_updated and last_step(folder.metrics):
        raise JobFailed(
            f"every update was skipped, so no model is exported; {folder.events} says why. "
            "Once that is mended, choose another output or delete this one"
        )


def _differs(saved: PinnedModel | None, now: PinnedModel) -> bool:
    if saved is None or saved.adapter_fingerprint != now.adapter_fingerprint:
        return True
    return now.fingerprint not in (saved.fingerprint, "")


def _changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in new.items():
        if key not in old:  # It came with another algorithm.
            continue
        if isinstance(value, dict) and old[key] is not None and f"{prefix}{key}" != "data.columns":
            yield from _changes(old[key], value, f"{prefix}{key}.")
        elif value != old[key] and key != "output":
            yield f"{prefix}{key}: {value} (it was {old[key]})"

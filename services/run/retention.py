"""Which checkpoints a run keeps, and which of them is the best."""

from collections.abc import Collection, Iterable
from typing import Literal

from paceline.protocol.config.evaluation import LOWER_IS_BETTER
from paceline.protocol.records import CheckpointManifest, EvalRecord
from paceline.services.run.files import read_records
from paceline.services.run.folder import RunFolder

Keep = int | Literal["all"]


def ranking_figure(manifest: CheckpointManifest) -> str | None:
    """Returns the `checkpoint.best` of the job that saved it."""
    return manifest.job.get("checkpoint", {}).get("best")


def best_steps(records: Iterable[EvalRecord], figure: str, steps: Collection[int]) -> list[int]:
    """Returns the best of `steps` for each way in which the run has evaluated, the latest way last.

    Figures from other rows, rewards or sampling settings do not compare. A tie goes to the earlier step.
    """
    sign, best = -1 if figure in LOWER_IS_BETTER else 1, dict[str, tuple[float, int]]()
    for record in records:
        if record.step in steps and (value := record.by_name().get(figure)) is not None:
            candidate = sign * value, record.step
            earlier = best.pop(record.fingerprint, candidate)
            best[record.fingerprint] = candidate if candidate[0] > earlier[0] else earlier
    return [step for _, step in best.values()]


def best_step(folder: RunFolder, figure: str | None, steps: Collection[int]) -> int | None:
    found = best_steps(read_records(folder.evals, EvalRecord), figure, steps) if figure else []
    return found[-1] if found else None


def best_of_run(folder: RunFolder, figure: str | None, last: int) -> int | None:
    """Steps that are gone compete too, so that the best of what is left never passes for the run's best."""
    parent = folder.parent()
    return best_step(folder, figure, range(parent.step if parent else 1, last + 1))


def kept_steps(folder: RunFolder, steps: list[int], keep: Keep, figure: str | None) -> set[int]:
    """`steps` are those of the checkpoints, oldest first."""
    if keep == "all":
        return set(steps)
    best = best_steps(read_records(folder.evals, EvalRecord), figure, steps) if figure else []
    return {*steps[-keep:], *best}

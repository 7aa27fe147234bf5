"""Whether the disk under a run folder can keep what the job will write."""

import math
import shutil
from pathlib import Path

from paceline.protocol.config.job import JobSpec
from paceline.protocol.errors import BadInput
from paceline.services.plan.plan import Plan
from paceline.services.run.checkpoints import list_checkpoints
from paceline.services.run.folder import RunFolder
from paceline.workers.hf.lora_tensors import learned_shapes

_STATE_BYTES = 12  # for each trained parameter: its weight and Adam's two moments, in float32
_RAYS_TEMPORARY_FOLDER = "/runtime_resources/working_dir_files/"


def refuse_temporary_output(job: JobSpec) -> None:
    if _RAYS_TEMPORARY_FOLDER in str(job.output) and not job.checkpoint.url:
        raise BadInput(
            f"output: {job.output} is in Ray's copy of the working folder, which Ray deletes with the "
            "checkpoints and the model; put it on shared storage, or set checkpoint.url"
        )


def check_disk_space(plan: Plan, folder: RunFolder, done: int) -> None:
    """Refuses a job that would fill the disk, even if its logs and samples took no room."""
    spec, size = plan.job.checkpoint, checkpoint_bytes(plan)
    present = len(list_checkpoints(folder.checkpoints))
    # Any step may outlast `minutes`. Where all are kept, only those that are sure to come are counted.
    every = 1 if (spec.minutes or spec.best) and spec.keep != "all" else spec.every
    total = present + math.ceil(plan.steps / every) - done // every if done < plan.steps else present
    kept = total if spec.keep == "all" else spec.keep + bool(spec.best)
    # An old checkpoint goes only once the new one is whole, and the export comes after that.
    while_saving = (min(total, kept + 1) - present) * size
    at_the_end, export = (min(total, kept) - present) * size, export_bytes(plan)
    if folder.checkpoints.exists() and folder.checkpoints.stat().st_dev != folder.path.stat().st_dev:
        needs = {folder.checkpoints: while_saving, folder.path: export}
    else:
        needs = {folder.path: max(while_saving, at_the_end + export)}
    for path, need in needs.items():
        if need > (free := _free_bytes(path)):
            raise BadInput(
                f"the disk of {path} has {_in_words(free)} free, and the job needs {_in_words(need)} more: "
                f"it holds up to {min(total, kept + 1):,} checkpoints of {_in_words(size)} at once, and "
                f"exports {_in_words(export)}; make room, lower checkpoint.keep, or choose another output"
            )


def checkpoint_bytes(plan: Plan) -> int:
    sizes = {"trainer": _STATE_BYTES + (4 if plan.job.reference_every else 0), "critic": _STATE_BYTES}
    trainers = [(plan.model_of(role), sizes[role]) for role in plan.job.engines() if role in sizes]
    return sum(
        size * math.prod(dims)
        for model, size in trainers
        for dims in learned_shapes(model.pretrained.shape, model.lora, plan.trains_vision_encoder).values()
    )


def export_bytes(plan: Plan) -> int:
    """Before a cluster is joined, `auto` is known to mean float32 only if the job names the CPU."""
    job = plan.job
    choices = job.checkpoint.export_precision, job.precision, "float32" if job.device == "cpu" else "bfloat16"
    precision = next(choice for choice in choices if choice != "auto")
    return plan.model.shape.parameters * (4 if precision == "float32" else 2)


def _free_bytes(path: Path) -> float:
    usage = shutil.disk_usage(path)
    return usage.free if usage.total else math.inf  # A mounted bucket may report no size.


def _in_words(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"

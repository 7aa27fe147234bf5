"""A run folder to export from, made without training, which for a 4B model would need a GPU and 135 GiB."""

import torch

from paceline.protocol.config.job_file import dump_job
from paceline.services.jobs import plan_job
from paceline.services.run.checkpoints import saving
from paceline.services.run.folder import RunFolder
from paceline.services.run.manifest import Position, manifest_at, record_precision
from paceline.workers.engine.state.storage import load_stored, save_state


def write_run(path, output):
    """Its checkpoint has a GPU job's float32 weights. It lacks the moments, which an export never opens."""
    plan = plan_job(path, output=str(output))
    folder = RunFolder.of(plan.job)
    folder.create()
    folder.job.write_text(dump_job(plan.job))
    record_precision(folder, "bfloat16")
    weights = {name: torch.empty(shape) for name, shape in plan.model.shape.shapes.items()}
    load_stored(weights, plan.model.stored)
    with saving(folder.checkpoints, manifest_at(Position(step=1), plan), keep=1) as checkpoint:
        save_state({f"weight/{name}": weight for name, weight in weights.items()}, checkpoint / "trainer")
